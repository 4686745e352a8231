"""Reading a recording on one clock."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._util.fft import irfft
from .. import fourier
from ..prediction import LEAD, predicted
from ..stft import frame_length
from .devices import Clocks

Read = Callable[[int, int], Tensor]  # from a start and a stop to those samples, (mic, sample)

FRAME = 0.032  # seconds. At 200 ppm, a delay changes by a tenth of a sample within it.


def on_one_clock(read: Read, samples: int, rate: float, clocks: Clocks) -> Read:
    """Reads the same recording, resampled. It is differentiable in the samples.

    What a device missed at the start or the end is predicted from the channels that kept their
    clock, so that one filter serves the whole. Unaligned channels become silent.
    """
    timing = [*zip(clocks.offset.tolist(), clocks.drift.tolist(), strict=True)]
    kept = (~clocks.moved & ~clocks.unaligned).nonzero()[:, 0].tolist()
    size, lead = frame_length(FRAME, rate), round(LEAD * rate)
    reach = math.ceil(max(abs(o) * rate + abs(d) * samples for o, d in timing)) + 2 * size

    def aligned(start: int, stop: int) -> Tensor:
        low = 0 if start < reach else start
        high = samples if stop > samples - reach else stop
        if low == 0 or high == samples:  # There may be a gap.
            low, high = max(min(low, high - lead), 0), min(max(high, low + lead), samples)
        begin, end = low - reach, high + reach
        given = pad(read(max(begin, 0), min(end, samples)), (max(-begin, 0), max(end - samples, 0)))
        wave = given[:, reach:-reach] * ~clocks.unaligned.to(given.device)[:, None]
        for offset, drift in {*timing} - {(0.0, 0.0)}:
            own = [k for k, clock in enumerate(timing) if clock == (offset, drift)]
            origin = offset * rate + (1 + drift) * low
            moved = _resampled(given[own], origin - begin, drift, high - low, size)
            first, last = (int((edge - origin) / (1 + drift)) for edge in (0, samples))
            wave[own] = _filled(moved, wave[kept], first, last, lead, rate)
        return wave[:, start - low : stop - low]

    return aligned if clocks.moved.any() or clocks.unaligned.any() else read


def _resampled(wave: Tensor, origin: float, drift: float, samples: int, size: int) -> Tensor:
    """wave(origin + (1 + drift) n), by overlapping frames that each have a delay of their own."""
    hop = size // 2
    centres = origin + (1 + drift) * hop * torch.arange(samples // hop + 2, dtype=torch.double)
    whole = centres.round()
    frames = wave.unfold(1, size, 1)[:, whole.long().to(wave.device) - hop]
    window = torch.hann_window(size, dtype=wave.dtype, device=wave.device).sqrt()
    angles = ((centres - whole)[:, None] * torch.linspace(0, math.pi, hop + 1)).to(wave)
    shifted = torch.fft.rfft(frames * window) * torch.complex(angles.cos(), angles.sin())
    return fourier.overlap_add(irfft(shifted)[None], window, hop)[0, :, hop : hop + samples]


def _filled(wave: Tensor, others: Tensor, first: int, last: int, lead: int, rate: float) -> Tensor:
    """With what lies before `first` and after `last` predicted from the others."""
    first, last = max(first, 0), min(last, wave.shape[1])
    parts = [wave[:, first:last]]
    if last <= first:
        return wave
    if first > 0:
        known = slice(first, min(first + lead, last))
        parts.insert(0, predicted(wave[:, known], others[:, known], others[:, :first], rate))
    if last < wave.shape[1]:
        known = slice(max(last - lead, first), last)
        parts.append(predicted(wave[:, known], others[:, known], others[:, last:], rate))
    return torch.cat(parts, 1)
