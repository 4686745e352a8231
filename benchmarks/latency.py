"""Time live streams against real time, in long chunks and hop by hop.

python -m benchmarks.latency [--device cuda]
"""

import argparse
import statistics
from functools import partial

import numpy as np
import torch

from torchbss import OnlineAuxIVA, OnlineNGIVA, StreamingFrontEnd

from .timing import seconds, start


@torch.inference_mode()
def streams(device):
    print("\nOne stream on one thread, waveform to waveform, times real time\n")
    print("| | Mics | kHz | Chunks of 10 s | Hop by hop | Hop, ms | Median | 99th percentile |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    cases = [(OnlineAuxIVA(), 2, 8000), (OnlineNGIVA(), 2, 8000)]
    cases += [(OnlineAuxIVA(), 6, 16000), (OnlineAuxIVA(1), 6, 16000), (OnlineNGIVA(), 6, 16000)]
    for separator, mics, rate in cases:
        stream, state = StreamingFrontEnd(separator, rate), None
        wave, hop = torch.randn(1, mics, 120 * rate, device=device), stream.stft.hop

        def feed(chunk, stream=stream):
            nonlocal state
            state = stream(chunk, state)[1]

        feed(wave[..., :rate])
        long, short = (
            [seconds(partial(feed, chunk), device) for chunk in wave.split(size, 2)]
            for size in (10 * rate, hop)
        )
        print(
            f"| {type(separator).__name__}({separator.n_src or ''}) | {mics} | {rate // 1000} "
            f"| {10 / statistics.median(long):.0f}× | {120 / sum(short):.0f}× "
            f"| {1e3 * hop / rate:.0f} "
            f"| {1e3 * statistics.median(short):.2f} | {1e3 * np.percentile(short, 99):.2f} |",
            flush=True,
        )


def main():
    torch.set_num_threads(1)
    streams(start(argparse.ArgumentParser(description=__doc__)).device)


if __name__ == "__main__":
    main()
