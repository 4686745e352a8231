"""A long recording as overlapping blocks, joined so that each output stays with its talker."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from ..cues import Activity, Cue
from ..data.utterance import Reader
from ..linalg import abs2, inverse_root
from ..objectives import best_pairs
from ..separators import Fit, Status
from ..stft import STFT

OVERLAP = 2  # seconds
EXCERPT = 2  # seconds
TAPER = 0.02  # seconds at the ends of an excerpt, which would otherwise click
TELLING = 0.05  # Activity says whom to follow in a block if it is on, and off, for this share.
VOTERS = 16  # the earlier blocks whose filters tell which output is whose


def fits(
    fit: Callable[[Tensor, Cue | None], Fit], reader: Reader, size: int, cue: Cue | None
) -> Iterator[Fit]:
    """fit(wave, cue) on blocks of at most `size` samples. The outputs follow each other."""
    overlap, total = OVERLAP * reader.rate, reader.samples
    count = math.ceil((total - overlap) / (size - overlap))
    edges = [(total - overlap) * k // count for k in range(count + 1)]
    rise = torch.sin(math.pi / 2 * (torch.arange(overlap) + 0.5) / overlap) ** 2
    survey, anchor = _survey(fit, reader, size, cue)
    filters, tail = deque([survey], VOTERS), None
    for start, stop in pairwise(edges):
        own = _activity(cue, reader, torch.arange(start, stop + overlap))
        is_telling = own is not None and TELLING < own.values.mean() < 1 - TELLING
        found = fit(reader.read(start, stop + overlap), own if is_telling else anchor)
        order = _order(found, filters, tail, fixed=int(anchor is not None))
        filters.append(found.demix[0, :, order])
        y = found.output[0, order]
        if tail is not None:
            y[:, :overlap] = tail.lerp(y[:, :overlap], rise)
        tail = y[:, -overlap:].clone()
        yield found._replace(output=y[None] if stop == edges[-1] else y[None, :, :-overlap])


def _survey(
    fit: Callable[[Tensor, Cue | None], Fit], reader: Reader, size: int, cue: Cue | None
) -> tuple[Tensor, Cue | None]:
    """Filters for excerpts from all over the recording, and a cue that holds its first talker."""
    length = EXCERPT * reader.rate
    starts = torch.linspace(0, reader.samples - length, size // length, dtype=torch.double).long()
    ramp = (torch.arange(length) / (TAPER * reader.rate)).clamp_max(1)
    excerpts = (reader.read(start, start + length) for start in starts.tolist())
    wave = torch.cat([(x - x.mean(1, keepdim=True)) * ramp * ramp.flip(0) for x in excerpts], 1)
    activity = _activity(cue, reader, (starts[:, None] + torch.arange(length)).flatten())
    found = fit(wave, activity or cue)
    if activity is None and (cue is not None or found.output.shape[1] > 1):
        return found.demix[0], cue
    if (Status.SILENT | Status.NONFINITE).is_set(found.status):
        return found.demix[0], None
    return found.demix[0], found.mixing[0, :, :, 0]


def _order(found: Fit, filters: Iterable[Tensor], tail: Tensor | None, fixed: int) -> list[int]:
    """Which of a block's outputs goes where. A cue has settled the first `fixed`.

    An output belongs with the earlier filters that pass its talker, which outlast any pause, and
    with the `tail` of the last block that it repeats, which follows a talker who moves.
    """
    y = found.output[0]
    if len(y) <= fixed + 1:
        return [*range(len(y))]
    passed = _shares(abs2(torch.stack([*filters]) @ found.mixing), 2).mean(0)
    # Faint bins count for less: a fit may have two talkers the wrong way round up there.
    n_fft, power = 2 * len(passed) - 2, y.square().mean(1)
    spectra = torch.stack(
        [abs2(STFT(n_fft, n_fft // 2)(x[None, None])).sum(3).flatten() for x in y], 1
    )
    scores = (passed * _shares(spectra.sqrt(), 0)[:, None]).sum(0) * _shares(power, 0)
    if tail is not None:
        shared = tail @ y[:, : tail.shape[1]].T / tail.shape[1]
        scores += shared * inverse_root(tail.square().mean(1).sum() + power.sum()) ** 2
    return [*range(fixed), *(fixed + k for k in best_pairs(scores[fixed:, fixed:])[1])]


def _shares(values: Tensor, axis: int) -> Tensor:
    return values * inverse_root(values.sum(axis, keepdim=True)) ** 2


def _activity(cue: Cue | None, reader: Reader, times: Tensor) -> Activity | None:
    """At these samples, if the cue is such."""
    return cue.at(times, reader.rate) if isinstance(cue, Activity) and cue.rate else None
