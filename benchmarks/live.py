"""Score streams against their latency, and after knocks, a loud start, a jump or a wake word.

    python -m benchmarks.live SCENES [--latencies 16 128] [--wer]
    python -m benchmarks.live SCENES --recovery [--separator auxiva]
    python -m benchmarks.live RIVAL --wake
    python -m benchmarks.live MEETINGS --turns

Scenes are those of `benchmarks.everyday`. Each is played twice, and both passes are scored; --wer
is of the second. For --recovery a scene is looped, and its first 8 s are disturbed: by a knock each
second, by a gain of 40 dB, or by reversing the order of the microphones for the talker alone. The
score is of 4 s, from 2 s after that ends, or for the jump from 5 s after.

--wake needs scenes of two talkers. The rival speaks from the start, and the talker says a wake word
from second 4 to 5 and goes on. The SDR is of the talker's image, over the next 4 s and the 4 after.
--turns scores each stretch of over 1.5 s in which one talker of a meeting speaks alone.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import pad

from torchbss import OnlineAuxIVA, OnlineNGIVA, OnlineSpeechExtractor, StreamingFrontEnd
from torchbss.asr import word_errors
from torchbss.cues import Activity
from torchbss.data.resampling import resample

from .enhancement import sdr
from .everyday import RATE, WORSE, read, recognisers, scores
from .timing import describe

SEPARATORS = {
    "speech": OnlineSpeechExtractor,
    "auxiva": lambda: OnlineAuxIVA(1),
    "ngiva": lambda: OnlineNGIVA(1),
}
DISTURBED, SCORED = 8, 4  # seconds


def emitted(separator, wave, rate, milliseconds, cue=None):
    stream = StreamingFrontEnd(separator, rate, max_latency=milliseconds and milliseconds / 1000)
    y, state = stream(wave[None], None, cue)
    return torch.cat([y, stream.flush(state)], 2)[0, 0]


def passes(separator, paths, milliseconds, wer):
    found, errors = [], np.zeros(2)
    for path in paths:
        wave, dry, rate, text = read(path)
        both = emitted(separator, wave.repeat(1, 2), rate, milliseconds).chunk(2)
        found.append([scores(y, dry, rate) for y in (wave[0], *both)])
        if wer:
            (whisper, _), normalise = recognisers()
            heard = whisper(resample(both[1], rate, RATE))
            errors += word_errors(heard, text, normalise)
    microphone, *each = np.array(found).transpose(1, 0, 2)
    cells = [f"{milliseconds:g} ms" if milliseconds else "a frame"]
    for own in each:
        cells += *(f"{v:.1f}" for v in own.mean(0)), (own < microphone - WORSE).any(1).sum()
    print(
        "", *cells, f"{100 * errors[0] / errors[1]:.1f}" if wer else "", "", sep=" | ", flush=True
    )


def knocked(images, rate):
    """From one place: each microphone hears the knocks a sample after the last."""
    wave, size = images.sum(0), rate // 20
    noise = torch.randn(DISTURBED, size, generator=torch.Generator().manual_seed(0))
    knocks = pad(noise * torch.linspace(0, -5, size).exp(), (rate - size, 0)).flatten()
    knocks *= 30 * wave.std() / knocks.abs().max()
    wave[:, : len(knocks)] += torch.stack([knocks.roll(-mic) for mic in range(len(wave))])
    return wave


def loud(images, rate):
    wave = images.sum(0)
    wave[:, : DISTURBED * rate] *= 100
    return wave


def jumping(images, rate):
    images = images.clone()
    images[0, :, : DISTURBED * rate] = images[0, :, : DISTURBED * rate].flip(0)
    return images.sum(0)


def recovery(separator, paths, milliseconds):
    events, found = {"Knocks": (knocked, 2), "Loud start": (loud, 2), "Jump": (jumping, 5)}, []
    for path in paths:
        with np.load(path) as scene:
            images, rate = torch.from_numpy(scene["images"]), int(scene["rate"])
            dry = torch.from_numpy(scene["dry"][0] if "dry" in scene else scene["images"][0, 0])
        looped = torch.arange((DISTURBED + 5 + SCORED) * rate) % len(dry)
        images, dry, row = images[..., looped], dry[looped], []
        calm = emitted(separator, images.sum(0), rate, milliseconds)
        for disturb, wait in events.values():
            y = emitted(separator, disturb(images, rate), rate, milliseconds)
            span = slice((DISTURBED + wait) * rate, (DISTURBED + wait + SCORED) * rate)
            row.append([scores(x[span], dry[span], rate) for x in (images[:, 0].sum(0), calm, y)])
        found.append(row)
    print("| SDR, STOI | Microphone | Undisturbed | After it | Largest loss |\n" + "|---" * 5 + "|")
    for name, own in zip(events, np.array(found).transpose(1, 2, 0, 3), strict=True):
        pairs = *own.mean(1), (own[1] - own[2]).max(0)
        print("", name, *("{:.1f}, {:.1f}".format(*pair) for pair in pairs), "", sep=" | ")


def waking(separator, paths, milliseconds):
    print(
        "| During the wake word | SDR, first 4 s | Next 4 s | Under 0 dB then |\n"
        + "|---" * 4
        + "|"
    )
    for name, overlaps in {"The rival pauses": False, "The rival talks on": True}.items():
        found = []
        for path in paths:
            with np.load(path) as scene:
                images, rate = torch.from_numpy(scene["images"]), int(scene["rate"])
            images = images[..., (torch.arange(13 * rate) + rate // 2) % images.shape[2]]
            images[0, :, : 4 * rate] = 0
            images[1, :, 4 * rate : 5 * rate] *= overlaps
            y = emitted(
                separator, images.sum(0), rate, milliseconds, Activity.of_segments([(4, 5)])
            )
            spans = (slice(start * rate, (start + 4) * rate) for start in (5, 9))
            found.append([sdr(images[0, :1, span], y[span]) for span in spans])
        means, lost = np.mean(found, 0), sum(later < 0 for _, later in found)
        print("", name, *(f"{v:.1f}" for v in means), lost, "", sep=" | ", flush=True)


def turns(separator, paths, milliseconds):
    found = []
    for path in paths:
        with np.load(path) as scene:
            wave, dry = torch.from_numpy(scene["images"].sum(0)), torch.from_numpy(scene["dry"])
            rate, every = int(scene["rate"]), scene["turns"]
        y = emitted(separator, wave, rate, milliseconds)
        for talker, start, end in every:
            first = max([start, *(e for _, s, e in every if s < start)])
            last = min([end, *(s for _, s, _ in every if s > start)])
            if last - first > 1.5:
                span = slice(int(first * rate), int(last * rate))
                found.append(
                    [scores(x[span], dry[int(talker), span], rate)[1] for x in (wave[0], y)]
                )
    microphone, own = np.transpose(found)
    print(
        f"STOI of {len(own)} turns: {microphone.mean():.1f} to {own.mean():.1f}; "
        f"{(own < microphone - WORSE[1]).sum()} worse, by up to {(microphone - own).max():.1f}"
    )


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenes", type=Path)
    parser.add_argument("--separator", choices=SEPARATORS, default="speech")
    parser.add_argument("--latencies", type=float, nargs="+", help="in ms; by default a frame")
    parser.add_argument("--wer", action="store_true", help="also run Whisper")
    for flag, job in {"--recovery": recovery, "--wake": waking, "--turns": turns}.items():
        parser.add_argument(flag, action="store_const", const=job, dest="job")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth scene")
    args = parser.parse_args()
    if not (paths := sorted(args.scenes.glob("*.npz"))[:: args.every]):
        parser.error(f"{args.scenes} has no .npz scenes")
    separator = SEPARATORS[args.separator]()
    print(f"{len(paths)} scenes; {describe(torch.device('cpu'))}\n")
    if args.job is None:
        columns = "First pass: SDR | STOI | Worse | Second pass: SDR | STOI | Worse | Whisper"
        print(f"| Latency | {columns} |\n" + "|---" * 8 + "|")
    for milliseconds in args.latencies or [None]:
        (args.job or partial(passes, wer=args.wer))(separator, paths, milliseconds)


if __name__ == "__main__":
    main()
