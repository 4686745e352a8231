import pytest
import torch
from common import assert_close

from torchbss import FIVE, NGIVA, OGIVE, STFT, FrontEnd
from torchbss.cues import SPEED_OF_SOUND, Activity, Direction
from torchbss.data.rooms import convolve, impulse_response
from torchbss.data.scenes import TABLET, demo_scene
from torchbss.metrics import snr_improvement
from torchbss.stages import fourier


def test_stft_is_torchs():
    wave = torch.randn(3, 1280)
    window = torch.hann_window(512)
    expected = torch.stft(wave, 512, 128, window=window, pad_mode="constant", return_complex=True)
    assert_close(STFT()(wave[None])[0], expected.transpose(0, 1), 1e-6)


@pytest.mark.parametrize(
    ("rate", "n_fft"),
    [(50, 4), (8000, 256), (16000, 512), (22050, 512), (44100, 1024), (48000, 2048)],
)
@pytest.mark.parametrize("samples", [1, 100, 9001])
def test_any_rate_and_length(rate, n_fft, samples):
    front = FrontEnd(NGIVA(2), rate)
    output = front(torch.randn(2, 3, samples))
    assert front.stft == STFT(n_fft, n_fft // 4)
    assert output.shape == (2, 3, samples)
    assert output.isfinite().all()


@pytest.mark.parametrize("separator", [None, NGIVA()], ids=["default", "ngiva"])
def test_defaults_clean_up_the_demo_scene(separator):
    target, noise, rate = demo_scene()
    front = FrontEnd(separator, rate)
    fit = front.estimate((target + noise)[None])
    assert snr_improvement(fit.demix, target[None], noise[None], front.stft)[0, 0] > 8.5
    assert_close(fit.output[0, 0], target[0], 0.45)  # so it is aligned, and at the right level


def test_a_direction_picks_the_talker():
    towards = torch.tensor([[1.0, 1, 0], [-2, 1, 0]])
    room, middle = torch.tensor([30.0, 30, 30]), torch.tensor([15.0, 15, 15])
    talkers = torch.randn(2, 32000) * (torch.rand(2, 32) ** 3).repeat_interleave(1000, 1)
    images = [
        convolve(
            talker,
            impulse_response(room, middle + 2 * way, middle + torch.tensor(TABLET), 0.01, 16000),
        )
        for talker, way in zip(talkers, towards, strict=True)
    ]
    wave = (sum(images) + 1e-3 * torch.randn(6, 32000)).expand(2, -1, -1)
    output = FrontEnd(OGIVE(preconditioner="band"))(wave, cue=Direction(TABLET, towards))
    for item, image in enumerate(images):
        assert_close(output[item, 0], image[0], 0.3)


def test_the_simulated_room_has_the_right_delay():
    room, source = torch.tensor([6.0, 5, 3]), torch.tensor([2.0, 2, 1.5])
    mic = source + torch.tensor([[50 * SPEED_OF_SOUND / 16000, 0, 0]])
    assert impulse_response(room, source, mic, 0.3, 16000).argmax() == 50 + 8


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: FrontEnd()(torch.ones(6, 999)), ValueError, r"\(batch, mic, sample\)"),
        (lambda: FrontEnd()(torch.ones(1, 999, 6)), ValueError, "are the axes in order"),
        (lambda: FrontEnd()(torch.ones(1, 2, 9).short()), TypeError, "floating-point.*int16"),
        (lambda: FrontEnd()(torch.ones(1, 2, 9) * 1j), TypeError, r"real.*\(batch, mic, sample\)"),
        (lambda: FrontEnd()(torch.ones(1, 2, 9), [10]), ValueError, "sample axis, 9"),
        (lambda: STFT()(torch.ones(6, 999)), ValueError, r"\(batch, mic, sample\)"),
        (lambda: FrontEnd(OGIVE), TypeError, r"FIVE\(\)"),
        (lambda: FrontEnd(sample_rate=0), ValueError, "sample_rate"),
        (lambda: FrontEnd(n_fft=511), ValueError, "even"),
        (lambda: FrontEnd(hop=600), ValueError, "half"),
        (lambda: Direction(TABLET, [0, 0, 0]), ValueError, "zero"),
        (lambda: Direction([0, 1, 2], [0, 1, 0]), ValueError, r"\(mic, 3\)"),
    ],
)
def test_mistakes_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(("n_fft", "hop"), [(8, 2), (10, 3), (8, 4), (6, 1)])
def test_transforms_in_pieces_and_their_adjoints(n_fft, hop, monkeypatch):
    stft, wave = STFT(n_fft, hop), torch.randn(2, 2, 77, dtype=torch.double, requires_grad=True)
    whole = stft(wave).detach().requires_grad_()
    monkeypatch.setattr("torchbss._util.cache.CORE_BYTES", 16)
    assert_close(stft(wave), whole, 1e-12)
    assert_close(stft.inverse(whole, 77), wave, 1e-12)
    for function, x in (
        (stft, wave),
        (stft.whole_frames, wave),
        (lambda Y: stft.inverse(Y, 77), whole),
    ):
        assert torch.autograd.gradcheck(function, x, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


@pytest.mark.parametrize(("size", "hop"), [(16, 4), (16, 5), (2, 1), (8, 1), (80, 2)])
def test_overlap_add_whole_and_resumed(size, hop):
    segments, window = torch.randn(2, 3, 7, size), torch.rand(size)
    expected = torch.zeros(2, 3, 6 * hop + size)
    for t in range(7):
        expected[..., t * hop : t * hop + size] += segments[:, :, t] * window
    assert_close(fourier.overlap_add(segments, window, hop)[..., : 6 * hop + size], expected, 1e-6)
    overlap, pieces = torch.zeros(2, 3, size - hop), []
    for part in segments.split([1, 4, 2], 2):
        done, overlap = fourier.resume(part, window, hop, overlap)
        pieces.append(done)
    assert_close(torch.cat([*pieces, overlap], 2), expected, 1e-6)


def test_the_transforms_work_under_batching(monkeypatch):
    stft, waves = STFT(16, 4), torch.randn(3, 1, 2, 200)

    def spectrum(wave):
        return stft(wave).abs().sum((0, 1, 2))

    jacobian = torch.autograd.functional.jacobian
    assert_close(jacobian(spectrum, waves[0], vectorize=True), jacobian(spectrum, waves[0]), 1e-5)
    monkeypatch.setattr("torchbss._util.cache.CORE_BYTES", 16)
    assert_close(jacobian(spectrum, waves[0], vectorize=True), jacobian(spectrum, waves[0]), 1e-5)
    assert_close(torch.vmap(stft)(waves)[:, 0], stft(waves[:, 0]), 1e-6)
    assert_close(torch.func.jacrev(spectrum)(waves[0]), jacobian(spectrum, waves[0]), 1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_groups_of_a_ragged_batch_give_what_each_item_gives_alone(seed, monkeypatch):
    torch.manual_seed(seed)
    monkeypatch.setattr("torchbss._util.cache.SHARED_BYTES_PER_THREAD", 100_000 * (seed + 1))
    wave, lengths = (
        sum(demo_scene()[:2])[:3, :8000].repeat(6, 1, 1),
        torch.randint(2000, 8001, (6,)),
    )
    lengths[seed], front = 0, FrontEnd(FIVE(), n_fft=128) if seed % 2 else FrontEnd()
    cue = Activity(torch.rand(1, 8000)) if seed % 2 else None
    y = front(wave, lengths, cue)
    for item, length in zip(y, lengths.tolist(), strict=True):
        assert not item[:, length:].any()
        if length:
            alone = front(wave[:1, :, :length], cue=cue and Activity(cue.values[:, :length]))
            assert_close(item[:, :length], alone[0], 1e-3)
