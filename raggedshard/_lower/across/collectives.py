"""Bring a trace's collectives to its top level, and find what is the same for all items."""

import collections
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from raggedshard._core import sizes
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import Leaf, is_inexact
from raggedshard._jax import compat
from raggedshard._jax.psum import call_of
from raggedshard._jax.types import Atom, Length
from raggedshard._lower.across.axis import OVER_ALL_ITEMS, unsupported
from raggedshard._lower.across.count import symbols_among
from raggedshard._lower.packed.flatten import InlinedTrace, needed_for
from raggedshard._lower.padded.rules.control import body_of, is_call
from raggedshard._lower.padded.rules.linear_algebra import hides_signs
from raggedshard._trace import blame
from raggedshard._trace.fingerprint import fingerprint
from raggedshard._trace.trace import Trace, leaf_of
from raggedshard._trace.walk import FlatTrace, dtype_of, equations, shape_of, symbolic_sizes, var_like, variables

_REDUCTIONS = {"psum", "pmax", "pmin"}
GATHER = "all_gather"
SCATTER = "reduce_scatter"  # A `psum_scatter`, as in the transpose of a gather: each item gets its own row of a sum.
_PLAIN_CALLS = {"jit", "closed_call", "eval_jaxpr"}  # Others keep their derivative rules.


class Collective(NamedTuple):
    eqn: JaxprEqn
    operand: Atom
    result: Var
    level: int  # How many others must come before it, one after another.
    first: int  # The first collective from the same call of `psum`. For a backward sum, that is its forward one.
    passes: tuple[str, ...]  # The backward passes that it lies in, outermost first. Only a top-level one has its "(".
    alone: object = None  # What is unlike anything else, if only items of this trace can meet here.
    role: str = ""  # In a differentiated loss, why no gradient passes through it, if none does.

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def is_sum(self) -> bool:
        return self.name in ("psum", SCATTER)

    @property
    def whole(self) -> Leaf:
        """The type of the array that all items make together. Its only symbol, 0, is their number."""
        leaf = leaf_of((self.operand if self.name == SCATTER else self.result).aval)
        count = {symbol: sizes.symbol(0) for dim in leaf.dims for symbol in sizes.symbols_in(dim)}
        return Leaf(tuple(sizes.substitute(dim, count) for dim in leaf.dims), leaf.dtype)

    @property
    def form(self) -> Hashable:
        """What the items that meet here must have in common."""
        return self.name, self.whole, self.level, self.first, self.alone, self.role

    def __str__(self) -> str:
        waits = f" that waits for {self.level} more" if self.level else ""
        operand = f"{dtype_of(self.operand)}{list(shape_of(self.operand))}"
        article = "an" if self.name == GATHER else "a"
        alone = ", in a jit or a checkpoint, of whose calls a grad passes through only some" if self.alone else ""
        return f"{article} {self.name} of {operand}{line_of(self.eqn)}{waits}{alone}{self.role}"


def line_of(eqn: JaxprEqn) -> str:
    return blame.place(compat.frames_of(eqn), None)


def _axes(eqn: JaxprEqn) -> tuple[Hashable, ...]:
    axes = eqn.params.get("axes" if eqn.primitive.name in _REDUCTIONS else "axis_name", ())
    return tuple(axes) if isinstance(axes, (tuple, list)) else (axes,)


def _inexact(atoms: Sequence[Atom]) -> list[Var]:
    return [var for var in variables(atoms) if hasattr(var.aval, "dtype") and is_inexact(dtype_of(var))]


class OpenTrace(InlinedTrace):
    """The trace's `eqns` with no call around a collective, and with those taken out into `collectives`."""

    def __init__(self, trace: Trace, shared: int, name: Hashable) -> None:
        super().__init__()
        jaxpr = trace.jaxpr
        self._name = name
        self._origin = trace.origin
        self.given: list[Var] = [*jaxpr.constvars, *jaxpr.invars[:shared]]  # The same for all items.
        self.own: list[Var] = jaxpr.invars[shared:]  # The item's index comes first.
        self.collectives: list[Collective] = []
        self.levels: dict[Var, int] = {}  # By variable, the collectives that it waits for, one after another.
        self.varying: set[Var] = set(self.own)  # What may differ between items.
        self.uses_axis = False
        self._first_of_call: dict[Hashable, int] = {}
        self._names = ""  # The name stack of the equation in hand, after those of the calls around it.
        self.custom_rule: str | None = None  # Where a derivative rule was lost, if one was.
        self._outer_consts = dict(zip(jaxpr.constvars, trace.consts))
        self.results = self.inline(jaxpr, [*self.given, *self.own])

    def level(self, atoms: Sequence[Atom]) -> int:
        return max((self.levels.get(var, 0) for var in variables(atoms)), default=0)

    def emit(self, eqn: JaxprEqn) -> list[Atom]:
        self.levels |= dict.fromkeys(eqn.outvars, self.level(eqn.invars))
        if eqn.effects or not self.varying.isdisjoint(variables(eqn.invars)) or self._differ(symbolic_sizes(eqn)):
            self.varying.update(eqn.outvars)
        return super().emit(eqn)

    def _differ(self, dims: Iterable[Length]) -> bool:
        """Whether any of these sizes may differ between items."""
        return bool(symbols_among(dims) - {self._origin.count_symbol})

    def _mentions_axis(self, eqn: JaxprEqn) -> bool:
        return self._name is not None and any(self._name in _axes(one) for one in equations(FlatTrace.of([eqn])))

    def _refuse(self, eqn: JaxprEqn, what: str) -> NoReturn:
        inner = next(one for one in equations(FlatTrace.of([eqn])) if self._name in _axes(one))
        raise RaggedError(f"The {inner.primitive.name} over {self._name!r}{line_of(inner)} {what}")

    def rewrite(self, eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
        outer = self._names
        self._names += str(eqn.source_info.name_stack)
        results = self._opened(eqn, args)
        self._names = outer
        return results

    def _opened(self, eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
        name = eqn.primitive.name
        if name in _PLAIN_CALLS and not eqn.ctx.xla_metadata and not hides_signs(eqn):
            return self.call(body_of(eqn.params), args)
        if name == "call_hi_primitive" and eqn.effects:
            self.custom_rule = line_of(eqn)
            return self.call(compat.expand(eqn), args)
        if not self._mentions_axis(eqn):
            return self.emit(eqn.replace(invars=args, outvars=[Var(var.aval) for var in eqn.outvars]))
        self.uses_axis = True
        if name == "axis_index":
            return [self.own[0]]
        if name in _REDUCTIONS:
            return [self._reduce(eqn, *args)]
        if name == GATHER:
            return self._gather(eqn, *args)
        if name == SCATTER:
            return [self._scatter(eqn, *args)]
        if name == "remat2" or is_call(eqn):
            if name in ("custom_jvp_call", "custom_vjp_call"):
                self.custom_rule = line_of(eqn)
            return self.call(body_of(eqn.params), args)
        if name == "scan" and not compat.is_symbolic(eqn.params["length"]):
            if eqn.params["length"]:
                return self.unroll(eqn, args)
            shared, carried = compat.scan_arity(eqn.params)
            return [*args[shared : shared + carried], *(self._empty(eqn, var) for var in eqn.outvars[carried:])]
        if name == "cond" and self.varying.isdisjoint(variables(args[:1])):
            return self._every_branch(eqn, args)
        if name in ("scan", "cond", "while"):
            self._refuse(
                eqn,
                f"lies in a {name} that may differ between items, which would then not meet. Move it out, or use a "
                "scan of fixed length or a cond on a shared value.",
            )
        raise unsupported(f"The {name} over {self._name!r}{line_of(eqn)}")

    def _reduce(self, eqn: JaxprEqn, x: Atom) -> Atom:
        own = tuple(axis for axis in _axes(eqn) if axis != self._name)
        if eqn.params["axis_index_groups"] is not None or not all(isinstance(axis, int) for axis in own):
            self._refuse(eqn, OVER_ALL_ITEMS)
        if own:  # Those of the function's own `vmap`.
            x = self.add(eqn, eqn.primitive, [x], shape_of(eqn.outvars[0]), **eqn.params | {"axes": own})
        return self._collect(eqn, x, shape_of(x), shape_of(x))

    def _gather(self, eqn: JaxprEqn, x: Atom) -> list[Atom]:
        rows = self._collect(eqn, x, shape_of(x), (eqn.params["axis_size"], *shape_of(x)))
        axis = eqn.params["all_gather_dimension"]
        return self._apply(lambda rows: jnp.moveaxis(rows, 0, axis).reshape(shape_of(eqn.outvars[0])), rows)

    def _scatter(self, eqn: JaxprEqn, x: Atom) -> Atom:
        own = shape_of(eqn.outvars[0])
        axis = eqn.params["scatter_dimension"]
        split = (*own[:axis], eqn.params["axis_size"], *own[axis:])
        (rows,) = self._apply(lambda x: jnp.moveaxis(x.reshape(split), axis, 0), x)
        result = self._collect(eqn, rows, own, own)
        self.varying.add(result)
        return result

    def _apply(self, fn: Callable[[jax.Array], jax.Array], x: Atom) -> list[Atom]:
        with self._origin.active():
            return self.call(jax.make_jaxpr(fn)(compat.struct_of(x.aval)), [x])

    def _collect(self, eqn: JaxprEqn, x: Atom, own: Sequence[Length], dims: Sequence[Length]) -> Var:
        """An item gives or takes a value of its `own` shape, which only for a sum may depend on their number."""
        if self._differ(own) if eqn.primitive.name == "psum" else symbols_among(own):
            refusal = blame.UnmaskableError(f"the {eqn.primitive.name} across items is given a ragged value", "a sum")
            refusal.frames += compat.frames_of(eqn)
            raise refusal
        first = self._first_of_call.setdefault(call_of(self._names) or object(), len(self.collectives))
        passes = tuple(re.findall(r"^transpose\(|transpose(?=\()|rematted_computation", self._names))
        found = Collective(eqn, x, var_like(eqn.outvars[0], dims), self.level([x]), first, passes)
        self.collectives.append(found)
        self.levels[found.result] = found.level + 1
        return found.result

    def _empty(self, eqn: JaxprEqn, like: Atom) -> Atom:
        zero = var_like(like, ())
        self.consts[zero] = np.zeros((), dtype_of(like))
        params = {"shape": shape_of(like), "broadcast_dimensions": (), "sharding": None}
        return self.add(eqn, lax.broadcast_in_dim_p, [zero], shape_of(like), **params)

    def _every_branch(self, eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
        """All items take the same branch, but a phase cannot be skipped. So every branch runs, and one is selected."""
        before = len(self.eqns)
        branches = [
            self.call(branch, [self._if_taken(eqn, args[0], number, x) for x in args[1:]])
            for number, branch in enumerate(eqn.params["branches"])
        ]
        if any(one.effects or "callback" in one.params for one in equations(FlatTrace.of(self.eqns[before:]))):
            self._refuse(eqn, "lies in a cond whose branches have effects. Move one of them out.")
        return [self._select(eqn, args[0], cases, var) for var, cases in zip(eqn.outvars, zip(*branches))]

    def _if_taken(self, eqn: JaxprEqn, index: Atom, number: int, x: Atom) -> Atom:
        """`x`, with a gradient only if that branch is taken. Another's may be NaN, although its cotangent is zero."""
        if not _inexact([x]):
            return x
        still = self.add(eqn, lax.stop_gradient_p, [x], shape_of(x))
        cases = [x if other == number else still for other in range(len(eqn.params["branches"]))]
        return self._select(eqn, index, cases, x)

    def _select(self, eqn: JaxprEqn, index: Atom, cases: Sequence[Atom], like: Atom) -> Atom:
        select = {"primitive": lax.select_n_p, "params": {}, "effects": frozenset()}
        return self.emit(eqn.replace(invars=[index, *cases], outvars=[var_like(like, shape_of(like))], **select))[0]

    def note_unpaired(self, is_loss: bool) -> None:
        """The calls of a jitted function share one trace. If only some have backward sums, nothing tells which.

        The outermost backward pass of a loss is left to `note_roles`.
        """
        own = [one for one in self.collectives if not (is_loss and "transpose(" in one.passes)]
        counts = collections.Counter((one.first, one.passes) for one in own)
        unpaired = {first for (first, _), count in counts.items() if count != counts[first, ()] > 1}
        self.collectives = [one._replace(alone=object()) if one.first in unpaired else one for one in self.collectives]

    def note_roles(self, losses: Sequence[Atom], parameters: Sequence[Atom]) -> None:
        """Each trace is differentiated alone, so backward sums pair up only if the forward ones are used alike."""
        steps = [(eqn.invars, eqn.outvars) for eqn in self.eqns if eqn.primitive.name != "stop_gradient"]
        steps += [([one.operand], [one.result]) for one in self.collectives]
        steps.sort(key=lambda step: (self.level(step[1]), self.level(step[0])))  # Each level's collectives come first.
        used = set(_inexact(losses))
        moved = set(_inexact(parameters))
        for inputs, outputs in steps:
            if not moved.isdisjoint(variables(inputs)):
                moved.update(_inexact(outputs))
        for inputs, outputs in reversed(steps):
            if not used.isdisjoint(outputs):
                used.update(_inexact(inputs))
        for number, one in enumerate(self.collectives):
            if one.result not in used:
                self.collectives[number] = one._replace(role=", in which its loss has no derivative")
            elif one.result not in moved:
                self.collectives[number] = one._replace(role=", to which it adds nothing that has a gradient")

    def check_shared(self, atoms: Sequence[Atom], names: Sequence[str]) -> Hashable:
        """Raise unless they are the same for all items. Returns what other traces must agree on for that."""
        for atom, name in zip(atoms, names):
            if variables([atom]) and atom in self.varying:
                line = next((line_of(eqn) for eqn in self.eqns if atom in eqn.outvars), "")
                raise NotSharedError(
                    f"{name} is to be the same for all items, but what is computed{line} depends on the item. Combine "
                    "it across items first, with axis_name= and lax.pmean or lax.psum, or return it for each item."
                )
        eqns = needed_for(atoms, self.eqns)
        read = dict.fromkeys(variables([*(var for eqn in eqns for var in eqn.invars), *atoms]))
        known = self._outer_consts | self.consts
        inputs = [*(var for var in self.given if var not in known), *(one.result for one in self.collectives)]
        consts = [var for var in read if var in known]
        places = tuple(i for i, var in enumerate(inputs) if var in read)  # The others may differ in being weakly typed.
        flat = FlatTrace(consts, [inputs[i] for i in places], eqns, list(atoms), [])
        return places, fingerprint(flat, [known[var] for var in consts])


class NotSharedError(RaggedError):
    """No exact shape would mend it, although a trace at one cannot tell a size from a constant."""
