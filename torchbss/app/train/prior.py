"""Training the speech prior: its lessons and its loss."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from ...linalg import abs2, inverse
from ...objectives import sdr
from ...priors.speech.causal import AHEAD
from ...separators import SpeechExtractor
from ...stages import Mixture
from ...stages.speech import Judged, Listener
from ...stages.stft import STFT
from .everyday import Lesson
from .module import Training

COMPRESSION = 0.4  # the power that amplitudes are raised to
PHASE = 0.25  # the share of the spectral error that minds phase
CEILING = 45.0  # dB. More SDR than this earns little.
# The loss is in decibels: spectral error, less SDR, plus these.
ENVELOPES, FACTS, EARLIER, QUICK = 30.0, 6.0, 0.3, 0.5
RARE = 2.0  # A scene with no speech, or with several talkers, counts so many times for its facts.


class PriorTraining(Training):
    """Every round's estimate is scored, and its gradient passes through that round's filter."""

    has_own_loss = True

    def _scores(self, batch: Any, validating: bool) -> dict[str, Tensor]:
        lesson: Lesson = batch
        front, samples = self.front_end, lesson.wave.shape[2]
        extractor: SpeechExtractor = front.separator
        X = front.stft(lesson.wave)
        mixture = Mixture.of(X, sample_rate=front.sample_rate, reference=0, screen=False)
        listener = Listener(extractor.prior, mixture, truncate=True)
        rounds = [found.estimate for found in extractor.rounds(listener)]
        scale = inverse(listener.scale[:, 0])
        speaks, estimates = lesson.facts[:, 0], [found.filtered() for found in rounds]
        either = front.stft(lesson.early).permute(0, 2, 3, 1) * scale[:, None]
        nearer = abs2(either - estimates[-1].detach()[:, None]).sum((2, 3)).argmin(1)
        kept = torch.arange(len(nearer), device=nearer.device), nearer
        target, dry = _compressed(either[kept]), lesson.dry[kept]
        # With no speech, the error is measured against the microphone.
        size = abs2(target[0]).mean((1, 2)) + (1 - speaks) * rounds[0].power.mean((1, 2))
        errors = torch.stack([_spectral_error(y, target, size, speaks) for y in estimates], 1)
        shares = errors.new_tensor([*[EARLIER] * (len(rounds) - 1), 1])
        facts = torch.stack([found.verdict.logits.facts for found in rounds], 1)
        truth = lesson.facts[:, None].expand_as(facts)
        is_rare = truth != truth.new_tensor([1, 0])
        wrong = binary_cross_entropy_with_logits(facts, truth, 1 + (RARE - 1) * is_rare.float())
        scores = {"spectra": errors[:, -1].mean(), "facts": wrong}
        loss = (errors * shares).sum(1).mean() + FACTS * wrong
        quick = _quickly_filtered(rounds[-1])
        for name, y in zip(("now", "ahead"), quick, strict=False):
            scores[name] = _spectral_error(y, target, size, speaks).mean()
            loss = loss + QUICK * scores[name]
        if self.sdr:
            Y = torch.stack(estimates[1:] or estimates, 2).permute(0, 3, 2, 1)
            y, count = front.stft.inverse(Y, samples), speaks.sum().clamp_min(1)
            each = sdr(y, dry[:, None], None, self.taps)[:, :, 0]
            capped = -10 * (10 ** (-each / 10) + 10 ** (-CEILING / 10)).log10()
            likeness = _envelope_correlation(y[:, -1], dry, front.sample_rate)
            earned = self.sdr * (capped * shares[-y.shape[1] :]).sum(1) + ENVELOPES * likeness
            loss = loss - (speaks * earned).mean()
            if quick:
                soonest = front.stft.inverse(quick[1].mT[:, :, None], samples)[:, 0]
                alike = _envelope_correlation(soonest, dry, front.sample_rate)
                loss = loss - QUICK * ENVELOPES * (speaks * alike).mean()
            scores["sdr"] = (speaks * each[:, -1]).sum() / count
            scores["envelopes"] = (speaks * likeness).sum() / count
        return scores | {"loss": loss}


def _quickly_filtered(found: Judged) -> list[Tensor]:
    """The output with a causal network's gains for its newest frame, and with those for later."""
    logits, bands = found.verdict
    if logits.quick is None:
        return []
    now, ahead = logits.quick.unbind(1)
    ahead = pad(ahead, (0, 0, AHEAD, -AHEAD))
    return [found.output.detach() * bands.spread(gain.sigmoid()) for gain in (now, ahead)]


def _compressed(Y: Tensor) -> tuple[Tensor, Tensor]:
    """The amplitude to the power `COMPRESSION`, alone and with the phase as (real, imaginary)."""
    parts = torch.stack([Y.real, Y.imag])
    logarithm = (parts[0].square() + parts[1].square() + 1e-7).log()
    return (COMPRESSION / 2 * logarithm).exp(), parts * ((COMPRESSION - 1) / 2 * logarithm).exp()


def _spectral_error(
    Y: Tensor, target: tuple[Tensor, Tensor], size: Tensor, speaks: Tensor
) -> Tensor:
    amplitude, parts = _compressed(Y)
    error = (1 - PHASE) * (amplitude - target[0]).square().mean((1, 2))
    error = error + PHASE * (parts - target[1]).square().mean((2, 3)).sum(0)
    return 10 * (error / size + 1e-3 + 0.02 * (1 - speaks)).log10()


def _envelope_correlation(y: Tensor, dry: Tensor, rate: float) -> Tensor:
    """STOI without its clipping: the correlation of third-octave envelopes over 0.4 s."""
    half = round(0.0128 * rate / 8) * 8
    stft = STFT(2 * half, half)
    hertz = torch.linspace(0, rate / 2, stft.n_fft // 2 + 1, device=y.device)
    band = (3 * (hertz / 150 + 1e-9).log2()).round()
    members = (band == torch.arange(15, device=y.device)[:, None]).to(y.dtype)
    power = abs2(stft(torch.stack([y / (y.detach().std(1, keepdim=True) + 1e-9), dry], 1)))
    envelopes = (torch.einsum("kf,bfst->sbkt", members, power) + 1e-8).sqrt()
    pieces = envelopes.unfold(3, min(30, envelopes.shape[3]), 3)
    loud = pieces[1].square().sum((1, 3))
    loud = (loud > 1e-3 * loud.amax(1, keepdim=True))[:, None] * members.amax(1)[:, None]
    pieces = pieces - pieces.mean(4, keepdim=True)
    pieces = pieces * (pieces.square().sum(4, keepdim=True) + 1e-8).rsqrt()
    return ((pieces[0] * pieces[1]).sum(3) * loud).sum((1, 2)) * inverse(loud.sum((1, 2)))
