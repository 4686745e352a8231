"""A user's step gives torch's result on the kernels, or is declined and runs as torch."""

import operator
import random
import warnings

import pytest
import torch
from common import GPU, assert_close, mixture, needs_triton

from torchbss import OnlineNGIVA, ops
from torchbss.linalg import abs2
from torchbss.ops.scan import loop, scan

BATCH, BINS, MICS = 3, 3, 3  # alike, so that torch accepts any mix-up of the axes


def run(scanner, expression, X, level):
    """The expression of a frame x, its power p and a state that all bins share."""

    def step(state, x):
        return state, expression(x, abs2(x), state[0]) * torch.ones_like(x)

    leaves = [tensor.clone().requires_grad_() for tensor in (X, level)]
    Y = scanner(step, [leaves[1]], leaves[0], [])[1]
    if not Y.requires_grad:
        return [Y, *map(torch.zeros_like, leaves)]
    pattern = torch.randn(Y.shape, dtype=Y.dtype, generator=torch.Generator().manual_seed(0))
    return [Y, *torch.autograd.grad((Y * pattern).real.sum(), leaves, materialize_grads=True)]


def agrees(expression, bins=BINS):
    """Whether it was traced. It must give what torch does either way."""
    X, level = torch.randn(BATCH, bins, MICS, 2, dtype=torch.cfloat), torch.randn(BATCH, 1, 1, 1)
    X[0, 0, 0] = 0
    expected = run(loop, expression, X, level)
    with warnings.catch_warnings(record=True) as declined:
        warnings.simplefilter("always")
        actual = run(scan, expression, X, level)
    assert torch.equal(actual[0].isfinite(), expected[0].isfinite())
    for got, wanted in zip(actual, expected, strict=True):
        if expected[0].isfinite().all() or got is actual[0]:
            finite = wanted.isfinite()
            scale = float(wanted.detach()[finite].abs().sum()) + 1
            torch.testing.assert_close(got[finite], wanted[finite], rtol=1e-3, atol=1e-5 * scale)
    return not declined


OUTSIDE = torch.tensor(2.0)


def in_place(x, p, s):
    alias = p
    alias += 1
    return p


TRACED = [
    lambda x, p, s: p.mean(-3, keepdim=True),
    lambda x, p, s: p.mean(-3)[:, None],
    lambda x, p, s: (p.sum(1) / p.shape[1])[:, None],
    lambda x, p, s: s.sum(1, keepdim=True) + s.mean((1, 2), True) * s.shape[1],
    lambda x, p, s: torch.where(p == 0, 1.0, p),
    lambda x, p, s: (p != 0) + (p >= 1) + (p <= 0.5) * 2,
    lambda x, p, s: p.sqrt() + torch.exp(-p),
    lambda x, p, s: s**3 + x.real**-2 + p**1.5 + p**0,
    lambda x, p, s: x.real.abs() * 1j + x.abs(),
    lambda x, p, s: (x @ x.mH).diagonal(0, 2, 3)[..., None],
    lambda x, p, s: torch.ones_like(p).sum(1, keepdim=True),
    lambda x, p, s: (p / p != p / p) * 1.0,
    lambda x, p, s: 1 / torch.where(p > 1, p, -torch.inf),
]
DECLINED = [
    lambda x, p, s: p.mean(-3),
    lambda x, p, s: p.sum(1) / p.shape[1],
    lambda x, p, s: p.mean(0, keepdim=True),
    lambda x, p, s: p / p.shape[0],
    lambda x, p, s: p * (2 if p.shape[0] == 1 else 3),
    lambda x, p, s: p[:, :1],
    lambda x, p, s: p[0],
    lambda x, p, s: torch.cat([p[:, 1:], p[:, :1]], 1),
    lambda x, p, s: p[:, :, [2, 0, 1]],
    lambda x, p, s: p * OUTSIDE,
    lambda x, p, s: OUTSIDE * p,
    lambda x, p, s: p if p.sum() > 1 else -p,
    lambda x, p, s: sum(p),
    lambda x, p, s: p.tanh(),
    lambda x, p, s: x / (x + 1),
    lambda x, p, s: (p > 1).sum(2, keepdim=True) & 2,
    lambda x, p, s: p.clamp_max(torch.nan),
    in_place,
]


@pytest.mark.parametrize("expression", TRACED + DECLINED)
def test_what_is_traced_and_what_is_declined(expression):
    assert agrees(expression) == (expression in TRACED)


@pytest.mark.parametrize("expression", TRACED[:4])
@pytest.mark.parametrize("bins", [1, 19])
def test_sums_over_any_number_of_bins(expression, bins):
    assert agrees(expression, bins)


def random_expression(rng, depth):
    """As text, so that a failure can be read."""
    if not depth:
        return rng.choice(["x", "p", "p", "s", "x.real", "x.imag"])
    a, b = (random_expression(rng, rng.randrange(depth)) for _ in range(2))
    axis, number = rng.choice([1, 1, 2, 3, -1, -2, -3, 0]), rng.choice([0, 1, 2, -1, 0.5, True])
    reduction = f"{a}.{rng.choice(['sum', 'mean'])}"
    comparison = f"({a} {rng.choice(['<', '>', '==', '!=', '<=', '>='])} {rng.choice([b, number])})"
    return rng.choice(
        [
            f"({a} {rng.choice('+-*')} {b})",
            f"({number} {rng.choice('+-*')} {a})",
            f"({a} / (1 + {b}.abs()))",
            f"({a} ** {rng.choice([0, 1, 2, 3])})",
            f"((1 + {a}.abs()) ** {rng.choice([-2, -0.5, 0.3, 1.5])})",
            f"(1 + {a}.abs()).{rng.choice(['sqrt', 'rsqrt', 'log', 'reciprocal'])}()",
            f"{a}.{rng.choice(['conj()', 'square()', 'mT', 'mH', 'tril()', 'triu(1)', 'real'])}",
            f"{a}.clamp_{rng.choice(['min', 'max'])}({rng.choice([0.3, -0.2])})",
            f"{reduction}({axis}, keepdim=True)",
            f"{reduction}({axis})",
            f"{reduction}((1, {rng.choice([2, -1])}), True)",
            f"({a} / {a}.shape[{axis}])",
            f"{a}[{rng.choice([':, :, :1', '..., 0', ':, None', ':, 0', ':, :, -1, None', ':1'])}]",
            f"({a} @ {b}.mH)",
            f"torch.cat([{a}, {b}], {axis}).sum({axis}, True)",
            f"torch.where({comparison}, {b}, {number})",
            f"({comparison} {rng.choice('&|+*')} ~({b} > 0.1))",
            comparison,
        ]
    )


IN_PTX = [pytest.param(seed, "triton", marks=needs_triton) for seed in (8, 9) if not GPU]


@pytest.mark.parametrize(("seed", "backend"), [*((seed, "numba") for seed in range(8)), *IN_PTX])
def test_random_expressions(seed, backend):
    rng, traced = random.Random(seed), []
    while len(traced) < 15:
        text = random_expression(rng, 4)
        expression = eval(f"lambda x, p, s: {text}")
        try:
            X, level = (
                torch.ones(BATCH, BINS, MICS, 1, dtype=torch.cfloat),
                torch.ones(BATCH, 1, 1, 1),
            )
            if run(loop, expression, X, level)[0].shape != X.shape:
                continue
        except (RuntimeError, TypeError, IndexError):  # Torch itself refuses it.
            continue
        print(text)
        with ops.backend(backend):
            traced.append(agrees(expression))
    assert sum(traced) >= 5


@pytest.mark.parametrize("change", [operator.add, lambda s, p: p > s, lambda s, p: s * 1j])
def test_a_state_that_changes_its_shape_or_type_is_declined(change):
    def step(state, x):
        return [change(state[0].real, abs2(x[:, :, :1]))], x * state[0]

    X, state = torch.randn(2, 5, 2, 4, dtype=torch.cfloat), [torch.rand(2, 1, 1, 1)]
    with pytest.warns(UserWarning, match="runs as plain torch"):
        assert torch.equal(scan(step, state, X, [])[1], loop(step, state, X, [])[1])


def mine(change):
    class Mine(OnlineNGIVA):
        @staticmethod
        def update(frame, *others):
            found = OnlineNGIVA.update(frame, *others)
            return found._replace(**change(found, abs2(frame.heard.u)))

    return Mine()


def test_an_online_separator_of_ones_own():
    X, module = mixture(dtype=torch.cfloat), mine(lambda _, p: {"gains": p.mean(-3, True).sqrt()})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fused = module(X)[0]
    with ops.backend("torch"):
        assert_close(fused, module(X)[0], 1e-3)
    with (
        pytest.raises(ValueError, match="sizes in `shapes`"),
        pytest.warns(UserWarning, match="plain"),
    ):
        mine(lambda found, _: {"filters": found.filters[:, :, :2]})(X)
