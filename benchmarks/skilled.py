"""The baselines of docs/quality.md: what a skilled user builds from open parts, at 16 kHz.

    GTCRN=CLONE python -m benchmarks.everyday SCENES --peer benchmarks.skilled:chain
    python -m benchmarks.meetings SCENES --peer benchmarks.skilled:gss

CLONE is a clone of github.com/Xiaobin-Rong/gtcrn. Neither baseline uses any part of torchbss.
"""

import os
import runpy
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import torch
from nara_wpe.wpe import wpe_v6
from torch import Tensor
from torchaudio.transforms import PSD, SoudenMVDR

RATE, N_FFT, HOP = 16000, 1024, 256
WINDOW = torch.hann_window(N_FFT)


def stft(wave: Tensor) -> Tensor:
    """(mic, sample) to (freq, mic, frame)."""
    X = torch.stft(wave, N_FFT, HOP, window=WINDOW, return_complex=True)
    return X.transpose(0, 1).contiguous()


def istft(Y: Tensor, length: int) -> Tensor:
    return torch.istft(Y, N_FFT, HOP, window=WINDOW, length=length)


def wpe(X: Tensor, taps: int, delay: int) -> Tensor:
    """Three iterations of nara_wpe, a bin at a time."""
    bins = (wpe_v6(x.to(torch.cdouble).numpy(), taps, delay, 3) for x in X)
    return torch.stack([torch.from_numpy(y).to(torch.cfloat) for y in bins])


def mvdr(X: Tensor, mask: Tensor) -> Tensor:
    """Towards microphone 0, given the talker's mask (freq, frame)."""
    X, mask = X.transpose(0, 1).to(torch.cdouble), mask.double()
    return SoudenMVDR()(X, PSD()(X, mask), PSD()(X, 1 - mask), 0).to(torch.cfloat)


class Chain:
    """nara_wpe, masks from the mono denoiser GTCRN, torchaudio's MVDR, and GTCRN again."""

    def __init__(self, clone: Path) -> None:
        self.network = runpy.run_path(str(clone / "gtcrn.py"))["GTCRN"]().eval()
        weights = clone / "checkpoints/model_trained_on_dns3.tar"
        self.network.load_state_dict(torch.load(weights, "cpu", weights_only=True)["model"])

    def denoise(self, y: Tensor) -> Tensor:
        gain, window = 0.05 / y.std(), torch.hann_window(512).sqrt()
        Y = torch.stft(gain * y, 512, 256, window=window, return_complex=True)
        Y = torch.view_as_complex(self.network(torch.view_as_real(Y)[None])[0].contiguous())
        return torch.istft(Y, 512, 256, window=window, length=len(y)) / gain

    @torch.no_grad()
    def __call__(self, wave: Tensor) -> Tensor:
        """(mic, sample) to (sample,)."""
        X, length = wpe(stft(wave), taps=5, delay=3), wave.shape[1]
        first = istft(X[:, 0], length)
        speech = self.denoise(first)
        talker, rest = stft(torch.stack([speech, first - speech])).abs().square().unbind(1)
        y = istft(mvdr(X, talker / (talker + rest + 1e-20)), length)
        return 0.85 * self.denoise(y) + 0.15 * y


def __getattr__(name: str) -> Chain:
    """`chain` is built when it is looked up, so a missing clone stops a benchmark at its start."""
    if name != "chain":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    clone = os.environ.get("GTCRN")
    if not clone or not Path(clone, "gtcrn.py").is_file():
        raise SystemExit(
            "The chain needs the environment variable GTCRN to name a clone of "
            "github.com/Xiaobin-Rong/gtcrn. See docs/reproducing.md."
        )
    return Chain(Path(clone))


def cacgmm(X: Tensor, activity: Tensor, iterations: int = 20) -> Tensor:
    """Masks (freq, class, frame) from activity (class, frame), whose last class is the noise."""
    mics, masks = X.shape[1], []
    for x in X.split(2):  # A few bins at a time stay in the cache.
        z = x / x.norm(dim=1, keepdim=True).clamp_min(1e-12)
        outer = (z[:, :, None] * z[:, None].conj()).permute(0, 3, 1, 2).contiguous()
        outer = torch.view_as_real(outer).flatten(2)
        mask, quadratic = (activity / activity.sum(0)).expand(len(x), -1, -1), torch.ones(())
        for _ in range(iterations):
            B = torch.view_as_complex(((mask / quadratic) @ outer).unflatten(2, (mics, mics, 2)))
            values, vectors = torch.linalg.eigh(B)
            values = (values / values[..., -1:]).clamp_min(1e-6)
            inverse = torch.view_as_real((vectors / values[..., None, :]) @ vectors.mH).flatten(2)
            quadratic = (inverse @ outer.mT).clamp_min(1e-6)
            likelihood = -mics * quadratic.log() - values.log().sum(2, keepdim=True)
            posterior = likelihood + mask.mean(2, keepdim=True).log() + activity.log()
            mask = posterior.softmax(1).clamp_min(1e-10)
        masks.append(mask)
    return torch.cat(masks)


def gss(
    wave: Tensor, turns: Sequence[tuple[Hashable, float, float]], context: float = 15.0
) -> Iterator[Tensor]:
    """The samples of each (talker, start, end), by guided source separation.

    The method is that of Boeddeker and others (2018), with `context` seconds on either side of a
    turn. WPE runs once on the whole recording, and there is no blind analytic normalisation.
    """
    X = wpe(stft(wave), taps=10, delay=2)
    time = torch.arange(X.shape[2]) * HOP / RATE
    active: dict[Hashable, Tensor] = {}
    for talker, start, end in turns:
        active[talker] = active.get(talker, False) | (time >= start) & (time <= end)
    for talker, start, end in turns:
        near = (time >= start - context) & (time <= end + context)
        present = [name for name in active if active[name][near].any()]
        activity = torch.stack([*(active[name][near] for name in present), near[near]]).float()
        mask = cacgmm(X[:, :, near], activity)[:, present.index(talker)]
        first, last = int(start * RATE) // HOP, int(end * RATE) // HOP + 3
        offset = int(near.nonzero()[0])
        Y = mvdr(X[:, :, first:last], mask[:, first - offset : last - offset])
        yield istft(Y, int(end * RATE) - first * HOP)[int(start * RATE) - first * HOP :]
