"""Time live streams against real time, in long chunks and hop by hop.

python -m benchmarks.latency [--device cuda]
"""

import argparse
import statistics
from functools import partial

import numpy as np
import torch

from torchbss import OnlineAuxIVA, OnlineNGIVA, OnlineSpeechExtractor, StreamingFrontEnd

from .timing import seconds, start

SECONDS = 60


@torch.inference_mode()
def streams(device):
    print("\nOne stream on one thread, waveform to waveform, times real time\n")
    print("| | Mics | kHz | Latency, ms | Chunks of 10 s | Hop by hop", end=" ")
    print("| Hop, ms | Median | 99th percentile |")
    print("|---" * 9 + "|")
    cases = [(OnlineSpeechExtractor(), 4, 16000, most) for most in (None, 0.016)]
    cases += [(OnlineAuxIVA(), 2, 8000, most) for most in (None, 0.016)]
    cases += [(OnlineNGIVA(), 2, 8000, None)]
    cases += [(kind, 6, 16000, None) for kind in (OnlineAuxIVA(), OnlineAuxIVA(1), OnlineNGIVA())]
    for separator, mics, rate, most in cases:
        stream, state = StreamingFrontEnd(separator, rate, max_latency=most), None
        wave, hop = torch.randn(1, mics, SECONDS * rate, device=device), stream.stft.hop

        def feed(chunk, stream=stream):
            nonlocal state
            state = stream(chunk, state)[1]

        feed(wave[..., :rate])
        long, short = (
            [seconds(partial(feed, chunk), device) for chunk in wave.split(size, 2)]
            for size in (10 * rate, hop)
        )
        print(
            f"| {type(separator).__name__}({vars(separator).get('n_src') or ''}) "
            f"| {mics} | {rate // 1000} "
            f"| {1e3 * stream.latency / rate:.0f} "
            f"| {10 / statistics.median(long):.0f}× | {SECONDS / sum(short):.0f}× "
            f"| {1e3 * hop / rate:.0f} "
            f"| {1e3 * statistics.median(short):.2f} | {1e3 * np.percentile(short, 99):.2f} |",
            flush=True,
        )


def main():
    torch.set_num_threads(1)
    streams(start(argparse.ArgumentParser(description=__doc__)).device)


if __name__ == "__main__":
    main()
