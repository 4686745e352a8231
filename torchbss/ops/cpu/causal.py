"""`priors.speech.causal.CausalNetwork.forward` in one call.

On a single frame, torch spends ten times as long on starting its operations as on their work.
Arrays have the axes that the network gives them, and a task is one stream.
"""

import numpy as np

from .jit import kernel, task
from .layout import Array, aligned
from .threads import parallel_for

F = np.float32


@task
def _linear(weight: Array, bias: Array, x: Array, out: Array) -> None:
    """Adds to out, (step, row). Four rows at a time are read once for all steps."""
    for row in range(0, len(weight), 4):
        w0, w1, w2, w3 = weight[row], weight[row + 1], weight[row + 2], weight[row + 3]
        for t in range(len(x)):
            values, a, b, c, d = x[t], bias[row], bias[row + 1], bias[row + 2], bias[row + 3]
            for k in range(len(values)):
                v = values[k]
                a, b, c, d = a + w0[k] * v, b + w1[k] * v, c + w2[k] * v, d + w3[k] * v
            out[t, row] += a
            out[t, row + 1] += b
            out[t, row + 2] += c
            out[t, row + 3] += d


@task
def _add(scale: F, values: Array, total: Array) -> None:
    for k in range(len(total)):
        total[k] += scale * values[k]


@task
def _sum(values: Array) -> F:
    total = F(0)
    for k in range(len(values)):
        total += values[k]
    return total


@task
def _divide(values: Array, count: F) -> None:
    for k in range(len(values)):
        values[k] /= count


@task
def _put(values: Array, out: Array) -> None:
    """Slice assignment is several times slower."""
    source, target = values.reshape(-1), out.reshape(-1)
    for k in range(len(target)):
        target[k] = source[k]


@task
def _row(old: Array, new: Array, index: int) -> Array:
    return old[index] if index < len(old) else new[index - len(old)]


@task
def _shift(old: Array, new: Array, out: Array) -> None:
    """The last rows of the two, one after the other."""
    for k in range(len(out)):
        _put(_row(old, new, len(new) + k), out[k])


@task
def _layer_norm(h: Array) -> Array:
    out = aligned(h.shape, F)
    for t in range(len(h)):
        mean, variance = _sum(h[t]) / F(h.shape[1]), F(0)
        for k in range(h.shape[1]):
            variance += (h[t, k] - mean) * (h[t, k] - mean)
        scale = F(1) / np.sqrt(variance / F(h.shape[1]) + F(1e-5))
        for k in range(h.shape[1]):
            out[t, k] = (h[t, k] - mean) * scale
    return out


@task
def _levels(
    power: Array, quiet: Array, old: Array, new: Array, levels: Array, means: Array
) -> None:
    """Fills the new logs, the levels, and the means with the number of frames in them last."""
    bands = power.shape[2]
    for t in range(len(power)):
        own, mean = _sum(power[t, 0]) / F(bands), means[t]
        sounding = new[t, -1] = F(own > 0)
        own += F(1) - sounding
        new[t, -2] = np.log(own)
        for s, f in np.ndindex(2, bands):
            new[t, s * bands + f] = np.log(power[t, s, f] + quiet[s] * own)
        for k in range(t + 1, t + 1 + len(old)):
            _add(_row(old, new, k)[-1], _row(old, new, k), mean)
        count = max(mean[-1], F(1))
        _divide(mean, count)
        for f in range(bands):
            for s in range(2):
                levels[t, s, f + 1] = (
                    (new[t, s * bands + f] - mean[s * bands + f]) * sounding / F(3)
                )
            removed = power[t, 2, f] * np.exp(-mean[f]) / quiet[2]
            levels[t, 2, f + 1] = np.log(F(1) + removed) * sounding / F(6)
        for k in range(2 * bands):
            mean[k] = (mean[k] - mean[-2] + F(4)) / F(4)
        mean[-1] = np.log(count) - F(1)


@task
def _trunk(blocks: tuple, h: Array, shares: Array, old: Array, new: Array) -> Array:
    """`shares`, (step, span), take each step's mean."""
    dilations, taps, weight_of_mean, into, into_bias, out_of, out_of_bias = blocks
    (steps, width), span, gated = h.shape, old.shape[1], out_of.shape[2]
    for n in range(len(dilations)):
        normed, mixed = _layer_norm(h), aligned(h.shape, F)
        _shift(old[n], normed, new[n])
        for t in range(steps):
            for k in range(span):
                _add(shares[t, k], _row(old[n], normed, t + 1 + k), mixed[t])
            for j in range(width):
                mixed[t, j] *= weight_of_mean[n, j]
            for k in range(3):
                row = _row(old[n], normed, span + t + (k - 2) * dilations[n])
                for j in range(width):
                    mixed[t, j] += taps[n, k, j] * row[j]
        both, inner = aligned((steps, 2 * gated), F), aligned((steps, gated), F)
        _linear(into[n], into_bias[n], mixed, both)
        for t, j in np.ndindex(steps, gated):
            inner[t, j] = both[t, j] / (F(1) + np.exp(-both[t, j])) * both[t, gated + j]
        _linear(out_of[n], out_of_bias[n], inner, h)
    h = _layer_norm(h)
    _shift(old[-1], h, new[-1])
    return h


@task
def _each_band(weight: Array, bias: Array, values: Array, out: Array) -> None:
    for i in range(len(weight)):
        total = out[i]
        total[:] = bias[i]
        for j in range(len(values)):
            _add(weight[i, j], values[j], total)


@task
def _advance(b: int, weights: tuple, given: tuple, past: tuple, after: tuple) -> None:
    (quiet, near, inputs, blocks, context, shared, heads), (power, sizes, odd, found) = (
        weights,
        given,
    )
    old_logs, old_levels, (frames, _, bands) = past[0][b], past[1][b], power[b].shape
    logs, means = aligned((frames, old_logs.shape[1]), F), aligned((frames, old_logs.shape[1]), F)
    levels, reach = aligned((frames, 3, bands + 2), F), len(old_levels)
    _levels(power[b], quiet, old_logs, logs, levels, means)
    _shift(old_logs, logs, after[0][b])
    _shift(old_levels, levels, after[1][b])

    steps, span = (frames + odd) // 2, past[2].shape[2]
    said = aligned((steps, past[3][b].size), F)
    if steps:
        x, shares = aligned((steps, inputs[0].shape[1]), F), aligned((steps, span), F)
        for step in range(steps):
            t = 2 * step + 1 - odd
            earlier = _row(old_levels, levels, reach + t - 1)
            for s, f in np.ndindex(3, bands):
                x[step, s * bands + f] = earlier[s, f + 1] + levels[t, s, f + 1]
            _put(means[t], x[step, 3 * bands :])
            x[step, -2] = np.log(sizes[b]) - F(1)
            for k in range(span):
                shares[step, k] = _row(old_logs, logs, t + 2 + 2 * k)[-1]
            _divide(shares[step], max(_sum(shares[step]), F(1)))
        h = aligned((steps, len(inputs[1])), F)
        _linear(inputs[0], inputs[1], x, h)
        _linear(context[0], context[1], _trunk(blocks, h, shares, past[2][b], after[2][b]), said)
        _put(said[-1], after[3][b])

    seen, hidden = aligned((shared[0].shape[1], bands), F), aligned((len(shared[1]), bands), F)
    for t in range(frames):
        latest = _row(past[3][b].reshape(1, -1), said, (t + 1 + odd) // 2).reshape(-1, bands)
        for k in range(len(near)):
            _put(_row(old_levels, levels, t + near[k, 1])[near[k, 0], near[k, 2] :], seen[k])
        _put(latest, seen[len(near) : -1])
        seen[-1] = (t + 1 + odd) % 2
        _each_band(shared[0], shared[1], seen, hidden)
        for k in range(len(hidden)):
            for f in range(bands):
                hidden[k, f] = 0 if hidden[k, f] < 0 else hidden[k, f]
        _each_band(heads[0], heads[1], hidden, found[b, t])
        for head, row in ((0, 0), (1, -2), (2, -1)):
            _add(F(1), latest[row], found[b, t, head])


@kernel
def advance(threads: int, weights: tuple, given: tuple, past: tuple, after: tuple) -> None:
    """`after` gets the next `past`; but its last two are not touched unless the trunk steps."""
    parallel_for(threads, len(given[0]), _advance, (weights, given, past, after))
