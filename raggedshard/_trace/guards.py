"""Guards: what Python asked about sizes during a trace, and the answers that it was given.

JAX says that `n % 2 == 0` is false and refuses to compare `n` with 512. Here one real item, the
witness, answers instead, and the trace is then valid for the items that would answer alike.
"""

import contextlib
import dis
import os
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NoReturn

from raggedshard._base import compat, formulas, sizes
from raggedshard._base.formulas import INEXACT, NONZERO, ZERO, Formula, FormulaCondition
from raggedshard._base.sizes import Condition
from raggedshard._trace import blame, numbers

# Deep in JAX, and wherever it asks `definitely_equal`, "not provably equal" picks a general path that is right
# for equal sizes too. A plain `==` in its NumPy-like layers may change the result, as in `linspace` of one point.
_LIBRARY_LAYERS = tuple(
    os.path.join(blame.JAX, "_src", name, "") for name in ("numpy", "nn", "scipy", "image", "ops", "third_party")
)
_RELAYS = {"definitely_equal", "definitely_equal_shape", "definitely_equal_one_of_dim"}
# The exceptions, both ways. The last two of the first set would otherwise refuse `reshape(-1, 4)`.
_TELLING = {"array_equal", "array_equiv", "_resize", "_resize_nearest", "divide_shape_sizes", "_compute_newshape"}
_HARMLESS = {"wrapped", "diagonal", "trapezoid", "det", "slogdet"}
_LOOK_UPS = {"get", "setdefault", "pop", "set", "frozenset", "dict", "fromkeys", "Counter", "contains", "__contains__"}
_LOOK_UPS |= {"issubset", "issuperset", "isdisjoint", "intersection", "difference", "union", "update"}


def _looks_up(frame: FrameType) -> bool:
    """Whether the frame is hashing for a set or a dict: in an operator, or in a call on a line that names one."""
    instructions = list(dis.get_instructions(frame.f_code))
    current = [instruction for instruction in instructions if instruction.offset <= frame.f_lasti][-1]
    if "CALL" not in current.opname:
        return True
    lines = [i.positions for i in instructions if isinstance(i.argval, str) and i.argval in _LOOK_UPS]
    return any(line and line.lineno == frame.f_lineno for line in lines)


def _needs_no_guard(caller: FrameType) -> bool:
    frame, relayed = caller, False
    while frame.f_back and frame.f_code.co_filename.startswith(blame.JAX):
        if frame.f_code.co_name not in (*_RELAYS, "<genexpr>", "<listcomp>"):
            break
        frame, relayed = frame.f_back, relayed or frame.f_code.co_name in _RELAYS
    file, name = frame.f_code.co_filename, frame.f_code.co_name
    if not file.startswith((blame.JAX, blame.OURS)) or name in _TELLING:
        return False
    return relayed or name in _HARMLESS or not file.startswith(_LIBRARY_LAYERS)


class Observer:
    """A `compat.SizeObserver`. With `settle`, the witness also decides each `min` and `max` of sizes."""

    def __init__(self, scope: Any, witness: Sequence[int], settle: bool) -> None:
        self.scope = scope
        self.guards: dict[Any, None] = {}
        self.unseen: str | None = None  # A use of a size that no guard can describe.
        self.could_settle = False
        self._witness = witness
        self._settle = settle

    def _ask(self, dim: Any, yes: Any, no: Any) -> bool:
        size = compat.to_size(dim)
        answer = bool(Condition(size, yes).holds(self._witness))
        if sizes.symbols_in(size):
            self.guards[Condition(size, yes if answer else no)] = None
        return answer

    def is_zero(self, dim: Any, caller: FrameType) -> bool | None:
        return None if _needs_no_guard(caller) else self._ask(dim, "==", "!=")

    def is_nonnegative(self, dim: Any) -> bool:
        return self._ask(dim, ">=", "<")

    def settles_extremes(self) -> bool:
        self.could_settle = True
        return self._settle

    def compute(self, operation: str, *operands: Any, by_numpy: bool = False) -> Any:
        return numbers.compute(self, operation, *operands, by_numpy=by_numpy)

    def outcome(self, formula: Formula, *, tells_zero: bool) -> int:
        """The witness's, which must be exact."""
        found = int(formulas.outcome(formula, self._witness))
        self.guards[FormulaCondition(formula, (found,) if tells_zero or found == INEXACT else (ZERO, NONZERO))] = None
        if found == INEXACT:
            self.refuse(f"Python's arithmetic on sizes, {formulas.spell(formula)[:80]}, is beyond the device's")
        for operand in formula[2:]:  # The new guard implies theirs.
            self.guards.pop(FormulaCondition(operand, (ZERO, NONZERO)), None)
        return found

    def refuse(self, what: str) -> NoReturn:
        """The trace fails even if the function catches this."""
        self.unseen = what + blame.line_of_frame(sys._getframe())
        raise blame.UnmaskableError(self.unseen)

    def hashed(self, caller: FrameType) -> None:
        # A cache that hashes sizes, like that of `jit`, is harmless. `n in {1, 2}` is not: it compares nothing.
        if not blame.is_framework(caller.f_code.co_filename) and _looks_up(caller):
            self.unseen = f"Python looks a size up in a set or a dict{blame.line_of_frame(caller)}"


def knowing_lengths(dims: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    """For our own code, after a trace: JAX is told that the `dims` are not negative, and nothing else."""
    return compat.observing(_Lengths(dims))


class _Lengths(Observer):
    def __init__(self, dims: Sequence[Any]) -> None:
        self._dims = [dim for dim in dims if compat.is_symbolic(dim)]
        super().__init__(self._dims[0].scope if self._dims else None, (), settle=False)

    def is_zero(self, dim: Any, caller: FrameType) -> None:
        return None

    def is_nonnegative(self, dim: Any) -> bool:
        if dim not in self._dims:
            raise TypeError(f"'{dim}' is no length.")
        return True
