"""Beamformers: from what is known of the target and of the noise to a filter."""

import torch
from torch import Tensor

from .._util.branches import capturing
from .._util.checks import Lengths, check_choice, check_matrices, check_range, check_spectra
from ..linalg import (
    diagonal,
    dot,
    identity_like,
    inverse,
    inverse_root,
    norm2,
    pack_hermitian,
    precise,
    solve_positive,
    unit,
    whitening,
)
from ..ops import fused
from .dereverberation import predict
from .filters import Filters, covariance, selector_of
from .solves import least_eigenvector, reference_gains

ROUNDS = 4  # of `least_eigenvector`, which make 256 steps of inverse iteration


def mvdr(
    target: Tensor, noise: Tensor, reference: int | Tensor = 0, *, loading: float = 1e-7
) -> Tensor:
    """The minimum-variance distortionless response (Souden, Benesty and Affes, 2010):

        w = Φₙ⁻¹Φₛ u / tr(Φₙ⁻¹Φₛ),        where u selects the reference microphone

    Args:
        target: Φₛ, (batch, ..., mic, mic). Or a steering vector a, (batch, ..., mic), for Φₛ = aaᴴ.
        noise: Φₙ, (batch, ..., mic, mic).
        reference: The microphone, or one for each item, (batch,).
        loading: This share of its trace is added to the diagonal of Φₙ.

    Returns:
        The rows wᴴ, (batch, ..., 1, mic). They are zero where Φₛ is.
    """
    S, N, dtype = _normalised(target, noise, loading)
    # On a GPU torch may solve by MAGMA, which a CUDA graph cannot record.
    ratio = solve_positive(N, S) if capturing(N) else torch.linalg.solve_ex(N, S)[0]
    rows = _by_trace(_by_bin(ratio), _by_bin(selector_of(reference, N)), dtype)
    return rows.reshape(*N.shape[:-2], 1, -1)


@fused(ratio="freq mic mic", selector="1 1 mic")
def _by_trace(ratio: Tensor, selector: Tensor, dtype: torch.dtype) -> Tensor:
    trace = diagonal(ratio).sum(-1)[..., None, None]
    return (selector @ ratio.mH / torch.where(trace == 0, 1, trace)).to(dtype)


def _by_bin(matrices: Tensor) -> Tensor:
    """With one axis in the place of all between the batch and the last two."""
    return matrices.unsqueeze(1).flatten(1, -3)


def gev(
    target: Tensor,
    noise: Tensor,
    reference: int | Tensor = 0,
    *,
    scale: str = "reference",
    loading: float = 1e-7,
) -> Tensor:
    """The generalised eigenvalue beamformer (Warsitz and Haeb-Umbach, 2007):

        w = argmax wᴴΦₛw / wᴴΦₙw

    With a = Φₙw as the target's steering vector, `scale="reference"` makes wᴴa = a_ref, so that
    the target is not distorted. `"ban"`, blind analytic normalisation, has the same phase and
    |wᴴa| = ‖a‖ / √mics. The other arguments and the result are as for `mvdr`.

    w is found by inverse iteration, so its gradient stays bounded where two eigenvalues tie.
    """
    S, N, dtype = _normalised(target, noise, loading)
    L, D = whitening(S + N, N.dtype)
    u, pair = (
        selector_of(reference, N),
        pack_hermitian(D @ torch.stack([N, S]) @ D.mH).movedim(0, -3),
    )
    v = unit(u @ L).to(dtype).reshape(N.shape[0], -1, 1, N.shape[-1])
    pair = pair.to(dtype.to_real()).reshape(*v.shape[:2], *pair.shape[-3:])
    for _ in range(ROUNDS):
        v = least_eigenvector(v, pair)
    w = v.reshape(*N.shape[:-2], 1, -1).to(D.dtype) @ D
    a = w @ N
    gain = reference_gains(w, a, u)
    if check_choice(scale, "scale", ("reference", "ban")) == "ban":
        size = norm2(a) * inverse_root(norm2(a) * N.shape[-1])
        gain = unit(gain) * size * inverse(dot(a, w).real)
    return (gain * w).to(dtype)


def wpd(
    X: Tensor,
    target: Tensor,
    power: Tensor,
    lengths: Lengths = None,
    reference: int | Tensor = 0,
    *,
    taps: int = 5,
    delay: int = 3,
    floor: float = 1e-4,
) -> Filters:
    """The weighted power minimisation distortionless response (Nakatani and Kinoshita, 2019).

    It takes out noise and late echoes at once. With x̄ the frame above `taps` earlier ones, and Φ̄ₛ
    the target's covariance padded with zeros:

        R = Σₜ x̄(t) x̄(t)ᴴ / λ(t)        w = R⁻¹Φ̄ₛ u / tr(R⁻¹Φ̄ₛ)

    It is solved as `wpe` followed by `mvdr`, which is the same (Boeddeker and others, 2020).

    Args:
        X: (batch, freq, mic, frame).
        target: Φₛ, (batch, freq, mic, mic), or a steering vector, (batch, freq, mic).
        power: λ, the target's power, (batch, freq or 1, frame).

    Returns:
        Filters with one source, for `apply_filters`. `wpe` describes the other arguments.
    """
    X = check_spectra(X)
    dry, dereverberation, weight = predict(X, lengths, power, taps, delay, 1, floor, keep=True)
    w = mvdr(target, covariance(dry, weight[:, :, 0], lengths), reference)
    return Filters(w.to(X.dtype) @ dereverberation, (0, *range(delay, delay + taps)))


def _normalised(
    target: Tensor, noise: Tensor, loading: float
) -> tuple[Tensor, Tensor, torch.dtype]:
    """Both in double precision with a trace of one, the noise loaded; and the result's type."""
    noise = check_matrices(noise, "noise", "batch", "...")
    if isinstance(target, Tensor) and target.shape == noise.shape[:-1]:
        target = precise(target)[..., None] * target[..., None, :].conj()
    if check_matrices(target, "target", "batch", "...").shape != noise.shape:
        raise ValueError(
            f"target must have the shape of noise, {tuple(noise.shape)}, or as steering vectors "
            f"one axis less; got {tuple(target.shape)}"
        )
    load, wide = check_range(loading, "loading", "[0, 1]"), precise(noise[..., :0]).dtype
    S, N = _with_unit_trace(_by_bin(target), _by_bin(noise), load, wide)
    return S.reshape(noise.shape), N.reshape(noise.shape), noise.dtype


@fused(target="freq mic mic", noise="freq mic mic")
def _with_unit_trace(
    target: Tensor, noise: Tensor, loading: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    S, N = (
        C.to(dtype) * inverse(diagonal(C.to(dtype)).sum(-1))[..., None, None]
        for C in (target, noise)
    )
    # A channel that the noise lacks must not make it singular, even with no loading.
    load = loading + 1e-15 * (diagonal(N) == 0).to(dtype.to_real())
    return S, N + load[..., None] * identity_like(N)
