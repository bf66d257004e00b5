"""`out_axes`: which parts of a result are each item's own, and which all items share."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from raggedshard._core.errors import RaggedError
from raggedshard._jax.types import PyTreeDef
from raggedshard._run.manual import holds_padded


def _is_none(value: object) -> bool:
    return value is None


@dataclasses.dataclass(frozen=True)
class OutAxes:
    treedef: PyTreeDef
    shared: tuple[bool, ...]  # By leaf of the prefix.

    @classmethod
    def parse(cls, out_axes: object, out: str | None, reduce: str | None) -> "OutAxes | None":
        """`None` for the default."""
        leaves, treedef = jax.tree.flatten(out_axes, _is_none)
        if not all(axis is None or (type(axis) is int and axis == 0) for axis in leaves):
            raise RaggedError(
                f"out_axes must be 0 (each item's own), None (shared) or a pytree of those; got {out_axes!r}."
            )
        if leaves.count(0) != 1 and (out in ("batch", "ragged") or reduce == "weighted"):
            raise _one_part(f'out="{out}"' if reduce is None else 'reduce="weighted"')
        return None if out_axes == 0 else cls(treedef, tuple(axis is None for axis in leaves))

    def divide(self, result: object) -> tuple[object, list[object]]:
        """The item's own parts, as a tuple unless there is just one, and the shared ones."""
        try:
            parts = self.treedef.flatten_up_to(result)
        except (ValueError, TypeError) as error:
            prefix = self.treedef.unflatten([None if shared else 0 for shared in self.shared])
            raise RaggedError(f"out_axes={prefix!r} must be a prefix of the function's result: {error}") from None
        own = [part for part, shared in zip(parts, self.shared) if not shared]
        common = [part for part, shared in zip(parts, self.shared) if shared]
        if holds_padded(common):
            raise RaggedError(
                "out_axes marks an rs.Padded with None, but only an item's own results are cut. Mark it with 0, or "
                "return its data and its lengths apart."
            )
        return own[0] if len(own) == 1 else tuple(own), common

    def join(
        self,
        own: object,
        common: Sequence[object] | None,
        *,
        listed: bool,
        then: Callable[[Any], object] = lambda part: part,
    ) -> object:
        """The inverse, for all items, whose own parts are `listed`, or else stacked or reduced.

        Each own part is `then` given its final form. With no items, a shared part is `None`.
        """

        def part(number: int) -> object:
            if not listed:
                return own[number] if isinstance(own, tuple) else own
            if not isinstance(own, list):
                raise _one_part("A Batch of results")
            return [item[number] for item in own]

        count = self.shared.count(False)
        parts = map(then, [own] if count == 1 else map(part, range(count)))
        once = iter(common or [None] * len(self.shared))
        return self.treedef.unflatten([next(once if shared else parts) for shared in self.shared])


def _one_part(what: str) -> RaggedError:
    return RaggedError(f"{what} needs exactly one 0 in out_axes. Return the item's own parts together, in a tuple.")
