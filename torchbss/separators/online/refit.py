"""What `OnlineSpeechExtractor` does after each block of frames: add it to the sums, and solve.

`begin`, `predict` and `finish` run on successive frames, so that no hop has to wait for all three.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...linalg import TINY, diagonal, identity_like, inverse, pack_hermitian
from ...ops import Frames, lay_out, recursive
from ..speech import ridges
from . import beam, focus
from .beam import Beam, White
from .focus import Aim, Focus, Lately
from .weighing import BLOCK, RECENT, Block, Spectra, Weights, evened, weigh

MEMORY = 32.0  # blocks, of the prediction and the noise
TALKER_MEMORY = 6.0  # blocks of the talker's speech
# By the prediction, the noise and the talker, for a block of speech from another place.
FORGOTTEN = 0.6, 0.6, 0.95
# At full `focus.unrest`, a filter is out of date as soon as it is solved, and so must be mild.
HASTE = 2.0  # The talker's past fades so much faster again.
CAUTION = 30.0  # the factor on the loading
RESTRAINT = 0.6  # the share of the post-filter that is given up
LEAST_GATE = 0.03  # A rival's frames are noise, with up to one over this times the weight.
RIVAL = 3.0  # the weight of the speech before a wake word, relative to that of the noise
STEERED = 200.0  # frames of speech that a cue's direction counts for


class Prediction(NamedTuple):
    """The sums for dereverberation."""

    stacked: Tensor  # see `ops.recursive`
    heard: Tensor  # (batch, freq, 2, mic, mic): the input's covariance, plain and weighted; packed
    frames: Tensor  # (batch,) how many they hold


class Sums(NamedTuple):
    levels: Spectra
    prediction: Prediction
    noise: Tensor  # (batch, freq, mic, mic), packed, after the prediction
    frames: Tensor  # (batch,) how many that holds
    talker: Tensor  # like `noise`
    evidence: Tensor  # (batch, freq): the frames of speech in that


class Knowledge(NamedTuple):
    """All that changes from block to block."""

    sums: Sums
    focus: Focus
    lately: Lately
    beam: Beam


class Work(NamedTuple):
    """A block on its way into the sums. `Block` describes the first three."""

    X: Tensor  # times `weights.scale`
    reference: Tensor
    mics: Tensor
    weights: Weights
    ridge: Tensor  # of the prediction on white data, in frames; (batch, freq, tap)
    loading: Tensor
    solved: tuple[Tensor, White] | None = None  # the prediction [I, −G], and the whitening


def fresh(X: Tensor) -> Knowledge:
    batch, bins, mics, _ = X.shape

    def zeros(*shape: int) -> Tensor:
        return X.real.new_zeros(batch, *shape)

    stacked = zeros(*recursive.sums_shape(bins, mics, beam.taps_for(mics)))
    prediction = Prediction(stacked, zeros(bins, 2, mics, mics), zeros())
    spatial = zeros(bins, mics, mics), zeros(), zeros(bins, mics, mics), zeros(bins)
    sums = Sums(Spectra(zeros(RECENT, 5, bins), zeros(1, bins)), prediction, *spatial)
    return Knowledge(sums, *focus.fresh(X.real, bins, mics), beam.fresh(X))


def begin(block: Block, known: Knowledge) -> tuple[Work, Knowledge]:
    found, levels = weigh(block, known.sums.levels, known.focus)
    first, later, loading = block.verdict.loadings().unbind(1)
    X, ridge = block.X * found.scale[..., None], ridges(first, later, block.X.shape[3] - BLOCK)
    work = Work(X, block.reference, block.mics, found, ridge, loading)
    return work, known._replace(sums=known.sums._replace(levels=levels))


def predict(work: Work, known: Knowledge) -> tuple[Work, Knowledge]:
    (frames, size), found, old = _frames(work.X), work.weights, known.sums.prediction
    keep = (1 - found.pace / MEMORY) * (1 - FORGOTTEN[0] * known.focus.moved)
    plain = (1 / (1 + found.energy.mean((1, 2), keepdim=True))).expand_as(found.energy)
    weights = _laid_out(size, plain, evened(found.past, found.energy))
    weights = weights * found.pace.view(-1, 1, 1, 1)
    heard = _added(old.heard, keep, size * frames.covariances(weights))
    count = _added(old.frames, keep, BLOCK * found.pace)
    means = heard * inverse(count).view(-1, 1, 1, 1, 1)
    white = beam.whitening(means[:, :, 0])
    C, power = white.covariance, beam.mean_white_power(white.whiten, means[:, :, 1])[..., 0]
    G, stacked = recursive.regress(
        frames, weights[:, :, 1:], old.stacked, keep, work.ridge * power, C
    )
    P = torch.cat([identity_like(C).expand_as(C), -G], 3)
    sums = known.sums._replace(prediction=Prediction(stacked, heard, count))
    return work._replace(solved=(P, white)), known._replace(sums=sums)


def finish(work: Work, known: Knowledge, aim: Aim) -> Knowledge:
    assert work.solved is not None
    (sums, seen, lately, old), (frames, size), (P, white) = known, _frames(work.X), work.solved
    found, kept = work.weights, 1 - work.weights.sounding / MEMORY
    z = frames.project_past(P, range(1 + size - BLOCK))
    said = focus.recent(aim.activity, lately.blocks + 1, 1)[:, 0]
    gate, ours, seen = focus.attend(
        seen, *_fits(z, old, found, work.mics), found.speaks, found.sure, said
    )
    gate = gate[..., None]
    noise = evened(found.noise / (gate + LEAST_GATE), found.energy) * (1 - said.view(-1, 1, 1))
    new = size * z.covariances(_laid_out(size, noise, found.target * gate, found.target))
    keep = kept * (1 - FORGOTTEN[1] * seen.moved)
    noise = _added(sums.noise, keep, new[:, :, 0])
    count = _added(sums.frames, keep, BLOCK * found.sounding)
    unrest = focus.unrest(seen)
    keep = (1 - ours * (1 + HASTE * unrest) / TALKER_MEMORY) * (1 - FORGOTTEN[2] * seen.moved)
    talker = _added(sums.talker, keep, new[:, :, 1])
    evidence = _added(sums.evidence, keep, (found.amount * gate).sum(1))

    # Those who spoke before a wake word become noise. If the talker is one, the solve is the same.
    waking, lately = focus.wake(lately, aim.activity, new[:, :, 2], found.amount.sum(1))
    ratio = _trace(noise) / (_trace(waking.before) + _trace(lately.word) + TINY)
    noise = _added(RIVAL * ratio * waking.before, waking.begins, noise)
    talker = talker * (1 - waking.begins).view(-1, 1, 1, 1)
    evidence = evidence.lerp(waking.evidence, waking.begins[:, None])
    seen = focus.locked_on(seen, waking.begins)

    steering = aim.steering[..., None]
    steered = STEERED * _trace(white.covariance) * pack_hermitian(steering @ steering.mH)
    V = torch.stack([noise, _added(lately.word, seen.locked, talker + steered)], 2)
    trusted = evidence * ((1 - seen.doubt) * (work.mics > 1))[:, None]
    loading = work.loading * (inverse(count) * CAUTION**unrest)[:, None]
    restraint = 1 - (1 - found.clean) * (1 - RESTRAINT * unrest)
    solved = beam.solve(white, V, P, work.reference, loading, trusted, found.clean, restraint)
    sums = sums._replace(noise=noise, frames=count, talker=talker, evidence=evidence)
    return Knowledge(sums, seen, lately, solved)


def _frames(X: Tensor) -> tuple[Frames, int]:
    return lay_out(X, torch.full((len(X),), X.shape[3], device=X.device)), X.shape[3]


def _fits(z: Frames, old: Beam, found: Weights, mics: Tensor) -> tuple[Tensor, Tensor]:
    """As `focus.attend` takes them."""
    u = z.project(old.whiten)
    along, total = (v[:, :, 0, -BLOCK:].mT for v in (u.power(old.direction, False), u.energy()))
    chance, weight = 1 / mics.clamp_min(2)[:, None], found.heard * total.sign().detach()
    fit, weight = (weight * along / (total + TINY)).sum(2), weight.sum(2)
    return (fit - chance * weight) / (1 - chance), weight


def _laid_out(size: int, *weights: Tensor) -> Tensor:
    """For `Frames` of which the block is the end."""
    return pad(torch.stack(weights, 2), (0, 0, 0, 0, size - BLOCK, 0)).transpose(1, 3)


def _added(old: Tensor, keep: Tensor, new: Tensor) -> Tensor:
    return new.addcmul(old, keep.view(-1, *[1] * (old.ndim - 1)))


def _trace(matrices: Tensor) -> Tensor:
    return diagonal(matrices).sum(2)[..., None, None]
