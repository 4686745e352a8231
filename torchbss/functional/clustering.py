"""Masks from a spatial mixture model."""

import torch
from torch import Tensor

from .._util.branches import worth_doing
from .._util.cache import fitting
from .._util.checks import (
    MAX_ITERATIONS,
    Lengths,
    check_count,
    check_flag,
    check_lengths,
    check_spectra,
    check_weights,
    require,
)
from .._util.eager import eager
from ..linalg import (
    TINY,
    cholesky,
    diagonal,
    identity_like,
    inverse,
    inverse_root,
    norm2,
    unfold,
    whitening,
)
from ..ops import Frames, cleared, lay_out
from .dereverberation import BAND

LOADING = {4: 1e-5, 8: 1e-10}  # of B on white data, by the bytes of a real number
NEVER = -1e30  # the logarithm of no activity


@eager
def cacgmm(
    X: Tensor,
    activity: Tensor,
    lengths: Lengths = None,
    *,
    n_iter: int = 20,
    noise: bool = True,
    stride: int = 1,
) -> Tensor:
    """Masks from a mixture of complex angular central Gaussians (Ito, Araki and Nakatani, 2016).

    It is guided by each class's activity a, which keeps the classes in the same order in all bins
    (Boeddeker and others, 2018). With q = xᴴB⁻¹x for a class, each iteration of EM is

        B ∝ Σₜ γ x xᴴ / q        π = mean of γ over time        γ ∝ a π / (det B · q^mics)

    from a start of γ ∝ a and B = I.

    Args:
        X: (batch, freq, mic, frame).
        activity: Not negative, (batch, talker, frame). It is zero where a talker is silent.
        noise: Whether to add a last class that is always active.
        stride: Fit the model on every so many frames. Frames overlap, so 2 to 4 lose little.

    Returns:
        The posteriors γ, (batch, freq, class, frame). They sum to one where a class is active.
    """
    X, counts = check_spectra(X), check_lengths(lengths, X, "frame")
    if not isinstance(activity, Tensor) or activity.ndim != 3:
        raise ValueError("activity must be a tensor with axes (batch, talker, frame)")
    a = cleared(check_weights(activity[:, None].to(X.device), "activity", X), counts)
    require((a >= 0) & (a < torch.inf), "activity must be finite and not negative")
    if check_flag(noise, "noise"):
        a = torch.cat([a, cleared(torch.ones_like(a[:, :, :1]), counts)], 2)
    check_count(n_iter, "n_iter", 1, MAX_ITERATIONS), check_count(stride, "stride", 1)

    a = a.transpose(1, 3).contiguous()  # The kernels have frames outermost and bins innermost.
    per_bin = len(X) * X.shape[3] * (X.shape[2] + a.shape[2]) * X.itemsize // stride + 1
    bands = X.split(BAND * fitting(X, BAND * per_bin, shared=True), 1)
    return torch.cat([_masks(x, a, counts, n_iter, stride) for x in bands], 3).transpose(1, 3)


def _masks(X: Tensor, a: Tensor, lengths: Tensor, n_iter: int, stride: int) -> Tensor:
    """The activity a and the masks are (batch, frame, class, freq or 1)."""
    heard = lay_out(X[..., ::stride], (lengths + stride - 1) // stride)
    C = heard.covariance()
    D = whitening(C, X.dtype)[1]  # The model is the same on white data, where rounding does less.
    white, live = heard.project(D), (norm2(D) > 0).to(a.dtype).mT
    scale = inverse_root(diagonal(C).mean(2))[..., None, None]
    q = heard.project(scale * identity_like(C)).energy().transpose(1, 3)
    q, some = q + TINY, a[:, ::stride]
    masks = some * inverse(some.sum(2, keepdim=True))
    for left in reversed(range(n_iter)):
        precision, bias = _maximised(white, masks, q, live)
        if not left and stride > 1:
            white, some = lay_out(X, lengths).project(D, last_use=True), a
        q = white.forms(precision).transpose(1, 3).clamp_min(TINY)
        logits = torch.addcmul(bias, q.log(), live.sum(3).mT[:, None], value=-1)
        masks = (logits + torch.where(some > 0, some.clamp_min(TINY).log(), NEVER)).softmax(2)
        masks = masks * (some > 0) if worth_doing(some.sum(2) == 0) else masks
    return masks


def _maximised(white: Frames, masks: Tensor, q: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """B⁻¹, and log(π / det B). Directions that are not `live` get a one on B's diagonal."""
    B = white.covariances((masks / q).transpose(1, 3))
    B = B * (live.sum(3) / (diagonal(B).sum(3) + TINY))[..., None, None]
    B = unfold(B + (1 - live + LOADING[B.itemsize]).diag_embed())
    D = cholesky(B, torch.zeros_like(diagonal(B)))[1]
    inverse_determinant = 2 * diagonal(D).clamp_min(TINY).log().sum(3).mT[:, None]
    return D.mH @ D, inverse_determinant + (masks.sum(1, keepdim=True) + TINY).log()
