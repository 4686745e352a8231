"""Independent vector extraction guided by the speech prior, solved together with dereverberation.

Each iteration asks the prior about the last output y, for three weights per bin and frame. Then

    G = argmin Σ p |x − G x̃|²      z = x − G x̃      w = argmax Σ s |wᴴz|² / Σ n |wᴴz|²

where x̃ holds earlier frames. With p = n = 1 / λ, for the talker's power λ, these two steps are the
convolutional beamformer WPD (Nakatani and Kinoshita, 2019); with s = 1, the second is FIVE's.
The talker's mixing vector is a = Σ s z y*, and w is scaled so that wᴴa is a's reference entry.
Where `stages.movement` finds that the speech has moved, the sums with s take only nearby frames.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from .._util.axes import indices
from .._util.branches import maybe, worth_doing
from .._util.checks import check_range
from .._util.eager import tracked
from ..cues import Mask
from ..functional import Filters
from ..functional.solves import least_eigenvector, mean_diagonal, reference_gains
from ..linalg import TINY, abs2, dot, identity_like, inverse, norm2, pack_hermitian, unfold, unit
from ..ops import Frames, fused
from ..priors.speech import FRAME_SECONDS, Speech, check_speech
from ..stages import Mixture
from ..stages.base import Choice, call, chosen
from ..stages.movement import BLOCK, InBlocks, levelling, moving_blocks
from ..stages.screening import Clarity
from ..stages.speech import LEAST_GAIN, Judged, Listener, SpeechPostFilter, by_bin, by_frame
from ..stages.status import Status
from .base import COPIED, or_reference, postfiltered
from .fit import Fit
from .five import FIVE
from .turns import TurnByTurn

WEIGHTS, MOST_TAPS = 28, 10  # of the prediction; its weights are taps times microphones
# What the prior's loadings multiply, in frames' worth of data.
FIRST_RIDGE, RIDGE_PER_LAG, LOADING = 3.0, 0.15, 0.003

BLIND, BY_MASK = FIVE(), FIVE(1)


class Round(NamedTuple):
    estimate: Judged
    row: Tensor  # wᴴ on the white data, (batch, freq, 1, mic)
    direction: Tensor  # aᴴ, likewise, with a norm of one
    prediction: Tensor | None  # [I, −G]
    moving: Tensor | None = None  # the blocks with filters of their own, (batch, block)
    by_block: Tensor | None = None  # if there are any: each block's row, (batch · block, ...)


class SpeechExtractor(TurnByTurn):
    """Extract whoever is speaking, (batch, freq, mic, frame) to (batch, freq, 1, frame).

    It takes out noise and late echoes, needs no geometry, and follows talkers who move or take
    turns. A cue asks for one talker in one place. It was trained on frames of 64 ms with a hop of
    16 ms. A `cues.Activity` with a talker axis gives each talker an output, as `TurnByTurn` says.

    Args:
        n_iter: The number of times that the filter is solved. With none, the post-filter is all.
        prior: `priors.Speech()` by default; `priors.Speech(learn=True)` to train it.
        least_gain: The floor of the post-filter. Lower takes out more noise, but recognisers mind.

    `Separator` describes the other arguments.
    """

    frame_seconds, wants_scaling, wants_postfilter = FRAME_SECONDS, False, True
    always_postfilters = wants_exact_frames = follows_speech = True
    prior: Speech

    def __init__(
        self,
        n_iter: int = 2,
        *,
        prior: Speech | None = None,
        least_gain: float = LEAST_GAIN,
        reference: int | None = None,
        screen: Choice = True,
    ) -> None:
        super().__init__(n_iter, None, check_speech(prior), None, reference, screen=screen)
        self.least_gain = check_range(least_gain, "least_gain", "[0, 1]")

    def sources(self, mics: int) -> int:
        return 1

    def rounds(self, listener: Listener, start: Tensor | None = None) -> Iterator[Round]:
        """The reference microphone or a `start` on the white data, and then each iteration."""
        mixture, image, u = listener.mixture, listener.image, listener.mixture.frames
        row = image if start is None else start * reference_gains(start, start, image)
        y = listener.reference if start is None else by_frame(u.project(row).spectra())
        # A start by a mask is a first solve. Any other stands in for the microphone.
        solved = start is not None and _is_masked(mixture)
        x = listener.reference if solved else y
        estimate = listener.hear(y, x if solved else None, u, v := unit(row))
        yield Round(estimate, row, v, None)
        if u.channels == 1:
            return

        alone = ((listener.mics < 2) | Status.TOO_SHORT.is_set(mixture.status)).view(-1, 1, 1, 1)
        crowded = estimate.verdict.crowded().view_as(alone) & (start is None)
        D = mixture.whiten
        hiss = _hiss(D, mixture.colour, u.inverse_length)
        moving = weights = None
        if self.n_iter and not (mixture.is_aimed or listener.truncate):
            weights = estimate.verdict.weights(estimate.power, u.lengths)
            moving = moving_blocks(mixture, estimate.verdict, *weights[1:]) & ~alone[:, 0, 0]
        if moving is not None and maybe(moving):
            listener.gains = levelling(estimate.power, u.lengths, moving)
            estimate, weights = listener.hear(y, None, u, v), None
        for left in reversed(range(self.n_iter - (solved and self.n_iter > 1))):
            past, noise, target = weights or estimate.verdict.weights(estimate.power, u.lengths)
            weights = None  # Those from the look for movement serve only the first iteration.
            first, later, loading = estimate.verdict.loadings().unbind(1)
            if mixture.absence is not None:
                absence = by_frame(mixture.absence[:, :, :1])
                noise, target = noise * absence, target * inverse(absence)
            prediction, z = _dereverberated(listener, past, first, later, alone, is_last=not left)

            V = z.covariances(torch.stack([noise, target], 2).transpose(1, 3))
            v, load = v.detach() if listener.truncate else v, loading[..., None, None] * hiss
            V = loaded(V, listener.inverse_power, load)
            w, a = distortionless(v := least_eigenvector(v, V), V, image)
            if left and not listener.truncate and maybe(crowded):
                # Of talkers who are equally loud, the prior may favour another in each band.
                # Independence ties the bands to one of them.
                own = replace(mixture, starts=a.to(D.dtype) @ D)
                blind = unit(mixture.white(cast(Tensor, BLIND.filters(own))).to(u.dtype))
                w = torch.where(crowded, blind * reference_gains(blind, blind, image), w)
                a = torch.where(crowded, blind, a)
            w = torch.where(alone, row, w)
            if moving is None or listener.gains is None:
                estimate, each = listener.hear(by_frame(z.project(w).spectra()), x, z, a), None
            else:
                blocks = InBlocks(z)
                own_target = blocks.covariances(by_bin(target))
                each, along = _followed(moving, own_target, listener, V, v, w, a)
                estimate = listener.hear(by_frame(blocks.output(each)), x, blocks, along)
            yield Round(estimate, w, a, prediction, moving, each)

    def _clarity(self, sample_rate: float | None) -> Clarity:
        return partial(self.prior.clarity, sample_rate=sample_rate)

    def _fit(
        self,
        mixture: Mixture,
        scaling: nn.Module | None,
        after: Choice,
        settings: tuple,
        keep: bool,
    ) -> Fit:
        if keep:
            raise ValueError("SpeechExtractor keeps no history; FIVE does")
        start, dtype = None, mixture.frames.dtype
        if mixture.is_aimed and mixture.frames.channels > 1:  # A blind filter makes them loudest.
            blind = cast(Tensor, (BY_MASK if _is_masked(mixture) else BLIND).filters(mixture))
            mixture.choose_references(blind)
            start = mixture.white(blind).to(dtype)
        listener = Listener(self.prior, mixture)
        rounds = self.rounds(listener, start)
        last = next(rounds)
        first, count = last.estimate.verdict, 0
        for found in rounds:
            last, count = found, count + 1
        if not mixture.is_aimed:
            learning = self.training and tracked(*self.prior.parameters())
            mixture.status = mixture.status | listener.flags(first, last.estimate, learning)

        is_done, y = after is True and scaling is None, last.estimate.output
        Y = by_bin(last.estimate.finished(listener.reference, self.least_gain) if is_done else y)
        if worth_doing(copied := COPIED.is_set(mixture.status).view(-1, 1, 1, 1)):
            Y = torch.where(copied, by_bin(listener.reference), Y)
        W = _filters(last, listener, scaling)
        mixing = _mixing(last.direction, mixture.colour, mixture.image)
        Y = Y * listener.scale if scaling is None else mixture.apply(W)
        fit = self._as_fit(mixture, Y, W, mixing, torch.full_like(mixture.status, count))
        postfilter = (
            None if is_done else chosen(after, SpeechPostFilter(self.prior, self.least_gain))
        )
        return postfiltered(fit, mixture, postfilter)


def prediction_taps(mics: int) -> int:
    return min(round(WEIGHTS / mics), MOST_TAPS)


@fused(first="freq", later="freq")
def ridges(first: Tensor, later: Tensor, taps: int) -> Tensor:
    """For each tap of the prediction, in frames, from the prior's factors (batch, freq)."""
    lag, first, later = indices(first, taps) + 1, first[..., None], later[..., None]
    return torch.where(lag > 1, lag * (RIDGE_PER_LAG * later), FIRST_RIDGE * first)


@fused(whiten="freq mic mic", colour="freq mic mic", inverse_length="1 1 1")
def _hiss(whiten: Tensor, colour: Tensor, inverse_length: Tensor) -> Tensor:
    """The loading, packed: hiss in proportion to each channel's own power, on the white data."""
    hiss = (whiten * norm2(colour).mT @ whiten.mH).to(inverse_length.dtype)
    return pack_hermitian(hiss) * (LOADING * inverse_length.real)


def _is_masked(mixture: Mixture) -> bool:
    return isinstance(mixture.whole_cue[0], Mask)


def _dereverberated(
    listener: Listener, weight: Tensor, first: Tensor, later: Tensor, skip: Tensor, is_last: bool
) -> tuple[Tensor, Frames]:
    """[I, −G] and z, given the prior's factors on the ridge of the first tap and of later ones."""
    u = listener.mixture.frames
    # Earlier iterations only serve the prior, for which half of the taps will do.
    taps = prediction_taps(u.channels) // (1 if is_last else 2)
    lags = range(1, 1 + max(taps, 1 + is_last))
    given = first, later, weight, listener.energy, u.lengths, listener.mics
    G = u.regress(by_bin(weight), _ridge(*given, len(lags), u.channels).flatten(2), lags)[0]
    prediction = _subtracting(G, skip)
    return prediction, u.project_past(prediction, [0, *lags])


@fused(first="freq", later="freq", weight="frame freq", energy="frame freq", lengths="", mics="")
def _ridge(
    first: Tensor,
    later: Tensor,
    weight: Tensor,
    energy: Tensor,
    lengths: Tensor,
    mics: Tensor,
    taps: int,
    channels: int,
) -> Tensor:
    """On the scale of the weighted power of a channel, (batch, freq, tap, channel)."""
    power = (weight * energy).sum(1) / (lengths * mics).clamp_min(1)[:, None]
    return (ridges(first, later, taps) * power[..., None])[..., None] * power.new_ones(channels)


@fused(G="freq mic column", skip="1 1 1")
def _subtracting(G: Tensor, skip: Tensor) -> Tensor:
    eye = identity_like(G.mT) * torch.ones_like(G[..., 0, None])
    return torch.cat([eye, torch.where(skip, 0, -G)], 3)


def _followed(
    moving: Tensor, target: Tensor, listener: Listener, V: Tensor, *usual: Tensor
) -> tuple[Tensor, Tensor]:
    """wᴴ and aᴴ for each block: the `usual` ones, unless it is `moving` and has its own `target`.

    The noise's covariance stays that of the whole recording.
    """
    noise, gain, image, v, w, a = (
        part[:, None].expand(-1, moving.shape[1], *part.shape[1:]).flatten(0, 1)
        for part in (V[:, :, :1], listener.inverse_power, listener.image, *usual)
    )
    V, moving = torch.cat([noise, gain[..., None] * target], 2), moving.reshape(-1, 1, 1, 1)
    own_w, own_a = distortionless(least_eigenvector(v, V), V, image)
    return torch.where(moving, own_w, w), torch.where(moving, own_a, a)


@fused(V="freq 2 mic mic", scale="freq 1 1", hiss="freq mic mic")
def loaded(V: Tensor, scale: Tensor | float, hiss: Tensor) -> Tensor:
    """The packed covariances of noise and target, with hiss added to the first."""
    noise, target = scale * V[:, :, 0], scale * V[:, :, 1]
    return torch.cat([(noise + mean_diagonal(noise) * hiss)[:, :, None], target[:, :, None]], 2)


@fused(v="freq 1 mic", V="freq 2 mic mic", image="freq 1 mic")
def distortionless(v: Tensor, V: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
    """wᴴ and aᴴ, from w as a unit row."""
    a = v @ unfold(V[:, :, 1])
    return v * (dot(image, a) / (dot(a, v).real + TINY)), a * (norm2(a) + TINY**2).rsqrt()


def _filters(found: Round, listener: Listener, scaling: nn.Module | None) -> Filters:
    """On the microphones. Without a cue they come in blocks, which are alike if nothing moved."""
    mixture, dtype, mics = listener.mixture, found.row.dtype, found.row.shape[3]

    def on_microphones(rows: Tensor, block: int | None) -> Filters:
        """From rows (batch, freq, block or 1, mic)."""
        rows = rows if found.prediction is None else rows @ found.prediction
        taps = rows.unflatten(3, (-1, mics)).flatten(2, 3)
        weights = _unwhitened(taps, mixture.whiten, mixture.level, listener.scale).contiguous()
        weights, lags = weights.view_as(rows), range(rows.shape[3] // mics)
        W = Filters(weights.transpose(1, 2)[:, :, :, None] if block else weights, lags, block)
        W = replace(W, weights=or_reference(W, mixture).weights.to(dtype))
        return W if scaling is None else call(scaling, W, mixture)

    usual = on_microphones(found.row, None)
    if found.moving is None or not isinstance(usual, Filters) or usual.block:
        return usual
    weights = usual.weights[:, None].expand(-1, found.moving.shape[1], -1, -1, -1)
    if found.by_block is not None:
        rows = found.by_block[:, :, 0].unflatten(0, found.moving.shape).transpose(1, 2)
        has_moved = found.moving.any(1).view(-1, 1, 1, 1, 1)
        weights = torch.where(has_moved, on_microphones(rows, BLOCK).weights, weights)
    return Filters(weights, usual.lags, BLOCK)


@fused(rows="freq row mic", whiten="freq mic mic", level="freq 1 1", scale="1 1 1")
def _unwhitened(rows: Tensor, whiten: Tensor, level: Tensor, scale: Tensor) -> Tensor:
    return (rows.to(whiten.dtype) @ whiten * (level * scale)).to(rows.dtype)


@fused(direction="freq 1 mic", colour="freq mic mic", image="freq 1 mic")
def _mixing(direction: Tensor, colour: Tensor, image: Tensor) -> Tensor:
    """The mixing vector of the whole recording, with a one at the reference."""
    a = direction.to(colour.dtype)
    entry = dot(image, a)
    return (colour @ a.mH * (entry.conj() * inverse(abs2(entry)))).to(direction.dtype)
