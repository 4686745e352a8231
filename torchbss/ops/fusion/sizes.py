"""Stand-ins for the sizes of tensors, and for the other numbers of a call."""

from functools import partial, partialmethod
from typing import Any, NoReturn

KINDS = bool, int, float  # in torch's order of promotion


def refuse(what: str, *_: object) -> NoReturn:
    raise NotImplementedError(f"a fused function cannot {what}")


class Size:
    """A number that is known only in a call. Arithmetic on it is done there, by the host."""

    def __init__(self, text: str, kind: type = int) -> None:
        self.text, self.kind = text, kind

    def __str__(self) -> str:
        return self.text

    def _with(self, form: str, least: type, other: Any) -> Any:
        if not isinstance(other, Size | int | float):
            return NotImplemented
        kind = max(least, self.kind, number_kind(other), key=KINDS.index)
        return Size(form.format(self, other), bool if least is bool else kind)

    __add__ = __radd__ = partialmethod(_with, "({} + {})", int)
    __mul__ = __rmul__ = partialmethod(_with, "({} * {})", int)
    __sub__ = partialmethod(_with, "({} - {})", int)
    __rsub__ = partialmethod(_with, "({1} - {0})", int)
    __floordiv__ = partialmethod(_with, "({} // {})", int)
    __truediv__ = partialmethod(_with, "({} / {})", float)
    __rtruediv__ = partialmethod(_with, "({1} / {0})", float)
    __pow__ = partialmethod(_with, "({} ** {})", float)
    __lt__, __le__ = (
        partialmethod(_with, "({} < {})", bool),
        partialmethod(_with, "({} <= {})", bool),
    )
    __gt__, __ge__ = (
        partialmethod(_with, "({} > {})", bool),
        partialmethod(_with, "({} >= {})", bool),
    )
    __eq__ = __bool__ = partial(refuse, "branch on a size")

    def __neg__(self) -> "Size":
        return 0 - self


def number_kind(value: Any) -> type:
    return value.kind if isinstance(value, Size) else next(k for k in KINDS if isinstance(value, k))
