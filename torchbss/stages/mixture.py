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

from .._util.branches import worth_doing
from .._util.checks import Lengths, check_filters, check_lengths, check_spectra
from ..cues import Cue, Direction, part_of
from ..functional import Filters, apply_filters
from ..functional.filters import selector_of
from ..functional.solves import least_eigenvector
from ..linalg import inverse, inverse_root, norm2, unit
from ..ops import Frames, cleared
from ..priors.weighting import Weighting
from .base import Choice, check_stage, chosen
from .channels import Channels, reference_row
from .faults import FaultDetector
from .guidance import Aim, absence_from, aim_of, presence_along
from .reference import clearest, polarity
from .screening import Clarity, screen_channels
from .start import distortionless
from .status import Status

CANCELLED = 1e-6  # a start whose output has this share of the reference's power has failed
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
    inverse_power: Tensor = field(init=False)  # turns weighted covariances of u into those of D x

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
        return None if self.presence is None else absence_from(self.presence, self.frames)

    def iterating(self, prior: nn.Module, sources: int) -> "Mixture":
        """A copy for a loop, with a `weighting`. Autograd may hold it, so it has its own `frames`.

        With a mask or activity, a talker's start is the filter that is quietest in their absence.
        """
        absence = None if self.absence is None else self.absence[:, :, :sources]
        own, L, mics = copy(self), self.colour, self.frames.channels
        own.frames = frames = copy(self.frames)
        own.weighting = Weighting(prior, frames, absence, self.sample_rate)
        own.inverse_power = inverse(self.level[..., None].to(frames.dtype.to_real()) ** 2)
        if self.aim.presence is not None and absence is not None:
            first, V = unit(self.start @ L), own.inverse_power * frames.covariances(absence)
            each = [least_eigenvector(first.to(frames.dtype), part) for part in V.split(1, 2)]
            v = torch.cat(each, 2).to(L.dtype)
            steering = v @ L.mH
            scale = mics**0.5 * inverse_root(norm2(steering))
            own.steering = steering * scale
            own.starts = v @ self.whiten * (norm2(steering) * scale / mics)
        return own

    def choose_references(self, W: Tensor) -> None:
        """Give each output of these filters a reference that hears it. The first is the item's."""
        if self.is_pinned or self.frames.channels == 1:
            return
        usual, emphasis = self.reference, self.level.detach().square()
        found = clearest(self.white(W), self.colour, emphasis, ~self.dropped, usual)
        if worth_doing(moved := (found != usual[:, None]).any(1)):
            self.references, self.selector = found, selector_of(found[:, 0], self.colour)
            self.image = self.selector @ self.colour
            self.status = self.status | Status.CLEARER_REFERENCE.where(moved)
            self.__dict__.pop("X", None)

    def images(self) -> Tensor:
        """`image` for each source's reference, (batch, freq, source or 1, mic)."""
        if self.references is None:
            return self.image
        _, bins, mics, _ = self.colour.shape
        return self.colour.gather(2, self.references[:, None, :, None].expand(-1, bins, -1, mics))

    def apply(self, W: Tensor | Filters) -> Tensor:
        """The outputs of filters on the microphones, (batch, freq, source, frame)."""
        if isinstance(W, Filters):
            return apply_filters(W, self.X, self.lengths)
        return self.project(self.white(W))

    def white(self, W: Tensor) -> Tensor:
        """Filters on the microphones as filters on D x."""
        return check_filters(W, *self.colour.shape[:3]).to(self.colour.dtype) @ self.colour

    def project(self, rows: Tensor, last_use: bool = False) -> Tensor:
        """The outputs of filters on D x."""
        return self.frames.project(rows * inverse(self.level), last_use).spectra()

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
    unheard = torch.zeros_like(found.dead)
    if screen is not None:
        unheard = screen_channels(found, screen, X, lengths, clarity)
    frames, L, D, dropped = found.frames, found.colour, found.whiten, found.dropped
    # A reference that the user chose may be broken, since it only sets the scale.
    usable, live, wanted = ~(dropped if reference is None else found.dead), ~dropped, reference or 0
    selector, status = selector_of(wanted, L), found.status()
    hearing = live & ~unheard
    lost, deaf = ~usable[:, wanted], live[:, wanted] & ~hearing[:, wanted] & (reference is None)
    if worth_doing(lost | deaf):
        masks = usable & ~deaf[:, None], hearing
        selector = reference_row(wanted, *(m[:, None, None].to(L.real.dtype) for m in masks))
        status = status | Status.DEAD_REFERENCE.where(lost) | Status.CLEARER_REFERENCE.where(deaf)
    selector = selector.to(L.dtype)
    image, heard_by = selector @ L, live
    if not has_start and not isinstance(cue[0], Tensor):  # Those know of the wiring.
        heard_by = live if isinstance(cue[0], Direction) else hearing
        heard_by = heard_by * polarity(found.covariance, selector, sample_rate)

    # Only the direction counts: every start gets the norm of a vector of ones.
    steering = X.shape[2] ** 0.5 * unit((aim.steering.mH * heard_by[:, None, None]).to(L.dtype))
    presence = aim.presence
    if cue[0] is not None and presence is None:
        presence = presence_along(steering, frames, found.covariance, live)
    start = distortionless(steering @ D.mH) @ D if mpdr else distortionless(steering)
    power, heard = norm2(start @ L), norm2(image)
    if worth_doing(cancelled := power <= CANCELLED * heard):
        steering, start = (torch.where(cancelled, selector, row) for row in (steering, start))
        power = torch.where(cancelled, heard, power)
    level = _level(power[:, :, :1], balance)
    white = frames.project(level * D, last_use=True)
    parts = steering, start, presence, selector, image, dropped, status
    asked = has_start or cue[0] is not None, cue, reference is not None or screen is None
    return Mixture(X, aim, white, L, D, level, *parts, sample_rate, *asked)


def _level(power: Tensor, balance: float) -> Tensor:
    """The amplitude of each bin: its own at a `balance` of zero, the same for all at one."""
    # A hum or an offset fills a few bins, and must not outweigh all the others.
    loudest = power.topk(int(NARROW * power.shape[1]) + 1, dim=1).values
    power = torch.minimum(power, loudest[:, -1:] + CANCELLED * loudest[:, :1])
    occupied = power > 0
    amplitude = torch.where(occupied, power, 1) ** ((1 - balance) / 2) * occupied
    return amplitude * inverse_root(amplitude.square().mean(1, keepdim=True))
