"""The device program of `distribute`: each device takes its own branch, and one sum shares the results.

The sum is over bit patterns, with zeros from every device but the owner. It comes after the branches,
so no device waits for another before its own work is done.
"""

import dataclasses
import functools
import math
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import Jaxpr
from jax.sharding import PartitionSpec

from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import is_inexact
from raggedshard._core.mesh import DataMesh
from raggedshard._distribute.bits import as_weak_as, bits_type, from_bits, to_bits
from raggedshard._distribute.thunks import Thunk, collective_in, trace_thunk
from raggedshard._jax import compat
from raggedshard._lower.callbacks import has_callback, refuse_second_answers, watched
from raggedshard._lower.failures import Failure, no_failure, raise_together
from raggedshard._lower.padded import foreign
from raggedshard._lower.padded.interpret import evaluate
from raggedshard._lower.padded.model_axes import safe_to_split

Results: TypeAlias = list[list[jax.Array]]  # The arrays of each piece's result.
_Buffer: TypeAlias = tuple[str, frozenset[Hashable]]  # Its dtype, and the other mapped axes that it varies over.
_Some: TypeAlias = dict[int, jax.Array]  # By position, among the pool or among the results of a piece.
_Saved: TypeAlias = tuple[list[jax.Array], dict[int, None]]  # The pool, and the positions that need gradients.


class Team(NamedTuple):
    """The devices that share the work. Without a `data_mesh`, they are axes that the caller has mapped."""

    axes: tuple[Hashable, ...]
    sizes: tuple[int, ...]
    data_mesh: DataMesh | None

    @property
    def devices(self) -> int:
        return math.prod(self.sizes)


class Piece(NamedTuple):
    jaxpr: Jaxpr
    reads: tuple[int, ...]  # Positions in the pool of operands.
    owner: int
    name: str

    @property
    def result_types(self) -> list[ShapedArray]:
        return list(map(compat.aval_of, self.jaxpr.outvars))


@dataclasses.dataclass(frozen=True, eq=False)
class ThunkProgram:
    team: Team
    pieces: tuple[Piece, ...]

    @classmethod
    def of(
        cls, team: Team, thunks: Sequence[Thunk], owners: Sequence[int], names: Sequence[str]
    ) -> tuple["ThunkProgram", list[jax.Array]]:
        """The program and its pool, which holds once an operand that several thunks close over."""
        pool = {id(operand): operand for thunk in thunks for operand in thunk.operands}
        position = {key: i for i, key in enumerate(pool)}
        reads = [tuple(position[id(operand)] for operand in thunk.operands) for thunk in thunks]
        return cls(team, tuple(map(Piece, (thunk.jaxpr for thunk in thunks), reads, owners, names))), [*pool.values()]


def _varying(aval: ShapedArray) -> frozenset[Hashable]:
    """The mapped axes over which a value is known to vary. Always empty unless `check_vma` is on."""
    return aval.manual_axis_type.varying


def _vary(x: jax.Array, axes: frozenset[Hashable]) -> jax.Array:
    missing = axes - _varying(jax.typeof(x))
    return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x


def _evaluate(piece: Piece, pool: Sequence[jax.Array]) -> list[jax.Array]:
    return evaluate(piece.jaxpr, [pool[position] for position in piece.reads])


@safe_to_split
def _on_device(program: ThunkProgram, branch: jax.Array, pool: Sequence[jax.Array]) -> Results:
    team = program.team
    pieces = program.pieces
    if team.devices == 1 and team.data_mesh is not None:
        return [list(map(jnp.asarray, _evaluate(piece, pool))) for piece in pieces]
    # One buffer per width, and per set of other axes that the results vary over. A device's part is contiguous.
    lengths: dict[_Buffer, int] = {}
    places: list[list[tuple[_Buffer, int, int]]] = [[] for _ in pieces]
    owned: dict[int, list[int]] = {}
    for index in sorted(range(len(pieces)), key=lambda index: pieces[index].owner):
        owned.setdefault(pieces[index].owner, []).append(index)
        for aval in pieces[index].result_types:
            dtype, size = bits_type(aval)
            buffer = dtype, _varying(aval) - set(team.axes)
            start = lengths.get(buffer, 0)
            lengths[buffer] = start + size
            places[index].append((buffer, start, start + size))
    ours = _varying(jax.typeof(branch))
    # With `check_vma`, a loop could not carry a failure without knowing where it varies.
    fallible = {index for index, piece in enumerate(pieces) if not ours and has_callback(piece.jaxpr)}

    def work(indices: Sequence[int]) -> tuple[list[jax.Array], Failure | None]:
        failure = jnp.asarray(no_failure()) if fallible else None
        parts: dict[_Buffer, list[tuple[int, int, jax.Array]]] = {buffer: [] for buffer in lengths}
        for index in indices:
            thunk = functools.partial(_evaluate, pieces[index], pool)
            results, failure = watched(thunk, jnp.int32(index), failure) if index in fallible else (thunk(), failure)
            for (buffer, start, stop), result in zip(places[index], results):
                parts[buffer].append((start, stop, to_bits(result)))
        buffers = []
        for (dtype, others), held in parts.items():
            start, stop = (held[0][0], held[-1][1]) if held else (0, 0)
            before, after = jnp.zeros(start, dtype), jnp.zeros(lengths[dtype, others] - stop, dtype)
            buffers.append(_vary(jnp.concatenate([before, *(bits for *_, bits in held), after]), ours | others))
        return buffers, failure

    branches = [functools.partial(work, indices) for indices in (*owned.values(), ())]
    buffers, failure = lax.switch(branch, branches)
    if failure is not None:
        names = [piece.name.capitalize() for piece in pieces]
        has_effects = any(piece.jaxpr.effects for piece in pieces)
        buffers = raise_together(failure, team.axes, buffers, names.__getitem__, has_effects=has_effects)
    shared = dict(zip(lengths, lax.psum(buffers, team.axes)))
    return [
        [from_bits(shared[buffer][start:stop], aval) for (buffer, start, stop), aval in zip(at, piece.result_types)]
        for piece, at in zip(pieces, places)
    ]


def execute(program: ThunkProgram, pool: list[jax.Array]) -> Results:
    """The arrays of each piece's result, on every device. To be called under `jit`."""
    team = program.team
    program = ThunkProgram(team, tuple(piece._replace(jaxpr=foreign.expanded(piece.jaxpr)) for piece in program.pieces))
    busy = sorted({piece.owner for piece in program.pieces})
    branches = np.full(team.devices, len(busy), np.int32)  # The last branch does nothing.
    branches[busy] = np.arange(len(busy))
    table = jnp.asarray(branches)
    if team.data_mesh is None:
        results = _on_device(program, table[lax.axis_index(team.axes)], pool)
    else:
        specs = (PartitionSpec(team.axes), PartitionSpec())
        mapped = team.data_mesh.per_device(
            lambda table, pool: _on_device(program, table[0], pool), specs, PartitionSpec()
        )
        results = mapped(table, pool)
    return [
        [as_weak_as(result, aval) for result, aval in zip(arrays, piece.result_types)]
        for piece, arrays in zip(program.pieces, results)
    ]


def _launch(program: ThunkProgram, pool: list[jax.Array]) -> Results:
    return jax.jit(functools.partial(execute, program))(pool)


def _forward(program: ThunkProgram, pool: list[CustomVJPPrimal]) -> tuple[Results, _Saved]:
    values = custom_vjp_primal_tree_values(pool)
    moving = {position: None for position, x in enumerate(pool) if x.perturbed and is_inexact(x.value.dtype)}
    return run(program, values), (values, moving)


def _backward(program: ThunkProgram, saved: _Saved, cotangents: Results) -> tuple[list[jax.Array | None]]:
    team = program.team
    pool, moving = saved
    given = [
        {i: x for i, x in enumerate(row) if not isinstance(x, SymbolicZero) and is_inexact(x.dtype)}
        if moving.keys() & piece.reads
        else {}
        for piece, row in zip(program.pieces, cotangents)
    ]
    is_unchecked = team.data_mesh is None and not _varying(jax.typeof(lax.axis_index(team.axes)))
    totals = (_unchecked_gradients if is_unchecked else _typed_gradients)(program, saved, given)
    return ([_typed_like(totals[i], primal) if i in totals else None for i, primal in enumerate(pool)],)


def _typed_gradients(program: ThunkProgram, saved: _Saved, given: Sequence[_Some]) -> _Some:
    """Where types tell what varies between devices. Of such an operand, only the owner's copy was read."""
    team = program.team
    pool, _ = saved
    totals: _Some = {}
    for owner, position, gradient in _gradients(program, saved, given):
        for axis, coordinate in zip(team.axes, np.unravel_index(owner, team.sizes)):
            if axis in _varying(jax.typeof(pool[position])):
                gradient = jnp.where(lax.axis_index(axis) == int(coordinate), gradient, 0)
        totals[position] = totals[position] + gradient if position in totals else gradient
    return totals


def _unchecked_gradients(program: ThunkProgram, saved: _Saved, given: Sequence[_Some]) -> _Some:
    """As in `pmap`, where only values tell. Each device gets the gradient for its own cotangents.

    If those differ, the team pulls back one device's after another's. An operand whose copies differ was read on the
    owner alone, which gets the sum for all devices.
    """
    team = program.team
    pool, moving = saved
    here = lax.axis_index(team.axes)

    def copy_on(device: jax.Array | int, x: jax.Array) -> jax.Array:
        return lax.psum(jnp.where(here == device, x, 0), team.axes)

    def differ(arrays: Sequence[jax.Array], axes: Sequence[Hashable]) -> jax.Array:
        found = jnp.zeros((), bool)
        for x in map(lax.stop_gradient, arrays):
            first = copy_on(0, x)
            found |= ((x != first) & ~(jnp.isnan(x) & jnp.isnan(first))).any()
        return lax.pmax(found.astype(np.int32), tuple(axes)) > 0

    read = {i for piece, some in zip(program.pieces, given) if some for i in piece.reads if i in moving}
    varies = {position: differ([pool[position]], team.axes) for position in sorted(read)}
    # A thunk may have collectives over the other axes, so all teams take as many turns.
    all_axes = dict.fromkeys((*team.axes, *jax.sharding.get_abstract_mesh().manual_axes))
    in_turns = differ(jax.tree.leaves(given), [*all_axes])

    def pull_back(totals: _Some, device: jax.Array) -> _Some:
        totals = dict(totals)
        theirs = jax.tree.map(lambda x: jnp.where(in_turns, copy_on(device, x), x), given)
        for owner, position, gradient in _gradients(program, saved, theirs):
            own = jnp.where(~in_turns | (here == device), gradient, 0)
            for_all = jnp.where(here == owner, jnp.where(in_turns, gradient, team.devices * gradient), 0)
            totals[position] += _typed_like(jnp.where(varies[position], for_all, own), pool[position])
        return totals

    def turn(totals: _Some, device: jax.Array) -> tuple[_Some, None]:
        return lax.cond(in_turns | (device == 0), pull_back, lambda totals, _: totals, totals, device), None

    zeros = {position: jnp.zeros_like(pool[position], pool[position].dtype) for position in varies}
    with compat.plain_scans():
        return lax.scan(turn, zeros, jnp.arange(team.devices, dtype=np.int32))[0]


def _gradients(program: ThunkProgram, saved: _Saved, given: Sequence[_Some]) -> Iterator[tuple[int, int, jax.Array]]:
    """Another program, in which each device runs its own pieces again and pulls their cotangents back.

    It yields an owner, a position in the pool, and that owner's part of the gradient.
    """
    team = program.team
    owned: dict[int, list[tuple[Piece, _Some]]] = {}
    for piece, some in zip(program.pieces, given):
        if some:
            refuse_second_answers(piece.jaxpr)
            owned.setdefault(piece.owner, []).append((piece, some))
    names = [", ".join(piece.name for piece, _ in share) for share in owned.values()]
    thunks = [
        trace_thunk(functools.partial(_pull_back, share, *saved), f"the derivative of {name}")
        for share, name in zip(owned.values(), names)
    ]
    for thunk, name in zip(thunks, names):
        if team.data_mesh is None and collective_in(thunk.jaxpr, team.axes):
            raise RaggedError(
                f"The derivative of {name} needs a sum over {team.axes} that one device cannot take alone, since a "
                "value that is the same on all devices meets one that varies. Before the thunks close over the "
                f'first, apply jax.lax.pcast(x, {team.axes}, to="varying") to it; or pass check_vma=False to shard_map.'
            )
    results = run(*ThunkProgram.of(team, thunks, [*owned], names)) if thunks else []
    for owner, thunk, arrays in zip(owned, thunks, results):
        for position, gradient in thunk.result(arrays).items():
            yield owner, position, gradient


def _pull_back(share: Sequence[tuple[Piece, _Some]], pool: list[jax.Array], moving: Container[int]) -> _Some:
    def forward(primals: _Some) -> list[_Some]:
        results = []
        for piece, given in share:
            operands = [primals.get(position, pool[position]) for position in piece.reads]
            arrays = compat.eval_jaxpr(piece.jaxpr, (), operands)
            results.append({index: arrays[index] for index in given})
        return results

    results, pull = jax.vjp(forward, {i: pool[i] for piece, _ in share for i in piece.reads if i in moving})
    return pull(jax.tree.map(_typed_like, [given for _, given in share], results))[0]


def _typed_like(x: jax.Array, primal: jax.Array) -> jax.Array:
    """A sharding on Explicit axes is part of an array's type, as are the mapped axes that it varies over."""
    aval = jax.typeof(primal)
    if any(aval.sharding.spec) or any(jax.typeof(x).sharding.spec):
        x = jax.sharding.reshard(x, aval.sharding)
    return _vary(x, _varying(aval))


run = compat.plain_vjp(_launch, nondiff_argnums=(0,))
run.defvjp(_forward, _backward, symbolic_zeros=True)
