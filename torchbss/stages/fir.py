"""Filters that were found on long frames, applied to a waveform with little delay.

Between an STFT and its inverse, a filter W(f) acts as the impulse response irfft(W) times the
correlation of the two windows. That reaches a frame into the future. Here the part beyond `delay`
samples is cut off, and the rest is convolved with the input. A frame's filter takes over, by a
short fade, from the first output that may depend on that frame.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fft import rfft
from torch.nn.functional import pad

from .._util.branches import worth_doing
from .._util.constants import kept
from .._util.fft import irfft
from ..ops.direct import launch, may_launch
from .stft import STFT, windows

FADE = 0.5  # of a hop
TAPER = 0.5  # of the delay, over which the earliest taps rise from zero
DIRECT = 1 << 15  # taps of all filters, up to which the CPU's kernel beats the transforms
ROOM = 8  # samples that it may read past the input
STRIDE = 32  # outputs in each row of the direct convolution's matrix product


class FIRState(NamedTuple):
    delay: int
    history: Tensor  # the latest input, up to the end of a hop; (batch, mic, sample)
    taps: Tensor  # the last two filters, (batch, 2, source, mic, tap); zeros before there are any


@dataclass(frozen=True)
class FIR:
    """For filters over `lags` frames. Output n is made when input n + `delay` comes."""

    stft: STFT
    delay: int
    lags: int

    @property
    def length(self) -> int:
        return self.delay + self.stft.n_fft + (self.lags - 1) * self.stft.hop

    @property
    def size(self) -> int:
        """Of the transforms: a small multiple of a power of two."""
        least = self.length + self.stft.hop
        grain = 1 << max(least.bit_length() - 3, 1)
        return -(-least // grain) * grain

    @property
    def lead(self) -> float:
        """In hops, from the middle of a frame to that of the output which its filter makes."""
        return lead_of(self.stft, self.delay)

    def fresh(self, like: Tensor, sources: int) -> FIRState:
        batch, mics = like.shape[:2]
        history = like.new_zeros(batch, mics, self.size - self.stft.hop)
        return FIRState(self.delay, history, like.new_zeros(batch, 2, sources, mics, self.length))

    def __call__(
        self, state: FIRState, signal: Tensor, done: int, W: Tensor | None, initial: Tensor
    ) -> tuple[Tensor, FIRState]:
        """The output for a `signal` that follows the history, but for its first `done` samples.

        Args:
            W: For each whole hop of the signal, (batch, frame, source, lag, mic, freq).
            initial: What mixes the microphones before the first filter, (source, mic).
        """
        hop, samples, whole = self.stft.hop, signal.shape[2], signal.shape[2] // self.stft.hop
        wave = torch.cat([state.history, signal, signal.new_zeros(*signal.shape[:2], ROOM)], 2)
        history = wave.narrow(2, whole * hop, state.history.shape[2])
        W = W if whole else None
        given = (wave, state.taps) if W is None else (wave, state.taps, W)
        if state.taps[0, 0].numel() <= DIRECT and may_launch(*given):
            y, taps = self._directly(state, wave, done, W, initial)
            return y, FIRState(self.delay, history.clone(), taps)
        taps = state.taps if W is None else torch.cat([state.taps, self._taps(W)], 1)
        after = FIRState(self.delay, history.clone(), taps[:, whole:].clone())
        if samples == done:
            return signal.new_zeros(len(signal), len(initial), 0), after
        hops = -(-samples // hop)
        taps = taps[:, : hops + 1]
        unset = taps[:, :2].detach().abs().amax((2, 3, 4)) == 0
        wave = pad(wave, (0, hops * hop - samples - ROOM))
        segments = wave.unfold(2, self.size, hop).transpose(1, 2)
        past, new = segments.split([self.size - hop, hop], 3)
        y = self._from_past(taps, past) + _from_new(taps[..., :hop], new)
        if worth_doing(unset):
            unset = pad(unset, (0, hops - 1))
            first = self.size - hop - self.delay
            plain = initial @ segments[..., first : first + hop]
            y = y + _pairs(unset)[..., None, None] * plain[:, :, None]
        fade = _rise(int(FADE * hop), y.dtype, y.device)
        y = y[:, :, 0].lerp(y[:, :, 1], pad(fade, (0, hop - len(fade)), value=1))
        return y.transpose(1, 2).flatten(2)[..., done:samples], after

    def _directly(
        self, state: FIRState, wave: Tensor, done: int, W: Tensor | None, initial: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The output and the last two filters, by the CPU's kernel."""
        hop, kept, kind = self.stft.hop, state.history.shape[2], (wave.dtype, wave.device)
        y = wave.new_zeros(len(wave), len(initial), wave.shape[2] - kept - done - ROOM)
        responses = wave.new_empty((0,) * 6) if W is None else irfft(W)
        taps = state.taps if W is None else state.taps.new_empty(state.taps.shape)
        given = _rise(int(FADE * hop), *kind), initial, responses, state.taps, wave
        launch("live.fir", (self.delay, hop, kept, done), _shapes(self, *kind), given, taps, y)
        return y, taps

    def _taps(self, W: Tensor) -> Tensor:
        """(batch, frame, source, mic, tap), of which the first meets the newest input."""
        (n_fft, hop), delay = (self.stft.n_fft, self.stft.hop), self.delay
        weights, rise, bump = _shapes(self, W.dtype.to_real(), W.device)
        responses = (irfft(W)[..., None, :] * weights).flatten(-2)  # from −n_fft to n_fft
        total = responses.new_zeros(*W.shape[:3], W.shape[4], self.length)
        for lag, response in enumerate(responses.unbind(3)):
            start = delay - n_fft + lag * hop
            total[..., max(start, 0) : start + 2 * n_fft] += response[..., max(-start, 0) :]
        total[..., : len(rise)] *= rise
        if W.shape[4] == 1:
            return total
        return total.addcmul(total.sum(4, keepdim=True), bump, value=-1)  # No offset passes.

    def _from_past(self, taps: Tensor, past: Tensor) -> Tensor:
        """What earlier hops give each hop, by its old and its new filter, on an axis of two."""
        H, X = rfft(taps, self.size), rfft(past, self.size)[:, :, None, None]
        return irfft((_pairs(H) * X).sum(4))[..., -self.stft.hop :]


def lead_of(stft: STFT, delay: int) -> float:
    return (stft.n_fft / 2 - delay) / stft.hop + (1 + FADE) / 2


def _pairs(values: Tensor) -> Tensor:
    """Each entry on axis 1 beside the next, on a new axis 2."""
    return values.unfold(1, 2, 1).movedim(-1, 2)


def _from_new(heads: Tensor, new: Tensor) -> Tensor:
    """What each hop gives itself. A transform would leak later samples' rounding into earlier."""
    hop = new.shape[3]
    rows = -(-hop // STRIDE)
    width = rows * STRIDE
    heads = pad(heads.flip(4), (width - hop, width - STRIDE))
    A = _pairs(heads.unfold(4, width, STRIDE)).transpose(4, 5)  # The last row comes first.
    B = pad(new, (STRIDE - 1, width - hop)).unfold(3, STRIDE, 1)
    found = A.flatten(5).flatten(2, 4) @ B.flatten(2, 3)
    return found.unflatten(2, A.shape[2:5]).flip(4).flatten(4)[..., :hop]


@kept
def _shapes(fir: FIR, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The windows' correlation at negative and other times, the taper, and a bump of sum one."""
    n_fft = fir.stft.n_fft
    analysis, synthesis = windows(fir.stft, dtype, device)
    spectrum = rfft(synthesis, 2 * n_fft) * rfft(analysis, 2 * n_fft).conj()
    rise = _rise(int(TAPER * fir.delay), dtype, device)
    bump = pad(analysis / analysis.sum(), (0, fir.length - n_fft))
    return irfft(spectrum).view(2, n_fft).flip(0) / fir.stft.hop, rise, bump


@kept
def _rise(samples: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    places = torch.arange(1, samples + 1, dtype=dtype, device=device)
    return (torch.pi / 2 * places / (samples + 1)).sin().square()
