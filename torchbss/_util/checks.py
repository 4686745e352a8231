"""Checks on what callers pass in. Each error names the argument and its axes."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

from .branches import violated

Lengths = Tensor | Sequence[int] | None

# Memory grows with the square of this axis, so a frame axis in its place would exhaust it.
MAX_MICS = 64
MAX_ITERATIONS = 10**6


def check_signal(
    signal: object, name: str, axes: Sequence[str], complex_: bool, may_be_empty: bool
) -> Tensor:
    """The signal in single or double precision, if it has the given axes and kind of number.

    With `may_be_empty`, the last axis may have no entries.
    """

    def expected() -> str:
        kind = "complex" if complex_ else "real floating-point"
        return f"{name} must be a {kind} tensor with axes ({', '.join(axes)})"

    if not isinstance(signal, Tensor):
        raise TypeError(f"{expected()}, got {type(signal).__name__}")
    dtype, shape = signal.dtype, (*signal.shape,)
    if not (dtype.is_complex if complex_ else dtype.is_floating_point):
        raise TypeError(f"{expected()}, got {dtype}")
    if len(shape) != len(axes):
        raise ValueError(f"{expected()}, got shape {shape}")
    if 0 in shape[: len(shape) - may_be_empty]:
        raise ValueError(
            f"{expected()}, got shape {shape}: the {axes[shape.index(0)]} axis is empty"
        )
    if "mic" in axes and shape[axes.index("mic")] > MAX_MICS:
        advice = f"the limit is {MAX_MICS} mics; are the axes in order?"
        raise ValueError(f"{expected()}, got shape {shape}: {advice}")
    wide = torch.promote_types(dtype, torch.float32)
    return signal if wide is dtype else signal.to(wide)


def check_spectra(X: object, may_be_empty: bool = False) -> Tensor:
    return check_signal(
        X, "X", ("batch", "freq", "mic", "frame"), complex_=True, may_be_empty=may_be_empty
    )


def check_wave(wave: object, may_be_empty: bool = False) -> Tensor:
    return check_signal(
        wave, "wave", ("batch", "mic", "sample"), complex_=False, may_be_empty=may_be_empty
    )


def check_lengths(lengths: Lengths, signal: Tensor, axis: str) -> Tensor:
    """Valid entries per item along the signal's last axis, as int64 on its device."""
    batch, size = signal.shape[0], signal.shape[-1]
    if lengths is None:
        return torch.full((batch,), size, device=signal.device)
    counts = torch.as_tensor(lengths)
    if counts.is_floating_point() or counts.is_complex() or counts.dtype == torch.bool:
        raise TypeError(f"lengths must be whole numbers of {axis}s, got {counts.dtype}")
    if counts.shape != (batch,):
        raise ValueError(f"lengths must have axes (batch,) = ({batch},), got {tuple(counts.shape)}")
    counts = counts.long()
    if violated(counts.clamp(0, size) != counts, f"lengths must lie within the {axis} axis"):
        raise ValueError(
            f"lengths must lie between 0 and the size of the {axis} axis, {size}, "
            f"got {counts.min()} to {counts.max()}"
        )
    return counts.to(signal.device)


def require(holds: Tensor, rule: str) -> None:
    """Fail with `rule` unless every entry is true."""
    if violated(~holds, rule):
        raise ValueError(rule)


def check_reference(reference: int, mics: int) -> None:
    if check_count(reference, "reference") >= mics:
        raise ValueError(f"reference is {reference}, but the mics are 0 to {mics - 1}")


def check_sources(n_src: int | None, mics: int) -> int:
    """The number of outputs, which is one per microphone unless given."""
    if n_src is not None and n_src > mics:
        raise ValueError(f"n_src is {n_src}, but {mics} mics give at most {mics} sources")
    return n_src or mics


def check_broadcast(value: Tensor, name: str, **axes: int) -> Tensor:
    """The tensor expanded to the given axes."""
    if value.shape == (*axes.values(),):
        return value
    try:
        return value.expand(*axes.values())
    except RuntimeError:
        raise ValueError(
            f"{name} must broadcast to axes ({', '.join(axes)}) = {tuple(axes.values())}, "
            f"got shape {tuple(value.shape)}"
        ) from None


def check_filters(W: object, batch: int, bins: int, mics: int, **outer: int) -> Tensor:
    """Filters expanded to (batch, freq, source, mic), with any `outer` axes after the batch."""
    if isinstance(W, Tensor) and len(size := W.shape) > 1 and size[-1] == mics and size[-2]:
        if size[:-2] == (batch, *outer.values(), bins):
            return W
        axes = {"batch": batch, **outer, "freq": bins, "source": size[-2], "mic": mics}
        if W.ndim in (2, len(axes)):  # With any other number, an axis may pass for another.
            return check_broadcast(W, "filters", **axes)
    names, sizes = ", ".join(["batch", *outer]), ", ".join(map(str, [batch, *outer.values(), bins]))
    got = f"shape {tuple(W.shape)}" if isinstance(W, Tensor) else type(W).__name__
    raise ValueError(
        f"filters must have axes ({names}, freq, source, mic) = ({sizes}, any, {mics}), got {got}"
    )


def check_weights(weights: object, name: str, X: Tensor, several: bool = True) -> Tensor:
    """Real (batch, freq or 1, frame), or for `several` sources with their axis, which it gets."""
    if not isinstance(weights, Tensor) or weights.is_complex():
        raise TypeError(f"{name} must be a real tensor with axes (batch, freq or 1, frame)")
    batch, bins, _, frames = X.shape
    source = {"source": weights.shape[2]} if several and weights.ndim == 4 else {}
    bins = 1 if weights.ndim > 2 and weights.shape[1] == 1 else bins
    weights = check_broadcast(weights, name, batch=batch, freq=bins, **source, frame=frames)
    return (weights if source else weights[:, :, None]).to(X.dtype.to_real())


def check_matrices(C: object, name: str, *outer: str) -> Tensor:
    """Complex square matrices after the `outer` axes, of which "..." stands for any number."""
    expected = f"{name} must be a complex tensor with axes ({', '.join(outer)}, mic, mic)"
    if not isinstance(C, Tensor) or not C.is_complex():
        raise TypeError(f"{expected}, got {getattr(C, 'dtype', type(C).__name__)}")
    has_axes = C.ndim > len(outer) if "..." in outer else C.ndim == len(outer) + 2
    if not has_axes or C.shape[-1] != C.shape[-2] or not 0 < C.shape[-1] <= MAX_MICS:
        raise ValueError(f"{expected}, for up to {MAX_MICS} mics; got shape {tuple(C.shape)}")
    return C


def check_choice(value: str, name: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    return value


def check_flag(value: bool, name: str) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, got {value!r}")
    return value


def check_count(value: int | None, name: str, least: int = 0, most: int = 10**18) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
    if value > most:
        raise ValueError(f"{name} must be at most {most}, got {value}")
    return int(value)


def check_range(value: float, name: str, interval: str = "(0, inf)") -> float:
    """A finite number within an interval written as in mathematics, such as "[0, 1)"."""
    low, high = map(float, interval[1:-1].split(","))
    closed = [end for end, mark in ((low, interval[0]), (high, interval[-1])) if mark in "[]"]
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or not (low < value < high or value in closed):
        raise ValueError(f"{name} must be a number in {interval}, got {value!r}")
    return float(value)


def check_span(span: Sequence[float], name: str, interval: str) -> None:
    """A pair [least, most] within an interval."""
    if not isinstance(span, Sequence) or len(span) != 2:
        raise ValueError(f"{name} must be [least, most], got {span!r}")
    if check_range(span[0], name, interval) > check_range(span[1], name, interval):
        raise ValueError(f"{name} must be [least, most] in that order, got {span!r}")
