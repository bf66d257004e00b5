"""A scan over layers that stays a loop. Its body is inlined once, between equations that enter and leave the loop.

Loops of one length share their `step` variable. So where one scans over what another stacked, as a backward pass does,
it reads that loop's own variable. Whether to keep it for each step or to compute it again is then left to `storage`.
"""

import collections
from collections.abc import Collection, Iterable, Sequence

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, primitives

from raggedshard._jax import compat
from raggedshard._jax.types import Atom
from raggedshard._lower.packed.flatten import InlinedTrace, flatten, is_over_layers, is_shared, needed_for
from raggedshard._lower.packed.nodes import ITEMS, Node, Repeat, domain_of, own_equation
from raggedshard._lower.padded.interpret import evaluate
from raggedshard._trace.walk import FlatTrace, dtype_of, equations, is_ragged, shape_of, variables

CARRIED = "carried"  # From a carry's first value, to that with which a step begins.
OF_STEP = "of_step"  # From a stack, to the step's own part.
LAST = "last"  # From that with which a step ends, and that with which it began, to the carry's last value.
STACKED = "stacked"
OVER_STEPS = "over_steps"  # Their sum.

_INDEX = ShapedArray((), np.dtype(np.int32))


def boundary_of(eqn: JaxprEqn) -> Repeat | None:
    """The loop that the equation enters or leaves."""
    repeat = eqn.params.get("repeat")
    return repeat if isinstance(repeat, Repeat) else None


def boundary_node(eqn: JaxprEqn) -> Node:
    return Node(eqn, "enter" if eqn.primitive.name in (CARRIED, OF_STEP) else "leave", rows_only=True)


def follows_from(eqn: JaxprEqn, shared: Collection[Var]) -> bool:
    """Whether its results are the same for all items too."""
    return all(is_shared(x, shared) for x in eqn.invars) and not is_ragged(eqn) and boundary_of(eqn) is None


def derived(eqns: Iterable[JaxprEqn], sources: Iterable[Var]) -> set[Var]:
    """The `sources`, and all that depends on one."""
    found = set(sources)
    for eqn in eqns:
        if not found.isdisjoint(variables(eqn.invars)):
            found.update(eqn.outvars)
    return found


def with_repeats(
    jaxpr: Jaxpr, shared: Collection[Var], sharded: Collection[Var], *, fences: bool
) -> tuple[FlatTrace, dict[Var, Repeat]]:
    """As `flatten`, with the loop of each variable that differs from step to step.

    If a value with several ragged axes would have to enter or leave a loop, all scans are unrolled after all.
    """
    inliner = _Repeating(fences, shared, sharded)
    results = inliner.inline(jaxpr, [*jaxpr.constvars, *jaxpr.invars])
    consts = inliner.consts
    flat = _pruned(FlatTrace([*jaxpr.constvars, *consts], jaxpr.invars, inliner.eqns, results, list(consts.values())))
    passing = (x for eqn in flat.eqns if boundary_of(eqn) for x in (*eqn.invars, *eqn.outvars))
    if None in map(domain_of, passing):
        return _pruned(flatten(jaxpr, fences=fences)), {}
    return flat, inliner.repeats


def _pruned(flat: FlatTrace) -> FlatTrace:
    """Without what no result needs. An empty value needs nothing, so its readers get a constant."""
    read = variables([*flat.outvars, *(x for eqn in flat.eqns for x in eqn.invars)])
    empties = {var: Var(var.aval) for var in read if is_empty(var)}

    def swapped(atoms: Sequence[Atom]) -> list[Atom]:
        return [empties.get(x, x) if isinstance(x, Var) else x for x in atoms]

    results = swapped(flat.outvars)
    eqns = [eqn.replace(invars=swapped(eqn.invars)) for eqn in flat.eqns] if empties else flat.eqns
    constvars = [*flat.constvars, *empties.values()]
    consts = [*flat.consts, *(np.zeros(shape_of(var), dtype_of(var)) for var in empties)]
    return FlatTrace(constvars, flat.invars, _needed_in_loops(results, eqns), results, consts)


def is_empty(var: Var) -> bool:
    return any(isinstance(dim, int) and dim == 0 for dim in shape_of(var))


def _needed_in_loops(results: Sequence[Atom], eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """A step that reads a carry also needs what the step before gave."""
    last_of = {eqn.invars[1]: eqn.outvars[0] for eqn in eqns if eqn.primitive.name == LAST}
    lasts: list[Var] = []
    while True:
        needed = needed_for([*results, *lasts], eqns)
        wanted = [last_of[eqn.outvars[0]] for eqn in needed if eqn.primitive.name == CARRIED]
        if len(wanted) == len(lasts):
            return needed
        lasts = wanted


class _Repeating(InlinedTrace):
    """A scan inside such a loop is unrolled."""

    def __init__(self, fences: bool, shared: Collection[Var], sharded: Collection[Var]) -> None:
        super().__init__(fences)
        self.repeats: dict[Var, Repeat] = {}
        self._shared = set(shared)
        self._from_shards = set(sharded)  # What all items share, and depends on a sharded weight.
        self._step_of_length: dict[int, Var] = {}
        self._stacked: dict[Var, Atom] = {}  # For each stack that a loop made, a step's value.
        self._open: Repeat | None = None

    def emit(self, eqn: JaxprEqn) -> list[Atom]:
        operands = variables(eqn.invars)
        self._shared.update(var for var in operands if var in self.consts)
        if follows_from(eqn, self._shared):
            self._shared.update(eqn.outvars)
            self._from_shards.update(() if self._from_shards.isdisjoint(operands) else eqn.outvars)
        if self._open and any(var in self.repeats for var in operands):
            self.repeats |= dict.fromkeys(eqn.outvars, self._open)
        return super().emit(eqn)

    def rewrite(self, eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
        if eqn.primitive.name == "scan" and self._open is None and self._stays_a_loop(eqn, args):
            return self._repeat(eqn, args)
        return super().rewrite(eqn, args)

    def _is_shared(self, atom: Atom) -> bool:
        return is_shared(atom, self._shared) or atom in self.consts

    def _stays_a_loop(self, eqn: JaxprEqn, args: Sequence[Atom]) -> bool:
        """Without ragged products it is worth that only if it saves gathering all the layers' weights at once."""
        length = eqn.params["length"]
        if compat.is_symbolic(length) or length < 2 or eqn.params["unroll"] in (0, length):
            return False
        if is_over_layers(eqn):
            return True
        stacks = variables(args[sum(compat.scan_arity(eqn.params)) :])
        reads_layers = any(var in self._from_shards or var in self._stacked for var in stacks)
        has_products = any(inner.primitive.name == "dot_general" for inner in equations(eqn.params["jaxpr"]))
        return reads_layers and has_products and not all(map(self._is_shared, args))

    def _repeat(self, eqn: JaxprEqn, args: list[Atom]) -> list[Atom]:
        length = eqn.params["length"]
        repeat = Repeat(length, eqn.params["reverse"], self._step_of_length.setdefault(length, Var(_INDEX)))
        self._shared.add(repeat.step)
        self.repeats[repeat.step] = repeat
        jaxpr, consts = compat.open_jaxpr(eqn.params["jaxpr"])
        body = flatten(jaxpr, fences=self._fences)
        self.consts |= zip(body.constvars, [*consts, *body.consts], strict=True)
        scan = _Scan(body, args, *compat.scan_arity(eqn.params))
        sums = scan.sums()
        alike = self._shared_carries(scan, repeat, [i for i in range(len(scan.firsts)) if i not in sums])

        start = len(self.eqns)
        self._open = repeat
        carry: list[Atom] = []
        for position, first in enumerate(scan.firsts):
            if position in alike:
                carry.append(self._of_step(eqn, alike[position][0], repeat))
            else:
                carry.append(first if position in sums else self._enter(CARRIED, first, shape_of(first), repeat))
        parts = [self._of_step(eqn, stack, repeat) for stack in scan.stacks]
        outputs = [*body.outvars, *(term for terms in sums.values() for term in terms)]
        made = self.inline(body._replace(outvars=outputs), [*body.constvars, *scan.consts, *carry, *parts])
        self._open = None
        self.eqns[start:] = sorted(self.eqns[start:], key=lambda one: one.outvars[0] in self.repeats)

        results: list[Atom] = []
        terms = iter(made[len(body.outvars) :])
        for position, (first, result) in enumerate(zip(scan.firsts, eqn.outvars)):
            if position in alike:
                results.append(alike[position][1])
            elif position in sums:
                for _ in sums[position]:
                    total = self._leave(OVER_STEPS, [next(terms)], result, repeat)
                    first = self.add(eqn, primitives.add_jaxvals_p, [total, first], shape_of(result))
                results.append(first)
            else:
                results.append(self._leave(LAST, [made[position], carry[position]], result, repeat))
        for value, result in zip(made[len(carry) :], eqn.outvars[len(carry) :]):
            stack = self._leave(STACKED, [value], result, repeat)
            self._stacked[stack] = value
            results.append(stack)
        return results

    def _enter(self, name: str, operand: Atom, dims: Sequence[object], repeat: Repeat) -> Var:
        result = Var(ShapedArray(tuple(dims), compat.aval_of(operand).dtype))
        self.repeats[result] = repeat
        self.eqns.append(own_equation(name, [operand], [result], repeat=repeat))
        return result

    def _leave(self, name: str, operands: Sequence[Atom], like: Var, repeat: Repeat) -> Var:
        self.eqns.append(own_equation(name, operands, [Var(like.aval)], repeat=repeat))
        return self.eqns[-1].outvars[0]

    def _of_step(self, eqn: JaxprEqn, stack: Atom, repeat: Repeat) -> Atom:
        rest = shape_of(stack)[1:]
        if isinstance(stack, Var) and stack in self._stacked:
            return self._stacked[stack]
        if not self._is_shared(stack):
            return self._enter(OF_STEP, stack, rest, repeat)
        starts = [repeat.step, *[Literal(np.int32(0), _INDEX)] * len(rest)]
        layer = self.add(eqn, lax.dynamic_slice_p, [stack, *starts], (1, *rest), slice_sizes=(1, *rest))
        return self.add(eqn, lax.squeeze_p, [layer], rest, dimensions=(0,))

    def _shared_carries(self, scan: "_Scan", repeat: Repeat, positions: list[int]) -> dict[int, tuple[Atom, Atom]]:
        """Those that are the same for all items, such as a counter or a key, get a scan of their own.

        Returns, by position, the stack of values with which the steps begin, and the last one.
        """
        given = dict(zip([*scan.body.constvars, *scan.body.invars], [*scan.body.constvars, *scan.args]))
        positions = scan.closed(positions, {var for var, arg in given.items() if self._is_shared(arg)})
        if not positions:
            return {}
        ends = [scan.ends[position] for position in positions]
        eqns = needed_for(ends, scan.body.eqns)
        read = {*variables(ends), *(var for eqn in eqns for var in variables(eqn.invars))}
        fixed = [var for var in scan.fixed if var in read]
        carried = [scan.carried[position] for position in positions]
        parts = [var for var in scan.parts if var in read]
        part = FlatTrace([], [*fixed, *carried, *parts], eqns, ends, [])

        def run(fixed: list[jax.Array], firsts: list[jax.Array], stacks: list[jax.Array]) -> object:
            def step(carry: list[jax.Array], parts: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
                return evaluate(part, [*fixed, *carry, *parts]), carry

            return lax.scan(step, firsts, stacks, length=repeat.length, reverse=repeat.reverse)

        operands = [[given[var] for var in some] for some in (fixed, carried, parts)]
        with jax.sharding.use_abstract_mesh(compat.NO_MESH), compat.plain_scans():
            own = jax.make_jaxpr(run)(*([compat.struct_of(x.aval) for x in some] for some in operands))
        results = self.call(own, [x for some in operands for x in some])
        return dict(zip(positions, zip(results[len(positions) :], results)))


class _Scan:
    """A scan's operands, and the variables of its flat body."""

    def __init__(self, body: FlatTrace, args: list[Atom], consts: int, carries: int) -> None:
        self.body = body
        self.args = args
        self.consts = args[:consts]
        self.firsts = args[consts : consts + carries]
        self.stacks = args[consts + carries :]
        self.fixed = [*body.constvars, *body.invars[:consts]]
        self.carried = body.invars[consts : consts + carries]
        self.parts = body.invars[consts + carries :]
        self.ends = body.outvars[:carries]

    def sums(self) -> dict[int, list[Atom]]:
        """The carries that only add up a gradient, as a tied weight's does. By position, what a step adds."""
        readers: dict[Var, list[JaxprEqn | None]] = collections.defaultdict(list)
        for eqn in self.body.eqns:
            for var in variables(eqn.invars):
                readers[var].append(eqn)
        for var in variables(self.body.outvars):
            readers[var].append(None)
        found = {}
        for position, (var, end) in enumerate(zip(self.carried, self.ends)):
            terms = []
            while len(readers[var]) == 1 and (eqn := readers[var][0]) and eqn.primitive.name == "add_any":
                terms += [x for x in eqn.invars if x is not var]
                var = eqn.outvars[0]
            if var is end and len(readers[var]) == 1 and domain_of(var) == ITEMS:
                found[position] = terms
        return found

    def closed(self, positions: list[int], shared: set[Var]) -> list[int]:
        """The most of these carries that follow from each other and from the other `shared` inputs."""
        while True:
            known = shared - set(self.carried) | shared & {self.carried[position] for position in positions}
            for eqn in self.body.eqns:
                known.update(eqn.outvars if follows_from(eqn, known) else ())
            kept = [i for i in positions if self.carried[i] in known and is_shared(self.ends[i], known)]
            if kept == positions:
                return kept
            positions = kept
