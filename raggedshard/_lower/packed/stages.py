"""Cut a flat trace into stages: over one domain's rows, over padded items, or of attention."""

import dataclasses
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, Literal

from jax.extend.core import Var

from raggedshard._core.sizes import Size
from raggedshard._lower.packed.flatten import variables
from raggedshard._lower.packed.nodes import Block, Node, Role, domain_of, own_equation
from raggedshard._trace.fingerprint import fingerprint
from raggedshard._trace.walk import FlatTrace


@dataclasses.dataclass(eq=False)
class Stage:
    """A row stage also holds the segments of its `domain`. An item stage has none, and attention has its queries'.

    What it runs, loads and stores is filled in by `storage`.
    """

    kind: Literal["row", "item", "attention"]
    domain: Size | None
    nodes: list[Node] = dataclasses.field(default_factory=list)
    shared: list[Any] = dataclasses.field(default_factory=list)
    loads: list[Any] = dataclasses.field(default_factory=list)
    stores: list[Any] = dataclasses.field(default_factory=list)

    @property
    def has_products(self) -> bool:
        return any(node.product for node in self.nodes)

    @property
    def key(self) -> Hashable:
        """Equal for stages that do the same to other weights and values, as a model's layers do."""
        gates = [node.gate for node in self.nodes if node.gate is not None]
        eqns = [node.eqn for node in self.nodes]
        jaxpr = FlatTrace([], [*self.shared, *self.loads], eqns, [*self.stores, *gates], [])
        roles = tuple((node.role, node.pinned, node.zeroed, node.gate is None) for node in self.nodes)
        return self.domain, len(self.shared), roles, fingerprint(jaxpr)

    def with_roles(self, *roles: Role) -> list[Node]:
        return [node for role in roles for node in self.nodes if node.role == role]

    @property
    def of_one_item(self) -> FlatTrace:
        """An item stage, from what it shares, loads and reads of the leaves, to what it stores, adds up and writes."""
        return FlatTrace(
            [],
            [*self.shared, *self.loads, *(node.outvars[0] for node in self.with_roles("leaf"))],
            [node.eqn for node in self.nodes if node.role not in ("leaf", "sum", "write")],
            [*self.stores, *(var for node in self.with_roles("sum", "write") for var in node.invars)],
            [],
        )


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
    """Add a copy where an operand needs a buffer of its own: to be scattered into, or to be read whole."""
    found, free, tables = [], set(), {}

    def copy(x: Any) -> Any:
        is_shared = not variables([x]) or x in shared

        def emit(block: Block, value: Any) -> Any:
            return block.repeated(value) if is_shared else value

        found.append(Node(own_equation("copy", [x], [Var(x.aval)]), "row", domain_of(x), emit))
        return found[-1].outvars[0]

    def whole(x: Any) -> Any:
        return (tables.get(x) or tables.setdefault(x, copy(x))) if x in free else x

    for node in nodes:
        x = node.invars[0] if node.invars else None
        if node.takes_over:
            node.eqn = node.eqn.replace(invars=[copy(x), *node.invars[1:]])
        elif node.table and x in free:
            node.eqn = node.eqn.replace(invars=[whole(x), *node.invars[1:]])
        elif node.role == "attention":
            node.eqn = node.eqn.replace(invars=list(map(whole, node.invars)))
        elif _is_free(node, free):
            free.update(node.outvars)
        found.append(node)
    return found


def _is_free(node: Node, free: Collection[Any]) -> bool:
    """Whether it follows cheaply from the inputs, so that any stage can compute it for itself."""
    return node.role in ("leaf", "shared") or (node.cheap and all(var in free for var in variables(node.invars)))


def _kind_for(node: Node) -> Literal["row", "item", "attention"]:
    if node.role == "attention":
        return "attention"
    return "item" if node.domain is None else "row"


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
        kind = _kind_for(node)
        alike = [stage for stage in stages[last + whole :] if (stage.kind, stage.domain) == (kind, node.domain)]
        fitting = [] if kind == "attention" else alike
        if not fitting:
            stages.insert(last + 1, Stage(kind, node.domain))
        # A result leaves as soon as it can. Anything else is computed no sooner than the program asks for it.
        homes[node] = fitting[0 if node.role in ("sum", "write") else -1] if fitting else stages[last + 1]
        made |= dict.fromkeys(node.outvars, (homes[node], node.role in ("segment", "attention")))
    return stages, homes
