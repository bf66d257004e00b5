"""Cut a flat trace into stages: over one domain's rows, over padded items, or of attention.

The stages of a repeat lie between one that enters it and one that leaves it.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Literal, TypeAlias

import jax
from jax.extend.core import Var

from raggedshard._core.sizes import Size
from raggedshard._jax.types import Atom
from raggedshard._lower.packed.flatten import is_shared
from raggedshard._lower.packed.nodes import Block, Node, Repeat, Role, domain_of, own_equation, width
from raggedshard._lower.packed.records import Outcome
from raggedshard._trace.fingerprint import fingerprint
from raggedshard._trace.walk import FlatTrace, variables

Kind: TypeAlias = Literal["row", "item", "attention", "enter", "leave"]


@dataclasses.dataclass(eq=False)
class Stage:
    """A row stage also holds the segments of its `domain`. An item stage has none, and attention has its queries'.

    What it runs, loads and stores is filled in by `storage`.
    """

    kind: Kind
    domain: Size | None
    repeat: Repeat | None = None
    weights: int = 0  # The elements of the sharded weights that it reads, and of the gradients that it adds to.
    nodes: list[Node] = dataclasses.field(default_factory=list)
    shared: list[Var] = dataclasses.field(default_factory=list)
    loads: list[Var] = dataclasses.field(default_factory=list)
    stores: list[Var] = dataclasses.field(default_factory=list)

    @property
    def is_boundary(self) -> bool:
        return self.kind in ("enter", "leave")

    @property
    def steps(self) -> int:
        """How often it runs for a pack."""
        return self.repeat.length if self.repeat else 1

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


def jitted_stages(
    stages: Sequence[Stage], run: Callable[..., Outcome], *static: object
) -> dict[Stage, Callable[..., Outcome]]:
    """For each stage, `run` given that stage and `static`. Equal stages share one, which is traced and lowered once."""
    equal: dict[Hashable, Callable[..., Outcome]] = {}
    running = (stage for stage in stages if not stage.is_boundary)
    return {stage: equal.setdefault(stage.key, jax.jit(functools.partial(run, stage, *static))) for stage in running}


def absorb(nodes: Sequence[Node]) -> list[Node]:
    """Give to an item stage whatever lies between two of its equations, such as the sums of a softmax.

    Products with weights and windows stay out, and so does all that reaches past one, as a residual connection does.
    """
    depth: dict[Var, int] = {}  # The most products on any way to a variable.
    after: set[Var] = set()  # What follows from an item node, with no product between.
    before: set[Var] = set()  # What leads to one in that way.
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


def with_buffers(nodes: Iterable[Node], shared: Collection[Var]) -> list[Node]:
    """Add a copy where an operand needs a buffer of its own: to be scattered into, or to be read whole."""
    found: list[Node] = []
    free: set[Var] = set()
    tables: dict[tuple[Var, Repeat | None], Var] = {}

    def copy(x: Atom, repeat: Repeat | None) -> Var:
        emit = Block.repeated if is_shared(x, shared) else lambda _, rows: rows
        found.append(Node(own_equation("copy", [x], [Var(x.aval)]), "row", domain_of(x), emit, repeat=repeat))
        return found[-1].outvars[0]

    def whole(x: Atom, repeat: Repeat | None) -> Var:
        if not isinstance(x, Var):
            return copy(x, repeat)
        if is_shared(x, shared) or x in free:
            if (x, repeat) not in tables:
                tables[x, repeat] = copy(x, repeat)
            return tables[x, repeat]
        return x

    for node in nodes:
        if node.takes_over:
            node.eqn = node.eqn.replace(invars=[copy(node.invars[0], node.repeat), *node.invars[1:]])
        elif node.table:
            node.eqn = node.eqn.replace(invars=[whole(node.buffered, node.repeat), *node.invars[1:]])
        elif node.role in ("attention", "enter", "leave"):
            repeat = None if node.role == "enter" else node.repeat
            node.eqn = node.eqn.replace(invars=[whole(x, repeat) for x in node.invars])
        elif _is_free(node, free):
            free.update(node.outvars)
        found.append(node)
    return found


def _is_free(node: Node, free: Collection[Var]) -> bool:
    """Whether it follows cheaply from the inputs, so that any stage can compute it for itself."""
    return node.role in ("leaf", "shared") or (node.cheap and all(var in free for var in variables(node.invars)))


def _kind_for(node: Node) -> Kind:
    if node.role in ("attention", "enter", "leave"):
        return node.role
    return "item" if node.domain is None else "row"


def schedule(
    nodes: Sequence[Node], repeats: Iterable[Repeat], gathered: Collection[Var], most: float
) -> tuple[list[Stage], dict[Node, Stage]]:
    """The stages in order, and the home of each node. One that is free, or cannot be stored, has none.

    The `repeats` run even if they have no node. A stage takes on no more than the `most` elements of `gathered` weights
    and of totals, unless one node needs more.
    """
    stages: list[Stage] = []
    homes: dict[Node, Stage] = {}
    free: set[Var] = set()
    made: dict[Var, tuple[Stage, bool]] = {}  # A variable's stage, and whether it is ready only once that has ended.
    bounds: dict[Repeat, tuple[Stage, Stage]] = {}

    def wait(node: Node, position: int, var: Var) -> tuple[int, bool]:
        stage, whole = made[var]
        indexed = position == 0 and (node.table or node.takes_over)
        return stages.index(stage), whole or indexed or stage.domain != node.domain

    def bounds_of(repeat: Repeat) -> tuple[Stage, Stage]:
        if repeat not in bounds:
            bounds[repeat] = Stage("enter", None, repeat), Stage("leave", None, repeat)
            stages.extend(bounds[repeat])
        return bounds[repeat]

    def home_for(node: Node, last: int, whole: bool) -> Stage:
        kind = _kind_for(node)
        end = len(stages)
        if node.repeat:
            enter, leave = bounds_of(node.repeat)
            if kind in ("enter", "leave"):
                return enter if kind == "enter" else leave
            last, whole = max((last, whole), (stages.index(enter), True))
            end = stages.index(leave)
            assert last < end, "A repeat reads what is made after it."
        form = kind, node.domain, node.repeat
        alike = [stage for stage in stages[last + whole : end] if (stage.kind, stage.domain, stage.repeat) == form]
        place = last + 1
        if kind != "attention" and alike:
            # Sums and writes join the first stage that can run them, and other nodes the last.
            is_sink = node.role in ("sum", "write")
            home = alike[0] if is_sink else alike[-1]
            weights = _weights(node, gathered)
            if not weights or not home.weights or home.weights + weights <= most:
                return home
            place = place if is_sink else end
        stages.insert(place, Stage(*form))
        return stages[place]

    for node in nodes:
        if _is_free(node, free):
            free.update(node.outvars)
            continue
        waits = [wait(node, i, var) for i, var in enumerate(node.invars) if isinstance(var, Var) and var in made]
        last, whole = max(waits, default=(-1, True))
        if node.transient or (len(node.outvars) == 1 and domain_of(node.outvars[0]) is None):
            if waits:
                made |= dict.fromkeys(node.outvars, (stages[last], whole))
            continue
        homes[node] = home = home_for(node, last, whole)
        home.weights += _weights(node, gathered)
        made |= dict.fromkeys(node.outvars, (home, node.role in ("segment", "attention") or home.is_boundary))
    for repeat in repeats:
        bounds_of(repeat)
    return stages, homes


def _weights(node: Node, gathered: Collection[Var]) -> int:
    """A copy must stay ahead of the repeat that it feeds, and so opens no stage at the end."""
    if not gathered or node.eqn.primitive.name == "copy":
        return 0
    return (
        width(node.outvars[0]) if node.role == "sum" else sum(width(x) for x in variables(node.invars) if x in gathered)
    )
