"""SDR against time, as each method is given more iterations."""

import statistics
from collections import defaultdict
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from . import jobs
from .cells import Stand
from .inputs import Shape

SCENES = 5

PANELS = {
    "One talker in noise, 6 microphones": (
        Shape(n_fft=1024),
        {
            "FrontEnd": (jobs.front_end, [1, 2, 4, 8]),
            "FIVE": (jobs.five, [1, 2, 4, 8]),
            "OGIVE": (jobs.ogive, [5, 20, 80, 320]),
        },
    ),
    "Two talkers, 2 microphones": (
        Shape(mics=2, n_fft=2048),
        {"AuxIVA": (jobs.auxiva, [2, 5, 15, 40]), "NGIVA": (jobs.ngiva, [10, 30, 100])},
    ),
    "Two talkers, 6 microphones": (
        Shape(n_fft=2048),
        {"AuxIVA, 2 outputs": (partial(jobs.auxiva, n_src=2), [2, 5, 15, 40])},
    ),
}


class Point(NamedTuple):
    panel: str
    method: str
    library: str
    iterations: int
    ms: float
    sdr: float


def points(device):
    """The median time and the mean SDR over a few scenes."""
    for panel, (shape, methods) in PANELS.items():
        for method, (make, counts) in methods.items():
            for n_iter in counts:
                job, found = make(shape, n_iter=n_iter), defaultdict(list)
                for seed in range(SCENES):
                    stand = Stand(job, shape, False, device, seed)
                    ours = stand.ours(stand.whole).start(device)
                    ours.time(device)
                    rivals = {name: stand.peer(peer) for name, peer in stand.usable().items()}
                    for library, trial in {"torchbss": ours, **rivals}.items():
                        found[library].append((1e3 * trial.median, stand.sdr(trial)))
                for library, pairs in found.items():
                    ms, sdr = zip(*pairs, strict=True)
                    middle = statistics.median(ms), statistics.mean(sdr)
                    yield Point(panel, method, library, n_iter, *middle)


def plot(found, path):
    lines = defaultdict(lambda: defaultdict(list))
    for point in found:
        lines[point.panel][point.library, point.method].append((point.ms, point.sdr))
    figure = Figure((4.2 * len(lines), 4.4), layout="constrained")
    for axes, (panel, curves) in zip(
        figure.subplots(1, len(lines), squeeze=False)[0], lines.items(), strict=True
    ):
        for (library, method), curve in sorted(curves.items(), key=lambda c: c[0][0] != "torchbss"):
            style = (
                {"marker": "o", "lw": 2.5} if library == "torchbss" else {"marker": ".", "ls": "--"}
            )
            label = f"{library}, {method.partition(',')[0]}"
            axes.plot(*zip(*curve, strict=True), label=label, **style)
        axes.set(
            title=panel, xscale="log", xlabel="Milliseconds for 8 s of audio", ylabel="SDR, dB"
        )
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
        axes.legend(
            fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, frameon=False
        )
    figure.savefig(path, dpi=100)
