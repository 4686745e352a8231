"""One job at one shape: check it, then time it beside its fastest peer."""

import math
import statistics
from functools import partial
from typing import NamedTuple

import torch

from torchbss import STFT, ops
from torchbss.objectives import best_sdr

from ..memory import Peak
from ..timing import seconds
from . import ceilings
from .inputs import RATE, SCORED, record

# On a CPU, a peer is timed on this much and scaled up, which spares it the cost of a large input.
PEER_ENTRIES = 1 << 22  # of the spectra; a quarter of it with the backward pass
PEER_FRAMES = 64  # of a loop over frames
TOLERANCE = 0.05  # between the kernels and the torch form, after all iterations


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
    """A contender with its input made ready."""

    def __init__(self, run, inputs, finish, backward, scale=1.0):
        self.run, self.inputs, self.finish = run, inputs, finish
        self.backward, self.scale = backward, scale
        self.times, self.outputs, self.gradient = [], [], None

    def __call__(self):
        self.outputs = []
        for x in self.inputs:
            with torch.inference_mode(not self.backward):
                y = self.run(x := x.detach().requires_grad_() if self.backward else x)
            if self.backward:
                y.backward(y.detach() / y.numel())
                y, self.gradient = y.detach(), x.grad
            self.outputs.append(y)

    def time(self, device):
        self.times.append(seconds(self, device))
        return self.times[-1] * self.scale

    def first(self, device):
        """Its first run, which also gives its peak memory."""
        with Peak(device) as peak:
            taken = self.time(device)
        self.megabytes = peak.bytes * self.scale / 1e6 if len(self.inputs) == 1 else peak.bytes / 1e6
        return taken

    @property
    def median(self):
        return statistics.median(self.times[1:] or self.times) * self.scale


class Stand:
    """Makes trials of a job on parts of one recording."""

    def __init__(self, job, shape, backward, device):
        self.job, self.backward, self.device = job, backward, device
        self.stft, self.whole = STFT(shape.n_fft, shape.n_fft // 4), record(shape, job.talkers or 1)
        self.per_sample = shape.mics * (shape.n_fft // 2 + 1) / self.stft.hop  # entries of spectra

    def ours(self, part):
        lengths = part.lengths if self.job.on_waves else self.stft.frames(part.lengths)
        lengths = lengths if lengths.min() < lengths.max() else None
        run = lambda x: self.job.ours(x, lengths)  # noqa: E731
        return Trial(run, [self._input(part.wave)], lambda y: y, self.backward)

    def peers(self):
        """Each on the padded batch, and item by item: {(name, way): (trial, its part)}."""
        usable = {
            name: peer
            for name, peer in self.job.peers.items()
            if not peer.numpy or (self.device.type == "cpu" and not self.backward)
        }
        if len(usable) > 1:
            usable.pop("plain torch", None)
        part, found = self._peers_part(), {}
        ways = {"batched": ([part.wave], self.whole.wave.numel() / part.wave.numel())}
        if len(self.whole.wave) > 1:
            scale = float(self.whole.lengths.sum() / part.lengths[0])
            ways["by item"] = [part.wave[:1]], scale
        for name, peer in usable.items():
            for way, (waves, scale) in ways.items():
                inputs = [peer.prepare(self._input(wave)) for wave in waves]
                found[name, way] = Trial(peer.run, inputs, peer.finish, self.backward, scale)
        return found, part

    def check(self):
        """Refuse to time a wrong answer."""
        samples = 24 * self.stft.hop if self.job.online else max(2 * RATE, 100 * self.stft.hop)
        fused, plain = (self.ours(self.whole.first(1, samples)) for _ in range(2))
        fused()
        with ops.backend("torch"):
            plain()
        pairs = {"output": (fused.outputs[0], plain.outputs[0])}
        pairs |= {"gradient": (fused.gradient, plain.gradient)} if self.backward else {}
        for name, (ours, definition) in pairs.items():
            if not (error := torch.dist(ours, definition) / definition.norm()) < TOLERANCE:
                raise ArithmeticError(f"the {name} differs from the torch form's by {error:.1e}")

    def sdr(self, trial, part):
        """Of the first item, where the job separates and the trial saw enough of it."""
        y, samples = trial.finish(trial.outputs[0])[:1].cpu(), part.wave.shape[2]
        enough = samples >= min(SCORED, self.whole.wave.shape[2])
        if not self.job.talkers or not enough or not y.isfinite().all():
            return math.nan
        y = y if self.job.on_waves else self.stft.inverse(y, samples)
        return float(best_sdr(y[..., -SCORED:], part.talkers[..., -SCORED:]))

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

    def _peers_part(self):
        batch, _, samples = self.whole.wave.shape
        if self.job.online:
            samples = min(samples, PEER_FRAMES * self.stft.hop)
        if self.device.type == "cpu":
            most = max(PEER_ENTRIES / (4 if self.backward else 1) / self.per_sample, SCORED)
            samples, batch = min(samples, int(most)), max(int(most // samples), 1)
        return self.whole.first(batch, samples)


def measure(name, job, shape, backward, device, budget):
    """Contenders take turns for `budget` seconds, but a call that takes longer is timed once."""
    stand = Stand(job, shape, backward, device)
    stand.check()
    ours, (rivals, part) = stand.ours(stand.whole), stand.peers()
    first = {key: trial.first(device) for key, trial in rivals.items()}
    rivals = {key: rivals[key] for key in first if first[key] < 2 * min(first.values())}
    ours.first(device)
    if not all(result.isfinite().all() for result in (*ours.outputs, ours.gradient) if result is not None):
        raise ArithmeticError("the result is not finite")

    for turn in range(100):
        trials = [t for t in (ours, *rivals.values()) if sum(t.times) < budget * (1 + (turn < 3))]
        list(map(partial(Trial.time, device=device), trials))
        if len(trials) <= len(rivals) and turn >= 3:
            break
    (peer, _), best = min(rivals.items(), key=lambda pair: pair[1].median)
    least, ceiling = stand.floor()
    return Cell(
        *(name, str(shape), "backward" if backward else "forward"),
        *(1e3 * ours.median, peer, 1e3 * best.median, best.median / ours.median, best.scale != 1),
        *(stand.sdr(ours, stand.whole), stand.sdr(best, part)),
        *(ours.megabytes, best.megabytes, least / ours.median, ceiling),
    )
