"""What a masking rule is given, and the table of rules by primitive name."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

import jax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.typing import ArrayLike

from raggedshard._core.sizes import Shape
from raggedshard._jax import compat
from raggedshard._jax.types import Length
from raggedshard._lower.padded.cpu import extremes
from raggedshard._lower.padded.extent import Extent
from raggedshard._trace.blame import UnmaskableError
from raggedshard._trace.faults import may_lose_nan, read_first
from raggedshard._trace.walk import shape_of

Results: TypeAlias = jax.Array | list[jax.Array] | tuple[jax.Array, ...]  # Several if the primitive has several.


def rebind(eqn: JaxprEqn, args: Sequence[ArrayLike], **changes: object) -> Any:
    """Apply an equation's primitive, which gives an array or a list. Other parameters pass through unread."""
    params = {**eqn.params, **changes}
    for name in params.keys() & {"sharding", "out_sharding"}:
        params[name] = None  # They name the mesh of the trace; placement is ours.
    if may_lose_nan(eqn):
        with compat.annotated(eqn):
            return extremes.reduce(eqn.primitive.name, args[0], params["axes"])
    return compat.bind(eqn, read_first(eqn.primitive.name, args), params)


@dataclasses.dataclass
class Op:
    """One equation at one bucket. A rule may return arrays of any length, with the real data in front."""

    eqn: JaxprEqn
    args: list[jax.Array]  # Padded.
    extent: Extent
    run: Callable[[Jaxpr, Sequence[jax.Array], Extent], list[jax.Array]]  # Interprets a nested jaxpr.
    siblings: Sequence[JaxprEqn]  # All the equations of the jaxpr that this one is in.

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def dims(self) -> list[tuple[Length, ...]]:
        """The symbolic shape of each operand."""
        return [shape_of(var) for var in self.eqn.invars]

    @property
    def out_dims(self) -> tuple[Length, ...]:
        """The symbolic shape of the first result."""
        return shape_of(self.eqn.outvars[0])

    @property
    def out_shape(self) -> Shape:
        return self.extent.shape(self.out_dims)

    def filled(self, operand: int, value: ArrayLike, axes: Iterable[int] | None = None) -> jax.Array:
        """An operand with `value` in its padding along `axes`, by default all of them."""
        return self.extent.fill(self.args[operand], shape_of(self.eqn.invars[operand]), value, axes)

    def all_filled(self, value: ArrayLike) -> list[jax.Array]:
        return [self.filled(operand, value) for operand in range(len(self.args))]

    def bind(self, *args: ArrayLike, **changes: object) -> Any:
        return rebind(self.eqn, args, **changes)

    def refuse(self, how: str = "on a ragged axis") -> NoReturn:
        refusal = UnmaskableError(f"the primitive '{self.name}' {how} cannot be masked")
        refusal.frames += compat.frames_of(self.eqn)
        raise refusal


class Rule(NamedTuple):
    apply: Callable[[Op], Results]
    family: str
    always: bool  # Whether it applies even where nothing is ragged.


RULES: dict[str, Rule] = {}
_Apply = TypeVar("_Apply", bound=Callable[[Op], Results])


def family_of(eqn: JaxprEqn) -> str | None:
    found = RULES.get(eqn.primitive.name)
    return found.family if found else None


def rule(family: str, names: str, *, always: bool = False) -> Callable[[_Apply], _Apply]:
    """Register the decorated function for each of the space-separated primitive `names`."""

    def register(apply: _Apply) -> _Apply:
        RULES.update(dict.fromkeys(names.split(), Rule(apply, family, always)))
        return apply

    return register
