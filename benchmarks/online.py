"""Redo Figures 2 to 4 of the online IVA paper on a folder of scenes, with online AuxIVA beside it.

    python -m benchmarks.online SCENES [--plot online.png]

A scene is NAME.npz with `images` (source, mic, sample), whose sum is the recording, and `rate`. All
scenes have one shape, with as many sources as microphones. Needs fast_bss_eval.
"""

import argparse
import sys
from pathlib import Path

import fast_bss_eval
import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure

from torchbss import OnlineAuxIVA, OnlineNGIVA, StreamingFrontEnd
from torchbss.priors import Laplace, StudentT

WINDOW = 10  # seconds that each point of a curve scores
NUS = 1, 10, 100, 1000, 10000
STEP_SIZES = 0.25, 0.5, 1, 2, 4, 8, 16


class Scenes:
    def __init__(self, images, rate):
        self.images, self.rate, self.seconds = images, rate, images.shape[3] // rate

    @classmethod
    def read(cls, folder):
        stored = [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]
        if len({(scene["images"].shape, int(scene["rate"])) for scene in stored}) != 1:
            raise ValueError(f"{folder} must hold NAME.npz scenes of one shape and rate")
        scenes = cls(np.stack([scene["images"] for scene in stored]), int(stored[0]["rate"]))
        if scenes.images.shape[1] != scenes.images.shape[2] or scenes.seconds < 4 * WINDOW:
            raise ValueError(f"scenes need a source per microphone, and {4 * WINDOW} s or more")
        return scenes

    def changed(self, axis):
        """From halfway on, the talkers (axis 1) or the microphones (axis 2) are reversed."""
        first, second = np.split(self.images, [self.middle * self.rate], 3)
        return Scenes(np.concatenate([first, np.flip(second, axis)], 3), self.rate)

    @property
    def middle(self):
        return self.seconds // (2 * WINDOW) * WINDOW

    @torch.inference_mode()
    def emitted(self, separator, max_latency=None):
        stream = StreamingFrontEnd(separator, self.rate, max_latency=max_latency)
        y, state = stream(torch.from_numpy(self.images.sum(1)).float())
        return torch.cat([y, stream.flush(state)], 2).double().numpy()

    def score(self, outputs, start, end):
        """SDR and SIR in dB, the mean over scenes and talkers in the best order."""
        span = slice(start * self.rate, end * self.rate)
        pairs = zip(self.images[:, :, 0, span].astype(float), outputs[..., span], strict=True)
        return np.mean([fast_bss_eval.bss_eval_sources(*pair)[:2] for pair in pairs], (0, 2))

    def curve(self, outputs):
        """Times, SDR and SIR, each over the window that ends at its time."""
        ends = np.arange(WINDOW, self.seconds + 1, WINDOW)
        return ends, *np.transpose([self.score(outputs, end - WINDOW, end) for end in ends])

    def summary(self, outputs):
        spans = (10, 30), (self.seconds - 30, self.seconds)
        return np.concatenate([self.score(outputs, *span) for span in spans])


def sweep(scenes):
    """Per prior, OnlineNGIVA with the step size that has the best mean of early and late SDR."""
    print("OnlineNGIVA: SDR in dB over seconds 10 to 30 / over the last 30\n")
    print("| μ |", " | ".join(map(str, STEP_SIZES)), "|\n|---|" + "--:|" * len(STEP_SIZES))
    best = {}
    for name, prior in ({"Laplace": Laplace()} | {f"ν = {nu}": StudentT(nu) for nu in NUS}).items():
        trials = [OnlineNGIVA(prior=prior, step_size=size) for size in STEP_SIZES]
        sdr = np.array([scenes.summary(scenes.emitted(trial))[::2] for trial in trials])
        print(f"| {name} |", " | ".join(f"{a:.1f} / {b:.1f}" for a, b in sdr), "|", flush=True)
        chosen = trials[sdr.sum(1).argmax()]
        best[f"{name}, μ = {chosen.step_size:g}"] = chosen
    return best


def run(scenes):
    swept = sweep(scenes)
    contenders = {
        "OnlineNGIVA()": OnlineNGIVA(),
        "OnlineNGIVA, Student's t": OnlineNGIVA(prior=StudentT()),
        "OnlineAuxIVA()": OnlineAuxIVA(),
        "OnlineAuxIVA, Student's t": OnlineAuxIVA(prior=StudentT()),
        "OnlineAuxIVA(masking=0)": OnlineAuxIVA(masking=0),
    }
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    (sdr_axis, sir_axis), (sweep_axis, change_axis) = figure.subplots(2, 2)
    print("\n| | SDR, 10 to 30 s | SIR | SDR, last 30 s | SIR |\n|---|--:|--:|--:|--:|")
    for name, separator in contenders.items():
        outputs = scenes.emitted(separator)
        print(f"| {name} |", " | ".join(f"{x:.2f}" for x in scenes.summary(outputs)), "|")
        times, sdr, sir = scenes.curve(outputs)
        colour = "C0" if "masking" in name else "C3" if "Aux" in name else "k"
        style = {"color": colour, "linestyle": "--" if "Student" in name else "-"}
        sdr_axis.plot(times, sdr, label=name, **style)
        sir_axis.plot(times, sir, label=name, **style)
        if name == "OnlineAuxIVA()":
            sweep_axis.plot(times, sdr, label=name, **style)
    for name in ("OnlineAuxIVA()", "OnlineNGIVA()"):
        figures = scenes.summary(scenes.emitted(contenders[name], 0.016))
        print(f"| {name} at 16 ms |", " | ".join(f"{x:.2f}" for x in figures), "|")
    colours = ["k", *colormaps["viridis"](np.linspace(0.15, 0.9, len(NUS)))]
    for (name, separator), colour in zip(swept.items(), colours, strict=True):
        sweep_axis.plot(*scenes.curve(scenes.emitted(separator))[:2], label=name, color=colour)

    print(f"\nSDR in dB in each {WINDOW} s after a change at {scenes.middle} s\n")
    followers = {
        "OnlineNGIVA()": (OnlineNGIVA(), "k"),
        "OnlineAuxIVA()": (OnlineAuxIVA(), "C3"),
        "OnlineAuxIVA(forgetting=0.98)": (OnlineAuxIVA(forgetting=0.98), "C1"),
    }
    for change, axis in (("talkers swap seats", 1), ("scene is mirrored", 2)):
        changed = scenes.changed(axis)
        for name, (separator, colour) in followers.items():
            times, sdr, _ = changed.curve(changed.emitted(separator))
            print(
                f"| {change} | {name} |",
                " | ".join(f"{x:.1f}" for x in sdr[times > scenes.middle]),
                "|",
            )
            if axis == 2:
                change_axis.plot(times, sdr, label=name, color=colour)

    titles = "Figure 2: SDR", "Figure 3: SIR", "Figure 4: OnlineNGIVA by prior, each at its best μ"
    titles += (f"The scene is mirrored at {scenes.middle} s",)
    for axis, title in zip(figure.axes, titles, strict=True):
        measure = "SIR" if axis is sir_axis else "SDR"
        axis.set(title=title, xlabel="Time (s)", ylabel=f"{measure} over the last {WINDOW} s (dB)")
        axis.grid(alpha=0.3)
        axis.legend(loc="lower right", fontsize=8)
    return figure


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenes", type=Path)
    parser.add_argument("--plot", type=Path, default="online.png")
    args = parser.parse_args()
    try:
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        run(Scenes.read(args.scenes)).savefig(args.plot, dpi=100)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
