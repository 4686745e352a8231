"""Adam in the eigenbasis of each matrix's gradients: SOAP (Vyas and others, 2024)."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class SOAP(Optimizer):
    """It needs far fewer steps than Adam, which counts where each step runs a whole front end.

    For a gradient G, the bases are the eigenvectors of running means of G Gᴴ and Gᴴ G.

    Args:
        period: The number of steps between updates of the bases.
    """

    def __init__(
        self,
        params: Iterable,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.95, 0.98),
        weight_decay: float = 0.01,
        period: int = 20,
    ) -> None:
        options = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "period": period}
        super().__init__(params, options)

    def step(self, closure: Any = None) -> Any:
        loss = closure and closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in (p for p in group["params"] if p.grad is not None):
                    change = _direction(parameter.grad, self.state[parameter], group)
                    parameter.mul_(1 - group["lr"] * group["weight_decay"] * (parameter.ndim > 1))
                    parameter.sub_(change, alpha=group["lr"])
        return loss


def _direction(grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    first, second = group["betas"]
    sides = [grad, grad.T] if grad.ndim == 2 else []
    if not state:
        state |= {"step": 0, "mean": torch.zeros_like(grad), "square": torch.zeros_like(grad)}
        state["grams"] = [grad.new_zeros(len(side), len(side)) for side in sides]
    state["step"] = step = int(state["step"]) + 1
    for gram, side in zip(state["grams"], sides, strict=True):
        gram.addmm_(side, side.T, beta=second, alpha=1 - second)
    if step % group["period"] == 0 or step in (1, 3, 8):
        # The eigenvalues come sorted, so the squares stay with their place in the spectrum.
        state["bases"] = [torch.linalg.eigh(g.double())[1].to(g.dtype) for g in state["grams"]]
    bases = state["bases"]

    def turned(matrix: Tensor) -> Tensor:
        return bases[0].T @ matrix @ bases[1] if bases else matrix

    state["mean"].lerp_(grad, 1 - first)
    state["square"].lerp_(turned(grad).square(), 1 - second)
    size = (state["square"] / (1 - second**step)).sqrt_()
    change = turned(state["mean"]) / (size + 1e-3 * size.mean() + 1e-12) / (1 - first**step)
    change = change.clamp_(-3, 3)
    return bases[0] @ change @ bases[1].T if bases else change
