"""`Frames` on kernels. The derivative of each pass is the same passes again, for any device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .frames import Frames, power_law, tracked
from .passes import Passes, covariances_by_moment

Gradients = Sequence[Tensor | None]


def first_order_only() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the kernels have first derivatives only: for create_graph=True, run the forward "
            "pass inside `with torchbss.ops.backend('torch'):`"
        )


class Relay(Function):
    """A change of layout, whose adjoint is the change back."""

    @staticmethod
    def forward(ctx: Any, there: Callable, back: Callable, data: Tensor) -> Tensor:
        ctx.back = back
        return there(data)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        first_order_only()
        return None, None, ctx.back(grad)


class Covariance(Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, Z: Tensor) -> Tensor:
        ctx.passes = passes
        ctx.save_for_backward(Z)
        return passes.correlate(Z, Z)

    @staticmethod
    def backward(ctx: Any, Q: Tensor) -> Gradients:
        first_order_only()
        return None, ctx.passes.project((Q + Q.mH).to(torch.complex64), *ctx.saved_tensors)


class Project(Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, W: Tensor, Z: Tensor) -> Tensor:
        ctx.passes = passes
        ctx.save_for_backward(W, Z)
        return passes.project(W, Z)

    @staticmethod
    def backward(ctx: Any, dY: Tensor) -> Gradients:
        first_order_only()
        (W, Z), (_, wants_W, wants_Z) = ctx.saved_tensors, ctx.needs_input_grad
        dW = ctx.passes.correlate(dY, Z).to(torch.complex64) if wants_W else None
        return None, dW, ctx.passes.project(W.mH, dY) if wants_Z else None


class Term(NamedTuple):
    """Says that the loss changes as Re Σ weight ⊙ W x ⊙ conj(other x) does."""

    weight: Tensor
    other: Tensor | None  # None: W itself


def _derive_power(passes: Passes, dr: Tensor, *_: Any) -> tuple[list[Term], None]:
    return [Term(dr, None)], None


def _derive_moment(
    passes: Passes, Q: Tensor, W: Tensor, g: Tensor, Z: Tensor
) -> tuple[list[Term], Tensor]:
    return [Term(g, Q)], passes.power(W, Q, Z, pooled=g.shape[1] == 1)


def _derive_law_moment(
    passes: Passes, Q: Tensor, W: Tensor, law: Tensor, Z: Tensor
) -> tuple[list[Term], Tensor]:
    r, dg = passes.power(W, W, Z, pooled=True), passes.power(W, Q, Z, pooled=True)
    with torch.enable_grad():
        inputs = r.requires_grad_(), law.detach().requires_grad_()
        g = power_law(*inputs)
    dr, dlaw = torch.autograd.grad(g, inputs, dg)
    return [Term(g, Q), Term(dr, None)], dlaw


class Quadratic(Function):
    """A pass that every iteration makes: compute(W, extra, Z).

    `derive` gives its terms and the gradient of `extra`. Z is handed on as a second output, for the
    next pass to use. Its gradient then travels back along that chain as one buffer that each pass
    adds to, where autograd would allocate and sum one per iteration.
    """

    @staticmethod
    def forward(
        ctx: Any, passes: Passes, compute: Callable, derive: Callable, *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.passes, ctx.derive = passes, derive
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return compute(*inputs), inputs[-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, dZ: Tensor | None) -> Gradients:
        first_order_only()
        (W, extra, Z), (*_, wants_W, _, wants_Z) = ctx.saved_tensors, ctx.needs_input_grad
        if grad is None:
            return None, None, None, None, None, dZ
        terms, d_extra = ctx.derive(ctx.passes, grad, W, extra, Z)
        # The term Σ g ⊙ W x ⊙ conj(Q x) adds Σ (g ⊙ Q x) xᴴ to dW, and Wᴴ (g ⊙ Q x) + Qᴴ (g ⊙ W x)
        # to dx. These are (left, weight, right) for the first and the second half of that.
        through_W = [(W, 2 * g, W) if Q is None else (W, g, Q) for g, Q in terms]
        through_Q = [(Q, g, W) for g, Q in terms if Q is not None]
        dW = None
        if wants_W:
            _, weight, right = _stacked(through_W)
            dW = ctx.passes.moment(right, weight, Z).unflatten(2, (len(terms), -1)).sum(2)
        if wants_Z:
            dZ = torch.zeros_like(Z) if dZ is None else dZ
            ctx.passes.spread(*_stacked(through_W + through_Q), Z, dZ)
        return None, None, None, dW, d_extra, dZ


def _stacked(triples: list[tuple[Tensor, Tensor, Tensor]]) -> list[Tensor]:
    """Join them by rows, so that one pass over the data serves all."""
    return [torch.cat(column, dim=2) for column in zip(*triples, strict=True)]


@dataclass
class TunedFrames(Frames):
    """`data` is in the layout of `passes`."""

    passes: Passes

    def spectra(self) -> Tensor:
        return Relay.apply(self.passes.unpack, self.passes.pack, self.data)

    def covariance(self) -> Tensor:
        return Covariance.apply(self.passes, self.data) * self.share

    def covariances(self, weight: Tensor) -> Tensor:
        if not tracked(weight, self.data):
            return self.passes.covariances(weight, self.data) * self.share.real[..., None]
        return covariances_by_moment(
            self.moment, weight, self.bins, self.passes.channels(self.data)
        )

    def energy(self) -> Tensor:
        return super().energy() if tracked(self.data) else self.passes.energy(self.data)

    def project(self, W: Tensor, last_use: bool = False) -> Frames:
        if tracked(W, self.data):
            return replace(self, data=Project.apply(self.passes, W, self.data))
        return replace(self, data=self.passes.project(W, self.data, overwrite=last_use))

    def power(self, W: Tensor, pooled: bool) -> Tensor:
        def compute(W: Tensor, _: None, Z: Tensor) -> Tensor:
            return self.passes.power(W, W, Z, pooled)

        return self._run(compute, _derive_power, W, None)

    def moment(self, W: Tensor, weight: Tensor) -> Tensor:
        return self._run(self.passes.moment, _derive_moment, W, weight) * self.share

    def law_moment(self, W: Tensor, law: Tensor) -> Tensor:
        return self._run(self.passes.law_moment, _derive_law_moment, W, law) * self.share

    def _run(self, compute: Callable, derive: Callable, W: Tensor, extra: Tensor | None) -> Tensor:
        if not tracked(W, extra, self.data):
            return compute(W, extra, self.data)
        result, data = Quadratic.apply(self.passes, compute, derive, W, extra, self.data)
        if self.data.requires_grad:
            self.data = data
        return result
