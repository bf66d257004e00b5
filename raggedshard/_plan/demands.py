"""From groups of items to demands, and `plan`, which needs nothing but shapes."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from raggedshard._base.errors import RaggedError
from raggedshard._base.options import LayoutOptions, Options, check_count
from raggedshard._plan.buckets import Buckets, check_buckets, dims_for
from raggedshard._plan.costs import Cost, given_cost, plain_cost
from raggedshard._plan.pattern import apply_pattern
from raggedshard._plan.planner import arrange
from raggedshard._plan.report import Plan
from raggedshard._plan.shapes import group_shapes
from raggedshard._plan.shelves import Demand, Settings
from raggedshard._plan.signature import Group, Kind, Signature, exact, infer


def sign(
    groups: Sequence[Group], options: Options, known: dict[Kind, Signature], arguments: int = 1
) -> list[tuple[Hashable, Group, Signature]]:
    """Give every item a signature, and a key that outlasts its widening. `known` is updated."""
    buckets = options.buckets
    given = [dims_for(buckets, group.kind.ranks) if isinstance(buckets, Buckets) else None for group in groups]
    shaped = [(group, rows) for group, rows in zip(groups, given) if rows is not None and any(group.kind.ranks)]
    if shaped and len(buckets) and not any(len(rows) for _, rows in shaped):
        group = shaped[0][0]
        raise RaggedError(
            f"No bucket in {buckets} suits item {group.index[0]}, of shape "
            f"{exact(group).shapes(group.dims[0].tolist())}. Give each bucket one shape per array leaf."
        )
    signed: list[tuple[Hashable, Group, Signature]] = []
    for group, rows in zip(groups, given):
        if options.pattern is not None:
            stated = apply_pattern(options.pattern, group, arguments)
            if options.padding != "none":
                signed += [((group.kind, signature), part, signature) for part, signature in stated]
                continue
        if options.padding == "none":
            signed += [(signature := exact(part), part, signature) for part in group.by_columns()]
            continue
        if rows is not None:  # An axis varies if a bucket pads it; a bucket too small for all items says nothing.
            rows = rows[(rows >= group.dims.min(axis=0)).all(axis=1)]
            rows[:, group.kind.empty] = 0
        known[group.kind] = infer(group, known.get(group.kind), rows)
        signed.append((group.kind, group, known[group.kind]))
    return signed


def demand_of(
    key: Hashable, group: Group, signature: Signature, options: Options, counted: Cost | None = None
) -> Demand:
    """The user's cost comes first, then the `counted` one, then the number of elements."""
    lengths = signature.solve(group.dims)
    if options.cost is not None:
        true_cost = given_cost(options.cost, signature, lengths, group.index)
        return Demand(key, signature, group.index, lengths, plain_cost(options.cost, signature), true_cost)
    cost = counted or plain_cost(None, signature)
    return Demand(key, signature, group.index, lengths, cost, cost.of(lengths))


def for_tree(groups: Sequence[Group], buckets: int | Buckets) -> bool:
    """Whether a tree has so few shapes that none needs padding."""
    return isinstance(buckets, int) and sum(len(group.by_columns()) for group in groups) <= buckets


def share_buckets(demands: Sequence[Demand], buckets: int | Buckets) -> list[Demand]:
    """Make the demands of a tree share one allowance of buckets, rather than have one each."""
    ragged = sum(demand.signature.symbols > 0 for demand in demands)
    if not isinstance(buckets, int) or not ragged:
        return list(demands)
    each = max(1, (buckets - (len(demands) - ragged)) // ragged)
    return [dataclasses.replace(demand, rivals=-(-buckets // each)) for demand in demands]


def plan(
    shapes: Iterable[Any],
    *,
    devices: int,
    buckets: int | Buckets = 16,
    cost: Callable[[Any], float] | None = None,
) -> Plan:
    """Plan items of these shapes for a number of devices. It needs no arrays and no devices.

    >>> plan = rs.plan([(3, 480, 640), (3, 500, 375), (3, 470, 600)], devices=2, buckets=2)
    >>> plan.padded_shapes
    [(3, 480, 640), (3, 500, 375), (3, 480, 640)]

    Args:
        shapes: A shape per item; a pytree of shapes for a pytree item.
        devices: How many devices share the work.
        buckets: The most padded shapes per kind of item, or a `Buckets`.
        cost: From an item's shape to its work. By default, its number of elements.
    """
    settings = Settings(check_count("devices", devices), check_buckets(buckets), kept=True)
    options = Options.parse({"buckets": buckets, "cost": cost}, LayoutOptions)
    demands = [demand_of(*signed, options) for signed in sign(group_shapes(shapes), options, {})]
    return Plan([arrange(demands, None, settings)[0].report], settings.devices)
