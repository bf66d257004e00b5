"""A disjunction of conditions, which costs little however many parts it has."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._core import sizes
from raggedshard._core.sizes import INT32_MAX, Condition, Relation, Shape, Size
from raggedshard._jax.types import Array
from raggedshard._trace import formulas
from raggedshard._trace.formulas import NONZERO, ZERO, FormulaCondition

_RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge, "<": operator.lt}
_MOST_SPELLED = 4

Claim: TypeAlias = "Condition | FormulaCondition | AnyCondition"
# By condition: its size less a constant, and its relation; or else the condition and `None`.
_Form = tuple[tuple[Any, Relation | None], ...]


@dataclasses.dataclass(frozen=True)
class AnyCondition:
    """The claim that all the conditions of some option hold. It serves wherever a `Condition` does.

    Options that differ only in constants, such as `n == 5` and `n == 6`, are one comparison with an array.
    """

    options: tuple[tuple[Claim, ...], ...]

    @functools.cached_property
    def _forms(self) -> dict[_Form, np.ndarray]:
        return _by_form(self.options)

    def holds(self, lengths: np.ndarray) -> np.ndarray:
        return _any_holds(self._forms, lengths, np, lambda condition: condition.holds(lengths))

    def holds_on_device(self, lengths: Array, bucket: Shape) -> jax.Array:
        forms = _by_form([_exact(condition, bucket) for condition in option] for option in self.options)
        return _any_holds(forms, lengths, jnp, lambda condition: condition.holds_on_device(lengths, bucket))

    def proven(self, bucket: Shape) -> bool:
        return any(all(condition.proven(bucket) for condition in option) for option in self.options)

    def __str__(self) -> str:
        spelled = [" and ".join(map(str, option)) for option in self.options[:_MOST_SPELLED]]
        if len(self.options) > _MOST_SPELLED:
            spelled.append("...")
        return f"({' or '.join(spelled)})"


def any_of(options: Iterable[Sequence[Claim]]) -> tuple[Any, ...]:
    """Conditions that all hold just when those of some option do."""
    distinct = tuple(dict.fromkeys(map(tuple, options)))
    return distinct[0] if len(distinct) == 1 else (AnyCondition(distinct),)


def _offset(size: Size) -> tuple[Size, int]:
    if not isinstance(size, int) and size[0] == "add" and isinstance(size[2], int):
        return size[1], size[2]
    return size, 0


def _by_form(options: Iterable[Sequence[Claim]]) -> dict[_Form, np.ndarray]:
    """For each form, the constants of its options, with a row per condition."""
    found: dict[_Form, list[list[int]]] = {}
    for option in options:
        form = []
        constants = []
        for condition in option:
            base, constant = _offset(condition.size) if isinstance(condition, Condition) else (condition, 0)
            form.append((base, condition.relation if isinstance(condition, Condition) else None))
            constants.append(constant)
        found.setdefault(tuple(form), []).append(constants)
    return {form: np.array(constants, np.float64).T for form, constants in found.items()}


def _any_holds(forms: dict[_Form, np.ndarray], lengths: Array, xp: ModuleType, holds: Callable[[Claim], Array]) -> Any:
    shape = lengths.shape[1:]
    found = xp.zeros(shape, bool)
    for form, table in forms.items():
        met = xp.ones((*shape, table.shape[1]), bool)
        for (base, relation), constants in zip(form, table):
            value = holds(base) if relation is None else sizes.evaluate(base, lengths, xp)
            value = xp.broadcast_to(value, shape)[..., None]
            if relation is not None:
                value = _RELATIONS[relation](value, -constants.astype(value.dtype).reshape(*[1] * len(shape), -1))
            met = met & value
        found = found | met.any(axis=-1)
    return found


def _exact(condition: Claim, bucket: Shape) -> Claim:
    """What may overflow int32 becomes a formula, since a rounded answer would choose the wrong code."""
    if not isinstance(condition, Condition):
        return condition
    parts = [*sizes.parts(condition.size), _offset(condition.size)[1]]
    if all(max(map(abs, sizes.bounds(part, bucket))) <= INT32_MAX for part in parts):
        return condition
    comparison = "equal" if condition.relation in ("==", "!=") else "less"
    formula = (bool, comparison, formulas.of_size(condition.size), formulas.constant(0))
    return FormulaCondition(formula, (NONZERO if condition.relation in ("==", "<") else ZERO,))
