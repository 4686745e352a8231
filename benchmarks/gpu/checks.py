"""The kernels in single precision against the torch form in double, forward and backward."""

from collections import Counter
from functools import partial
from unittest import mock

import torch

from torchbss import (
    FIVE,
    GEV,
    MVDR,
    NGIVA,
    OGIVE,
    WPE,
    AuxIVA,
    FrontEnd,
    Graphed,
    OnlineAuxIVA,
    OnlineNGIVA,
    OnlineSpeechExtractor,
    StreamingFrontEnd,
    functional,
    ops,
    priors,
)
from torchbss._util.trees import tensors_in
from torchbss.cues import Activity, Direction, Mask
from torchbss.ops.fusion import Fused

from .inputs import mask_of
from .runner import Case

FRAMES, STREAM_FRAMES = 150, 24  # the most in a check; a stream's torch form is a slow loop
# The relative error allowed in results and in gradients.
PASS_TOLERANCES, MODULE_TOLERANCES = (1e-4, 1e-4), (5e-3, 3e-2)

# From laid-out spectra, filters, weights and a power law's coefficients.
PASSES = {
    "covariance": lambda frames, W, g, c: frames.covariance(),
    "project": lambda frames, W, g, c: frames.project(W).spectra(),
    "power": lambda frames, W, g, c: frames.power(W, pooled=False),
    "pooled power": lambda frames, W, g, c: frames.power(W, pooled=True),
    "moment": lambda frames, W, g, c: frames.moment(W, g),
    "pooled moment": lambda frames, W, g, c: frames.moment(W, g[:, :1]),
    "covariances": lambda frames, W, g, c: frames.covariances(g),
    "pooled covariances": lambda frames, W, g, c: frames.covariances(g[:, :1]),
    "forms": lambda frames, W, g, c: frames.forms(W[..., None].conj() * W[..., None, :]),
    "energy": lambda frames, W, g, c: frames.energy(),
    "power-law moment": lambda frames, W, g, c: frames.power_law_moment(W, c),
    "fixed power-law moment": lambda frames, W, g, c: frames.power_law_moment(W, c.detach()),
    "past projection": lambda frames, W, g, c: frames.project_past(
        torch.cat([W, W.flip(3), 2 * W], 3), [0, 1, 6]
    ).spectra(),
    "regression": lambda frames, W, g, c: frames.regress(g[:, :, :1], 1 + c[0], [1, 3])[0],
}


def _wpd(X, lengths):
    mask = mask_of(X)
    filters = functional.wpd(X, functional.covariance(X, mask, lengths), mask, lengths, taps=2)
    return functional.apply_filters(filters, X, lengths)


def _stream(module):
    def run(X, _):
        first, state = module(X[..., :1])
        return torch.cat([first, module(X[..., 1:STREAM_FRAMES], state)[0]], 3)

    return run


def _live(stream, wave, _):
    return stream(wave[..., : STREAM_FRAMES * stream.stft.hop])[0]


# From a setup to a function of the input and its lengths. The first are checked on its
# microphones, so that the timings find them compiled. The others take three, and compile quickly.
MODULES = {
    "FrontEnd": lambda setup: FrontEnd(n_fft=setup.stft.n_fft),
    "FrontEnd FIVE": lambda setup: FrontEnd(FIVE(), n_fft=setup.stft.n_fft),
    "AuxIVA": lambda _: AuxIVA(2),
    "OnlineAuxIVA": lambda _: _stream(OnlineAuxIVA()),
    "OnlineNGIVA": lambda _: _stream(OnlineNGIVA()),
    "OGIVE": lambda _: OGIVE(3),
    "NGIVA": lambda _: NGIVA(3),
    "MVDR": lambda _: lambda X, lengths: MVDR()(X, lengths, Mask(mask_of(X))),
    "WPE": lambda _: WPE(),
}
VARIANTS = {
    "StreamingFrontEnd": lambda setup: partial(_live, StreamingFrontEnd(n_fft=setup.stft.n_fft)),
    "StreamingFrontEnd speech": lambda setup: partial(
        _live, StreamingFrontEnd(OnlineSpeechExtractor(), n_fft=setup.stft.n_fft, max_latency=0.008)
    ),
    "FIVE in blocks": lambda _: FIVE(2, block=32),
    "OGIVE in blocks": lambda _: OGIVE(2, block=32),
    "AuxIVA ip": lambda _: AuxIVA(2, n_src=2, update="ip"),
    "AuxIVA iss": lambda _: AuxIVA(2, update="iss"),
    "OGIVE band": lambda _: partial(OGIVE(2, preconditioner="band"), sample_rate=16000),
    "OGIVE natural": lambda _: OGIVE(2, preconditioner="natural", rule="gradient", step_size=0.5),
    "NGIVA scaled": lambda _: NGIVA(2, rule="scaled"),
    "FIVE Smoothed": lambda _: FIVE(2, prior=priors.Smoothed()),
    "GEV": lambda _: lambda X, lengths: GEV()(X, lengths, Mask(mask_of(X))),
    "WPD": lambda _: _wpd,
    "OnlineNGIVA paper": lambda _: _stream(OnlineNGIVA(safeguards=False, step_size=0.1)),
}


# From a setup to the arguments of `FrontEnd`, and a cue.
GRAPHED = {
    "the default": lambda setup: ({}, None),
    "a direction": lambda setup: ({}, Direction(torch.eye(3)[: setup.mics] / 20, [1, 1, 1])),
    "segments": lambda setup: ({"separator": FIVE()}, Activity.of_segments([(0.1, 0.5)])),
    "WPE and MVDR": lambda setup: (
        {"separator": MVDR(), "dereverb": WPE()},
        Mask(mask_of(setup.spectra(1))),
    ),
    "AuxIVA": lambda setup: ({"separator": AuxIVA(3, n_src=2)}, None),
    "OGIVE": lambda setup: ({"separator": OGIVE(3)}, None),
    "NGIVA": lambda setup: ({"separator": NGIVA(3)}, None),
}


def cases(setup):
    """The most important first."""
    setup = setup._replace(frames=min(setup.frames, FRAMES), recordings=None)
    few = setup._replace(mics=min(setup.mics, 3))
    found = [Case(f"check passes, {setup.mics} mics", partial(passes, setup))]
    found.append(Case("check fused functions", partial(fused_functions, setup)))
    found += [Case(f"check {name}", partial(module, setup, name)) for name in MODULES]
    found += [Case(f"check {name}", partial(module, few, name)) for name in VARIANTS]
    for mics in sorted({2, 16} - {setup.mics}):
        found.append(Case(f"check passes, {mics} mics", partial(passes, setup._replace(mics=mics))))
    found.append(Case("check determinism", partial(determinism, few)))
    if setup.device.type == "cuda":
        found.append(Case("check many streams", partial(many_streams, setup._replace(mics=2))))
        found += [Case(f"check graph of {name}", partial(graph, few, name)) for name in GRAPHED]
        found.append(Case("check graph of a stream", partial(stream_graph, few)))
        found.append(Case("check graph of training", partial(graph_training, few)))
        found.append(Case("check captured training", partial(captured_training, few)))
    return found


def passes(setup):
    lengths = torch.tensor([setup.frames - 1, setup.frames // 3], device=setup.device)
    X = torch.randn(2, *setup[2:5], dtype=torch.cfloat, device=setup.device)
    X = X.masked_fill(~ops.valid(lengths, setup.frames)[:, None, None], torch.nan)
    coefficients = X.real.new_tensor([0.5, 0.8, 0.7])
    for name, function in PASSES.items():

        def run(X, *others, function=function):
            return function(ops.lay_out(X, lengths), *others)

        records = []
        for rows in (1, setup.mics):
            W = torch.randn_like(X[:, :, :rows, :1].expand(-1, -1, -1, setup.mics))
            inputs = X, W, torch.rand_like(X.real[:, :, :rows]), coefficients
            records += compare(setup, run, inputs, PASS_TOLERANCES)
        yield {"pass": name, **max(records, key=lambda r: (r["status"] != "ok", r["error"]))}


def module(setup, name):
    function = (MODULES | VARIANTS)[name](setup)
    x = setup.wave(2) if "FrontEnd" in name else setup.spectra(2)
    lengths = [x.shape[-1], x.shape[-1] * 7 // 8]
    yield from compare(setup, lambda x: function(x, lengths), [x], MODULE_TOLERANCES)


def fused_functions(setup):
    """Each call of one against its torch form. Wrong screening would hardly show in an output."""
    call, errors = Fused.__call__, Counter()

    def checked(self, *arguments):
        found = call(self, *arguments)
        if isinstance(arguments[0], torch.Tensor):
            with ops.backend("torch"):
                expected = self.plain(*arguments)
            pairs = zip(tensors_in(found), tensors_in(expected), strict=True)
            error = max(
                _error(*(x.to(torch.cdouble).nan_to_num(0, 1, -1) for x in p)) for p in pairs
            )
            name = f"{self.__module__.rpartition('.')[2]}.{self.__name__}"
            errors[name] = max(errors[name], error)
        return found

    wave, rate = setup.wave(3), 4 * setup.stft.hop * 16
    wave[1, 0] = 0
    wave[2, 1] += 30 * wave[2, 0] * (torch.rand_like(wave[2, 0]) < 0.002)
    lengths = [wave.shape[2], wave.shape[2] * 7 // 8, wave.shape[2]]
    with mock.patch.object(Fused, "__call__", checked), ops.backend(setup.backend), torch.no_grad():
        for separator in (None, FIVE(2), NGIVA(2), AuxIVA(1, prior=priors.LowRank())):
            FrontEnd(separator, rate, n_fft=setup.stft.n_fft)(wave, lengths)
        FrontEnd(FIVE(1), rate, n_fft=setup.stft.n_fft)(
            wave, lengths, Activity.of_segments([(0, 0.1)])
        )
        _live(StreamingFrontEnd(n_fft=setup.stft.n_fft), wave[:, :2], None)
    for name, error in errors.items():
        status = "ok" if error < MODULE_TOLERANCES[0] else "wrong"
        yield {"function": name, "status": status, "error": error}


def determinism(setup):
    """With torch's deterministic algorithms the default must run, and repeat to the bit."""
    front, wave = FrontEnd(n_fft=setup.stft.n_fft), setup.wave(2)
    torch.use_deterministic_algorithms(True)
    try:
        with ops.backend(setup.backend):
            runs = [_results(front, [wave], backward=True) for _ in range(2)]
    finally:
        torch.use_deterministic_algorithms(False)
    yield {"status": "ok" if all(map(torch.equal, *runs)) else "wrong"}


def many_streams(setup):
    """More than the card holds at once, since their warps wait for each other."""
    X, separator = setup._replace(frames=20).spectra(3), OnlineNGIVA()
    many, few = separator(X.repeat(600, 1, 1, 1))[0], separator(X)[0]
    yield {"status": "ok" if torch.equal(many, few.repeat(600, 1, 1, 1)) else "wrong"}


def graph(setup, name):
    """On new data each time, with a dead channel and then NaN once a graph is in use."""
    arguments, cue = GRAPHED[name](setup)
    front = FrontEnd(n_fft=setup.stft.n_fft, **arguments).to(setup.device)
    graphed, errors = Graphed(front), []
    for call in range(8):
        wave = setup.wave(9)
        wave[0, 0] *= call != 4
        wave[8, 0, 0] *= torch.nan if call == 5 else 1
        lengths = [wave.shape[2] - 100 * item for item in range(9)]
        fits = [module.estimate(wave, lengths, cue) for module in (graphed, front)]
        errors.append(_error(*(fit.output.nan_to_num() for fit in fits)))
        errors.append(float(not torch.equal(*(fit.status for fit in fits))))
    yield _replayed(graphed, max(errors))


def stream_graph(setup):
    stream, wave = StreamingFrontEnd(OnlineNGIVA(), n_fft=setup.stft.n_fft), setup.wave(2)
    graphed, state, outputs = Graphed(stream), None, []
    for chunk in wave.split(setup.stft.hop * 3 // 2, 2):
        y, state = graphed(chunk, state)
        outputs.append(y)
    yield _replayed(graphed, _error(torch.cat(outputs, 2), stream(wave)[0]))


def graph_training(setup):
    """Of the input, a mask and weights that change, with two calls before each backward pass."""
    front = FrontEnd(FIVE(2, prior=priors.Neural(4, 1)), n_fft=setup.stft.n_fft).to(setup.device)
    graphed, errors = Graphed(front), []
    for _ in range(2):
        wave, results = setup.wave(2), []
        leaves = wave.requires_grad_(), mask_of(setup.spectra(2)).requires_grad_()
        leaves += (*front.parameters(),)
        for module in (graphed, front):
            y = module(wave, None, Mask(leaves[1])) + module(wave.flip(2), None, Mask(leaves[1]))
            found = torch.autograd.grad(y.square().sum(), leaves, materialize_grads=True)
            results.append([y.detach(), *found[:2], torch.cat([g.flatten() for g in found[2:]])])
        errors += map(_error, *results)
        for weight in leaves[2:]:
            weight.detach().add_(0.1 * torch.randn_like(weight))
    yield _replayed(graphed, max(errors), MODULE_TOLERANCES[1])


def captured_training(setup):
    """Torch's own capture of both passes, in which every branch is taken."""
    front = FrontEnd(n_fft=setup.stft.n_fft, align=False)
    captured = torch.cuda.make_graphed_callables(
        lambda x: front(x), (setup.wave(2).requires_grad_(),)
    )
    wave = setup.wave(2)
    error = max(map(_error, *(_results(f, [wave], backward=True) for f in (captured, front))))
    yield {"status": "ok" if error < MODULE_TOLERANCES[1] else "wrong", "error": error}


def _replayed(graphed, error, tolerance=MODULE_TOLERANCES[0]):
    status = "ok" if error < tolerance else "wrong"
    return {
        "status": status if any(graphed._replay.graphs.values()) else "no graph",
        "error": error,
    }


def _error(actual, expected):
    return float(
        ((actual - expected).norm() / expected.norm().clamp_min(1e-30)).nan_to_num(torch.inf)
    )


def compare(setup, function, inputs, tolerances):
    """A record for the result, and then one for the gradients, whose kernels compile slowly."""
    wide = [x.to(torch.promote_types(x.dtype, torch.double)) for x in inputs]
    for backward, tolerance in zip((False, True), tolerances, strict=True):
        with ops.backend(setup.backend):
            if ops.backend_for(setup.device, torch.cfloat, setup.mics) == "torch":
                raise RuntimeError("the kernels do not run here")
            actual = _results(function, inputs, backward)
        with ops.backend("torch"):
            expected = _results(function, wide, backward)
        error = max(map(_error, actual, expected))
        direction = "backward" if backward else "forward"
        yield {
            "status": "ok" if error < tolerance else "wrong",
            "direction": direction,
            "error": error,
        }


def _results(function, inputs, backward):
    leaves = [x.clone().requires_grad_(backward) for x in inputs]
    y = function(*leaves)
    if not backward:
        return [y]
    pattern = torch.randn(y.shape, generator=torch.Generator().manual_seed(1), dtype=torch.cfloat)
    loss = (y * pattern.to(y.device)).real.sum()
    return [y.detach(), *torch.autograd.grad(loss, leaves, materialize_grads=True)]
