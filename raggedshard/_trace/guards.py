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

import numpy as np

from raggedshard._core import sizes
from raggedshard._core.sizes import Condition
from raggedshard._jax import compat
from raggedshard._trace import blame, formulas, hooks, numbers, stand_ins
from raggedshard._trace.dims import to_size
from raggedshard._trace.formulas import INEXACT, NONZERO, ZERO, Formula, FormulaCondition

# Deep in JAX, and wherever it asks `definitely_equal`, "not provably equal" picks a general path that is right
# for equal sizes too. A plain `==` in its NumPy-like layers may change the result, as in `linspace` of one point.
LIBRARY_LAYERS = tuple(
    os.path.join(blame.JAX, "_src", name, "") for name in ("numpy", "nn", "scipy", "image", "ops", "third_party")
)
_RELAYS = {"definitely_equal", "definitely_equal_shape", "definitely_equal_one_of_dim"}
# The exceptions, both ways; the first by module. Its last two would otherwise refuse `reshape(-1, 4)`.
TELLING = {"array_equal": "jax.numpy", "array_equiv": "jax.numpy", "_resize": "image.scale"}
TELLING |= {"_resize_nearest": "image.scale", "divide_shape_sizes": "core", "_compute_newshape": "numpy.array_methods"}
_HARMLESS = {"wrapped", "diagonal", "trapezoid", "det", "slogdet"}
_LOOK_UPS = {"get", "setdefault", "pop", "set", "frozenset", "dict", "fromkeys", "Counter", "contains", "__contains__"}
_LOOK_UPS |= {"issubset", "issuperset", "isdisjoint", "intersection", "difference", "union", "update"}
_LOOK_UPS |= {"add", "discard", "remove", "symmetric_difference", "defaultdict", "OrderedDict", "hash"}
_LOOK_UPS |= {"intersection_update", "difference_update", "symmetric_difference_update", "getitem", "__getitem__"}
_FEW_VALUES = 10


def _looks_up(frame: FrameType) -> bool:
    """Whether the frame is hashing for a set or a dict: in an operator, or in a call on a line that names one."""
    instructions = list(dis.get_instructions(frame.f_code))
    current = [instruction for instruction in instructions if instruction.offset <= frame.f_lasti][-1]
    if "CALL" not in current.opname:
        return True
    lines = [i.positions for i in instructions if isinstance(i.argval, str) and i.argval in _LOOK_UPS]
    return any(line and line.lineno == frame.f_lineno for line in lines)


def _counts(frame: FrameType) -> bool:
    """Whether it is one of Python's own collections that hashes, as for `statistics.mode`."""
    return frame.f_globals.get("__name__") in ("collections", "collections.abc", "statistics")


def _hashes_fields(frame: FrameType) -> bool:
    """As a frozen dataclass does, on behalf of its caller."""
    return frame.f_code.co_name == "__hash__" and not frame.f_code.co_filename.startswith(blame.OURS)


def _compares_for_user(frame: FrameType) -> bool:
    """As the `==` of a `ShapeDtypeStruct` may."""
    while frame.f_back and frame.f_code.co_name == "__eq__" and frame.f_code.co_filename.startswith(blame.JAX):
        frame = frame.f_back
    return not frame.f_code.co_filename.startswith((blame.JAX, blame.OURS))


def _needs_no_guard(caller: FrameType) -> bool:
    if _compares_for_user(caller):
        return False
    frame, relayed = caller, False
    while frame.f_back and frame.f_code.co_filename.startswith(blame.JAX):
        if frame.f_code.co_name not in (*_RELAYS, "<genexpr>", "<listcomp>"):
            break
        frame, relayed = frame.f_back, relayed or frame.f_code.co_name in _RELAYS
    file, name = frame.f_code.co_filename, frame.f_code.co_name
    if not file.startswith((blame.JAX, blame.OURS)) or name in TELLING or file == stand_ins.__file__:
        return False
    return relayed or name in _HARMLESS or not file.startswith(LIBRARY_LAYERS)


class Observer:
    """A `hooks.SizeObserver`. With `settle`, the witness also decides each `min` and `max` of sizes."""

    def __init__(self, scope: Any, witness: Sequence[int], settle: bool) -> None:
        self.scope = scope
        self.guards: dict[Any, None] = {}
        self.pins: dict[Any, None] = {}  # Guards that fix a length. The trace may yet equal that of other lengths.
        self.unseen: str | None = None  # A use of a size that no guard can describe.
        self.could_settle = False
        self._witness = witness
        self._settle = settle
        self.longest = witness  # Lengths that the trace should serve too, where it has the choice.
        self._pinned: set[int] = set()
        self._hashes: dict[Formula, int] = {}

    def _ask(self, dim: Any, yes: Any, no: Any) -> bool:
        size = to_size(dim)
        answer = bool(Condition(size, yes).holds(self._witness))
        if not sizes.symbols_in(size) <= self._pinned:
            self.guards[Condition(size, yes if answer else no)] = None
        return answer

    def is_zero(self, dim: Any, caller: FrameType) -> bool | None:
        return None if _needs_no_guard(caller) else self._ask(dim, "==", "!=")

    def is_nonnegative(self, dim: Any) -> bool:
        return self._ask(dim, ">=", "<")

    def halvings(self, dim: Any) -> int:
        """How many bring the size below 1, with one to spare. Shorter lengths pass the guard too."""
        size = to_size(dim)
        count = 1 + max(int(sizes.evaluate(size, lengths)) for lengths in (self._witness, self.longest)).bit_length()
        self.guards[Condition(sizes.sub(size, min(2**count, sizes.INT32_MAX)), "<")] = None
        return min(count, 31)

    def settles_extremes(self) -> bool:
        self.could_settle = True
        return self._settle

    def compute(self, operation: str, *operands: Any, by_numpy: bool = False) -> Any:
        return numbers.compute(self, operation, *operands, by_numpy=by_numpy)

    def outcome(self, formula: Formula, *, tells_zero: bool) -> int:
        """The witness's, which must be exact."""
        found = int(formulas.outcome(formula, self._witness))
        if found == INEXACT or not set(formulas.symbols_in(formula)) <= self._pinned:
            outcomes = (found,) if tells_zero or found == INEXACT else (ZERO, NONZERO)
            self.guards[FormulaCondition(formula, outcomes)] = None
        if found == INEXACT:
            what = f"Python's arithmetic on sizes, {formulas.spell(formula)[:80]}, is beyond the device's"
            self.refuse(what, "smaller intermediate values")
        for operand in formula[2:]:  # The new guard implies theirs.
            self.guards.pop(FormulaCondition(operand, (ZERO, NONZERO)), None)
        return found

    def refuse(self, what: str, instead: str = "") -> NoReturn:
        """The trace fails even if the function catches this."""
        self.unseen = str(blame.refusal(sys._getframe(), what, instead))
        raise blame.UnmaskableError(self.unseen)

    def _takes_few_values(self, formula: Formula) -> bool:
        """As `n % 4` and `ceil(log2(n))` do, among lengths like the witness's."""
        rng = np.random.default_rng(0)
        shape = len(self._witness), 256
        scaled = np.ceil(np.array(self._witness)[:, None] * 8 ** rng.uniform(-1, 1, shape))
        lengths = scaled + rng.integers(32, size=shape)
        return len(np.unique(formulas.value(formula, lengths))) <= _FEW_VALUES

    def value_of(self, number: Any) -> Any:
        formula = numbers.formula_of(number)
        assert formula is not None
        value = formula[0](formulas.value(formula, self._witness))
        if not (set(formulas.symbols_in(formula)) <= self._pinned or self._takes_few_values(formula)):
            self.refuse(
                "Python makes a plain number of a size (as int and float do)", "operators alone, as in 6 * n // 10"
            )
        if compat.is_symbolic(number):
            self._ask(number - value, "==", "!=")
        else:
            self.outcome((bool, "equal", formula, formulas.constant(value)), tells_zero=True)
        return value

    def misses(self, name: str, caller: FrameType) -> None:
        if stand_ins.adopt(name, caller):
            self.unseen = str(blame.refusal(caller, f"Python's {name} is given a size, and every error is caught"))
            raise stand_ins.Restart

    def hashed(self, number: Any, caller: FrameType) -> int | None:
        """`n in {1, 2}` compares nothing unless the hashes match, so it needs the true hash, and holds for one value.

        A cache that hashes sizes, like that of `jit`, is harmless.
        """
        while caller.f_back and _hashes_fields(caller):
            caller = caller.f_back
        hasher, caller = caller, blame.asker(caller)
        if blame.is_framework(caller.f_code.co_filename):
            return None
        formula = numbers.formula_of(number)
        assert formula is not None
        if formula not in self._hashes and (_looks_up(caller) or _counts(hasher)):
            self.misses("set", caller)
            for symbol in () if self._takes_few_values(formula) else formulas.symbols_in(formula):
                self.pins[Condition(sizes.sub(sizes.symbol(symbol), self._witness[symbol]), "==")] = None
                self._pinned.add(symbol)
            self._hashes[formula] = hash(self.value_of(number))
        return self._hashes.get(formula)


def knowing_lengths(dims: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    """For our own code, after a trace: JAX is told that the `dims` are not negative, and nothing else."""
    return hooks.observing(_Lengths(dims))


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
