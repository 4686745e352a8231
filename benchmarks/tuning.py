"""Fine-tune the default through frozen Whisper on one kind of noise, and score it on other data.

    python -m benchmarks.tuning --train SPEECH NOISE --test SPEECH NOISE [--out FOLDER]

The speech needs transcripts. The same command resumes the training, or only scores it once it is
done. Needs transformers.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from pystoi import stoi

import torchbss
from torchbss.app.cli import main as command
from torchbss.app.config import load
from torchbss.app.train.data import TrainingData
from torchbss.asr import Whisper, word_errors

from .everyday import RATE, TOKENS_PER_SECOND

SCENES = [
    "cue.mics=[[-0.05,0,0],[0.05,0,0]]",
    "data.noises=[4,6]",
    "data.babble=[0,0]",
    "data.speed=[1,1]",
    "data.stage.snr=[-8,-2]",
    "data.stage.distance=[0.5,1.2]",
    "data.stage.azimuth=[-180,180]",
]
TRAINING = f"""
    separator=speech prior=speech prior.learn=true loss=asr recogniser=whisper
    recogniser.model.tokens_per_second={TOKENS_PER_SECOND} optimizer.lr=2e-4 seed=1
    data.batch_size=1 data.scenes=100 data.validation_scenes=12 trainer.max_epochs=3
""".split()
LONGEST = 10  # seconds of a test utterance
RESAMPLINGS = 10_000


def simulated(speech, noise, count):
    config = load(SCENES, "train").config
    data = config["data"] | {"speech": speech, "noise": noise, "held_out": 0}
    scenes = TrainingData(data, RATE, 0, config["cue"]["mics"], with_text=True).training
    scenes = replace(scenes, speech=[s for s in scenes.speech if s.seconds <= LONGEST and s.text])
    return [scenes[0, index] for index in range(count)]


@torch.inference_mode()
def scores(front, scenes, whisper):
    """Word errors, words and STOI, (scene, 3)."""
    found = []
    for wave, images, text in scenes:
        y = front(wave[None])[:, 0]
        errors = word_errors(whisper.transcribe(y)[0], text, whisper.normalise)
        found.append([*errors, 100 * stoi(images[0, 0].numpy(), y[0].numpy(), RATE)])
    return np.array(found)


def interval(before, after):
    """Of the change in WER, at 95 %, by a paired bootstrap over the scenes."""
    drawn = np.random.default_rng(0).integers(len(before), size=(RESAMPLINGS, len(before)))
    changes = (after - before)[drawn, 0].sum(1) / before[drawn, 1].sum(1)
    return np.percentile(100 * changes, [2.5, 97.5])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for split in ("--train", "--test"):
        parser.add_argument(split, nargs=2, metavar=("SPEECH", "NOISE"), required=True)
    parser.add_argument("--out", type=Path, default=Path("torchbss-tuning"))
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--scenes", type=int, default=100, help="to score on")
    args = parser.parse_args()

    scenes = simulated(*args.test, args.scenes)
    paths = f"--speech={args.train[0]}", f"--noise={args.train[1]}", f"--out={args.out}"
    if status := command(
        ["train", *paths, *SCENES, *TRAINING, f"recogniser.model.name='{args.model}'"]
    ):
        raise SystemExit(status)

    whisper, found = Whisper(args.model, tokens_per_second=TOKENS_PER_SECOND), []
    fronts = {
        "Microphone 0": lambda wave: wave[:, :1],
        "Shipped weights": torchbss.FrontEnd(),
        "Fine-tuned": torchbss.load(args.out / "front_end.pt"),
    }
    print("\n| | WER, % | STOI |\n|---|--:|--:|")
    for name, front in fronts.items():
        found.append(scores(front, scenes, whisper))
        errors, words, clarity = found[-1].mean(0)
        print(f"| {name} | {100 * errors / words:.1f} | {clarity:.1f} |", flush=True)
    print(
        f"\n{len(scenes)} scenes, {found[0][:, 1].sum():.0f} words. Change in WER, 95 % interval:"
    )
    for name, before in zip([*fronts][:2], found, strict=False):
        print("{} to fine-tuned: {:+.1f} to {:+.1f}".format(name, *interval(before, found[-1])))


if __name__ == "__main__":
    main()
