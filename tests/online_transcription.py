"""The online separators as docs/algorithms.md states them, in NumPy and float64.

X is (freq, mic, frame), with every microphone alive and no silence. `g` is the prior's weight as a
function of r / F, and `cue` is (freq, mic) or None.
"""

import numpy as np


def _start(a):
    fourier = np.fft.fft(np.eye(len(a)), norm="ortho")
    return np.vstack([a.conj(), (fourier * a.conj() / abs(a))[1:]])


def _frames(X, own, sources, cue):
    """Per frame: x, u, its number, pace, running spectrum and gate, and the start."""
    bins, mics, _ = X.shape
    a = np.ones((bins, mics)) if cue is None else cue
    a = a / np.linalg.norm(a, axis=1, keepdims=True)
    level = variability = count = spectrum = usual = 0
    for x in X.transpose(2, 0, 1):
        power = np.mean(abs(x) ** 2)
        risen = level + (power - level) / min(count + 1, 200)
        before, level = level, min(risen, 2 * level) if count > 32 else risen
        u = x / np.sqrt(max(own * power + (1 - own) * level, power / 200))
        pace = min(1, 100 * power / level)
        variability += pace / 200 * (min(1, (power / level - 1) ** 2) - variability)
        lively = min(1, variability / 0.2) ** 2
        count = (
            count * (lively + (1 - lively) * (before / level if power > 10 * before else 1)) + pace
        )
        usually = before * (spectrum + 1e-7) + 1e-24
        excess = np.mean(np.sqrt(np.minimum(np.mean(abs(x) ** 2, 1) / usually, 1e6))) ** 2
        pace *= 0.4 / excess if excess > 5 and count > 8 else 1
        spectrum += pace / min(count, 50) * (np.mean(abs(u) ** 2, 1) - spectrum)
        cosine = abs(np.sum(a.conj() * u, 1)) / np.linalg.norm(u, axis=1)
        fit = np.average(cosine**4, weights=np.sqrt(spectrum)) ** 2
        usual += pace / min(count, 2000) * (fit - usual)
        trust = 1 if cue is not None else (sources == 1) / (1 + (count / 50) ** 2)
        gate = 1 + trust * (fit / usual - 0.9)
        yield x, u, count, pace, spectrum, gate, np.array([_start(row) for row in a])


def online_ngiva(X, g, mu, beta, sources, cue=None, reference=0):
    bins, mics, _ = X.shape
    W, xi, powers, Y = None, np.zeros(bins), 0, []
    levelled = cue is not None or sources < mics
    for x, u, count, pace, spectrum, gate, start in _frames(X, 0, sources, cue):
        W = start if W is None else W
        y = np.einsum("fkm,fm->fk", W, u)
        powers += pace / min(count, 50) * (abs(y) ** 2 - powers)
        r = np.mean(abs(y) ** 2, 0) / (powers.mean(0) if levelled else 1)
        weight = np.where(np.arange(mics) < sources, g(r) / g(1), 1) / np.sqrt(bins)
        weight[0] /= gate
        for f in range(bins):
            xi[f] = beta * xi[f] + (1 - beta) * np.mean(abs(u[f]) ** 2)  # equation 10
            boost = spectrum[f] / (powers[f] + 1e-4 * spectrum[f]) if levelled else 1
            R, size = (
                np.outer(weight * y[f], boost * y[f].conj()),
                gate * mu / np.sqrt(xi[f] + 1e-8),
            )
            step = size * (np.diag(np.diag(R)) - R)  # equations 8 and 9
            others = boost * abs(y[f]) ** 2
            step /= np.maximum(1, size * weight * (others.sum() - others))[:, None]
            W[f] += step / max(1, 4 * np.linalg.norm(step)) @ W[f]
            W[f] /= np.linalg.norm(W[f], axis=1, keepdims=True)
        Y.append(np.linalg.inv(W)[:, reference] * np.einsum("fkm,fm->fk", W, x))
    return np.stack(Y, 2)[:, :sources]


def online_auxiva(X, g, forgetting, masking, sources, cue=None, reference=0):
    bins, mics, _ = X.shape
    W, C, V, Y = None, np.zeros((bins, mics, mics)), np.zeros((sources, bins, mics, mics)), []
    for x, u, count, pace, spectrum, gate, start in _frames(X, 0.75, sources, cue):
        W = start[:, :sources] if W is None else W

        def loaded(C, count=count):
            return C + ((1e-5 + 0.3 / count**2) * np.trace(C).real / mics + 1e-7) * np.eye(mics)

        rate = pace / min(count, 1 / (1 - forgetting))
        outer = np.einsum("fm,fn->fmn", u, u.conj())
        C = C + min(1, rate * gate) * (outer - C)
        power = np.sqrt(spectrum)[:, None] * abs(np.einsum("fkm,fm->fk", W, u)) ** 2
        usual = np.einsum(
            "f,fkm,fmn,fkn->k", np.sqrt(spectrum), W, [*map(loaded, C)], W.conj()
        ).real
        r = np.sqrt(power).mean(0) ** 2 if sources == mics and cue is None else power.mean(0)
        weight = g(r / (usual / bins)) / g(1)
        weight[0] /= gate
        V = V + rate * (weight[:, None, None, None] * outer - V)
        scale = np.empty((bins, sources), complex)
        for f in range(bins):
            # The rows of the background are those whose outputs do not correlate with the sources'.
            CW = loaded(C[f]) @ W[f].conj().T
            full = np.vstack([W[f], np.linalg.svd(CW)[0][:, sources:].conj().T])
            for k in range(sources):
                a = CW[:, 0] if k == 0 and cue is not None else np.linalg.inv(full)[:, k]
                w = np.linalg.solve(loaded(V[k, f]), a)
                full[k] = w.conj() / np.sqrt(np.vdot(w, a).real)
            W[f], scale[f] = full[:sources], np.linalg.inv(full)[reference, :sources]
        y = scale * np.einsum("fkm,fm->fk", W, x)
        mask = abs(y) ** 2 / np.sum(abs(y) ** 2, 1, keepdims=True)
        Y.append((1 - masking) * y + masking * mask * y.sum(1, keepdims=True))
    return np.stack(Y, 2)


def paper(X, phi, mu, beta):
    """Equations 2 and 8 to 10 of Harris and others, entry by entry. `phi` is 11 or 13."""
    K, L, _ = X.shape
    G, xi, outputs = np.tile(np.eye(L, dtype=complex), (K, 1, 1)), np.zeros(K), []
    for x in X.transpose(2, 0, 1):
        s = np.einsum("kji,ki->kj", G, x)
        score, step = np.stack([phi(s[:, i]) for i in range(L)], 1), np.zeros_like(G)
        for k, i, j, l in np.ndindex(K, L, L, L):  # noqa: E741
            R = score[k, i] * s[k, l].conj()
            step[k, i, j] += (R * (i == l) - R) * G[k, l, j]
        xi = beta * xi + (1 - beta) * np.sum(abs(x) ** 2, 1) / L
        G = G + mu * np.sqrt(1 / xi)[:, None, None] * step
        outputs.append(s)
    return np.stack(outputs, 2), G
