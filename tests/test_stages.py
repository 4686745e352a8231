"""Stages that are called, dropped and replaced, and separators that give their filters at once."""

from functools import partial

import numpy as np
import pytest
import soundfile
import torch
from common import assert_close, gradient, mixture, run, separation, talkers
from torch import nn
from torchaudio.transforms import PSD, SoudenMVDR

import torchbss
from torchbss import (
    FIVE,
    GEV,
    MVDR,
    NGIVA,
    WPE,
    AuxIVA,
    FrontEnd,
    OnlineAuxIVA,
    Passthrough,
    Separator,
    Status,
    stages,
)
from torchbss import functional as F
from torchbss._util import cache
from torchbss.cues import Activity, Direction, Mask
from torchbss.data.scenes import demo_scene
from torchbss.separators import Iteration, repeated


class PerBlock(Separator):
    def filters(self, mixture):
        mask = mixture.presence
        S, N = (F.covariance(mixture.X, m, mixture.lengths, block=64) for m in (mask, 1 - mask))
        return F.Filters(F.mvdr(S, N, mixture.reference, loading=1e-4)[..., 0, :], block=64)


class Tapped(Separator):
    def filters(self, mixture):
        X, mask, lengths = mixture.X, mixture.presence[:, :, 0], mixture.lengths
        return F.wpd(X, F.covariance(X, mask, lengths), mask, lengths, mixture.reference, taps=2)


class Giving(Separator):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def filters(self, mixture):
        return self.function(mixture)


@pytest.fixture(scope="module")
def scene():
    """The talker and the noise, (1, mic, sample)."""
    return [image[None, :4, :31000] for image in demo_scene()[:2]]


def spectra(wave, n_fft=1024):
    """On torch's own grid, (batch, mic, freq, frame)."""
    options = {"window": torch.hann_window(n_fft), "return_complex": True, "pad_mode": "constant"}
    return torch.stft(wave[0], n_fft, n_fft // 4, **options)[None]


def oracle(*images, n_fft=1024):
    """Each one's share at the first microphone, (1, source, freq, frame)."""
    powers = torch.stack([spectra(image, n_fft)[:, 0].abs().square() for image in images], 1)
    return powers / (powers.sum(1, keepdim=True) + 1e-20)


def test_the_stages_by_hand_are_the_front_end(scene):
    wave, front = sum(scene) + 0.1, FrontEnd(FIVE(), dereverb=WPE())
    X = WPE()(front.stft(stages.RemoveOffset()(wave)))
    made = stages.Mixture.of(X, screen=stages.FaultDetector())
    W = stages.ProjectionBack()(FIVE().filters(made), made)
    Y = stages.WienerPostFilter()(made.apply(W), made)
    assert_close(front.stft.inverse(Y, wave.shape[2]), front(wave), 1e-5)
    assert_close(W, F.projection_back(FIVE().estimate(X, scaling=False).demix, X), 1e-3)


def test_the_fault_detector_alone_and_another_in_its_place(scene):
    wave = sum(scene)
    wave[0, 2] += torch.randn(31000) * (torch.rand(310) < 0.03).repeat_interleave(100)
    X = torchbss.STFT()(wave)
    assert stages.FaultDetector()(X).tolist() == [[False, False, True, False]]

    class Dropping(nn.Module):
        def forward(self, X):
            return torch.tensor([[True, False, True, False], [True] * 4])

    fit = FIVE(screen=Dropping()).estimate(X.repeat(2, 1, 1, 1))
    assert fit.dropped.tolist() == [[True, False, True, False], [False] * 4]
    assert fit.reference.tolist() == [1, 2]  # The second has extracted the crackle.
    assert_close(fit.output[:1], FIVE(screen=False)(X[:, :, 1::2]), 1e-3)


@pytest.mark.parametrize("name", ["remove_offset", "dereverb", "scaling", "postfilter"])
def test_the_identity_in_a_stages_place_drops_it(name, scene):
    wave, lengths = sum(scene).repeat(2, 1, 1) + 0.01, [31000, 20000]
    kept, dropped, replaced = (
        FrontEnd(FIVE(), **{name: stage})(wave, lengths)
        for stage in (WPE() if name == "dereverb" else True, False, nn.Identity())
    )
    assert torch.equal(replaced, dropped)
    assert not torch.allclose(kept, dropped)


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self, signal):
        return self.gain * signal + (self.gain - 1)


def test_stages_of_ones_own_learn_and_are_stored(scene, tmp_path):
    names, wave = ("remove_offset", "dereverb", "scaling", "postfilter"), sum(scene)[..., :9000]
    front = FrontEnd(FIVE(2), **{name: Gain() for name in names})
    front(wave).square().sum().backward()
    for parameter in front.parameters():
        assert parameter.grad.abs() > 0
        parameter.data += 0.01
    padded = front(wave.repeat(2, 1, 1), [9000, 5000])
    assert_close(padded[1:, :, :5000], front(wave[..., :5000]), 1e-3)
    torchbss.save(front, tmp_path / "a.pt")
    loaded = torchbss.load(tmp_path / "a.pt", **{name: Gain() for name in names})
    assert torch.equal(loaded(wave), front(wave))


def test_any_module_as_the_separator(scene):
    wave = sum(scene)
    fit = FrontEnd(nn.Identity(), remove_offset=False).estimate(wave)
    assert_close(fit.output, wave, 1e-5)
    assert fit.demix is None
    assert_close(fit.mixing.diagonal(0, 2, 3), torch.ones(1, 513, 4), 1e-4)


def test_dereverberation_alone(scene, here, capsys):
    wave, front = sum(scene), FrontEnd(False, dereverb=WPE())
    X = WPE()(front.stft(wave - wave.mean(2, keepdim=True)))
    assert_close(front(wave), front.stft.inverse(X[:, :, :1], 31000), 1e-4)
    soundfile.write("in.wav", wave[0].T, 16000, "FLOAT")
    assert run(capsys, "enhance", "in.wav", "out.wav", "separator=none", "dereverb=wpe")[0] == 0
    assert_close(soundfile.read("out.wav")[0], front(wave)[0, 0], 1e-4)
    wave[0, 0] = 0
    assert_close(FrontEnd(Passthrough())(wave)[0, 0], wave[0, 1] - wave[0, 1].mean(), 1e-4)


@pytest.mark.parametrize("dtype", [torch.cfloat, torch.cdouble])
@pytest.mark.parametrize("own_noise", [False, True])
def test_mvdr_is_torchaudios(scene, dtype, own_noise):
    X, speech = 30 * spectra(sum(scene)).cdouble(), oracle(*scene)[:, 0].double()
    noise = (1 - speech) ** 2 if own_noise else None

    def theirs(X, mask):
        target, rest = PSD()(X, mask), PSD()(X, 1 - mask if noise is None else noise)
        return SoudenMVDR()(X, target, rest, 1)

    def ours(X, mask):
        return MVDR(reference=1)(X.transpose(1, 2).to(dtype), cue=Mask(mask, noise))[:, :, 0]

    for function, x in (
        (lambda f: lambda X: f(X, speech), X),
        (lambda f: lambda m: f(X, m), speech),
    ):
        for got, wanted in zip(
            gradient(function(ours), x), gradient(function(theirs), x), strict=True
        ):
            assert_close(got, wanted, 1e-3)


@pytest.mark.parametrize("kind", [MVDR, GEV, FIVE, PerBlock])
@pytest.mark.parametrize("samples", [31000, 30720, 30721])
def test_a_mask_on_torchs_grid_works_at_any_length(scene, kind, samples):
    target, noise = (image[..., :samples] for image in scene)
    y = FrontEnd(kind(), n_fft=1024)(target + noise, cue=Mask(oracle(target, noise)[:, 0]))
    assert separation(y[0], target) > separation((target + noise)[0, :1], target) + 4


def test_mvdr_from_the_command_line(scene, here, capsys):
    mask = oracle(*scene)[0, 0]
    soundfile.write("in.wav", sum(scene)[0].T, 16000, "FLOAT")
    np.save("mask.npy", mask)
    for name, kind in (("mvdr", MVDR), ("gev", GEV)):
        assert (
            run(capsys, "enhance", "in.wav", "o.wav", f"separator={name}", "--mask=mask.npy")[0]
            == 0
        )
        assert_close(
            soundfile.read("o.wav")[0], FrontEnd(kind())(sum(scene), cue=Mask(mask))[0, 0], 1e-4
        )


@pytest.mark.parametrize("kind", [MVDR, GEV, PerBlock, Tapped, Passthrough])
def test_awkward_items_and_groups(kind, monkeypatch):
    X, lengths = mixture(6, 9, 3, 128, torch.cfloat), [128, 60, 128, 128, 3, 128]
    X += 0.3 * torch.randn_like(X)
    X[1, ..., 60:], X[2, :, 0], X[3, 0, 0, 0], X[5] = torch.nan, 0, torch.nan, 0
    cue, separator = Mask(torch.rand(6, 9, 128)), kind()
    fit = separator.estimate(X, lengths, cue)
    dead = Status.DEAD_CHANNEL | Status.DEAD_REFERENCE
    assert fit.status.tolist() == [0, 0, dead, Status.NONFINITE, Status.TOO_SHORT, Status.SILENT]
    assert fit.output[3].isnan().all()
    assert_close(
        fit.output[1:2, ..., :60],
        separator(X[1:2, ..., :60], cue=Mask(cue.values[1, :, :60])),
        1e-3,
    )
    assert_close(fit.output[2:3], separator(X[2:3, :, 1:], cue=Mask(cue.values[2])), 1e-3)
    assert_close(fit.output[4, :, 0, :3], X[4, :, 0, :3], 1e-3)
    assert gradient(lambda X: separator(X, lengths, cue), X)[1].isfinite().all()
    monkeypatch.setattr(cache, "SHARED_BYTES_PER_THREAD", 1)
    finite, grouped = [0, 1, 2, 4, 5], separator.estimate(X, lengths, cue)
    assert_close(grouped.output[finite], fit.output[finite], 1e-3)
    assert_close(F.apply_filters(grouped.demix, X, lengths)[finite], fit.output[finite], 1e-3)


def test_a_filter_per_block_follows_a_talker_who_moves():
    talker, noise = torch.randn(2, 1, 9, 1, 256, dtype=torch.cfloat)
    talker = talker * (torch.arange(256) % 8 < 4)
    first, then, other = torch.tensor([[1, 1], [1, -1], [1, 1j]])[..., None]
    X = torch.where(torch.arange(256) < 128, first, then) * talker + 0.3 * other * noise
    X, cue = X + 1e-2 * torch.randn_like(X), Mask((torch.arange(256) % 8 < 4).expand(9, -1))
    assert_close(PerBlock()(X, cue=cue), talker, 0.1)
    assert (MVDR()(X, cue=cue) - talker).norm() > 0.3 * talker.norm()


@pytest.mark.parametrize("cue", [Mask, Activity, Direction, torch.Tensor])
def test_a_separator_sees_the_cue_of_its_own_items(cue, monkeypatch):
    monkeypatch.setattr(cache, "SHARED_BYTES_PER_THREAD", 1)
    shape = {Mask: (9, 60), Activity: (60,), Direction: (3,), torch.Tensor: (9, 3)}[cue]
    values, seen = torch.rand(2, *shape), []
    given = Direction(torch.eye(3), values) if cue is Direction else cue(values)
    Giving(lambda m: seen.append(m.cue) or m.selector)(mixture(), [60, 40], given, sample_rate=8000)
    assert type(seen[1]) is cue
    own = (
        seen[1] if cue is torch.Tensor else seen[1].towards if cue is Direction else seen[1].values
    )
    assert torch.equal(own, values[1:, ..., :40])


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1], [1, 2]])
@pytest.mark.parametrize(
    ("separator", "by"),
    [
        *((separator, "mask") for separator in (MVDR(), GEV(), AuxIVA(10), FIVE())),
        *((AuxIVA(10), by) for by in ("activity", "steering")),
        (NGIVA(), "activity"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_output_k_is_the_cues_talker_k(separator, by, order):
    loudness = torch.rand(3, 60).repeat_interleave(10, 1) ** 4
    sources = torch.randn(1, 48, 3, 600, dtype=torch.cfloat) * loudness
    mixing = torch.randn(1, 48, 3, 3, dtype=torch.cfloat) / 2 + torch.eye(3)
    mixing[:, :, 0], powers = 1, sources.abs().square()
    cue = {
        "mask": Mask((powers / powers.sum(2, keepdim=True)).transpose(1, 2)[:, order]),
        "activity": Activity(loudness[None, order] > 0.05),
        "steering": mixing[..., order],
    }[by]
    Y = separator(mixing @ sources, cue=cue)[:, :, : len(order)]
    overlap = (Y @ sources.mH).abs().sum(1)[0] / (sources @ sources.mH).diagonal(0, 2, 3).abs().sum(
        1
    )
    assert overlap.argmax(1).tolist() == order[: Y.shape[2]]
    assert overlap.amax(1).min() > 0.7


def test_several_talkers_by_their_segments_and_directions():
    images = talkers(8, rate=4000)
    images[0, :, :12000], images[1, :, 20000:] = 0, 0
    wave, front = images.sum(0)[None] + 1e-3 * torch.randn(2, 32000), FrontEnd(AuxIVA(5), 4000)
    for first, cue in enumerate(([(3, 8)], [(0, 5)])[::step] for step in (1, -1)):
        y = front(wave, cue=Activity.of_segments(*cue))[0]
        assert_close(y, images[[first, 1 - first], 0], 0.2)
    both, hertz = Direction(torch.eye(3), torch.randn(1, 2, 3)), torch.rand(5) * 1000
    assert_close(
        both.steering(hertz)[..., 1],
        Direction(torch.eye(3), both.towards[0, 1]).steering(hertz),
        1e-6,
    )
    with pytest.raises(ValueError, match="one talker"):
        OnlineAuxIVA()(mixture(), None, both, sample_rate=8000)


class Stepping(Separator):
    def __init__(self, start=lambda W: W, step=lambda W, _: W, rows=lambda W: W):
        super().__init__(2)
        self.parts = start, step, rows

    def iteration(self, mixture):
        start, step, rows = self.parts

        def checked(W, memory, _):
            return step(W, mixture.weighting), memory, W

        return Iteration(start(mixture.start.to(mixture.frames.dtype)), (), repeated(checked), rows)


class Returning(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, given):
        return self.function(given)


AXES = r"filters must.*\(batch, freq, source, mic\)"


@pytest.mark.parametrize(
    ("separator", "keywords", "message"),
    [
        (Giving(lambda m: m.start[:, :, 0]), {}, AXES),
        (Giving(lambda m: m.start.mT), {}, AXES),
        (Giving(lambda m: m.start[:, :4]), {}, AXES),
        (Giving(lambda m: None), {}, AXES + ".*NoneType"),
        (Giving(lambda m: F.Filters(m.start, (0, 1))), {}, r"any, 6\)"),
        (Giving(lambda m: m.frames.covariances(torch.ones(2, 9, 1, 7))), {}, "weights must"),
        (Stepping(lambda W: W.mT, lambda W, weighting: weighting.moment(W)), {}, AXES),
        (Stepping(lambda W: W[:, :4], lambda W, weighting: weighting.weights(W)), {}, AXES),
        (Stepping(step=lambda W, _: W[:, :, 0]), {}, "must keep the shape"),
        (Stepping(rows=lambda W: W.mT), {}, AXES),
        (FIVE(), {"scaling": Returning(lambda W: W[..., :2])}, AXES),
        (FIVE(), {"postfilter": Returning(lambda Y: Y.abs())}, "postfilter must return a complex"),
        (FIVE(), {"postfilter": Returning(lambda Y: Y[..., 1:])}, "postfilter may change only"),
        (FIVE(), {"postfilter": "yes"}, "true or false, or a module"),
        (FIVE(screen=nn.Identity()), {}, r"booleans \(batch, mic\)"),
        (MVDR(), {}, "needs a cues.Mask"),
        (GEV(), {"cue": Activity(torch.ones(60))}, "needs a cues.Mask"),
    ],
)
def test_mistakes_are_named(separator, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        separator(mixture(dtype=torch.cfloat), **keywords)


class Halve(nn.Module):
    def forward(self, x, gain: float = 0.5):
        return gain * x


def _short_scene():
    target, noise, _ = demo_scene()
    return (target + noise)[None, :3, :16000]


@pytest.mark.parametrize(
    "wrap",
    [lambda m: m, nn.DataParallel, partial(torch.compile, backend="eager")],
)
def test_a_stage_keeps_its_own_defaults_however_it_is_wrapped(wrap):
    wave = _short_scene()
    expected = FrontEnd(remove_offset=False, postfilter=False)(wave) / 4
    found = FrontEnd(remove_offset=wrap(Halve()), postfilter=wrap(Halve()))(wave)
    assert_close(found, expected, 1e-4)


def test_a_compiled_separator_keeps_its_stages():
    wave = _short_scene()
    assert torch.equal(
        FrontEnd(torch.compile(FIVE(), backend="eager"))(wave), FrontEnd(FIVE())(wave)
    )


def test_nothing_at_all_gives_the_microphone_itself():
    wave = _short_scene() + 0.1
    wave[0, 0, ::400] += 1
    found = FrontEnd(Passthrough(reference=0), remove_offset=False)(wave)
    assert_close(found, wave[:, :1], 1e-5)
    X = torchbss.STFT(512, 128)(wave[:, :1] - 0.1)
    mask = torch.ones(X[:, :, 0].shape).index_fill(1, torch.arange(99), 0)
    assert_close(MVDR()(X, cue=Mask(mask)), X, 1e-5)


def test_a_saturated_mask_has_a_finite_gradient():
    X = torch.randn(1, 60, 2, 30, dtype=torch.cfloat)
    logits = (torch.randn(1, 60, 30) - 2 * torch.arange(60.0)[:, None]).requires_grad_()
    F.covariance(X, logits.sigmoid()).abs().sum().backward()
    assert logits.grad.isfinite().all()


def test_a_mask_beamformer_exports():
    class Masked(nn.Module):
        def forward(self, X, mask):
            return MVDR()(X, cue=Mask(mask))

    inputs = torch.randn(1, 9, 2, 30, dtype=torch.cfloat), torch.rand(1, 9, 30)
    assert_close(torch.export.export(Masked(), inputs).module()(*inputs), Masked()(*inputs), 1e-4)


def test_filters_by_block_fit_their_input_in_any_grouping(monkeypatch):
    class ByBlock(Separator):
        def filters(self, mixture):
            return F.Filters(F.covariance(mixture.X, block=10)[..., :1, :], block=10)

    monkeypatch.setattr("torchbss.separators.fit.fitting", lambda *_, **__: 1)
    X, lengths = torch.randn(3, 5, 2, 35, dtype=torch.cfloat), [18, 12, 9]
    X[2, 0, 0, 0] = torch.nan
    fit = ByBlock().estimate(X, lengths)
    assert_close(F.apply_filters(fit.demix, X, lengths)[:2], fit.output[:2], 1e-5)
    assert fit.demix.weights[2, 0].isnan().all()


def test_blocks_take_a_post_filter_that_adds_outputs():
    class WithRest(nn.Module):
        def forward(self, Y, mixture):
            return torch.cat([Y, mixture.X[:, :, :1] - Y], 2)

    wave = talkers(30, mics=2).sum(0)[None] + 0.003 * torch.randn(1, 2, 240_000)
    front = FrontEnd(sample_rate=8000, postfilter=WithRest(), remove_offset=False)
    found = torchbss.BlockwiseFrontEnd(front, 2 * 8000 * 20)(wave)
    assert_close(found.sum(1), wave[:, 0], 1e-4)
