"""Cut a flat trace into stages: loops over blocks of one domain's rows, and loops over padded items."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from jax.extend.core import Var

from raggedshard._base.sizes import Size
from raggedshard._packed.flatten import variables
from raggedshard._packed.nodes import Block, Node, domain_of, own_equation


@dataclasses.dataclass(eq=False)
class Stage:
    """`domain` is `None` for an item stage. What it runs, loads and stores is filled in by `storage`."""

    domain: Size | None
    nodes: list[Node] = dataclasses.field(default_factory=list)
    shared: list[Any] = dataclasses.field(default_factory=list)
    loads: list[Any] = dataclasses.field(default_factory=list)
    stores: list[Any] = dataclasses.field(default_factory=list)

    @property
    def has_products(self) -> bool:
        return any(node.product for node in self.nodes)


def absorb(nodes: Sequence[Node]) -> list[Node]:
    """Give to an item stage whatever lies between two of its equations, such as the sums of a softmax.

    Products with weights and windows stay out, and so does all that reaches past one, as a residual connection does.
    """
    depth: dict[Any, int] = {}  # The most products on any way to a variable.
    after, before = set(), set()
    for node in nodes:
        operands = variables(node.invars)
        level = max((depth.get(var, 0) for var in operands), default=0)
        stays = node.product or node.rows_only
        depth |= dict.fromkeys(node.outvars, level + stays)
        if node.role == "item" or (not stays and any(v in after and depth[v] == level for v in operands)):
            after.update(node.outvars)
    found = []
    for node in reversed(nodes):
        stays = node.product or node.rows_only
        feeds = node.role in ("row", "segment") and not stays and not before.isdisjoint(node.outvars)
        if node.role == "item" or feeds:
            before.update(var for var in variables(node.invars) if depth.get(var) == depth[node.outvars[0]])
        found.append(Node(node.eqn, "item") if feeds and node.outvars[0] in after else node)
    return found[::-1]


def with_buffers(nodes: Iterable[Node], shared: Collection[Any]) -> list[Node]:
    """Add a copy where an operand needs a buffer of its own: to be scattered into, or to be gathered from."""
    found, free, tables = [], set(), {}

    def copy(x: Any) -> Any:
        is_shared = not variables([x]) or x in shared

        def emit(block: Block, value: Any) -> Any:
            return block.repeated(value) if is_shared else value

        found.append(Node(own_equation("copy", [x], [Var(x.aval)]), "row", domain_of(x), emit))
        return found[-1].outvars[0]

    for node in nodes:
        x = node.invars[0] if node.invars else None
        if node.takes_over:
            node.eqn = node.eqn.replace(invars=[copy(x), *node.invars[1:]])
        elif node.table and x in free:
            node.eqn = node.eqn.replace(invars=[tables.get(x) or tables.setdefault(x, copy(x)), *node.invars[1:]])
        elif _is_free(node, free):
            free.update(node.outvars)
        found.append(node)
    return found


def _is_free(node: Node, free: Collection[Any]) -> bool:
    """Whether it follows cheaply from the inputs, so that any stage can compute it for itself."""
    return node.role in ("leaf", "shared") or (node.cheap and all(var in free for var in variables(node.invars)))


def schedule(nodes: Sequence[Node]) -> tuple[list[Stage], dict[Node, Stage]]:
    """The stages in order, and the home of each node. One that is free, or cannot be stored, has none."""
    stages: list[Stage] = []
    homes: dict[Node, Stage] = {}
    free: set[Any] = set()
    made: dict[Any, tuple[Stage, bool]] = {}  # The stage that a variable waits for, and whether for all of it.

    def wait(node: Node, position: int, var: Any) -> tuple[int, bool]:
        stage, whole = made[var]
        indexed = position == 0 and (node.table or node.takes_over)
        return stages.index(stage), whole or indexed or stage.domain != node.domain

    for node in nodes:
        if _is_free(node, free):
            free.update(node.outvars)
            continue
        waits = [wait(node, i, var) for i, var in enumerate(node.invars) if variables([var]) and var in made]
        last, whole = max(waits, default=(-1, True))
        if node.transient or (len(node.outvars) == 1 and domain_of(node.outvars[0]) is None):
            made |= dict.fromkeys(node.outvars, (stages[last], whole)) if waits else {}
            continue
        fitting = [stage for stage in stages[last + whole :] if stage.domain == node.domain]
        if not fitting:
            stages.insert(last + 1, Stage(node.domain))
        # A result leaves as soon as it can. Anything else is computed no sooner than the program asks for it.
        homes[node] = fitting[0 if node.role in ("sum", "write") else -1] if fitting else stages[last + 1]
        made |= dict.fromkeys(node.outvars, (homes[node], node.role == "segment"))
    return stages, homes
