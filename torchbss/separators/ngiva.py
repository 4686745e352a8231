"""Batch independent vector analysis by the natural gradient.

With y = W x, the prior's weights g and G = mean(g y yᴴ), the plain step is W ← W + μ (I − G) W.
That is equation 5 of Harris and others, as cited in `online.ngiva`. `torchbss.rules` has the steps.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from .. import rules
from .._util.checks import check_choice
from ..linalg import abs2, dot, inverse, off_diagonal
from ..ops import fused
from ..priors import Gauss, Laplace
from ..rules import Rate, Rule, RuleState
from ..stages.base import Choice
from ..stages.mixture import Mixture
from ..stages.start import decorrelated_start
from .base import Separator
from .loop import Iteration, for_rule, fused_rate, repeated

# Each rule with its default step size and prior. The rules that set the sources' scale take away
# the floor of a heavy-tailed prior, and with it their own stability.
RULES: dict[str, tuple[Callable[[float], Rule], float, Callable[[], nn.Module]]] = {
    "plain": (rules.NaturalGradient, 0.2, Laplace),
    "nonholonomic": (partial(rules.NaturalGradient, nonholonomic=True), 0.1, partial(Gauss, 0.1)),
    "scaled": (rules.ScaledNaturalGradient, 0.3, Laplace),
}
# Gauss leaves the scale of W free, and Student's t nearly so. ‖W‖² may grow by this factor.
HEADROOM = 100.0
# A nonholonomic step grows with its bin's level, and above this power it would overshoot.
LOUD = 6.0


@fused(
    W="freq mic mic",
    moment="freq mic mic",
    damping="freq 1 1",
    limit="1 1 1",
    rate="1 1 1",
    velocity="freq mic mic",
)
def _rotate(
    W: Tensor,
    moment: Tensor,
    damping: Tensor,
    limit: Tensor,
    rate: Rate,
    rule: Rule,
    *velocity: Tensor,
) -> tuple[Tensor, ...]:
    """The next W, with a squared norm of at most `limit`; the gradient; and the rule's state."""
    G = moment @ W.mH
    W, memory = rule.update(
        W, G * damping if getattr(rule, "nonholonomic", False) else G, velocity, rate
    )
    excess = (abs2(W).sum((1, 2, 3), keepdim=True) / limit).clamp_min(1)
    return W * excess.rsqrt(), off_diagonal(G), *memory


class NGIVA(Separator):
    """Separate as many sources as there are microphones. The target is the first.

    Args:
        rule: "nonholonomic", "scaled", "plain", or an object like the natural rules of
            `torchbss.rules`, which needs a `step_size`.
        momentum: For a rule given by name. Zero gives the textbook form, which takes about five
            times the iterations.
        prior: By default `Gauss(floor=0.1)` for the nonholonomic rule, `Laplace()` for others.
        step_size: By default one that suits the rule.

    `Separator` describes the other arguments.
    """

    def __init__(
        self,
        n_iter: int = 100,
        tol: float | None = None,
        *,
        rule: str | Rule = "nonholonomic",
        momentum: float = 0.9,
        prior: nn.Module | None = None,
        step_size: Rate | None = None,
        learn_steps: bool = False,
        reference: int | None = None,
        start_filter: str = "delay_and_sum",
        balance: float = 0.5,
        screen: Choice = True,
    ) -> None:
        make_prior: Callable[[], nn.Module] = Laplace
        if isinstance(rule, str):
            make_rule, size, make_prior = RULES[check_choice(rule, "rule", RULES)]
            rule, step_size = make_rule(momentum), size if step_size is None else step_size
        rule, step_size = rules.check_rule(rule, step_size, natural=True)
        prior = make_prior() if prior is None else prior
        super().__init__(
            n_iter, tol, prior, step_size, reference, start_filter, balance, screen, learn_steps
        )
        self.rule = rule

    def iteration(self, mixture: Mixture, *settings: Tensor) -> Iteration:
        moment = mixture.weighting.moment
        W = decorrelated_start(mixture.starts, mixture.steering, mixture.colour).to(
            mixture.frames.dtype
        )
        # Laplace wants its sources at a level that depends on the number of bins: start there.
        W = W * inverse(dot(moment(W), W).real.mean(1, keepdim=True))
        limit = HEADROOM * abs2(W).sum((1, 2, 3), keepdim=True) + 1e-20
        damping = (LOUD / mixture.level.square().clamp_min(LOUD)).to(limit.dtype)

        rotate = for_rule(_rotate, self.rule)

        def step(W: Tensor, memory: RuleState, rate: Rate) -> tuple[Tensor, RuleState, Tensor]:
            rate = fused_rate(rate, limit)
            W, gradient, *after = rotate(W, moment(W), damping, limit, rate, self.rule, *memory)
            return W, tuple(after), gradient

        return Iteration(W, self.rule.init(W), repeated(step), rows=lambda W: W)
