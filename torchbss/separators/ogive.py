"""Orthogonally constrained independent vector extraction.

J. Čmejla and Z. Koldovský, "Multi-channel speech enhancement based on independent vector
extraction", 2018. In each bin, w is the separating vector, ŝ = wᴴx the output, Ĉ the covariance of
the microphones, and φ = g ŝ* the score function (9), for the prior's weight g:

    a = Ĉw / wᴴĈw                     the mixing vector (7)
    ν = mean(ŝ φ)                     Algorithm 1, line 11
    Δ = a − mean(x φ) / ν             (8), as in line 12
    w ← w + μ DᴴD Δ                   (12), for a preconditioner D; line 13 has D = I

D is Ĉ^-½ where a bin is whitened, or for the natural gradient the de-mixing matrix W of (2).
`rules.AdaGrad` is (13). The code holds wᴴ, as a row, and steps on the preconditioned data (10).
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import rules
from .._util.axes import positions
from .._util.checks import check_broadcast, check_choice
from .._util.constants import stacked
from .._util.eager import tracked
from .._util.learned import current
from ..cues import frequencies
from ..functional.filters import check_block
from ..linalg import dot, identity_like, inverse_root, norm2, unit
from ..ops import Frames, fused
from ..ops.matrices import product
from ..rules import Rate, Rule, RuleState
from ..stages.base import Choice
from ..stages.mixture import Mixture
from .base import Separator
from .csv import by_block
from .loop import Iteration, Steps, for_rule, fused_rate, repeated

SPEECH_BAND = 156.0, 2500.0  # Hz; "band" whitens outside it
DOMINANT_SIR = 5.0  # dB; "oracle" whitens up to it

# A gradient at rounding level, as with one microphone, must not get a full-sized AdaGrad step.
RULES: dict[str, Rule] = {"gradient": rules.Gradient(), "adagrad": rules.AdaGrad(eps=1e-3)}
STEP_SIZES = {
    "none": {"gradient": 0.3, "adagrad": 0.3},
    "band": {"gradient": 1.0, "adagrad": 0.3},
    "oracle": {"gradient": 1.0, "adagrad": 0.3},
    "whiten": {"gradient": 1.0, "adagrad": 0.2},
    "natural": {"gradient": 10.0, "adagrad": 1.0},
}


def gradient(v: Tensor, moment: Tensor, a: Tensor | None, guard: Tensor) -> Tensor:
    """−Δᴴ for the row v = wᴴ on white data, given moment = mean(x φ)ᴴ; (batch, freq, 1, mic).

    `a` is the direction of aᴴ. In the static model it is None, which stands for v.
    """
    a = v if a is None else a
    return moment / (dot(moment, v).real + guard) - a / (dot(a, v).real + guard)


def natural(direction: Tensor, steering: Tensor) -> Tensor:
    """A row Δᴴ times DᴴD, for D = W of (2), built on the unit mixing vector `steering`ᴴ.

    Δ is orthogonal to D's first row, so only the blocking matrix B = [g, −γI] is left.
    """
    is_first = positions(steering, 3) == 0
    first, rest = steering[..., 0, None], torch.where(is_first, 0, steering)  # γ* and gᴴ
    blocked = torch.where(is_first, 0, direction[..., 0, None] * rest - direction * first)
    return torch.where(is_first, dot(blocked, rest), -blocked * first.conj())


@fused(
    W="freq 1 mic",
    moment="freq 1 mic",
    a="freq 1 mic",
    guard="freq 1 1",
    rate="1 1 1",
    basis="freq mic mic",
    sums="freq 1 mic",
)
def _descend(
    W: Tensor,
    moment: Tensor,
    a: Tensor | None,
    guard: Tensor,
    rate: Rate,
    basis: Tensor | None,
    is_natural: bool,
    rule: Rule,
    *sums: Tensor,
) -> tuple[Tensor, ...]:
    """The next W, its gradient and the rule's state. Without a basis, W is on white data."""
    if basis is None:
        direction = delta = gradient(W, moment, a, guard)
    else:
        v = W @ basis
        delta = gradient(v, moment, a, guard) @ basis.mH
        direction = natural(delta, unit(v @ basis.mH)) if is_natural else delta
    W, memory = rule.update(W, direction, sums, rate)
    return W, delta, *memory


class OGIVE(Separator):
    """Extract one source, (batch, freq, mic, frame) to (batch, freq, 1, frame).

    Args:
        preconditioner: Which bins take their steps on whitened data: "whiten" all, "none" none,
            "band" those outside 156 to 2500 Hz (needs `sample_rate` in the call), "oracle" those
            whose input SIR is at most 5 dB (needs `sir`, in dB, (batch, freq), in the call).
            "natural" steps on data separated by the current filter.
        rule: "adagrad", "gradient", or an object like those of `torchbss.rules`, which
            needs a `step_size`.
        block: For a talker who moves: the number of frames in which they count as being in one
            place, such as 64. There is still one filter, as `separators.csv` explains.
        step_size: By default one that suits the preconditioner and the rule.
        start_filter: By default "delay_and_sum" with "whiten". The others move too slowly to get
            far from there, and take "mpdr".

    `Separator` describes the other arguments.
    """

    def __init__(
        self,
        n_iter: int = 100,
        tol: float | None = None,
        *,
        preconditioner: str = "whiten",
        rule: str | Rule = "adagrad",
        block: int | None = None,
        prior: nn.Module | None = None,
        step_size: Rate | None = None,
        learn_steps: bool = False,
        reference: int | None = None,
        start_filter: str | None = None,
        balance: float = 0.5,
        screen: Choice = True,
    ) -> None:
        sizes = STEP_SIZES[check_choice(preconditioner, "preconditioner", STEP_SIZES)]
        if isinstance(rule, str):
            size = sizes[check_choice(rule, "rule", RULES)]
            rule, step_size = RULES[rule], size if step_size is None else step_size
        rule, step_size = rules.check_rule(rule, step_size, natural=False)
        if start_filter is None:
            start_filter = "delay_and_sum" if preconditioner == "whiten" else "mpdr"
        super().__init__(
            n_iter, tol, prior, step_size, reference, start_filter, balance, screen, learn_steps
        )
        self.preconditioner = preconditioner
        self.rule, self.block = rule, check_block(block)

    def sources(self, mics: int) -> int:
        return 1

    def settings(
        self, X: Tensor, sample_rate: float | None, sir: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Which bins are whitened, (batch, freq)."""
        if (sir is None) == (self.preconditioner == "oracle"):
            raise ValueError("sir, in dB, (batch, freq), goes with the oracle preconditioner")
        if sir is not None:
            whitened = ~(torch.as_tensor(sir, device=X.device) > DOMINANT_SIR)
        elif self.preconditioner == "band":
            hertz = frequencies(X, sample_rate)
            whitened = (hertz < SPEECH_BAND[0]) | (hertz > SPEECH_BAND[1])
        else:
            whitened = X.new_full((), self.preconditioner == "whiten", dtype=torch.bool)
        return (check_broadcast(whitened, "sir", batch=X.shape[0], freq=X.shape[1]),)

    def iteration(self, mixture: Mixture, *settings: Tensor) -> Iteration:
        """W is the filter on each bin's preconditioned data, and W @ basis that on white data."""
        frames, whitened = mixture.frames, settings[0][:, :, None, None]
        v = mixture.start @ mixture.colour
        scale = inverse_root(norm2(v))  # The start's output has unit power.
        W = torch.where(whitened, v * scale, mixture.start).to(frames.dtype)
        basis = None
        if self.preconditioner != "whiten":
            basis = torch.where(whitened, identity_like(v), mixture.colour * scale).to(frames.dtype)
        guard = ((scale == 0) + 1e-20).to(W.real.dtype)  # Empty bins get a gradient of 0 / 1.
        weighting, is_natural = mixture.weighting, self.preconditioner == "natural"
        descend = for_rule(_descend, self.rule)

        def rows(W: Tensor) -> Tensor:
            return W if basis is None else product(W, basis)

        def step(W: Tensor, memory: RuleState, rate: Rate) -> tuple[Tensor, RuleState, Tensor]:
            v = rows(W)
            if self.block is None:
                moment, a = weighting.moment(v), None
            else:
                weights = by_block(weighting, v, self.block)
                moment, a = frames.moment(torch.cat([v, v], 2), weights).split(1, 2)
            given = guard, fused_rate(rate, guard), basis, is_natural, self.rule
            W, delta, *after = descend(W, moment, a, *given, *memory)
            return W, tuple(after), delta

        steps = self._fused_steps(frames, weighting.coefficients, basis) or repeated(step)
        return Iteration(W, self.rule.init(W), steps, rows)

    def _fused_steps(
        self, frames: Frames, coefficients: Tensor | None, basis: Tensor | None
    ) -> Steps | None:
        """The same steps inside the kernels, where they can do them and no gradient is wanted."""
        if (
            not frames.on_kernels
            or coefficients is None
            or self.block is not None
            or type(self.rule) not in (rules.Gradient, rules.AdaGrad)
            or self.preconditioner == "natural"
            or tracked(frames.data, coefficients, current(self.step_size))
        ):
            return None

        def steps(
            W: Tensor, memory: RuleState, rates: Sequence[Rate]
        ) -> tuple[Tensor, RuleState, Tensor]:
            q, sizes = memory[0] if memory else None, stacked(rates, W)
            W, q, delta = frames.launcher.ogive_steps(W, q, basis, coefficients, sizes, frames.data)
            return W, (q,) if memory else (), delta

        return steps
