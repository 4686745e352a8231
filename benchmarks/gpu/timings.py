"""Each module's time, beside plain torch's and that of one read of its spectra."""

import statistics
from functools import partial

import torch

from torchbss import (
    FIVE,
    MVDR,
    NGIVA,
    OGIVE,
    WPE,
    AuxIVA,
    FrontEnd,
    Graphed,
    OnlineAuxIVA,
    OnlineNGIVA,
    StreamingFrontEnd,
    ops,
)
from torchbss.cues import Mask

from .. import plain
from ..timing import seconds
from .inputs import mask_of
from .runner import Case

BUDGET = 0.3  # seconds of timing for each contender
LOOPED_FRAMES = 32  # A plain loop over frames is timed on so many, and scaled up.


def _contenders(name, setup, X):
    """Ours and plain torch's, with as many iterations. The default meets WPE and FIVE.

    A batch front end has frames of twice the length, as it has by default.
    """
    n_fft, mask = setup.stft.n_fft, mask_of(X)
    waves = partial(plain.between_transforms, n_fft=2 * n_fft)
    five = partial(plain.five, n_iter=4)
    return {
        "FrontEnd": lambda: (FrontEnd(n_fft=2 * n_fft), waves(lambda X: five(plain.wpe(X)))),
        "FrontEnd FIVE": lambda: (FrontEnd(FIVE(), n_fft=2 * n_fft), waves(five)),
        "FIVE": lambda: (FIVE(5), partial(plain.five, n_iter=5)),
        "OGIVE": lambda: (OGIVE(50), partial(plain.ogive, n_iter=50)),
        "AuxIVA": lambda: (AuxIVA(20), partial(plain.auxiva, n_iter=20)),
        "NGIVA": lambda: (NGIVA(20), partial(plain.ngiva, n_iter=20)),
        "MVDR": lambda: (partial(MVDR(), cue=Mask(mask)), partial(plain.mvdr, mask=mask)),
        "WPE": lambda: (WPE(), plain.wpe),
        "StreamingFrontEnd": lambda: (
            StreamingFrontEnd(n_fft=n_fft),
            plain.between_transforms(plain.online_auxiva, n_fft),
        ),
        "OnlineAuxIVA": lambda: (OnlineAuxIVA(), plain.online_auxiva),
        "OnlineNGIVA": lambda: (OnlineNGIVA(), plain.online_ngiva),
    }[name]()


BATCH = "FrontEnd", "FrontEnd FIVE", "FIVE", "OGIVE", "AuxIVA", "NGIVA", "MVDR", "WPE"
ONLINE = "StreamingFrontEnd", "OnlineAuxIVA", "OnlineNGIVA"


def cases(setup, batches):
    found = [
        Case(f"time {name} {direction}", partial(timed, setup, name, batches, direction))
        for direction in ("forward", "backward")
        for name in (*BATCH, *ONLINE)
    ]
    return [Case("time a stream's hop", partial(hop_by_hop, setup, batches)), *found]


def timed(setup, name, batches, direction):
    backward, on_gpu = direction == "backward", setup.device.type == "cuda"
    for batch in batches:
        X = setup.spectra(batch)
        x, (ours, theirs) = (
            setup.wave(batch) if "FrontEnd" in name else X,
            _contenders(name, setup, X),
        )
        read = _median(torch.view_as_real(X).sum, setup.device)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
        with ops.backend(setup.backend):
            own = _median(partial(_call, ours, x, backward), setup.device)
        record = {"batch": batch, "ms": 1e3 * own, "reads_of_X": own / read}
        if on_gpu:
            record["megabytes"] = (torch.cuda.max_memory_allocated() - held) / 1e6
        if on_gpu and isinstance(ours, FrontEnd):
            record["graph_ms"] = 1e3 * _median(_graphed(ours, x, backward), setup.device)
        share = min(LOOPED_FRAMES / setup.frames, 1) if name in ONLINE else 1
        try:
            part = x[..., : round(share * x.shape[-1])]
            other = _median(partial(_call, theirs, part, backward), setup.device) / share
            record |= {"plain_ms": 1e3 * other, "speed_up": other / own}
        except RuntimeError as error:  # such as a lack of memory
            record["plain_failed"] = str(error)[:80]
        yield record


def _graphed(front, x, backward):
    graphed = Graphed(front)
    for _ in range(2):
        _call(graphed, x, backward)
    return partial(_call, graphed, x, backward)


@torch.inference_mode()
def hop_by_hop(setup, batches):
    """One hop of a stream, from a chunk on the card to its output there."""
    stream = StreamingFrontEnd(n_fft=setup.stft.n_fft)
    for batch in batches:
        chunk, record = setup.wave(batch)[..., : stream.stft.hop].clone(), {"batch": batch}
        for name, module in (("ms", stream), ("graph_ms", Graphed(stream))):
            state = None
            for _ in range(8):
                state = module(chunk, state)[1]
            record[name] = 1e3 * _median(partial(module, chunk, state), setup.device)
        yield record


def _call(function, x, backward):
    with torch.inference_mode(not backward):
        y = function(x.detach().requires_grad_() if backward else x)
    y = y[0] if isinstance(y, tuple) else y
    if backward:
        y.backward(y.detach() / y.numel())


def _median(function, device):
    """After a warm-up. A slow call is timed once."""
    times = [seconds(function, device)]
    while len(times) < 2 or (sum(times[1:]) < BUDGET and len(times) < 30):
        times.append(seconds(function, device))
    return statistics.median(times[1:])
