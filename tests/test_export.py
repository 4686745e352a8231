"""`torch.export` of cues, dereverberation and streams."""

import io
from functools import partial

import pytest
import torch
from common import assert_close, humming, mixture
from torch import nn
from torch.export import Dim, export

from torchbss import WPE, OnlineNGIVA, StreamingFrontEnd, ops
from torchbss.cues import Activity, Direction, Mask
from torchbss.stages.guidance import aim_of, on_frames
from torchbss.stages.stft import STFT


class Aims(nn.Module):
    """What a front end makes of each kind of cue."""

    def forward(self, wave, mask, activity, towards):
        stft, lengths = STFT(16, 4), torch.full(wave.shape[:1], wave.shape[2])
        timed = on_frames(Activity(activity, 100), stft, 400, wave.shape[2], lengths)
        aim = partial(aim_of, stft(wave), start=None, sample_rate=400)
        steering = aim(Direction(torch.eye(3)[:2], towards)).steering
        return aim(Mask(mask)).presence, aim(timed).presence, aim(steering).steering


def cued(batch, size):
    shapes = (2, size), (9, size // 4 + 1), (size // 5,), (3,)
    return tuple(torch.rand(batch, *shape) for shape in shapes)


def test_cues_may_be_inputs():
    free = [dict.fromkeys(axes, Dim.DYNAMIC) for axes in ([0, 2], [0, 2], [0, 1], [0])]
    program = export(Aims(), cued(4, 100), dynamic_shapes=free).module()
    for inputs in cued(3, 120), cued(1, 81):
        torch.testing.assert_close(program(*inputs), Aims()(*inputs))
    wave, mask, activity, towards = inputs
    with pytest.raises(RuntimeError, match="a mask must lie"):
        program(wave, mask + 1, activity, towards)
    with pytest.raises(RuntimeError, match="towards must not be zero"):
        program(wave, mask, activity, 0 * towards)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_dereverberation_keeps_its_precision(backend):
    wpe, X, free = WPE(2, 1, 1), humming().requires_grad_(), {0: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    with ops.backend(backend):
        program = export(wpe, (torch.randn(3, 5, 2, 40, dtype=X.dtype),), dynamic_shapes=(free,))
        found, expected = program.module()(X), wpe(X)
    assert ("torchbss" in str(program.graph)) == (backend == "auto")
    assert_close(found, expected, 1e-6)
    assert_close(*(torch.autograd.grad(z.abs().sum(), X)[0] for z in (found, expected)), 1e-4)


def stored(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_stream_with_its_state(backend):
    stream, wave = StreamingFrontEnd(n_fft=16), torch.randn(2, 2, 40)
    state, outputs = stream(wave[..., :0])[1].exportable(), []
    with ops.backend(backend):
        program = export(stream, (wave[..., :4].clone(), state))
    assert ("torchbss.steps" in str(program.graph)) == (backend == "auto")
    step = stored(program) if backend == "auto" else program.module()
    for chunk in wave.split(4, 2):
        y, state = step(chunk, state)
        outputs.append(y)
    expected, own = stream(wave)
    assert_close(torch.cat(outputs, 2)[..., 12:], expected, 1e-3)
    assert_close(stream.flush(state), stream.flush(own), 1e-3)


def test_an_online_separator_for_any_batch_and_length_with_gradients():
    online, X = OnlineNGIVA(step_size=nn.Parameter(torch.tensor(1.0))), mixture(3, 9, 2).cfloat()
    sizes, state = torch.export.AdditionalInputs(), online(X)[1].detach()
    few = X[:2, ..., :5].clone().requires_grad_()
    before = online(few)[1].detach()
    sizes.add((X, state)), sizes.add((few, before))
    step = export(online, (X, state), dynamic_shapes=sizes).module()
    torch.testing.assert_close(step(few, before), online(few, before))
    grads = (torch.autograd.grad(f(few, before)[0].abs().sum(), few)[0] for f in (step, online))
    assert_close(*grads, 1e-6)
