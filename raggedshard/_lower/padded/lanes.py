"""`vmap` for items that step through loops together. Each has a *lane*, which is *live* while its item is at work.

A lane that is not live computes on whatever it holds. It keeps no loop running, and enters nothing that could hang or
be noticed. Only what is read after a loop is protected from it, so a key-value cache is never selected or copied.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from raggedshard._core.backend import Backend
from raggedshard._core.leaves import is_key
from raggedshard._jax import compat
from raggedshard._jax.types import Atom, ClosedJaxpr
from raggedshard._lower.memory import unwritten
from raggedshard._lower.padded.cpu.few_rows import Weights
from raggedshard._lower.padded.rules.control import body_of, is_call, solver_of
from raggedshard._lower.padded.rules.indexing import as_int32
from raggedshard._lower.padded.tiling import LAPACK, is_risky, round_lanes
from raggedshard._trace.walk import FlatTrace, applied, dtype_of, equations, shape_of, variables

Tree = TypeVar("Tree")

_WIDTHS = (1 / 2, 1 / 4, 1 / 8)  # To which a tile is narrowed as its items finish. Each compiles the loop again.
_HUGE_WEIGHTS = 2**24  # Elements. With so many, steps are slow enough to pay for a width of three quarters too.
_FEWEST_NARROWED = 8  # Lanes.
_LONG_BODY = 500  # Equations. From there on a tile is narrowed just once, unless its steps read large weights.
_OF_ONE_LANE = {"unvmap_any": jnp.any, "unvmap_all": jnp.all, "unvmap_max": jnp.max}


class _Value(NamedTuple):
    array: jax.Array
    is_own: bool = True  # Whether it has a row for each lane, or else is the same for all.

    def of_lanes(self, lanes: jax.Array) -> "_Value":
        return _Value(_rows(self.array, lanes)) if self.is_own else self


def in_step(fn: Callable[..., Tree], live: jax.Array, backend: Backend) -> Callable[..., Tree]:
    """As `jax.vmap(fn)`, for the lanes that are `live`. The others' results may hold anything."""

    def mapped(*args: object) -> Tree:
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), args)
        traced, results = jax.make_jaxpr(fn, return_shape=True)(*types)
        lanes = _Lanes(live, backend, narrows=not backend.straight)
        with compat.plain_scans():
            found = lanes.call(traced, list(map(_Value, jax.tree.leaves(args))))
        return jax.tree.structure(results).unflatten(map(lanes.own, found))

    return mapped


@dataclasses.dataclass(frozen=True)
class _Lanes:
    """Interprets one item's masked code."""

    live: jax.Array
    backend: Backend
    narrows: bool
    held_back: Collection[Var] = ()  # The results of updates that must change nothing in a lane that is not live.
    weights: Weights | None = None  # Of the loop in hand, on a CPU.

    def own(self, value: _Value) -> jax.Array:
        return value.array if value.is_own else lax.broadcast(value.array, self.live.shape)

    def call(
        self, closed: Jaxpr | ClosedJaxpr, args: Sequence[_Value], used: Sequence[bool] | None = None
    ) -> list[_Value]:
        """Results that are not `used` may hold anything."""
        jaxpr, consts = compat.open_jaxpr(closed)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*(_Value(x, False) for x in consts), *args], strict=True))

        def read(atom: Atom) -> _Value:
            return _Value(jnp.asarray(atom.val, dtype_of(atom)), False) if isinstance(atom, Literal) else values[atom]

        needed = set(variables(itertools.compress(jaxpr.outvars, used or itertools.repeat(True))))
        eqns = []
        for eqn in reversed(jaxpr.eqns):
            if eqn.effects or not needed.isdisjoint(eqn.outvars):
                needed.update(variables(eqn.invars))
                eqns.append(eqn)
        for is_plain, group in itertools.groupby(reversed(eqns), self._is_plain):
            if is_plain:
                values |= self._plain(list(group), values, needed)
                continue
            for eqn in group:
                results = self._special(eqn, list(map(read, eqn.invars)), [var in needed for var in eqn.outvars])
                values |= zip(eqn.outvars, results, strict=True)
        return [read(x) if isinstance(x, Literal) or x in values else _Value(_zeros(x), False) for x in jaxpr.outvars]

    def _is_plain(self, eqn: JaxprEqn) -> bool:
        """Whether `vmap` may run it on any lane. On a CPU, jaxlib could deadlock on a large batch of matrices."""
        limits_lapack = self.backend.lapack_tile_work < self.backend.tile_work
        for inner in equations(FlatTrace.of([eqn])):
            name = inner.primitive.name
            if is_risky(inner) or name in ("custom_vmap_call", "empty") or (limits_lapack and name in LAPACK):
                return False
        return True

    def _owned(self, eqns: Sequence[JaxprEqn], own: set[Var]) -> set[Var]:
        """With all else that has a row for each lane."""
        for eqn in eqns:
            if not (own.isdisjoint(variables(eqn.invars)) and self._is_plain(eqn)):
                own.update(eqn.outvars)
        return own

    def _plain(self, eqns: list[JaxprEqn], values: dict[Var, _Value], needed: set[Var]) -> dict[Var, _Value]:
        inputs = [var for var in dict.fromkeys(v for eqn in eqns for v in variables(eqn.invars)) if var in values]
        outputs = [var for eqn in eqns for var in eqn.outvars if var in needed]
        own = self._owned(eqns, {var for var in inputs if values[var].is_own})

        def run(live: jax.Array, args: list[jax.Array]) -> list[jax.Array]:
            known = dict(zip(inputs, args))
            for eqn in eqns:
                args = [atom.val if isinstance(atom, Literal) else known[atom] for atom in eqn.invars]
                is_held_back = any(var in self.held_back for var in eqn.outvars)
                if is_held_back:
                    known |= zip(eqn.outvars, _held_back(eqn, args, live))
                elif self.weights and (result := self.weights.apply(eqn, args, len(self.live))) is not None:
                    known[eqn.outvars[0]] = result
                else:
                    known |= zip(eqn.outvars, applied(eqn, args))
            return [known[var] for var in outputs]

        in_axes, out_axes = ([0 if var in own else None for var in some] for some in (inputs, outputs))
        results = jax.vmap(run, (0, in_axes), out_axes)(self.live, [values[var].array for var in inputs])
        return {var: _Value(result, var in own) for var, result in zip(outputs, results)}

    def _special(self, eqn: JaxprEqn, args: list[_Value], used: list[bool]) -> list[_Value]:
        name = eqn.primitive.name
        if is_call(eqn):
            return self.call(body_of(eqn.params), args, used)
        if name == "custom_linear_solve":
            return self.call(*solver_of(eqn, args), used)
        if name in _OF_ONE_LANE:  # The function's own `vmap`s are in the operand's shape by now.
            return [_Value(jax.vmap(_OF_ONE_LANE[name])(self.own(args[0])))]
        if name == "empty":
            return self._empty(eqn.outvars[0])
        if name == "while":
            return _Loop(self, eqn, args, used).run()
        if name == "scan":
            return self._scan(eqn, args)
        if name == "cond" and eqn.params.get("branches_platforms") is None:
            return self._cond(eqn, args)
        return self._lane_by_lane(eqn, args)

    def _empty(self, var: Var) -> list[_Value]:
        """In a branch, or the compiler would make it before the loop over tiles, and copy it for each."""
        blank = functools.partial(unwritten, [((len(self.live), *shape_of(var)), dtype_of(var))], self.backend)
        if self.backend.straight or is_key(dtype_of(var)):
            return [_Value(_zeros(var), False)]
        return list(map(_Value, lax.cond(self.live.any(), blank, lambda: [self.own(_Value(_zeros(var), False))])))

    def entering(self, consts: Sequence[_Value]) -> "_Lanes":
        """For the steps of a loop that has these constants."""
        if self.weights or not self.backend.cpu_rewrites:
            return self
        return dataclasses.replace(self, weights=Weights([x.array for x in consts if not x.is_own]))

    def own_carries(self, body: ClosedJaxpr, args: Sequence[_Value], first: int, count: int) -> list[bool]:
        """Which of a loop's carries, from its `first` argument on, come to differ between lanes."""
        jaxpr, _ = compat.open_jaxpr(body)
        carried = jaxpr.invars[first : first + count]
        own = {var for var, arg in zip(jaxpr.invars, args) if arg.is_own}
        while True:
            own = self._owned(jaxpr.eqns, own)
            more = {var for var, end in zip(carried, jaxpr.outvars) if isinstance(end, Var) and end in own} - own
            if not more:
                return [var in own for var in carried]
            own |= more

    def arrays(self, values: Sequence[_Value], flags: Sequence[bool]) -> list[jax.Array]:
        return [self.own(value) if is_own else value.array for value, is_own in zip(values, flags)]

    def _scan(self, eqn: JaxprEqn, args: list[_Value]) -> list[_Value]:
        shared, carried = compat.scan_arity(eqn.params)
        body = eqn.params["jaxpr"]
        flags = self.own_carries(body, args, shared, carried)
        stacks = args[shared + carried :]
        lanes = self.entering(args[:shared])

        def step(carry: list[jax.Array], parts: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            own = [*map(_Value, carry, flags), *(_Value(part, x.is_own) for part, x in zip(parts, stacks))]
            results = lanes.call(body, [*args[:shared], *own])
            return self.arrays(results, flags), list(map(self.own, results[carried:]))

        by_step = [jnp.moveaxis(x.array, 1, 0) if x.is_own else x.array for x in stacks]
        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        carry, ys = lax.scan(step, self.arrays(args[shared:], flags), by_step, **options)
        return [*map(_Value, carry, flags), *(_Value(jnp.moveaxis(y, 0, 1)) for y in ys)]

    def _cond(self, eqn: JaxprEqn, args: list[_Value]) -> list[_Value]:
        """A branch runs only if a live lane takes it."""
        branches = eqn.params["branches"]
        chosen = jnp.clip(self.own(args[0]), 0, len(branches) - 1)
        results = [self.own(_Value(_zeros(var), False)) for var in eqn.outvars]
        for number, branch in enumerate(branches):
            lanes = dataclasses.replace(self, live=self.live & (chosen == number))

            def run(
                lanes: _Lanes = lanes, branch: ClosedJaxpr = branch, others: list[jax.Array] = results
            ) -> list[jax.Array]:
                return [
                    _where(lanes.live, lanes.own(x), other) for x, other in zip(lanes.call(branch, args[1:]), others)
                ]

            is_trivial = not compat.open_jaxpr(branch)[0].eqns
            results = run() if is_trivial else lax.cond(_in_any_vmap(lanes.live).any(), run, lambda same=results: same)
        return list(map(_Value, results))

    def _lane_by_lane(self, eqn: JaxprEqn, args: list[_Value]) -> list[_Value]:
        live = _in_any_vmap(self.live)
        order = _live_first(live)

        def run(number: jax.Array, stacks: list[jax.Array]) -> list[jax.Array]:
            lane = order[number]
            results = applied(eqn, [x.array[lane] if x.is_own else x.array for x in args])
            return [lax.dynamic_update_index_in_dim(stack, x, lane, 0) for stack, x in zip(stacks, results)]

        blank = [self.own(_Value(_zeros(var), False)) for var in eqn.outvars]
        return list(map(_Value, lax.fori_loop(np.int32(0), live.sum(dtype=np.int32), run, blank)))


class _State(NamedTuple):
    going: jax.Array
    carry: list[jax.Array]
    lasts: dict[int, jax.Array]  # Of carries that all lanes share and that are read later, each lane's last value.
    logs: dict[int, jax.Array]  # Carries that are only written to. They keep a row for each lane of the whole tile.


class _Loop:
    """A `while` that goes on for as long as any lane's does."""

    def __init__(self, lanes: _Lanes, eqn: JaxprEqn, args: list[_Value], used: list[bool]) -> None:
        self._test = eqn.params["cond_jaxpr"]
        self._middle = eqn.params["cond_nconsts"]
        end = self._middle + eqn.params["body_nconsts"]
        self._lanes = lanes.entering(args[self._middle : end])
        self._consts = args[:end]
        self._firsts = args[end:]
        closed = eqn.params["body_jaxpr"]
        body, consts = compat.open_jaxpr(closed)
        carried = body.invars[end - self._middle :]
        own = lanes.own_carries(closed, args[self._middle :], end - self._middle, len(used))
        updates = {i: _updates(body, carried[i], body.outvars[i]) for i, is_used in enumerate(used) if is_used}
        test, _ = compat.open_jaxpr(self._test)
        reads = _reads(body) + _reads(test)
        self._logs = {
            i: writes[0]
            for i, writes in updates.items()
            if [write.primitive.name for write in writes] == ["dynamic_update_slice"]
            and (reads[carried[i]], reads[writes[0].outvars[0]], reads[test.invars[self._middle + i]]) == (1, 1, 0)
        }
        self._flags = [is_own and i not in self._logs for i, is_own in enumerate(own)]
        self._lasts = [i for i in updates if not (own[i] or i in self._logs)]
        self._selected = [i for i, writes in updates.items() if self._flags[i] and not writes]
        self._held_back = {write.outvars[0] for i, writes in updates.items() if self._flags[i] for write in writes}
        self._used = [i for i in updates if i not in self._logs]
        ends = [carried[i] if i in self._logs else var for i, var in enumerate(body.outvars)]
        entries = [x for write in self._logs.values() for x in write.invars[1:]]
        self._body = compat.ClosedJaxpr(body.replace(outvars=[*ends, *entries]), consts)

    def run(self) -> list[_Value]:
        """Where the tile is narrowed, the lanes that still go on are moved to a smaller loop."""
        lanes = self._lanes
        consts = self._consts
        (going,) = lanes.call(self._test, [*consts[: self._middle], *self._firsts])
        lasts, logs = ({i: lanes.own(self._firsts[i]) for i in some} for some in (self._lasts, self._logs))
        firsts = [_Value(jnp.zeros(()), False) if i in logs else first for i, first in enumerate(self._firsts)]
        state = _State(lanes.live & lanes.own(going), lanes.arrays(firsts, self._flags), lasts, logs)
        places = lax.iota(np.int32, len(lanes.live))
        results: dict[int, jax.Array] = {}
        for width, narrower in itertools.pairwise([*self._widths(), 0]):
            if width < len(places):
                kept = _live_first(state.going)[:width]
                consts = [value.of_lanes(kept) for value in consts]
                carry = [value.of_lanes(kept).array for value in map(_Value, state.carry, self._flags)]
                lasts = {i: _rows(last, kept) for i, last in state.lasts.items()}
                state = _State(_rows(state.going, kept), carry, lasts, state.logs)
                places = _rows(places, kept)
            step = functools.partial(self._step, consts, places)
            state = lax.while_loop(functools.partial(_has_more, narrower), step, state)
            for position in self._used:
                last = state.lasts.get(position, state.carry[position])
                results[position] = results[position].at[places].set(last) if position in results else last
        results |= state.logs
        return [_Value(results[i]) if i in results else first for i, first in enumerate(self._firsts)]

    def _widths(self) -> list[int]:
        width = len(self._lanes.live)
        if not self._lanes.narrows or width < _FEWEST_NARROWED:
            return [width]
        weights = self._lanes.weights.elements if self._lanes.weights else 0
        if weights >= _HUGE_WEIGHTS:
            shares = (3 / 4, *_WIDTHS)
        elif weights or len(list(equations(self._body))) <= _LONG_BODY:
            shares = _WIDTHS
        else:
            shares = (1 / 4,)
        return [*dict.fromkeys([width, *(min(width, round_lanes(width * share)) for share in shares)])]

    def _step(self, consts: list[_Value], places: jax.Array, state: _State) -> _State:
        lanes = dataclasses.replace(self._lanes, live=state.going, narrows=False, held_back=self._held_back)
        new = lanes.call(self._body, [*consts[self._middle :], *map(_Value, state.carry, self._flags)])
        carry = lanes.arrays(new, self._flags)
        for position in self._selected:
            carry[position] = _where(state.going, carry[position], state.carry[position])
        lasts = {i: _where(state.going, lanes.own(new[i]), last) for i, last in state.lasts.items()}
        entries = map(lanes.own, new[len(carry) :])
        rows = jnp.where(state.going, places, -1)
        logs = {i: _logged(state.logs[i], rows, *itertools.islice(entries, state.logs[i].ndim)) for i in self._logs}
        (going,) = lanes.call(self._test, [*consts[: self._middle], *map(_Value, carry, self._flags)])
        return _State(state.going & lanes.own(going), carry, lasts, logs)


def _logged(log: jax.Array, rows: jax.Array, entries: jax.Array, *starts: jax.Array) -> jax.Array:
    """With each lane's entry in its row, as `dynamic_update_slice` would put it there. A row of -1 is dropped."""
    room = np.subtract(log.shape[1:], entries.shape[1:]).tolist()
    index = jnp.stack([rows, *(jnp.clip(as_int32(start), 0, most) for start, most in zip(starts, room))], axis=1)
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, log.ndim)), (0,), tuple(range(log.ndim)))
    return lax.scatter(log, index, entries, numbers, mode="drop")


def _reads(jaxpr: Jaxpr) -> collections.Counter[Var]:
    return collections.Counter(variables([*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars)]))


def _has_more(count: int, state: _State) -> jax.Array:
    return state.going.sum(dtype=np.int32) > count


def _updates(body: Jaxpr, carried: Var, end: Atom) -> list[JaxprEqn]:
    """If a step only writes into the carry, its writes."""
    makers = {eqn.outvars[0]: eqn for eqn in body.eqns if _is_update(eqn)}
    found = []
    while isinstance(end, Var) and end in makers:
        found.append(makers[end])
        end = makers[end].invars[0]
    return found if end is carried else []


def _is_update(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name.startswith("scatter"):
        is_signed = jnp.issubdtype(dtype_of(eqn.invars[1]), np.signedinteger)
        return (
            eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP and is_signed and 0 not in shape_of(eqn.invars[1])
        )
    return eqn.primitive.name == "dynamic_update_slice"


def _held_back(eqn: JaxprEqn, args: list[jax.Array], live: jax.Array) -> list[jax.Array]:
    """An update that changes nothing unless the lane is live."""
    x, second, *rest = args
    if eqn.primitive.name == "dynamic_update_slice":
        before = lax.dynamic_slice(x, rest, np.shape(second), allow_negative_indices=False)
        return applied(eqn, [x, lax.select(live, second, before), *rest])
    return applied(eqn, [x, jnp.where(live, second, -1), *rest], unique_indices=False, indices_are_sorted=False)


def _zeros(var: Atom) -> jax.Array:
    return jnp.zeros(shape_of(var), dtype_of(var))


def _rows(x: jax.Array, lanes: jax.Array) -> jax.Array:
    return x.at[lanes].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _where(live: jax.Array, x: jax.Array, other: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(live, x.shape, [0]), x, other)


def _live_first(live: jax.Array) -> jax.Array:
    return jnp.argsort(~live, stable=True).astype(np.int32)


@jax.custom_batching.custom_vmap
def _in_any_vmap(live: jax.Array) -> jax.Array:
    """Under a `vmap` of the whole mapping, a branch on a batched value would always run, and a callback with it."""
    return live


@_in_any_vmap.def_vmap
def _in_any_of_batch(size: int, batched: Sequence[bool], live: jax.Array) -> tuple[jax.Array, bool]:
    return _in_any_vmap(live.any(axis=0) if batched[0] else live), False
