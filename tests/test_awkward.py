"""Awkward recordings through every module, with default settings."""

import pytest
import torch
from common import (
    SEPARATORS,
    STEPPING,
    Smoothed,
    assert_close,
    gradient,
    mixture,
    without_recomputing,
)
from torch.nn.functional import pad

from torchbss import STFT, FrontEnd, SpeechExtractor, Status
from torchbss.data.scenes import demo_scene
from torchbss.priors import Speech, StudentT

KINDS = [*SEPARATORS, SpeechExtractor]
blind = pytest.mark.parametrize("kind", SEPARATORS)
# For a stepping separator, `FrontEnd` adds nothing to the same spectra but taking out an offset.
WAYS = [(kind, "front end") for kind in KINDS]
WAYS += [(kind, "spectra") for kind in KINDS if kind not in STEPPING]
distinct_ways = pytest.mark.parametrize(("kind", "estimate"), WAYS, indirect=True)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def images():
    """(target or noise, mic, sample)."""
    return torch.stack(demo_scene(seed=1)[:2])[..., :40000]


@pytest.fixture(params=["front end", "spectra"])
def estimate(request, kind):
    """From waveforms to a fit with waveforms, through `FrontEnd` or through torch's own STFT."""

    def on_spectra(wave):
        options = {"n_fft": 512, "hop_length": 128, "window": torch.hann_window(512)}
        X = torch.stft(wave[0], **options, return_complex=True).transpose(0, 1)
        fit = kind().estimate(X[None])
        output = torch.istft(fit.output[0].transpose(0, 1), **options, length=wave.shape[-1])
        return fit._replace(output=output[None])

    return FrontEnd(kind()).estimate if request.param == "front end" else on_spectra


def gains(*values):
    return torch.tensor(values)[:, None]


def in_noise(images, addition):
    return torch.stack([images[0], images[1] + addition])


def low_pass(images):
    spectrum = torch.fft.rfft(images)
    return torch.fft.irfft(spectrum[..., : spectrum.shape[-1] // 2], images.shape[-1])


def hissing_reference(images):
    return in_noise(
        images * gains(0, 1, 1, 1, 1, 1), gains(3e-5, 0, 0, 0, 0, 0) * torch.randn(40000)
    )


def hum(images):
    tone = 0.1 * torch.sin(torch.arange(40000) * 2 * torch.pi * 50 / 16000)
    return in_noise(images, gains(1, 0.9, 0.8, 0.7, 0.6, 0.5) * tone)


DEAD, NO_REFERENCE = Status.DEAD_CHANNEL, Status.DEAD_CHANNEL | Status.DEAD_REFERENCE
# Name: the change to the images, the status, and the least gain in signal-to-error ratio in dB.
CASES = {
    "intact": (lambda x: x, Status.OK, 5),
    "leading silence": (lambda x: pad(x, (30000, 0)), Status.OK, 5),
    "dead channel": (lambda x: x * gains(1, 1, 1, 0, 1, 1), DEAD, 4),
    "dead reference": (lambda x: x * gains(0, 1, 1, 1, 1, 1), NO_REFERENCE, 4),
    "hissing reference": (hissing_reference, NO_REFERENCE, 4),
    "duplicated channel": (lambda x: x[:, [0, 1, 2, 0, 4, 5]], Status.DEPENDENT_CHANNEL, 4),
    "quiet channel": (lambda x: x * gains(1, 1, 0.01, 1, 1, 1), Status.OK, 5),
    "quiet reference": (lambda x: x * gains(0.01, 1, 1, 1, 1, 1), Status.OK, 5),
    "offset": (lambda x: in_noise(x, gains(0.3, -0.2, 0.1, 0.4, 0, 0.2)), Status.OK, 4),
    "hum": (hum, Status.OK, 5),
    "clipping": (lambda x: in_noise(x, x.sum(0).clamp(-0.08, 0.08) - x.sum(0)), Status.OK, 3),
    "band-limited": (low_pass, Status.OK, 5),
}


def ratio(signal, estimate):
    return 10 * (signal.var() / (estimate - signal).var()).log10()


@pytest.mark.parametrize(
    ("kind", "estimate", "case"),
    [(*way, case) for way in WAYS for case in CASES]
    + [(kind, "spectra", "offset") for kind in STEPPING],
    indirect=["kind", "estimate"],
)
@without_recomputing
def test_still_enhances_with_tame_gradients(estimate, images, case):
    change, status, least = CASES[case]
    images = change(images)
    wave = images.sum(0)[None].requires_grad_()
    fit = estimate(wave)
    mic = int(Status.DEAD_REFERENCE in status)
    assert (Status(int(fit.status)), fit.reference) == (status, mic)
    assert fit.output.isfinite().all()
    assert ratio(images[0, mic], fit.output[0, 0]) - ratio(images[0, mic], wave[0, mic]) > least
    (fit.output[0, 0] - images[0, mic]).square().sum().backward()
    assert 0 < wave.grad.norm() < 1e6 * wave.norm()


@distinct_ways
def test_silence(estimate):
    wave = torch.zeros(1, 4, 5000)
    output, grad = gradient(lambda wave: estimate(wave).output, wave)
    assert estimate(wave).status == Status.SILENT
    assert not output.any()
    assert not grad.any()


@blind
@pytest.mark.parametrize("signs", [(1,), (1, 1), (1, -1)], ids=str)
@without_recomputing
def test_one_signal_comes_back(estimate, images, signs):
    wave = images.sum(0)[:1, :8000]
    wave = ((wave - wave.mean()) * gains(*signs))[None]
    output, grad = gradient(lambda wave: estimate(wave).output, wave)
    assert_close(output[0, 0], wave[0, 0], 1e-3)
    assert grad.abs().max() < 10


@pytest.mark.parametrize("frames", [1, 3, 11])
def test_few_frames_return_the_reference(kind, frames):
    X = mixture(1, 9, 6, frames, torch.cfloat)
    output, grad = gradient(kind(), X)
    assert kind().estimate(X).status == Status.TOO_SHORT
    assert_close(output.sum(2), X[:, :, 0], 1e-4)
    assert grad.abs().max() < 10


@distinct_ways
@without_recomputing
def test_gain_only_scales_the_output(estimate, images):
    wave = images.sum(0)[None]
    expected = estimate(wave).output[:, 0]
    for gain in (1e-6, 3e4):
        output, grad = gradient(lambda wave, gain=gain: estimate(gain * wave).output / gain, wave)
        assert_close(output[:, 0], expected, 5e-3)
        assert grad.isfinite().all()


@distinct_ways
def test_autocast_changes_nothing(kind, estimate, images):
    wave = images.sum(0)[None, :, :16000]
    expected = gradient(lambda wave: estimate(wave).output, wave)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            output, grad = gradient(lambda wave: estimate(wave).output, wave)
        assert torch.equal(output, expected[0])
        # A backward pass inside autocast rounds the network's products.
        assert_close(grad, expected[1], 0.1 if kind is SpeechExtractor else 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@without_recomputing
def test_half_precision_waveforms(kind, images, dtype):
    wave, front = images.sum(0)[None, :, :16000].to(dtype), FrontEnd(kind())
    output, grad = gradient(front, wave)
    assert output.dtype == dtype
    assert_close(output.float(), front(wave.float()), 2e-2)
    assert grad.isfinite().all()


def test_a_padded_item_equals_itself_alone(kind, images):
    wave, front = images.sum(0)[None, :, :15001], FrontEnd(kind(), n_fft=512)
    padded = (pad(wave, (0, 4999), value=padding) for padding in (0.0, 1e30, torch.nan))
    batch = torch.cat([1e3 * torch.randn(1, 6, 20000), *padded])
    output, grad = gradient(lambda batch: front(batch, [20000, *[15001] * 3])[1:, :1], batch)
    expected = gradient(lambda wave: front(wave)[:, :1], wave)
    for item in range(3):
        assert_close(output[item, :, :15001], expected[0][0], 1e-3)
        assert_close(grad[1 + item, :, :15001], expected[1][0], 5e-2)
    assert not output[..., 15001:].any()
    assert not grad[..., 15001:].any()


@blind
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_a_users_prior_never_sees_padding(kind, dtype):
    X, module = mixture(3, dtype=dtype), kind(5, prior=Smoothed())
    X[1, ..., 35:] = torch.inf
    fit = module.estimate(X, [60, 35, 0])
    assert_close(fit.output[1:2, ..., :35], module(X[1:2, ..., :35]), 1e-4)
    assert fit.status.tolist() == [Status.OK, Status.OK, Status.SILENT]
    assert not fit.output[2].any()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_nonfinite_item_is_reported_and_touches_no_other(kind, bad, dtype):
    wave = torch.randn(3, 3, 3000, dtype=dtype)
    wave[1, 2, 700] = bad
    prior = Speech(learn=True) if kind is SpeechExtractor else StudentT(learn=True)
    front = FrontEnd(kind(2, prior=prior), n_fft=64)
    if kind is SpeechExtractor:
        prior.network.facts.bias.data[:] = torch.tensor([1e3, -1e3])  # one talker
    fit = front.estimate(wave, [3000, 2000, 3000])
    status = fit.status & ~int(Status.CLEARER_REFERENCE)  # Each channel is a source of its own.
    assert status.tolist() == [Status.OK, Status.NONFINITE, Status.OK]
    assert fit.output[1, :, :2000].isnan().all()
    assert getattr(fit.demix, "weights", fit.demix)[1].isnan().all()

    def healthy(wave, items):
        front.zero_grad()
        found = gradient(lambda wave: front(wave)[items], wave)
        return *found, next(prior.parameters()).grad

    output, grad, shared = healthy(wave, [0, 2])
    for actual, expected in zip(
        (output, grad[::2], shared), healthy(wave[::2], [0, 1]), strict=True
    ):
        assert_close(actual, expected, 1e-2 if kind is SpeechExtractor else 1e-3)
    assert not grad[1].any()


@without_recomputing
def test_no_noise_at_all(kind, images):
    X = STFT()(images[:1])
    output, grad = gradient(kind(), X)
    assert_close(output[:, :, 0], X[:, :, 0], 0.75)  # much of the reverberation is taken out
    assert grad.isfinite().all()


@blind
def test_a_prior_without_a_floor_survives_silence_and_a_nonfinite_neighbour(kind):
    class Bare(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.exponent = torch.nn.Parameter(torch.tensor(0.5))

        def forward(self, power):
            assert power.shape[-1] == 60
            return power.sum(1, keepdim=True) ** -self.exponent

    X, module = mixture(dtype=torch.cfloat), kind(3, prior=Bare())
    X[0, ..., :10], X[1, 0, 0, 0] = 0, torch.nan
    fit = module.estimate(X, [60, 30])
    assert fit.status.tolist() == [Status.OK, Status.NONFINITE]
    beside, alone = (
        torch.autograd.grad(Y[0].real.sum(), module.prior.exponent)[0]
        for Y in (fit.output, module(X[:1]))
    )
    assert_close(beside, alone, 1e-3)
    assert module.estimate(X[1:]).status == Status.NONFINITE
