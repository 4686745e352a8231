"""How the clock of one set of channels runs against that of another.

All measures rest on the phases of cross-spectra, Γ(t, f) = sgn(x₂ x₁*). Sounds from fixed places
give a Γ that does not change with time. If the second clock is fast by a ratio ε, Γ turns by
exp(−2πi f ε t), so the ε that makes Σ_f |Σₜ Γ|² largest undoes it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._util.axes import indices, positions
from ..._util.constants import kept
from ..._util.fft import irfft
from ...linalg import TINY, abs2, dot, unit
from ...ops import fused
from ..stft import STFT, frame_length, windows

MOST_OFFSET, MOST_DRIFT = 5.5, 250e-6  # seconds, and a ratio
BAND = 300.0, 4000.0  # Hz. Below it, phases hardly tell of time.
SHORT, LONG = 0.032, 0.128  # seconds in a frame: for quick looks, and for a measurement
LEAST_OVERLAP = 1.0  # seconds that two devices must both have heard

# In standard deviations of what chance gives.
STEADY, TURNING, COHERENT = 5.0, 4.0, 8.0
TURN = 0.15  # radians between the halves of a recording, from which drift does harm
AGREEMENT, SMOOTH = 0.7, 0.35  # shares of the most that the halves could have in common
NEAR = 0.3  # of what either channel has in common with its closest fellow
APART = 3, 6  # bins between which a short path turns little
PARTS = 8  # of a recording, whose phases are compared
DIRECT = 0.002  # seconds around the strongest path; the rest are the room's echoes
# A real drift turns the echoes too, and a talker's movement does not.
RESTORED = 0.03  # the share of Γ's power that undoing it must make steady in the echoes


class Comparison(NamedTuple):
    """What the first channels hear at time t, the second have at offset + (1 + drift) t."""

    offset: float
    drift: float
    coherence: float  # in standard deviations of chance
    drifts: bool  # Otherwise `drift` may be only a talker's movement.


def in_step(wave: Tensor, lengths: Tensor, rate: float, frames: int) -> Tensor:
    """Which pairs of channels plainly share a clock, (batch, mic, mic). With NaN, all do.

    It is a quick look: Γ, summed over so many frames from each half of an item, must agree.
    """
    size, items = frame_length(SHORT, rate), _column(len(wave), wave.device)
    chosen = wave.unfold(2, size, 1).transpose(1, 2)[items, _starts(lengths, size, 2 * frames)]
    window, _ = windows(STFT(size, size // 2), wave.dtype, wave.device)
    spectra = torch.fft.rfft(chosen * window)[..., _band(size, rate)]
    return _agreeing(spectra.unflatten(1, (2, frames)))


@kept
def _column(size: int, device: torch.device) -> Tensor:
    return torch.arange(size, device=device)[:, None]


@fused(lengths="")
def _starts(lengths: Tensor, size: int, count: int) -> Tensor:
    return (lengths[:, None] - size).clamp_min(0) * indices(lengths, count) // (count - 1)


@fused(X="2 step mic freq")
def _agreeing(X: Tensor) -> Tensor:
    """For some frames from each half."""
    frames, bins = X.shape[2], X.shape[4]
    phases = (X * (abs2(X) + torch.finfo(X.dtype).tiny).rsqrt()).transpose(2, 4)
    sums = (phases @ phases.mH).transpose(2, 4).transpose(2, 3)
    early, late = sums[:, 0], sums[:, 1]
    change, slope = late * early.conj(), positions(early, 3) * (3**0.5 / (bins - 1))
    steady, turning = change.real.sum(-1), (change.imag * slope).sum(-1).abs()
    # Late echoes are steady too, but only a short path keeps its phase from bin to bin.
    each = (dot(late.narrow(3, n, bins - n), early.narrow(3, 0, bins - n)) for n in APART)
    direct = torch.minimum(*(product[..., 0].abs() for product in each))
    most, chance = (abs2(early) + abs2(late)).sum(-1) / 2 - frames * bins, frames * bins**0.5
    weak = (steady < (AGREEMENT * most).clamp_min(STEADY * chance)) | (direct < SMOOTH * most)
    best = (most.tril(-1) + most.triu(1)).amax(2, keepdim=True)
    weak = weak | (most < NEAR * torch.maximum(best, best.mT))
    return ~(weak | (turning > (TURN * steady).clamp_min(TURNING * chance)))


def onsets(wave: Tensor, rate: float) -> Tensor:
    """The rise of log power from frame to frame, (freq, frame), for channels (mic, sample)."""
    size = frame_length(SHORT, rate)
    power = abs2(STFT(size, size // 2)(wave[None])[0, _band(size, rate)]).sum(1)
    levels = (power + 1e-3 * power.mean(1, keepdim=True) + TINY**2).log()
    rise = levels[:, 2:] - levels[:, :-2]
    return unit(rise - rise.mean(0) / 2)  # Unrelated onsets often coincide in all bins at once.


def rough_offset(first: Tensor, second: Tensor, rate: float) -> int:
    """In samples, from two sets of `onsets`, which drift hardly smears."""
    hop, frames = frame_length(SHORT, rate) // 2, first.shape[1]
    reach = max(int(min(MOST_OFFSET * rate / hop, frames - LEAST_OVERLAP * rate / hop)), 0)
    size = _fft_size(frames + reach)
    cross = (torch.fft.rfft(second, size) * torch.fft.rfft(first, size).conj()).sum(0)
    lags = torch.arange(-reach, reach + 1)
    return hop * int(lags[(irfft(cross, size)[lags] / (frames - lags.abs()).sqrt()).argmax()])


def compare(first: Tensor, second: Tensor, shift: int, rate: float) -> Comparison:
    """Of as many channels each, (mic, sample), when the second is about `shift` samples late."""
    size, start, samples = frame_length(LONG, rate), max(-shift, 0), first.shape[1] - abs(shift)
    stft, band = STFT(size, size // 2), _band(size, rate)
    X, Y = (
        stft(wave[None, :, begin : begin + samples])[0, band].permute(1, 0, 2)
        for wave, begin in ((first, start), (second, start + shift))
    )
    cross = _phases(Y * X.conj())  # (pair, freq, frame)
    hertz, step = torch.arange(band.start, band.stop) * (rate / size), stft.hop / rate
    times = (torch.arange(cross.shape[2]) - (cross.shape[2] - 1) / 2) * step
    drift = _drift(cross, hertz, times)
    undone, still = (_in_parts(cross * _turned(hertz, times * ratio)) for ratio in (drift, 0))

    taper = torch.hann_window(len(hertz) + 2, False)[1:-1] ** 0.5
    paths, as_given = (torch.fft.ifft(part * taper, 2 * len(hertz)) for part in (undone, still))
    delays = torch.fft.fftfreq(paths.shape[2], rate / size)
    delay = float(delays[abs2(paths.sum(0)).sum(0).argmax()])
    echoes = (delays - delay).abs() > DIRECT
    restored = _steady(paths[..., echoes]) - _steady(as_given[..., echoes])
    drifts = restored > RESTORED * (PARTS - 1) * float(abs2(paths).sum())
    chance = (2 * PARTS * (PARTS - 1) * undone[0].numel()) ** 0.5
    middle = start / rate + (len(times) - 1) * step / 2
    offset = shift / rate + delay - drift * middle
    return Comparison(offset, drift, _steady(_phases(undone)) / chance, drifts)


def _drift(cross: Tensor, hertz: Tensor, times: Tensor) -> float:
    """In each bin, a drift is a frequency along time. An FFT tries them all at once."""
    group = 4 if len(times) > 64 else 1  # frames over which no drift turns far
    sums = pad(cross, (0, -len(times) % group)).unflatten(2, (-1, group)).sum(3)
    step = group * float(times[1] - times[0])
    times, size = step * torch.arange(sums.shape[2]), _fft_size(3 * sums.shape[2])
    spacing = 1 / (size * step * float(hertz[-1]))
    reach = math.ceil(MOST_DRIFT / spacing)
    tried = spacing * torch.arange(-reach, reach + 1)
    rows = (hertz[:, None] * tried * (-size * step)).round().long() % size
    best = float(tried[abs2(torch.fft.fft(sums, size)).sum(0).gather(1, rows).sum(0).argmax()])
    for width in (2 * spacing, spacing / 2):  # A parabola through three values gives the peak.
        low, mid, high = (
            float(abs2((sums * _turned(hertz, times * (best + k * width))).sum(2)).sum())
            for k in (-1, 0, 1)
        )
        bend = 2 * mid - low - high
        best += width * min(max((high - low) / (2 * bend), -1), 1) if bend > 0 else 0
    return best


def _phases(z: Tensor) -> Tensor:
    """z / |z| in fresh memory, several times faster than `sgn`."""
    parts = torch.view_as_real(z.contiguous())
    power = torch.addcmul(parts[..., 0].square(), parts[..., 1], parts[..., 1])
    return torch.view_as_complex(parts * (power + torch.finfo(power.dtype).tiny).rsqrt()[..., None])


def _turned(hertz: Tensor, delays: Tensor) -> Tensor:
    """What undoes a delay in each frame, (freq, frame)."""
    angles = (2 * math.pi * hertz)[:, None] * delays
    return torch.complex(angles.cos(), angles.sin())


def _in_parts(cross: Tensor) -> Tensor:
    return torch.stack([part.sum(2) for part in cross.tensor_split(PARTS, 2)])


def _steady(parts: Tensor) -> float:
    """The sum of the products of different parts, which chance leaves at zero."""
    return float(abs2(parts.sum(0)).sum() - abs2(parts).sum())


def _fft_size(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _band(size: int, rate: float) -> slice:
    return slice(math.ceil(BAND[0] * size / rate), int(min(BAND[1] / rate, 0.45) * size))
