"""Guards: what Python asked about sizes during a trace, and the answers that it was given.

JAX says that `n % 2 == 0` is false and refuses to compare `n` with 512. Here one real item, the
witness, answers instead, and the trace is then valid for the items that would answer alike.
"""

import contextlib
import sys
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import NoReturn

import numpy as np
from jax.export import SymbolicScope

from raggedshard._core import sizes
from raggedshard._core.sizes import Condition, Relation
from raggedshard._jax import askers, compat, patches
from raggedshard._jax.types import Dim, Length
from raggedshard._trace import blame, formulas, numbers, stand_ins
from raggedshard._trace.dims import opaque, to_size
from raggedshard._trace.formulas import INEXACT, NONZERO, ZERO, Formula, FormulaCondition, Guard

_FEW_VALUES = 10
_SMALL_SIZE = 16
# Its `scan` and `vmap` put lengths in a set only to raise if there are several, which needs no true hash.
_FLAX_LIFT = "flax.core.lift"


def _hashes_fields(frame: FrameType) -> bool:
    """As a frozen dataclass does, on behalf of its caller."""
    return frame.f_code.co_name == "__hash__" and not frame.f_code.co_filename.startswith(blame.OURS)


class Observer:
    """A `patches.SizeObserver`. With `settle`, the witness also decides each `min` and `max` of sizes."""

    def __init__(self, scope: SymbolicScope | None, witness: Sequence[int], settle: bool) -> None:
        self.scope = scope
        self.guards: dict[Guard, None] = {}
        self.pins: dict[Guard, None] = {}  # Guards that fix a length. The trace may yet equal that of other lengths.
        self.unseen: str | None = None  # A use of a size that no guard can describe.
        self.is_doubted = False  # Whether each length needs a witness of its own.
        self.could_settle = False
        self._witness = witness
        self._settle = settle
        self.longest = witness  # Lengths that the trace should serve too, where it has the choice.
        self._pinned: set[int] = set()
        self._values: dict[Formula, int | float] = {}

    def _ask(self, dim: Length, yes: Relation, no: Relation) -> bool:
        size = to_size(dim)
        answer = bool(Condition(size, yes).holds(self._witness))
        if not sizes.symbols_in(size) <= self._pinned:
            self.guards[Condition(size, yes if answer else no)] = None
        return answer

    def expects_numbers(self, caller: FrameType) -> bool:
        return blame.expects_numbers(caller)

    def is_zero(self, dim: Length, caller: FrameType) -> bool | None:
        return None if askers.may_hear_unequal(caller, blame.OURS) else self._ask(dim, "==", "!=")

    def is_nonnegative(self, dim: Length) -> bool:
        return self._ask(dim, ">=", "<")

    def halvings(self, dim: Length) -> int:
        """How many bring the size below 1, with one to spare. Shorter lengths pass the guard too."""
        size = to_size(dim)
        count = 1 + max(int(sizes.evaluate(size, lengths)) for lengths in (self._witness, self.longest)).bit_length()
        self.guards[Condition(sizes.sub(size, min(2**count, sizes.INT32_MAX)), "<")] = None
        return min(count, 31)

    def steps_between(self, start: float, stop: float, step: float) -> Length | None:
        return numbers.steps_between(start, stop, step, self.scope)

    def settles_extremes(self) -> bool:
        self.could_settle = True
        return self._settle

    def compute(self, operation: str, *operands: object, by_numpy: bool = False) -> object:
        return numbers.compute(self, operation, *operands, by_numpy=by_numpy)

    def as_size(self, formula: Formula) -> Length | None:
        if (size := numbers.quotient(formula, self.scope)) is not None:
            return size
        magnitude = int(abs(formulas.value(formula, self._witness)))
        if magnitude > sizes.INT32_MAX:
            return None
        limited = formulas.within(formula)
        # An array is padded to the most that shorter lengths give too, which for `w / h` is far more. That needs a cap.
        longer = tuple(4 * length for length in self._witness)
        usual = max(magnitude, int(abs(formulas.value(limited, longer))), _SMALL_SIZE)
        if max(map(abs, formulas.span(limited, longer))) > 4 * usual:
            cap = 1 << max(magnitude, _SMALL_SIZE).bit_length()
            limited = formulas.within(formula, min(cap, sizes.INT32_MAX))
        self.outcome(limited, tells_zero=False)
        return opaque(formulas.as_size(limited), self.scope)

    def outcome(self, formula: Formula, *, tells_zero: bool) -> int:
        """The witness's, which must be exact."""
        found = int(formulas.outcome(formula, self._witness))
        if found == INEXACT or not set(formulas.symbols_in(formula)) <= self._pinned:
            outcomes = (found,) if tells_zero or found == INEXACT else (ZERO, NONZERO)
            self.guards[FormulaCondition(formula, outcomes)] = None
        if found == INEXACT:
            what = f"Python's arithmetic on sizes, {formulas.spell(formula)[:80]}, is beyond the device's"
            self.refuse(what, "smaller intermediate values, or floats from jax.numpy")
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

    def _is_plain(self, number: object) -> bool:
        formula = numbers.formula_of(number)
        assert formula is not None
        return set(formulas.symbols_in(formula)) <= self._pinned or self._takes_few_values(formula)

    def value_of(self, number: object) -> int | float:
        formula = numbers.formula_of(number)
        assert formula is not None
        value = formula[0](formulas.value(formula, self._witness))
        if not self._is_plain(number):
            self.refuse(
                "Python makes a plain number of a size",
                "jax.numpy for NumPy, math or a list, n * 1.0 for float(n), or math.trunc for int",
            )
        if compat.is_symbolic(number):
            self._ask(number - value, "==", "!=")
        else:
            self.outcome((bool, "equal", formula, formulas.constant(value)), tells_zero=True)
        return value

    def length_for(self, dim: Dim, caller: FrameType) -> Length:
        if stand_ins.is_own(caller):
            return dim
        if stand_ins.adopt_len(caller):
            self._restart(caller, "len")
        return int(self.value_of(dim)) if blame.expects_numbers(caller) else dim

    def meets_math(self, caller: FrameType) -> None:
        if stand_ins.adopt_math(caller):
            self._restart(caller, "math")

    def _restart(self, caller: FrameType, name: str) -> NoReturn:
        self.unseen = str(blame.refusal(caller, f"Python's {name} is given a size, and every error is caught"))
        raise stand_ins.Restart

    def hashed(self, number: object, caller: FrameType) -> int | None:
        """`n in {1, 2}` compares nothing unless the hashes match, so it needs the true hash, and holds for one value.

        The caches of JAX and Equinox need no such thing. Any other code that hashes a size may be looking it up.
        """
        while caller.f_back and _hashes_fields(caller):
            caller = caller.f_back
        caller = blame.asker(caller)
        is_cache = caller.f_back is not None and blame.is_framework(caller.f_code.co_filename)
        return None if is_cache or caller.f_globals.get("__name__") == _FLAX_LIFT else hash(self._fixed(number))

    def printed(self, number: object, caller: FrameType) -> int | float | None:
        return self._fixed(number) if blame.reads_text(caller) else None

    def meets_index(self, caller: FrameType) -> None:
        if blame.expects_numbers(blame.outside_numpy(caller)):
            self.refuse(blame.NEEDS_INTEGER, blame.WITHOUT_INTEGER)

    def meets_type(self, caller: FrameType) -> None:
        self.unseen = str(blame.refusal(caller, "Python asks for a size's exact type", "isinstance"))

    def doubt(self) -> None:
        self.is_doubted = True
        self.pin(range(len(self._witness)))

    def pin(self, symbols: Iterable[int]) -> None:
        for symbol in symbols:
            self.pins[Condition(sizes.sub(sizes.symbol(symbol), self._witness[symbol]), "==")] = None
            self._pinned.add(symbol)

    def _fixed(self, number: object) -> int | float:
        """Its plain value, for which the trace then holds."""
        formula = numbers.formula_of(number)
        assert formula is not None
        if formula not in self._values:
            if not self._takes_few_values(formula):
                self.pin(formulas.symbols_in(formula))
            self._values[formula] = self.value_of(number)
        return self._values[formula]


def knowing_lengths(dims: Sequence[Length]) -> contextlib.AbstractContextManager[None]:
    """For our own code, after a trace: JAX is told that the `dims` are not negative, and nothing else."""
    return patches.observing(_Lengths(dims))


class _Lengths(Observer):
    def __init__(self, dims: Sequence[Length]) -> None:
        self._dims = [dim for dim in dims if compat.is_symbolic(dim)]
        super().__init__(self._dims[0].scope if self._dims else None, (), settle=False)

    def is_zero(self, dim: Length, caller: FrameType) -> None:
        return None

    def is_nonnegative(self, dim: Length) -> bool:
        if dim not in self._dims:
            raise TypeError(f"'{dim}' is no length.")
        return True
