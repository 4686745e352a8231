"""Score and time front ends on scenes with any array, against the talker without the room.

    python -m benchmarks.everyday SCENES [--methods NAME ...] [--peer MODULE:FUNCTION] [--wer]
    python -m benchmarks.everyday SCENES --speed [--peer MODULE:FUNCTION]

A scene is NUMBER_ARRAY_NOISE_SNR.npz with `images` (source, mic, sample), whose sum is the
recording; `dry` (talker, sample); `rate`; and for --wer `text`. A peer is a function from a wave
(mic, sample) to one (sample,). --wer needs transformers, and --speed torchiva.
"""

import argparse
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import torch
from pystoi import stoi

from torchbss import FIVE, NGIVA, OGIVE, WPE, AuxIVA, FrontEnd, SpeechExtractor, priors
from torchbss.asr import Recogniser, Wav2Vec2, Whisper, word_errors
from torchbss.data.resampling import resample

from .enhancement import sdr
from .peers import between_transforms
from .timing import describe, median_seconds

RATE = 16000  # of the recognisers
TOKENS_PER_SECOND = 5  # Whisper may otherwise repeat itself for hundreds of words.
WORSE = 0.5, 1.0  # by so much SDR or STOI, a scene is worse than the microphone
METHODS = {
    "default": lambda rate: FrontEnd(None, rate),
    "linear": lambda rate: FrontEnd(None, rate, postfilter=False),
    "no-floor": lambda rate: FrontEnd(SpeechExtractor(least_gain=0), rate),
    "once": lambda rate: FrontEnd(SpeechExtractor(1), rate),
    "blind": lambda rate: FrontEnd(FIVE(), rate),
    "blind+wpe": lambda rate: FrontEnd(FIVE(), rate, dereverb=WPE()),
    "five-steady": lambda rate: FrontEnd(FIVE(background="steady"), rate, postfilter=False),
    "five+csv": lambda rate: FrontEnd(FIVE(block=32), rate, postfilter=False),
    "ogive+csv": lambda rate: FrontEnd(OGIVE(20, block=64), rate),
}
for _name, _kind in {
    "five": FIVE,
    "ogive": partial(OGIVE, 20),
    "ngiva": partial(NGIVA, 20),
    "auxiva": partial(AuxIVA, 10, n_src=2),
}.items():
    METHODS[_name] = lambda rate, kind=_kind: FrontEnd(kind(), rate, postfilter=False)
    METHODS[f"{_name}+speech"] = lambda rate, kind=_kind: FrontEnd(
        kind(prior=priors.Speech()), rate, postfilter=False
    )


def read(path):
    with np.load(path) as scene:
        wave, dry = torch.from_numpy(scene["images"]).sum(0), torch.from_numpy(scene["dry"][0])
        return wave, dry, int(scene["rate"]), str(scene.get("text"))


@cache
def recognisers():
    """Greedy Whisper and wav2vec2, from a wave to text; and Whisper's English normaliser."""
    whisper, ctc = Whisper(tokens_per_second=TOKENS_PER_SECOND), Recogniser(Wav2Vec2())
    models = [lambda wave, model=model: model.transcribe(wave[None])[0] for model in (whisper, ctc)]
    return models, whisper.normalise


def scores(y, dry, rate):
    return sdr(dry[None], y), 100 * stoi(dry.double().numpy(), y.double().numpy(), rate)


def judge(name, run, paths, wer):
    found, errors, groups = [], np.zeros(3), defaultdict(list)
    for path in paths:
        wave, dry, rate, text = read(path)
        y = run(wave, rate)
        found.append([scores(x, dry, rate) for x in (y, wave[0])])
        for word in path.stem.split("_")[1:]:
            groups[word].append(found[-1][0])
        if wer:
            models, normalise = recognisers()
            heard = (model(resample(y, rate, RATE)) for model in models)
            (first, words), (second, _) = (word_errors(h, text, normalise) for h in heard)
            errors += first, second, words
    own, microphone = np.array(found).transpose(1, 0, 2)
    worse = (own < microphone - WORSE).any(1).sum()
    rates = [f"{100 * count / errors[2]:.1f}" if wer else "" for count in errors[:2]]
    print("", name, *(f"{v:.2f}" for v in own.mean(0)), *rates, worse, "", sep=" | ", flush=True)
    return {word: np.mean(each, 0) for word, each in groups.items()}


def speed(runs, paths):
    """On the first scene of each array."""
    import torchiva

    five = torchiva.FIVE(4, model=torchiva.models.GaussModel())
    chain = between_transforms(torch.nn.Sequential(torchiva.WPE(3, 3, 5), five), 1024)
    runs = runs | {"torchiva's WPE and FIVE": lambda wave, _: chain(wave[None])}
    print("| ms | Seconds |", " | ".join(runs), "|\n" + "|---" * (len(runs) + 2) + "|")
    for array, path in sorted({path.stem.split("_")[1]: path for path in paths[::-1]}.items()):
        wave, _, rate, _ = read(path)
        times = median_seconds([partial(run, wave, rate) for run in runs.values()], wave.device, 7)
        cells = f"{wave.shape[1] / rate:.1f}", *(f"{1e3 * t:.0f}" for t in times)
        print("", array, *cells, "", sep=" | ", flush=True)


def runner(method):
    if method == "microphone":
        return lambda wave, _: wave[0]
    front = cache(METHODS[method])
    return lambda wave, rate: front(rate)(wave[None])[0, 0]


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenes", type=Path)
    names = ["microphone", *METHODS]
    parser.add_argument("--methods", nargs="*", choices=names, default=["default"])
    parser.add_argument("--peer", help="also run this function")
    parser.add_argument("--wer", action="store_true", help="also run Whisper and wav2vec2")
    parser.add_argument("--speed", action="store_true", help="time them instead")
    args = parser.parse_args()
    if not (paths := sorted(args.scenes.glob("*.npz"))):
        parser.error(f"{args.scenes} has no .npz scenes")
    runs = {method: runner(method) for method in args.methods}
    if args.peer:
        runs[args.peer] = lambda wave, _, peer=resolve_name(args.peer): peer(wave)  # noqa: B008
    print(f"{len(paths)} scenes; {describe(torch.device('cpu'))}\n")
    if args.speed:
        speed(runs, paths)
        return
    print("| | SDR | STOI | Whisper | wav2vec2 | Worse than the microphone |\n" + "|---" * 6 + "|")
    groups = {name: judge(name, run, paths, args.wer) for name, run in runs.items()}
    words = [*next(iter(groups.values()))]
    print("\n| SDR, STOI |", " | ".join(words), "|\n" + "|---" * (len(words) + 1) + "|")
    for name, means in groups.items():
        print("", name, *("{:.1f}, {:.1f}".format(*means[word]) for word in words), "", sep=" | ")


if __name__ == "__main__":
    main()
