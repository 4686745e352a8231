"""A stream's filters at work, where torch would spend most of a hop on starting its operations."""

import numpy as np

from .jit import kernel, task
from .layout import Array, aligned
from .threads import parallel_for

F = np.float32
AT_ONCE = 8  # outputs of a convolution


@task
def _filtered(k: int, rows: Array, reference: Array, held: Array, y: Array, heard: Array) -> None:
    """Complex arrays come as real ones, with twice the bins."""
    (b, t), bins = divmod(k, y.shape[1]), heard.shape[3]
    newest = y.shape[1] - 1 - t
    heard[b, t, 1] = 0
    for row in range(rows.shape[1]):
        real, imaginary = aligned((bins,), F), aligned((bins,), F)
        for lag, mic in np.ndindex(rows.shape[2], rows.shape[3]):
            w, x = rows[b, row, lag, mic], held[b, newest + lag, mic]
            for f in range(bins):
                real[f] += w[2 * f] * x[2 * f] - w[2 * f + 1] * x[2 * f + 1]
                imaginary[f] += w[2 * f] * x[2 * f + 1] + w[2 * f + 1] * x[2 * f]
        if row:
            for f in range(bins):
                heard[b, t, 1, f] += real[f] * real[f] + imaginary[f] * imaginary[f]
            continue
        x, out = held[b, newest, reference[b].argmax()], y[b, t, 0]
        for f in range(bins):
            out[2 * f], out[2 * f + 1] = x[2 * f] - real[f], x[2 * f + 1] - imaginary[f]
            heard[b, t, 0, f] = out[2 * f] * out[2 * f] + out[2 * f + 1] * out[2 * f + 1]
            heard[b, t, 2, f] = real[f] * real[f] + imaginary[f] * imaginary[f]


@task
def _taps(responses: Array, shapes: tuple, first: int, hop: int, out: Array) -> None:
    """`FIR._taps` for one output, (mic, tap). The first lag's response starts at tap `first`."""
    (weights, rise, bump), n_fft = shapes, responses.shape[2]
    for mic in range(len(out)):
        taps = out[mic]
        taps[:] = 0
        for lag, half in np.ndindex(len(responses), 2):
            start = first + lag * hop + half * n_fft
            skipped = min(max(-start, 0), n_fft)
            total, weight = taps[max(start, 0) :], weights[half, skipped:]
            response = responses[lag, mic, skipped:]
            for k in range(len(response)):
                total[k] += weight[k] * response[k]
        for k in range(len(rise)):
            taps[k] *= rise[k]
        offset = F(0)
        for k in range(len(taps) * (len(out) > 1)):
            offset += taps[k]
        for k in range(len(taps)):
            taps[k] -= offset * bump[k]


@task
def _convolve(taps: Array, wave: Array, first: int, out: Array) -> None:
    """Adds the outputs that the samples from `first` on complete. The wave must have room."""
    length = taps.shape[1]
    backwards = aligned((length,), F)
    for mic in range(len(taps)):
        for k in range(length):
            backwards[k] = taps[mic, np.uint64(length - 1 - k)]
        for n in range(0, len(out), AT_ONCE):
            x = wave[mic, first + n + 1 - length :]
            a = b = c = d = e = f = g = h = F(0)
            for k in range(length):
                w = backwards[k]
                a, b, c, d = a + w * x[k], b + w * x[k + 1], c + w * x[k + 2], d + w * x[k + 3]
                e, f, g, h = e + w * x[k + 4], f + w * x[k + 5], g + w * x[k + 6], h + w * x[k + 7]
            for k, total in enumerate((a, b, c, d, e, f, g, h)):
                if n + k < len(out):
                    out[n + k] += total


@task
def _fir(k: int, sizes: tuple, shapes: tuple, given: tuple, after: Array, y: Array) -> None:
    (delay, hop, history, done), (fade, initial, responses, before, wave) = sizes, given
    (b, source), whole = divmod(k, y.shape[1]), responses.shape[1]
    old, new = before[b, 0, source], before[b, 1, source]

    def add(taps: Array, first: int, out: Array) -> None:
        if taps[:, 0].any() or taps.any():
            _convolve(taps, wave[b], history + first, out)
            return
        for mic, n in np.ndindex(len(taps), len(out)):
            out[n] += initial[source, mic] * wave[b, mic, history + first + n - delay]

    for block in range(whole + 1):
        first = max(block * hop, done)
        out = y[b, source, first - done : (block + 1) * hop - done]
        rising = fade[first - block * hop :][: len(out)]
        fading = aligned((len(rising),), F)
        add(new, first, out)
        add(old, first, fading)
        for n in range(len(rising)):
            out[n] = fading[n] + rising[n] * (out[n] - fading[n])
        if block < whole:
            old, new = new, aligned(new.shape, F)
            _taps(responses[b, block, source], shapes, delay - responses.shape[5], hop, new)
    for mic in range(len(old) * (whole > 0)):
        for n in range(old.shape[1]):
            after[b, 0, source, mic, n], after[b, 1, source, mic, n] = old[mic, n], new[mic, n]


@kernel
def filtered(
    threads: int, rows: Array, reference: Array, held: Array, y: Array, heard: Array
) -> None:
    """As `separators.online.beam.applied`."""
    parallel_for(threads, len(y) * y.shape[1], _filtered, (rows, reference, held, y, heard))


@kernel
def fir(threads: int, sizes: tuple, shapes: tuple, given: tuple, after: Array, y: Array) -> None:
    """As `stages.fir.FIR`, by direct convolution. `after` is touched only if there are filters."""
    parallel_for(threads, len(y) * y.shape[1], _fir, (sizes, shapes, given, after, y))
