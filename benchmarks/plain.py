"""The papers' algorithms as one would write them in torch, for the jobs that no library does.

They have none of torchbss's guards. Spectra are (batch, freq, mic, frame).
"""

import torch


def _laplace(y):
    return (y.real**2 + y.imag**2).sum(1, keepdim=True).add(1e-6).rsqrt()


def _eye(X):
    return torch.eye(X.shape[2], dtype=X.dtype, device=X.device)


def _projected_back(W, y):
    return torch.linalg.inv_ex(W)[0][..., :1, :].mT * y


def ogive(X, n_iter, step_size=0.1):
    """Algorithm 1 with the Laplace prior."""
    C = torch.einsum("bfmt,bfnt->bfmn", X, X.conj()) / X.shape[-1]
    w = torch.ones_like(X[..., 0]) / X.shape[2]
    for _ in range(n_iter):
        Cw = torch.einsum("bfmn,bfn->bfm", C, w)
        a = Cw / torch.einsum("bfm,bfm->bf", w.conj(), Cw)[..., None]
        y = torch.einsum("bfm,bfmt->bft", w.conj(), X)
        score = y.conj() * _laplace(y)
        nu = torch.einsum("bft,bft->bf", y, score)
        w = w + step_size * (a - torch.einsum("bfmt,bft->bfm", X, score) / nu[..., None])
    return (a[..., :1] * torch.einsum("bfm,bfmt->bft", w.conj(), X))[:, :, None]


def ngiva(X, n_iter, step_size=0.1):
    W = _eye(X).expand(*X.shape[:2], -1, -1)
    for _ in range(n_iter):
        y = W @ X
        W = W + step_size * (_eye(X) - (_laplace(y) * y) @ y.mH / X.shape[3]) @ W
    return _projected_back(W, W @ X)


def online_ngiva(X, step_size=0.5, smoothing=0.5):
    W, xi, off_diagonal, outputs = _eye(X).expand(*X.shape[:2], -1, -1), 0, 1 - _eye(X), []
    for x in X.permute(3, 0, 1, 2).contiguous()[..., None]:
        y = W @ x
        xi = smoothing * xi + (1 - smoothing) * (x.real**2 + x.imag**2).mean(2, keepdim=True)
        W = W - step_size * xi.rsqrt() * (off_diagonal * (_laplace(y) * y) * y.mH) @ W
        outputs.append(_projected_back(W, y))
    return torch.cat(outputs, 3)


def online_auxiva(X, forgetting=0.995):
    """By iterative source steering, which needs no solve."""
    eye = _eye(X)
    W, V, outputs = eye.expand(*X.shape[:2], -1, -1), eye, []
    for x in X.permute(3, 0, 1, 2).contiguous()[..., None]:
        weight = (1 - forgetting) * _laplace(W @ x)
        V = forgetting * V + weight[..., None] * (x * x.mH)[:, :, None]
        for k in range(X.shape[2]):
            w = W[:, :, k, None]
            Vw = torch.einsum("bfsmn,bfn->bfsm", V, w[:, :, 0].conj())
            power = (w * Vw).sum(3, keepdim=True).real
            W = W - ((W * Vw).sum(3, keepdim=True) / power - eye[:, k, None] * power.rsqrt()) * w
        outputs.append(_projected_back(W, W @ x))
    return torch.cat(outputs, 3)
