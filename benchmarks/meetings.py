"""Score and time the front ends on meetings, with their true turns and without.

    python -m benchmarks.meetings SCENES [--methods NAME ...] [--peer MODULE:FUNCTION] [--wer]
    python -m benchmarks.meetings SCENES --rough | --clocks | --speed [--peer MODULE:FUNCTION]
    python -m benchmarks.meetings SCENES --hour | --picture FILE | --one-output

A scene is an .npz file with `images` (source, mic, sample), whose sum is the recording; `dry`
(talker, sample); `rate`; `turns`, each (talker, start, end); and for --wer their `text`. A peer is
a function from a wave (mic, sample) and the turns to each turn's samples.
"""

import argparse
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.ndimage import map_coordinates

from torchbss import GSS, BlockwiseFrontEnd, FrontEnd, MeetingFrontEnd, Turn
from torchbss.app.evaluate.meetings import diarisation_errors, word_errors
from torchbss.data.resampling import resample

from .everyday import RATE, WORSE, recognisers, scores
from .timing import describe, median_seconds, seconds

SLIP, MISSING = 0.25, 0.1  # of --rough: seconds at each end of a turn, and the share of turns
OFFSET, DRIFT = 5.0, 200e-6  # the most of --clocks: seconds, and a ratio
LEAST_SOLO, LOST = 1.5, -12  # of --one-output: seconds, and dB against the microphone
CPU = torch.device("cpu")


class Scene(NamedTuple):
    wave: torch.Tensor
    dry: torch.Tensor
    rate: int
    turns: list[Turn]
    texts: list[str]

    def cut(self, wave, turn):
        return wave[int(turn.start * self.rate) : int(turn.end * self.rate)]


def read(path, quieter=0):
    """With every second talker so many dB quieter."""
    with np.load(path) as scene:
        images, dry = torch.from_numpy(scene["images"]), torch.from_numpy(scene["dry"])
        images[1 : len(dry) : 2] *= 10 ** (-quieter / 20)
        wave = images.sum(0)
        turns = [Turn(int(k), start, end) for k, start, end in scene["turns"].tolist()]
        return Scene(wave, dry, int(scene["rate"]), turns, [*scene.get("text", ())])


def roughened(scene, seed):
    rng, count = np.random.default_rng(seed), len(scene.turns)
    gone = rng.choice(count, round(MISSING * count), replace=False)
    turns, last = [], scene.wave.shape[1] / scene.rate
    for talker, *ends in (turn for n, turn in enumerate(scene.turns) if n not in gone):
        start, end = (time + rng.choice([-SLIP, SLIP]) for time in ends)
        turns.append(Turn(talker, max(start, 0), min(end, last)))
    return scene._replace(turns=turns)


def skewed(scene, seed):
    """With the second half of the microphones on a clock of their own."""
    rng, (mics, samples) = np.random.default_rng(seed), scene.wave.shape
    offset, drift = rng.uniform(-OFFSET, OFFSET) * scene.rate, rng.uniform(-DRIFT, DRIFT)
    times = (np.arange(samples) - offset) / (1 + drift)
    moved = [map_coordinates(x, [times], order=5) for x in scene.wave[mics // 2 :].numpy()]
    return scene._replace(wave=torch.cat([scene.wave[: mics // 2], torch.tensor(np.array(moved))]))


def guided(separator, scene):
    found = MeetingFrontEnd(FrontEnd(separator, scene.rate))(scene.wave, scene.turns)
    return [scene.cut(found.output[turn.talker], turn) for turn in scene.turns], None


def blind(scene):
    """A talker who was not found is scored by the microphone."""
    found = MeetingFrontEnd(FrontEnd(None, scene.rate))(scene.wave)
    own = diarisation_errors(scene.turns, found.turns)[1]
    each = (found.output[own[t.talker]] if t.talker in own else scene.wave[0] for t in scene.turns)
    return [*map(scene.cut, each, scene.turns)], found


# From a scene to each true turn's samples, and the `Meeting` if its turns were sought.
METHODS = {
    "microphone": lambda scene: ([scene.cut(scene.wave[0], turn) for turn in scene.turns], None),
    "default": partial(guided, None),
    "gss": partial(guided, GSS()),
    "blind": blind,
}


def quietness(scene, found):
    """The least dB by which a talker's output is down while they are silent."""
    least = np.inf
    for talker, k in diarisation_errors(scene.turns, found.turns)[1].items():
        speaks = torch.zeros(scene.wave.shape[1], dtype=torch.bool)
        for turn in scene.turns:
            scene.cut(speaks, turn).logical_or_(torch.tensor(turn.talker == talker))
        on, off = (found.output[k, mask].square().mean() for mask in (speaks, ~speaks))
        least = min(least, 10 * float((on / off).log10()))
    return least


def transcribed(scene, pieces, found):
    """Errors and words of cpWER, by Whisper on each turn that was given or found."""
    (whisper, _), normalise = recognisers()
    turns = found.turns if found else scene.turns
    pieces = [scene.cut(found.output[turn.talker], turn) for turn in turns] if found else pieces
    heard = [normalise(whisper(resample(y, scene.rate, RATE))) for y in pieces]
    return [*word_errors(scene.turns, [*map(normalise, scene.texts)], turns, heard).values()]


def judge(name, run, scenes, wer):
    rows, errors, wrong, counts, quiet = [], np.zeros(2), np.zeros(2), [], []
    for scene in scenes:
        pieces, found = run(scene)
        for turn, y in zip(scene.turns, pieces, strict=True):
            dry, mic = scene.cut(scene.dry[turn.talker], turn), scene.cut(scene.wave[0], turn)
            rows.append([scores(x, dry, scene.rate) for x in (y, mic)])
        errors += transcribed(scene, pieces, found) if wer else 0
        if found:
            wrong += [*diarisation_errors(scene.turns, found.turns)[0].values()]
            counts.append(len(found.output) - len(scene.dry))
            quiet.append(quietness(scene, found))
    own, microphone = np.array(rows).transpose(1, 0, 2)
    cells = [
        *(f"{v:.1f}" for v in own.mean(0)),
        f"{100 * errors[0] / errors[1]:.1f}" if wer else "",
    ]
    print("", name, *cells, (own < microphone - WORSE).any(1).sum(), "", sep=" | ", flush=True)
    if counts:
        print(
            f"\nTalkers: right in {counts.count(0)}, too few in {sum(n < 0 for n in counts)}, too "
            f"many in {sum(n > 0 for n in counts)}. DER {100 * wrong[0] / wrong[1]:.1f} %. "
            f"A silent talker is {np.median(quiet):.0f} dB down, and at least {min(quiet):.0f}."
        )


def solos(scene):
    """The stretches of turns in which nobody else speaks."""
    for n, (talker, start, end) in enumerate(scene.turns):
        start = max([start, *(turn.end for turn in scene.turns[:n])])
        end = min([end, *(turn.start for turn in scene.turns[n + 1 :])])
        if end - start >= LEAST_SOLO:
            yield Turn(talker, start, end)


def one_output(scenes):
    """What `enhance` keeps of each talker, with all alike and with every second one quieter."""
    print(
        "| Quieter by | Turns | STOI | The microphone's | Least gain | Lost |\n" + "|---" * 6 + "|"
    )
    for decibels in (0, 6, 12):
        rows = []
        for scene in (read(path, decibels) for path in scenes):
            y = BlockwiseFrontEnd(FrontEnd(None, scene.rate))(scene.wave[None])[0, 0]
            for turn in solos(scene):
                dry, *both = (
                    scene.cut(x, turn) for x in (scene.dry[turn.talker], y, scene.wave[0])
                )
                level = 20 * float((both[0].norm() / both[1].norm()).log10())
                rows.append([*(scores(x, dry, scene.rate)[1] for x in both), level])
        own, microphone, level = np.array(rows).T
        lost = ((own < microphone - WORSE[1]) | (level < LOST)).sum()
        means = (f"{v:.1f}" for v in (own.mean(), microphone.mean(), (own - microphone).min()))
        print("", decibels, len(rows), *means, lost, "", sep=" | ", flush=True)


def speed(runs, scenes):
    """Ours are medians of three. A peer takes minutes, so it runs once."""
    print("| Seconds | Mics | Audio |", " | ".join(runs), "|\n" + "|---" * (len(runs) + 3) + "|")
    for n, scene in enumerate(scenes):
        jobs = {name: partial(run, scene) for name, run in runs.items()}
        times = [
            median_seconds([job], CPU, 3)[0] if name in METHODS else seconds(job, CPU)
            for name, job in jobs.items()
        ]
        cells = (f"{t:.2f}" for t in (scene.wave.shape[1] / scene.rate, *times))
        print("", n, len(scene.wave), *cells, "", sep=" | ", flush=True)


def hour(scene):
    """The scene again and again, read in parts, with each turn given in halves."""
    import resource

    size, front = scene.wave.shape[1], MeetingFrontEnd(FrontEnd(None, scene.rate))
    halves = [
        (k, start + (end - start) * n / 2, start + (end - start) * (n + 1) / 2)
        for k, start, end in scene.turns
        for n in (0, 1)
    ]

    def samples(start, stop):
        return scene.wave[:, torch.arange(start, stop) % size]

    def run(copies, turns, found):
        found[:], fits = front.fits(samples, copies * size, turns)
        return sum(fit.output.shape[2] for fit in fits)

    print("| Minutes | Turns | Seconds | Peak GB | Talkers | DER % |\n" + "|---" * 6 + "|")
    run(1, None, [])
    for minutes in (6, 20, 60):
        copies, found = round(60 * minutes * scene.rate / size), []
        shifts = [n * size / scene.rate for n in range(copies)]
        given, true = (
            [Turn(k, start + t, end + t) for t in shifts for k, start, end in turns]
            for turns in (halves, scene.turns)
        )
        for turns in (given, None):
            took = seconds(partial(run, copies, turns, found), CPU)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            cells = [minutes, len(turns) if turns else "sought", f"{took:.0f}", f"{peak:.1f}"]
            wrong, speech = diarisation_errors(true, found)[0].values()
            more = len({turn.talker for turn in found}), f"{100 * wrong / speech:.1f}"
            print("", *cells, *(("", "") if turns else more), "", sep=" | ", flush=True)


def picture(scene, path):
    found = blind(scene)[1]
    own = diarisation_errors(scene.turns, found.turns)[1]
    figure = Figure((9, 3.6), layout="constrained")
    axes, step = figure.subplots(), scene.rate // 25
    peaks = torch.cat([scene.wave[:1], found.output]).abs().unfold(1, step, step).amax(2)
    peaks, times = 0.42 * peaks / peaks.max(), np.arange(peaks.shape[1]) * step / scene.rate
    for row, heights in enumerate(peaks.numpy()):
        colour = f"C{row - 1}" if row else "0.4"
        axes.fill_between(times, row - heights, row + heights, color=colour, linewidth=0)
    spans = [(t.start, t.end - t.start, 1 + t.talker) for t in found.turns]
    for n, (start, length, row) in enumerate(spans):
        label = None if n else "turn found"
        axes.barh(row, length, 0.84, start, color="0.88", zorder=0, label=label)
    true = np.array([(1.46 + own[k], start, end) for k, start, end in scene.turns if k in own])
    axes.hlines(*true.T, "black", linewidth=1.5, label="true turn")
    names = ["microphone", *(f"source{k}" for k in range(len(found.output)))]
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Seconds", xlim=(0, times[-1]), ylim=(len(names) - 0.35, -0.5))
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenes", type=Path)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=["default", "blind"])
    parser.add_argument("--peer", help="also run this function")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--wer", action="store_true", help="also run Whisper")
    mode.add_argument("--rough", action="store_true", help="give turns with errors")
    mode.add_argument("--clocks", action="store_true", help="split each array into two devices")
    mode.add_argument("--speed", action="store_true", help="time them instead")
    mode.add_argument("--hour", action="store_true", help="time the first scene, repeated")
    mode.add_argument("--one-output", action="store_true", help="score what `enhance` keeps")
    mode.add_argument("--picture", type=Path, help="draw who spoke when in the first scene")
    args = parser.parse_args()
    if not (paths := sorted(args.scenes.glob("*.npz"))):
        parser.error(f"{args.scenes} has no .npz scenes")
    print(f"{len(paths)} scenes; {describe(CPU)}\n")
    if args.hour or args.picture:
        return hour(read(paths[0])) if args.hour else picture(read(paths[0]), args.picture)
    if args.one_output:
        return one_output(paths)
    runs = {}
    if args.peer:
        peer = resolve_name(args.peer)
        runs[args.peer] = lambda scene: ([*peer(scene.wave, scene.turns)], None)
    runs |= {name: METHODS[name] for name in args.methods}
    if args.speed:
        return speed(runs, map(read, paths))
    print("| | SDR | STOI | cpWER | Turns worse than the microphone |\n" + "|---" * 5 + "|")
    change = roughened if args.rough else skewed if args.clocks else lambda scene, _: scene
    for name, run in runs.items():
        judge(name, run, map(change, map(read, paths), range(len(paths))), args.wer)
    return None


if __name__ == "__main__":
    main()
