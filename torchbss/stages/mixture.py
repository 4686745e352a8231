"""A batch made ready for a separator, and for the stages after it.

It holds whitened data u = level · D x. There the covariance is a multiple of the identity, single
precision is enough however alike the microphones are, and whatever is missing from the recording
(a dead or repeated channel, an empty band) is exactly zero.
"""

from copy import copy
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from .._util.checks import Lengths, check_filters, check_lengths, check_reference, check_spectra
from ..cues import Cue, Direction, part_of
from ..functional import Filters, apply_filters
from ..functional.solves import least_eigenvector
from ..linalg import inverse, inverse_root, norm2, unit
from ..ops import Frames, cleared, fused
from ..ops.matrices import product
from ..priors.weighting import Weighting
from .base import Choice, check_stage, chosen
from .channels import Channels
from .faults import FaultDetector
from .guidance import Aim, absence_from, aim_of, presence_along
from .reference import first_reference, images_at, low_bins, own_references
from .screening import Clarity, screen_channels
from .start import levelled_start, steering_rows

NARROW = 0.02  # the share of bins that a tone may fill


@dataclass(eq=False, repr=False)
class Mixture:
    """Filters are rows: W on the microphones is W L on D x, and v on D x is v D on them."""

    spectra: Tensor  # as they were given, with anything as padding
    aim: Aim
    frames: Frames  # u
    colour: Tensor  # L, with C = L Lᴴ; (batch, freq, mic, mic)
    whiten: Tensor  # D, with D C Dᴴ = I on the live directions
    level: Tensor  # (batch, freq, 1, 1); its square averages one over the bins
    steering: Tensor  # the starting mixing vectors as rows, aᴴ; (batch, freq, talker, mic)
    starts: Tensor  # their filters on the microphones, with wᴴa = 1
    presence: Tensor | None  # of each talker by the cue, (batch, freq or 1, talker, frame)
    selector: Tensor  # the filter that gives the reference microphone, (batch, 1, 1, mic)
    image: Tensor  # the same on D x
    dropped: Tensor  # (batch, mic)
    status: Tensor  # (batch,)
    sample_rate: float | None = None
    is_aimed: bool = False  # whether the caller gave a cue or a start
    whole_cue: tuple[Cue | None, slice] = None, slice(None)  # that of the call, and these items
    is_pinned: bool = False  # whether the caller chose the reference, or turned screening off
    references: Tensor | None = None  # of each source once there are filters, (batch, source)
    # Only for a loop.
    weighting: Weighting = field(init=False)  # the prior and the cue at work on u

    @staticmethod
    def of(
        X: Tensor,
        lengths: Lengths = None,
        cue: Cue | None = None,
        *,
        sample_rate: float | None = None,
        reference: int | None = None,
        screen: Choice = True,
    ) -> "Mixture":
        """From spectra (batch, freq, mic, frame). The arguments are those of a `Separator`."""
        X, detector = check_spectra(X), chosen(check_stage(screen, "screen"), FaultDetector())
        aim, counts = aim_of(X, cue, None, sample_rate), check_lengths(lengths, X, "frame")
        return analyse(X, counts, aim, (cue, slice(None)), sample_rate, reference, detector)

    @property
    def lengths(self) -> Tensor:
        """Valid frames per item. An item that is not finite has none."""
        return self.frames.lengths

    @cached_property
    def X(self) -> Tensor:
        """The spectra, with zeros for padding and for dropped channels other than the reference."""
        unwanted = self.dropped[:, None, :, None] & (self.selector.mT == 0)
        return cleared(self.spectra, self.lengths).masked_fill(unwanted, 0)

    @property
    def cue(self) -> Cue | None:
        """As the caller gave it, cut to these items and frames."""
        return part_of(*self.whole_cue, self.spectra.shape[3])

    @property
    def reference(self) -> Tensor:
        """The microphone that outputs are scaled to, (batch,)."""
        return self.selector.real.argmax(3).flatten()

    @property
    def start(self) -> Tensor:
        """The first talker's starting filter."""
        return self.starts[:, :, :1]

    @cached_property
    def absence(self) -> Tensor | None:
        """Like `presence`, but large where that is small."""
        return None if self.presence is None else absence_from(self.presence, self.lengths)

    def iterating(self, prior: nn.Module, sources: int) -> "Mixture":
        """A copy for a loop, with a `weighting`. Autograd may hold it, so it has its own `frames`.

        With a mask or activity, a talker's start is the filter that is quietest in their absence.
        """
        absence = None if self.absence is None else self.absence[:, :, :sources]
        own = copy(self)
        own.frames = frames = copy(self.frames)
        own.weighting = Weighting(prior, frames, absence, self.sample_rate)
        if self.aim.presence is not None and absence is not None:
            first = white_unit(self.start, self.colour, frames.dtype)
            V = frames.scatter(absence)
            each = [least_eigenvector(first, part) for part in V.split(1, 2)]
            v = torch.cat(each, 2) if len(each) > 1 else each[0]
            own.steering, own.starts = _aimed_by(v, self.colour, self.whiten)
        return own

    def choose_references(self, W: Tensor) -> None:
        """Give each output of these filters a reference that hears it. The first is the item's."""
        if self.is_pinned or self.frames.channels == 1:
            return
        W = check_filters(W, *self.colour.shape[:3])
        found = own_references(W, self.colour, self.level, self.dropped, self.selector, self.status)
        self.references, self.selector, self.image, self.status = found
        self.__dict__.pop("X", None)

    def images(self) -> Tensor:
        """`image` for each source's reference, (batch, freq, source or 1, mic)."""
        if self.references is None or self.references.shape[1] == 1:
            return self.image
        return images_at(self.colour, self.references)

    def apply(self, W: Tensor | Filters) -> Tensor:
        """The outputs of filters on the microphones, (batch, freq, source, frame)."""
        if isinstance(W, Filters):
            return apply_filters(W, self.X, self.lengths)
        return self.project(self.white(W))

    def white(self, W: Tensor) -> Tensor:
        """Filters on the microphones as filters on D x."""
        return product(check_filters(W, *self.colour.shape[:3]), self.colour)

    def project(self, rows: Tensor) -> Tensor:
        """The outputs of filters on D x."""
        return self.frames.project(rows * inverse(self.level)).spectra()

    def mixing_of(self, Y: Tensor) -> Tensor:
        """The least-squares mixing vectors of any outputs, (batch, freq, mic, source)."""
        Y = cleared(Y, self.lengths)
        return (self.X @ Y.mH) * inverse(norm2(Y)).mT


def analyse(
    X: Tensor,
    lengths: Tensor,
    aim: Aim,
    cue: tuple[Cue | None, slice],
    sample_rate: float | None,
    reference: int | None,
    screen: nn.Module | None,
    mpdr: bool = False,
    balance: float = 0.5,
    has_start: bool = False,
    clarity: Clarity | None = None,
) -> Mixture:
    """Screen the channels, choose the reference and the start, and whiten and level the data."""
    found = Channels(X, lengths)
    unheard = found.broken  # none so far
    if screen is not None:
        unheard = screen_channels(found, screen, X, lengths, clarity)
    frames, L, D, (dropped, status) = found.frames, found.colour, found.whiten, found.outcome()
    check_reference(reference or 0, X.shape[2])
    # A reference that the user chose may be broken, since it only sets the scale.
    masks = dropped, unheard, dropped if reference is None else found.dead
    selector, image, status = first_reference(L, *masks, status, reference or 0, reference is None)

    knows_wiring = has_start or isinstance(cue[0], Tensor)
    low = found.covariance.detach()[:, 1 : 1 + low_bins(X.shape[1], sample_rate)]
    deaf = None if knows_wiring or isinstance(cue[0], Direction) else unheard
    steering = steering_rows(aim.steering, selector, dropped, deaf, None if knows_wiring else low)
    presence = aim.presence
    if cue[0] is not None and presence is None:
        presence = presence_along(steering, frames, found.covariance, ~dropped)
    settings = balance, int(NARROW * X.shape[1]), mpdr, X.dtype
    begun = levelled_start(steering, selector, image, L, D, *settings)
    steering, start, level, rows = begun
    white = frames.project(rows, last_use=True)
    parts = level, steering, start, presence, selector, image, dropped, status
    asked = has_start or cue[0] is not None, cue, reference is not None or screen is None
    return Mixture(X, aim, white, L, D, *parts, sample_rate, *asked)


@fused(W="freq source mic", colour="freq mic mic")
def white_unit(W: Tensor, colour: Tensor, dtype: torch.dtype) -> Tensor:
    """Filters on the microphones as unit rows on D x."""
    return unit(W @ colour).to(dtype)


@fused(v="freq talker mic", L="freq mic mic", D="freq mic mic")
def _aimed_by(v: Tensor, L: Tensor, D: Tensor) -> tuple[Tensor, Tensor]:
    """The `steering` and `starts` of unit filters on D x."""
    v, mics = v.to(L.dtype), L.shape[3]
    steering = v @ L.mH
    scale = mics**0.5 * inverse_root(norm2(steering))
    return steering * scale, v @ D * (norm2(steering) * scale / mics)
