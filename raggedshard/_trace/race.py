"""Keep the CPU compiler from fusing a reduction with two products in a row, since its threads would then race.

It inlines calls, and grows a fusion from a reduction: down while a value has one reader, and then up to each value of
which it holds all readers. This follows it, and in doubt takes an operation for fused. A fence then goes after the
earlier product, and nowhere else, as it also keeps transpositions from being folded.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Var

from raggedshard._jax import compat, xla_bugs
from raggedshard._jax.calls import as_call
from raggedshard._jax.types import Atom, ClosedJaxpr
from raggedshard._trace.walk import Rewrites, inner_jaxprs, is_ragged, rewrite, rewrite_inside, shape_of

_PRODUCTS = {"dot_general", "conv_general_dilated"}
_REDUCTIONS = {"reduce" + window + kind for window in ("", "_window") for kind in ("", "_sum", "_max", "_min")}
_NEVER_FUSED = {"optimization_barrier", "cpu_fence", "gather", "scatter", "scatter-add", "sort", "psum", "pallas_call"}


class _Below(enum.IntEnum):
    """What lies between a value and the end of a fusion that might hold it."""

    NO_FUSION = 0
    NO_REDUCTION = 1
    REDUCTION = 2
    REDUCED_PRODUCT = 3


@dataclasses.dataclass(eq=False, slots=True)
class _Node:
    """An equation where it is inlined. One with no equation only hands a value on."""

    operands: Sequence["_Node"]
    eqn: JaxprEqn | None = None
    fusible: bool = True
    is_result: bool = False
    readers: set["_Node"] = dataclasses.field(default_factory=set)  # Those that are needed.
    follows_reduction: bool = False
    below: _Below = _Below.NO_FUSION

    @property
    def name(self) -> str:
        return self.eqn.primitive.name if self.eqn else ""


def without_race(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr | ClosedJaxpr:
    """What needs no fence is returned as it is."""
    if not xla_bugs.RACES_IN_SUMS:
        return jaxpr
    nodes: list[_Node] = []
    nodes.append(_Node(_inline(jaxpr, [], nodes), fusible=False, is_result=True))
    racing = _racing_products(_needed(nodes))
    done: Rewrites = {}

    def fenced(eqn: JaxprEqn) -> JaxprEqn:
        if id(eqn) not in racing:
            return rewrite_inside(eqn, fenced, done)
        return as_call(eqn, lambda *args: xla_bugs.cpu_fence_p.bind(compat.bind(eqn, args, eqn.params)))

    return rewrite(jaxpr, fenced, done) if racing else jaxpr


def is_large(atom: Atom) -> bool:
    """Whether the compiler would hand it to its library."""
    return math.prod(shape_of(atom)) >= xla_bugs.LIBRARY_ELEMENTS


def _inline(body: Jaxpr | ClosedJaxpr, args: Sequence[_Node], nodes: list[_Node]) -> list[_Node]:
    """Add its equations to `nodes`, and return its results. Its last inputs are the last `args`."""
    jaxpr, _ = compat.open_jaxpr(body)
    makers = dict(zip(reversed(jaxpr.invars), reversed(args)))
    outside = _Node([], fusible=False)

    def read(atoms: Sequence[Atom]) -> list[_Node]:
        return [makers.get(atom, outside) if isinstance(atom, Var) else outside for atom in atoms]

    for eqn in jaxpr.eqns:
        makers.update(zip(eqn.outvars, _results(eqn, read(eqn.invars), nodes)))
    return read(jaxpr.outvars)


def _results(eqn: JaxprEqn, args: list[_Node], nodes: list[_Node]) -> list[_Node]:
    def add(node: _Node) -> _Node:
        nodes.append(node)
        return node

    name = eqn.primitive.name
    is_plain = name in _REDUCTIONS or name in _NEVER_FUSED
    bodies = [] if is_plain else list(inner_jaxprs(eqn.params))
    if not bodies:
        return [add(_Node(args, eqn, fusible=name not in _NEVER_FUSED))] * len(eqn.outvars)
    if name == "scan":
        consts, carried = compat.scan_arity(eqn.params)
        if eqn.params["unroll"] != 1 or eqn.params["length"] == 1:  # Two steps show what more would.
            args[consts : consts + carried] = _inline(bodies[0], args, nodes)[:carried]
            return _inline(bodies[0], args, nodes)
        loop = add(_Node(args, fusible=False))
        each = enumerate(_inline(bodies[0], [], nodes))
        return [add(_Node([loop, result], fusible=False, is_result=i < carried)) for i, result in each]
    if name == "cond" or (len(bodies) == 1 and len(compat.open_jaxpr(bodies[0])[0].outvars) == len(eqn.outvars)):
        branches = [_inline(body, args, nodes) for body in bodies]  # A constant may choose the branch.
        return [add(_Node(results)) for results in zip(*branches)] if name == "cond" else branches[0]
    results = [result for body in bodies for result in _inline(body, [], nodes)]
    return [add(_Node([*args, *results], fusible=False, is_result=True))] * len(eqn.outvars)


def _needed(nodes: Sequence[_Node]) -> list[_Node]:
    """Those that the compiler keeps, with their readers filled in."""
    needed = []
    for node in reversed(nodes):
        if node.readers or node.is_result or (node.eqn and node.eqn.effects):
            needed.append(node)
            for operand in node.operands:
                operand.readers.add(node)
    return needed[::-1]


def _racing_products(nodes: Sequence[_Node]) -> set[int]:
    """The `id` of each equation that is to be fenced."""
    for node in nodes:
        is_next = any(operand.follows_reduction and len(operand.readers) == 1 for operand in node.operands)
        node.follows_reduction = node.name in _REDUCTIONS or (node.fusible and is_next)
    racing = set()
    for node in reversed(nodes):
        readers = [reader.below for reader in node.readers]
        if node.fusible and readers and _Below.NO_FUSION not in readers:
            node.below = max(readers)
        if node.follows_reduction:
            node.below = max(node.below, _Below.REDUCTION if node.name in _REDUCTIONS else _Below.NO_REDUCTION)
        # With symbolic sizes a product is yet to be emitted, and is looked at then.
        if node.eqn and node.name in _PRODUCTS and node.below >= _Below.REDUCTION and not is_ragged(node.eqn):
            if node.below == _Below.REDUCED_PRODUCT:
                racing.add(id(node.eqn))
                node.below = _Below.NO_FUSION
            elif any(map(is_large, (*node.eqn.invars, *node.eqn.outvars))):
                node.below = _Below.REDUCED_PRODUCT
    return racing
