"""Score the front ends on a folder of scenes.

    python -m benchmarks.enhancement SCENES [--wer] [--variants] [--cues] [--masks] [--noise DB]
        [--checkpoints FILE ...]

A scene is NAME.npz with `images` (source, mic, sample), the target first, whose sum is the
recording; `rate`; and for --wer the target's words as `text`. Needs torchiva, and for --wer
transformers.
"""

import argparse
from functools import cache
from pathlib import Path

import fast_bss_eval
import numpy as np
import torch
from torch.nn.functional import avg_pool1d

from torchbss import FIVE, GEV, MVDR, OGIVE, WPE, AuxIVA, FrontEnd, StreamingFrontEnd, load, priors
from torchbss.asr import Recogniser, Wav2Vec2, word_errors
from torchbss.cues import Activity, Direction, Mask
from torchbss.data.scenes import TABLET

from .peers import between_transforms, souden_mvdr, torchiva_chain

AHEAD = Direction(TABLET, [0, 1, 0])


def activity(images, rate):
    """Per 100 ms, whether the target is within 20 dB of its mean power."""
    power = avg_pool1d(images[0, :1] ** 2, rate // 10, ceil_mode=True)
    return Activity(power > power.mean() / 100, rate=10)


def oracle_mask(images, rate):
    """The target's share of the power at microphone 0, on `torch.stft`'s grid."""
    waves = torch.stack([images[0, 0], images[1:, 0].sum(0)])
    power = torch.stft(waves, 1024, window=torch.hann_window(1024), return_complex=True).abs() ** 2
    return Mask(power[0] / (power.sum(0) + 1e-20))


def torchaudio_mvdr(images, rate):
    mask = oracle_mask(images, rate).values
    return between_transforms(lambda X: souden_mvdr(X, mask), 1024)(images.sum(0)[None])


def batch(separator=None, cue=lambda images, rate: None, **options):
    def run(images, rate):
        return FrontEnd(separator, rate, **options)(images.sum(0)[None], cue=cue(images, rate))

    return run


def streamed(images, rate):
    stream = StreamingFrontEnd(sample_rate=rate)
    y, state = stream(images.sum(0)[None], cue=AHEAD)
    return torch.cat([y, stream.flush(state)], 2)


BASELINES = {
    "Microphone 0": lambda images, rate: images.sum(0)[None],
    "torchiva's FIVE": lambda images, rate: torchiva_chain(images.sum(0)[None]),
    "FrontEnd()": batch(),
    "FrontEnd(FIVE())": batch(FIVE()),
}
VARIANTS = {
    "No post-filter": batch(FIVE(), postfilter=False),
    "Steady background": batch(FIVE(background="steady")),
    "Neither": batch(FIVE(background="steady"), postfilter=False),
    "Smoothed prior": batch(FIVE(prior=priors.Smoothed())),
    "LowRank prior": batch(FIVE(prior=priors.LowRank())),
    "With WPE": batch(FIVE(), dereverb=WPE()),
    "OGIVE()": batch(OGIVE()),
}
CUED = {
    f"{name}, {kind}": batch(separator, cue)
    for name, separator in (
        ("FrontEnd()", None),
        ("FrontEnd(FIVE())", FIVE()),
        ("OGIVE()", OGIVE()),
        ("AuxIVA(n_src=2)", AuxIVA(n_src=2)),
    )
    for kind, cue in (("direction", lambda *_: AHEAD), ("activity", activity))
} | {"StreamingFrontEnd(), direction, from second 2": streamed}
MASKED = {
    "torchaudio's SoudenMVDR": torchaudio_mvdr,
    **{f"{type(s).__name__}(), mask": batch(s, oracle_mask, n_fft=1024) for s in (MVDR(), GEV())},
    "MVDR(), mask, post-filter": batch(MVDR(), oracle_mask, n_fft=1024, postfilter=True),
    "FrontEnd(), mask": batch(None, oracle_mask, n_fft=1024),
    "FrontEnd(FIVE()), mask": batch(FIVE(), oracle_mask, n_fft=1024),
}


@cache
def recogniser(rate):
    return Recogniser(Wav2Vec2(sample_rate=rate))


def recognise(wave, rate, text):
    """Word errors, words, and the CTC loss per token."""
    model = recogniser(rate)
    heard = model(wave[None])
    return *word_errors(model.decode(*heard)[0], text), float(model.score(*heard, [text]))


def trained(path):
    return lambda images, rate: load(path, rate)(images.sum(0)[None])


def sdr(references, output):
    pairs = (
        fast_bss_eval.sdr(x[None], output.double().numpy()[None], clamp_db=60)
        for x in references.double().numpy()
    )
    return max(pairs)[0]


@torch.inference_mode()
def score(run, paths, args):
    ratios, recognised = [], []
    for path in paths:
        with np.load(path) as scene:
            images, rate, text = (
                torch.from_numpy(scene["images"]).float(),
                int(scene["rate"]),
                str(scene.get("text")),
            )
        images[1:] *= 10 ** (args.noise / 20)
        output, start = run(images, rate)[0, 0], 2 * rate * (run is streamed)
        ratios.append(sdr(images[0, : None if args.any_reference else 1, start:], output[start:]))
        if args.wer:
            recognised.append(recognise(output, rate, text))
    errors, words, loss = np.mean(recognised or [(0, 0, 0)], 0)
    above = f"{sum(ratio > 3 for ratio in ratios)} of {len(ratios)}"
    return (
        f"{np.mean(ratios):.2f}",
        f"{min(ratios):.2f}",
        above,
        f"{100 * errors / words:.1f}" if words else "",
        f"{loss:.3f}" if words else "",
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenes", type=Path)
    parser.add_argument("--wer", action="store_true", help="also recognise, with wav2vec2")
    parser.add_argument("--variants", action="store_true", help="also change one option at a time")
    parser.add_argument(
        "--cues", action="store_true", help="for a talker in front of the CHiME tablet"
    )
    parser.add_argument("--masks", action="store_true", help="also beamform with oracle masks")
    parser.add_argument("--checkpoints", nargs="+", help="compare these with FIVE alone")
    parser.add_argument("--noise", type=float, default=0, help="a gain in dB on all but the target")
    parser.add_argument(
        "--any-reference", action="store_true", help="score against the best microphone"
    )
    args = parser.parse_args()
    if not (paths := sorted(args.scenes.glob("*.npz"))):
        parser.error(f"{args.scenes} has no NAME.npz scenes")
    print(f"{len(paths)} scenes\n\n| | SDR, dB | Worst | Above 3 dB | WER, % | CTC |")
    print("|---|--:|--:|--:|--:|--:|")
    runs = BASELINES | (VARIANTS if args.variants else {}) | (CUED if args.cues else {})
    runs |= MASKED if args.masks else {}
    if args.checkpoints:
        runs = {"FrontEnd(FIVE())": batch(FIVE())} | {
            path: trained(path) for path in args.checkpoints
        }
    for name, run in runs.items():
        print(f"| {name} |", " | ".join(score(run, paths, args)), "|", flush=True)


if __name__ == "__main__":
    main()
