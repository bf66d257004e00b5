"""What a masking rule is given, and the table of rules by primitive name."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from raggedshard._core.sizes import Shape
from raggedshard._jax import compat
from raggedshard._lower.padded.cpu import extremes
from raggedshard._lower.padded.cpu.updates import read_first
from raggedshard._lower.padded.extent import Extent
from raggedshard._trace.blame import UnmaskableError
from raggedshard._trace.walk import shape_of


def rebind(eqn: Any, args: Sequence[Any], **changes: Any) -> Any:
    """Apply an equation's primitive. Parameters that are not changed pass through unread."""
    params = {**eqn.params, **changes}
    for name in params.keys() & {"sharding", "out_sharding"}:
        params[name] = None  # They name the mesh of the trace; placement is ours.
    if extremes.may_lose_nan(eqn, args):
        with compat.annotated(eqn):
            return extremes.reduce(eqn.primitive.name, args[0], params["axes"])
    return compat.bind(eqn, read_first(eqn.primitive.name, args), params)


@dataclasses.dataclass
class Op:
    """One equation at one bucket. A rule may return arrays of any length, with the real data in front."""

    eqn: Any
    args: list[Any]  # Padded.
    extent: Extent
    run: Callable[[Any, Sequence[Any], Extent], list[Any]]  # Interprets a nested jaxpr.
    jaxpr: Any  # The one that the equation is in.

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def dims(self) -> list[tuple[Any, ...]]:
        """The symbolic shape of each operand."""
        return [shape_of(var) for var in self.eqn.invars]

    @property
    def out_dims(self) -> tuple[Any, ...]:
        """The symbolic shape of the first result."""
        return shape_of(self.eqn.outvars[0])

    @property
    def out_shape(self) -> Shape:
        return self.extent.shape(self.out_dims)

    def filled(self, operand: int, value: Any, axes: Any = None) -> Any:
        return self.extent.fill(self.args[operand], shape_of(self.eqn.invars[operand]), value, axes)

    def bind(self, *args: Any, **changes: Any) -> Any:
        return rebind(self.eqn, args, **changes)

    def refuse(self, how: str = "on a ragged axis") -> NoReturn:
        refusal = UnmaskableError(f"the primitive '{self.eqn.primitive.name}' {how} cannot be masked")
        refusal.frames += compat.frames_of(self.eqn)
        raise refusal


class Rule(NamedTuple):
    apply: Callable[[Op], Any]
    family: str
    always: bool  # Whether it applies even where nothing is ragged.


RULES: dict[str, Rule] = {}


def rule(family: str, names: str, *, always: bool = False) -> Callable[[Callable[[Op], Any]], Callable[[Op], Any]]:
    """Register the decorated function for each of the space-separated primitive `names`."""

    def register(apply: Callable[[Op], Any]) -> Callable[[Op], Any]:
        RULES.update(dict.fromkeys(names.split(), Rule(apply, family, always)))
        return apply

    return register
