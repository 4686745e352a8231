"""`torch.compile(fullgraph=True)`, under which a call is one operator."""

import copy
import gc
import weakref

import pytest
import torch
from common import assert_close
from torch import nn

from torchbss import (
    FIVE,
    GSS,
    MVDR,
    OGIVE,
    WPE,
    BlockwiseFrontEnd,
    FrontEnd,
    Graphed,
    OnlineNGIVA,
    StreamingFrontEnd,
)
from torchbss._util import opaque
from torchbss.cues import Activity, Direction, Mask


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def whole(module, backend="aot_eager", **options):
    return torch.compile(module, fullgraph=True, backend=backend, **options)


def front_end(separator, **options):
    return FrontEnd(separator, 4000, n_fft=32, **options)


class Model(nn.Module):
    """Learns before, in and after its front end, which it calls by name."""

    def __init__(self, front, cue=lambda _: None):
        super().__init__()
        self.front, self.cue, self.gain = front, cue, nn.Parameter(torch.tensor(0.9))

    def forward(self, wave, lengths=None, values=None):
        cue = None if values is None else self.cue(self.gain * values)
        return self.gain * self.front(cue=cue, lengths=lengths, wave=self.gain * wave).tanh()


def with_gradients(model, *arguments):
    y, given = model(*arguments), (a for a in arguments if getattr(a, "requires_grad", False))
    return y, *torch.autograd.grad(y.square().sum(), [*given, *model.parameters()])


MODELS = {
    "steps": (lambda: front_end(OGIVE(12, learn_steps=True)), None, None),
    "mask": (lambda: front_end(MVDR(), dereverb=WPE(2)), Mask, lambda n: (2, 17, n // 8 + 1)),
    "direction": (lambda: front_end(None), lambda v: Direction(torch.eye(3), v), lambda _: (3,)),
    "turns": (lambda: front_end(GSS(2, taps=1)), lambda v: Activity(v, 100), lambda _: (2, 15)),
}


@pytest.mark.parametrize("name", MODELS)
def test_one_program_gives_the_outputs_and_gradients_at_any_size(name):
    make, cue, shape = MODELS[name]
    model = Model(make(), cue)
    compiled = whole(model, dynamic=True)
    for batch, size, stance in (4, 800, "default"), (5, 1000, "fail_on_recompile"):
        wave, lengths = torch.randn(batch, 3, size), size - 50 * torch.arange(batch)
        values = shape and torch.rand(batch, *shape(size), requires_grad=True)
        arguments = wave.requires_grad_(), lengths, values
        with torch.compiler.set_stance(stance):
            found = with_gradients(compiled, *arguments)
        torch.testing.assert_close(found, with_gradients(model, *arguments))


def test_a_fit_comes_whole_and_each_module_has_its_own_program():
    wave = torch.randn(2, 3, 800)
    estimate = whole(lambda front: front.estimate(wave, [800, 700], history=True))
    for front in front_end(FIVE(1)), front_end(FIVE(2)):
        torch.testing.assert_close(estimate(front), front.estimate(wave, [800, 700], history=True))


@pytest.mark.parametrize("wrap", [BlockwiseFrontEnd, Graphed])
def test_front_ends_around_another(wrap):
    front, wave = wrap(front_end(FIVE(1))), torch.randn(1, 2, 800)
    with torch.inference_mode():
        assert torch.equal(whole(front)(wave), front(wave))


def test_a_stream_takes_chunks_of_any_size():
    stream = Graphed(StreamingFrontEnd(n_fft=16))
    compiled, state, own = whole(stream, "eager"), None, None
    for size in [7, 9, 5, 13, 2, 30, 11, 6, 7, 7, 7, 7]:
        chunk = torch.randn(2, 2, size)
        (y, state), (expected, own) = compiled(chunk, state), stream(chunk, own)
        assert torch.equal(y, expected)
    assert torch.equal(stream.flush(state), stream.flush(own))


def test_gradients_pass_through_a_state():
    online = OnlineNGIVA(step_size=nn.Parameter(torch.tensor(1.0)))
    stream, wave = StreamingFrontEnd(online, n_fft=16), torch.randn(2, 2, 50)

    def twice(wave):
        return stream(wave, stream(wave)[1])[0]

    found, expected = (
        torch.autograd.grad(f(wave.requires_grad_()).abs().sum(), [wave, online.step_size])
        for f in (whole(twice), twice)
    )
    torch.testing.assert_close(found, expected)


class Noisy(nn.Module):
    """Has random numbers, running statistics and a layer that autocast reaches."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(0.1), nn.Conv1d(2, 2, 1))

    def forward(self, wave):
        return self.layers(wave)


def test_compiling_leaves_no_trace_in_a_stage():
    model, wave = Model(front_end(FIVE(1), remove_offset=Noisy())), torch.randn(2, 2, 800)
    twin, found = copy.deepcopy(model), []
    for each in model, whole(twin):
        torch.manual_seed(1)
        with torch.autocast("cpu"):
            found.append(each(wave))
    assert_close(*found, 1e-6)
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


def test_nothing_outlives_its_use():
    model, wave = Model(front_end(FIVE(1))), torch.randn(1, 2, 800)
    compiled = whole(model)
    loss = compiled(wave).sum()
    loss.backward(retain_graph=True)
    assert len(opaque.GRAPHS) == 1
    loss.backward()
    compiled(wave)  # with no backward pass
    assert not opaque.GRAPHS
    front = weakref.ref(model.front)
    del model, compiled, loss
    torch.compiler.reset()
    gc.collect()
    assert front() is None


def test_what_cannot_be_right_is_refused():
    front, wave = front_end(FIVE(1), remove_offset=Noisy()), torch.randn(2, 2, 800)
    compiled = whole(front)
    with pytest.raises(ValueError, match="lengths must lie"):
        compiled(wave, torch.tensor([800, 801]))
    hidden = torch.ones((), requires_grad=True)
    front.remove_offset.forward = lambda wave, lengths: hidden * wave
    with pytest.raises(RuntimeError, match="must be a parameter"):
        compiled(wave)
