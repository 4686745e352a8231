"""One job at one shape: check it, then time it beside its fastest peer."""

import math
import statistics
import warnings
from itertools import product
from typing import NamedTuple

import torch

from torchbss import STFT, ops
from torchbss.objectives import best_sdr

from ..memory import Peak, capacity
from ..peers import Contender
from ..timing import seconds
from . import ceilings
from .inputs import RATE, SCORED, record
from .jobs import JOBS

# Peers are first tried on a part of the input. One that would take too long or too much memory
# for the whole is timed on that part and scaled up, which spares it the cost of a large input.
PEER_ENTRIES = 1 << 21  # of the spectra, on a CPU
PEER_FRAMES = 64  # of a loop over frames
HEAVY = 2e5  # With so many operations, a peer's graph fits in memory only for a second of audio.
PEER_SECONDS, PEER_MEGABYTES = 5, 6000
# Between the kernels and the torch form. With 16 sources, rounding alone moves a gradient by 5 %.
TOLERANCES = {"output": 0.03, "gradient": 0.15}


class Cell(NamedTuple):
    job: str
    shape: str
    direction: str
    ms: float
    peer: str
    peer_ms: float
    speed_up: float
    peer_scaled: bool  # whether its time and memory are those of a part, scaled up
    sdr: float
    peer_sdr: float
    megabytes: float
    peer_megabytes: float
    ceiling_share: float
    ceiling: str


class Trial:
    """A contender with its input made ready. Its figures are scaled up to the whole recording."""

    def __init__(self, contender, part, input, backward, scale=1.0):
        self.contender, self.part, self.gain = contender, part, contender.gain(input)
        self.input = contender.prepare(input if contender.power is None else input * self.gain)
        self.backward, self.scale, self.times = backward, scale, []

    def __call__(self):
        self.results = []
        x = self.input.detach().requires_grad_() if self.backward else self.input
        with torch.inference_mode(not self.backward):
            y = self.contender.run(x)
        if self.backward:
            y.backward(y.detach() / y.numel())
        self.results = [y.detach(), x.grad] if self.backward else [y]

    def time(self, device):
        self.times.append(seconds(self, device))

    def start(self, device):
        """Its first run, which also gives its peak memory."""
        with Peak(device) as peak:
            self.time(device)
        self.megabytes = peak.bytes / 1e6
        return self

    @property
    def median(self):
        return statistics.median(self.times[1:] or self.times) * self.scale


class Stand:
    """Makes trials of a job on parts of one recording."""

    def __init__(self, job, shape, backward, device, seed=0):
        self.job, self.backward, self.device = job, backward, device
        self.stft, self.whole = (
            STFT(shape.n_fft, shape.n_fft // 4),
            record(shape, job.talkers or 1, seed),
        )
        self.per_sample = shape.mics * (shape.n_fft // 2 + 1) / self.stft.hop  # entries of spectra

    def ours(self, part, job=None):
        lengths = part.lengths if self.job.on_waves else self.stft.frames(part.lengths)
        lengths = lengths if lengths.min() < lengths.max() else None
        contender = Contender(lambda x: (job or self.job).ours(x, lengths))
        return Trial(contender, part, self._input(part.wave), self.backward)

    def usable(self):
        usable = {
            name: peer
            for name, peer in self.job.peers.items()
            if not peer.numpy or (self.device.type == "cpu" and not self.backward)
        }
        if len(usable) > 1:
            usable.pop("plain torch", None)
        return usable

    def peers(self):
        """Those that may be the fastest, as (name, trial), on the padded batch or item by item."""
        batch, _, samples = self.whole.wave.shape
        ways = {1: float(self.whole.lengths.sum()) / samples, batch: 1.0}  # calls for so many items
        found = []
        for (name, peer), way in product(self.usable().items(), ways.items()):
            try:
                found.append((name, self.peer(peer, *way, cut=True), way))
            except (RuntimeError, ValueError) as error:  # such as a singular matrix
                warnings.warn(f"{name} failed: {error}", stacklevel=1)
        if not found:
            raise ArithmeticError("every peer failed")
        least = min(trial.median for _, trial, _ in found)
        for name, trial, (items, calls) in found:
            share = trial.scale / calls
            if trial.median < 1.5 * least:
                fits = (
                    trial.median < PEER_SECONDS * calls and trial.megabytes * share < PEER_MEGABYTES
                )
                whole = share > 1 and fits
                trial = self.peer(trial.contender, items, calls, cut=False) if whole else trial
                trial.megabytes *= trial.scale / calls
                yield name, trial

    def check(self, brief):
        """Refuse to time a wrong answer. `brief` is the job with too few iterations to drift."""
        samples = 24 * self.stft.hop if self.job.online else max(2 * RATE, 100 * self.stft.hop)
        fused, plain = (self.ours(self.whole.first(1, samples), brief) for _ in range(2))
        fused()
        with ops.backend("torch"):
            plain()
        for name, ours, definition in zip(TOLERANCES, fused.results, plain.results, strict=False):
            if not (error := torch.dist(ours, definition) / definition.norm()) < TOLERANCES[name]:
                raise ArithmeticError(f"the {name} differs from the torch form's by {error:.1e}")

    def check_memory(self):
        """Refuse a cell that would not fit, judging by one item of at most 8 s."""
        part = self.whole.first(1, SCORED)
        if (times := self.whole.lengths.sum() / part.lengths[0]) > 2 and self.backward:
            needed = times * self.ours(part).start(self.device).megabytes * 1e6
            if needed > 0.7 * capacity(self.device):
                raise MemoryError(f"it would take about {needed / 1e9:.0f} GB")

    def sdr(self, trial):
        """Of the first item, where the job separates and the trial saw enough of it."""
        y, samples = (
            (trial.contender.finish(trial.results[0]) / trial.gain)[:1].cpu(),
            trial.part.wave.shape[2],
        )
        enough = samples >= min(SCORED, self.whole.wave.shape[2])
        if not self.job.talkers or not enough or not y.isfinite().all():
            return math.nan
        y = y if self.job.on_waves else self.stft.inverse(y, samples)
        return float(best_sdr(y[..., -SCORED:], trial.part.talkers[..., -SCORED:]))

    def floor(self):
        entries, cost = self.per_sample * self.whole.lengths.double(), 3 if self.backward else 1
        # A CPU can finish one item while it is in cache.
        held = 8 * float(entries.max() if self.device.type == "cpu" else entries.sum())
        read = 8 * float(entries.sum()) * self.job.passes * cost
        operations = float(entries.sum()) / self.whole.wave.shape[1] * self.job.operations * cost
        return ceilings.floor(read, held, operations, self.device)

    def _input(self, wave):
        wave = wave.to(self.device)
        return wave.contiguous() if self.job.on_waves else self.stft(wave).contiguous()

    def peer(self, contender, items=1, calls=1, cut=False):
        """A started trial that stands for so many calls on so many items."""
        samples = size = self.whole.wave.shape[2]
        if cut and self.job.online:
            samples = min(samples, PEER_FRAMES * self.stft.hop)
        part = self.whole.first(items, samples)
        if cut and self.device.type == "cpu":
            most = int(max(PEER_ENTRIES / self.per_sample, SCORED))
            most = RATE if self.backward and self.job.operations > HEAVY else most
            part = part.first(max(most // samples, 1), most)
        scale = calls * items * size / part.wave[:, 0].numel()
        trial = Trial(contender, part, self._input(part.wave), self.backward, scale)
        return trial.start(self.device)


def measure(name, shape, backward, device, budget):
    """Contenders take turns for about `budget` seconds each. A very long call is timed once."""
    stand = Stand(JOBS[name](shape), shape, backward, device)
    stand.check(JOBS[name](shape, n_iter=3))
    stand.check_memory()
    rivals, ours = [*stand.peers()], stand.ours(stand.whole).start(device)
    if not all(result.isfinite().all() for result in ours.results):
        raise ArithmeticError("the result is not finite")
    trials = [ours, *(trial for _, trial in rivals)]
    for turn in range(50):
        if turn >= 3 and max(sum(trial.times) for trial in trials) > budget:
            break
        for trial in trials:
            if sum(trial.times) < (5 * budget if turn else PEER_SECONDS * bool(budget)):
                trial.time(device)
    peer, best = min(rivals, key=lambda pair: pair[1].median)
    least, ceiling = stand.floor()
    return Cell(
        *(name, str(shape), "backward" if backward else "forward"),
        *(1e3 * ours.median, peer, 1e3 * best.median, best.median / ours.median, best.scale != 1),
        *(stand.sdr(ours), stand.sdr(best)),
        *(ours.megabytes, best.megabytes, least / ours.median, ceiling),
    )
