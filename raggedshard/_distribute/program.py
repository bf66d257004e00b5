"""The device program of `distribute`: each device takes its own branch, and one sum shares the results.

The sum is over bit patterns, with zeros from every device but the owner. It comes after the branches,
so no device waits for another before its own work is done.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.sharding import PartitionSpec

from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import is_inexact
from raggedshard._core.mesh import DataMesh
from raggedshard._distribute.bits import as_weak_as, bits_type, from_bits, to_bits
from raggedshard._distribute.thunks import Thunk, collective_in, trace_thunk
from raggedshard._jax import compat
from raggedshard._lower.padded.interpret import evaluate
from raggedshard._lower.padded.model_axes import safe_to_split


class Team(NamedTuple):
    """The devices that share the work. Without a `data_mesh`, they are axes that the caller has mapped."""

    axes: tuple[Any, ...]
    sizes: tuple[int, ...]
    data_mesh: DataMesh | None

    @property
    def devices(self) -> int:
        return math.prod(self.sizes)


class Piece(NamedTuple):
    jaxpr: Any
    reads: tuple[int, ...]  # Positions in the pool of operands.
    owner: int
    name: str


@dataclasses.dataclass(frozen=True, eq=False)
class ThunkProgram:
    team: Team
    pieces: tuple[Piece, ...]

    @classmethod
    def of(
        cls, team: Team, thunks: Sequence[Thunk], owners: Sequence[int], names: Sequence[str]
    ) -> tuple["ThunkProgram", list[Any]]:
        """The program and its pool, which holds once an operand that several thunks close over."""
        pool = {id(operand): operand for thunk in thunks for operand in thunk.operands}
        position = {key: i for i, key in enumerate(pool)}
        reads = [tuple(position[id(operand)] for operand in thunk.operands) for thunk in thunks]
        return cls(team, tuple(map(Piece, (thunk.jaxpr for thunk in thunks), reads, owners, names))), [*pool.values()]


def _varying(aval: Any) -> frozenset[Any]:
    """The mapped axes over which a value is known to vary. Always empty unless `check_vma` is on."""
    return aval.manual_axis_type.varying


def _vary(x: Any, axes: frozenset[Any]) -> Any:
    missing = axes - _varying(jax.typeof(x))
    return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x


def _evaluate(piece: Piece, pool: Sequence[Any]) -> list[Any]:
    return evaluate(piece.jaxpr, [pool[position] for position in piece.reads])


@safe_to_split
def _on_device(program: ThunkProgram, branch: Any, pool: Sequence[Any]) -> list[list[Any]]:
    team, pieces = program.team, program.pieces
    if team.devices == 1 and team.data_mesh is not None:
        return [list(map(jnp.asarray, _evaluate(piece, pool))) for piece in pieces]
    # One buffer per width, and per set of other axes that the results vary over. A device's part is contiguous.
    lengths: dict[tuple[str, frozenset[Any]], int] = {}
    places: list[list[tuple[Any, int, int]]] = [[] for _ in pieces]
    owned: dict[int, list[int]] = {}
    for index in sorted(range(len(pieces)), key=lambda index: pieces[index].owner):
        owned.setdefault(pieces[index].owner, []).append(index)
        for var in pieces[index].jaxpr.outvars:
            dtype, size = bits_type(var.aval)
            buffer = dtype, _varying(var.aval) - set(team.axes)
            start = lengths.get(buffer, 0)
            lengths[buffer] = start + size
            places[index].append((buffer, start, start + size))
    ours = _varying(jax.typeof(branch))

    def work(indices: Sequence[int]) -> list[Any]:
        parts: dict[Any, list[tuple[int, int, Any]]] = {buffer: [] for buffer in lengths}
        for index in indices:
            for (buffer, start, stop), result in zip(places[index], _evaluate(pieces[index], pool)):
                parts[buffer].append((start, stop, to_bits(result)))
        buffers = []
        for (dtype, others), held in parts.items():
            start, stop = (held[0][0], held[-1][1]) if held else (0, 0)
            before, after = jnp.zeros(start, dtype), jnp.zeros(lengths[dtype, others] - stop, dtype)
            buffers.append(_vary(jnp.concatenate([before, *(bits for *_, bits in held), after]), ours | others))
        return buffers

    branches = [functools.partial(work, indices) for indices in (*owned.values(), ())]
    shared = dict(zip(lengths, lax.psum(lax.switch(branch, branches), team.axes)))
    return [
        [from_bits(shared[buffer][start:stop], var.aval) for (buffer, start, stop), var in zip(at, piece.jaxpr.outvars)]
        for piece, at in zip(pieces, places)
    ]


def execute(program: ThunkProgram, pool: list[Any]) -> list[list[Any]]:
    """The arrays of each piece's result, on every device. To be called under `jit`."""
    team = program.team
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
        [as_weak_as(result, var.aval) for result, var in zip(arrays, piece.jaxpr.outvars)]
        for piece, arrays in zip(program.pieces, results)
    ]


def _launch(program: ThunkProgram, pool: list[Any]) -> list[list[Any]]:
    return jax.jit(functools.partial(execute, program))(pool)


def _forward(program: ThunkProgram, pool: list[Any]) -> tuple[Any, Any]:
    values = custom_vjp_primal_tree_values(pool)
    moving = {position: None for position, x in enumerate(pool) if x.perturbed and is_inexact(x.value.dtype)}
    return run(program, values), (values, moving)


def _backward(program: ThunkProgram, saved: Any, cotangents: list[list[Any]]) -> tuple[list[Any]]:
    """Another program, in which each device runs its own pieces again and pulls their cotangents back."""
    team, (pool, moving) = program.team, saved
    unchecked = team.data_mesh is None and not _varying(jax.typeof(lax.axis_index(team.axes)))
    owned: dict[int, list[tuple[Piece, dict[int, Any]]]] = {}
    for piece, row in zip(program.pieces, cotangents):
        given = {i: x for i, x in enumerate(row) if not isinstance(x, SymbolicZero) and is_inexact(x.dtype)}
        if given and moving.keys() & piece.reads:
            # Unchecked, every device's copy of a result counts as a result of its own, as with `psum`.
            owned.setdefault(piece.owner, []).append((piece, lax.psum(given, team.axes) if unchecked else given))
    names = [", ".join(piece.name for piece, _ in share) for share in owned.values()]
    thunks = [
        trace_thunk(functools.partial(_pull_back, share, pool, moving), f"the derivative of {name}")
        for share, name in zip(owned.values(), names)
    ]
    for thunk, name in zip(thunks, names):
        if team.data_mesh is None and collective_in(thunk.jaxpr, team.axes):
            raise RaggedError(
                f"The derivative of {name} needs a sum over {team.axes} that one device cannot take alone, since a "
                "value that is the same on all devices meets one that varies. Before the thunks close over the "
                f'first, apply jax.lax.pcast(x, {team.axes}, to="varying") to it; or pass check_vma=False to shard_map.'
            )
    totals: dict[int, Any] = {}
    for owner, thunk, arrays in zip(
        owned, thunks, run(*ThunkProgram.of(team, thunks, [*owned], names)) if thunks else ()
    ):
        for position, gradient in thunk.result(arrays).items():
            varying = _varying(jax.typeof(pool[position]))
            for axis, coordinate in zip(team.axes, np.unravel_index(owner, team.sizes)):
                if unchecked or axis in varying:  # Only the owner's copy of the operand was read.
                    gradient = jnp.where(lax.axis_index(axis) == int(coordinate), gradient, 0)
            totals[position] = totals[position] + gradient if position in totals else gradient
    return ([_typed_like(totals[i], primal) if i in totals else None for i, primal in enumerate(pool)],)


def _pull_back(share: Sequence[tuple[Piece, dict[int, Any]]], pool: list[Any], moving: Any) -> dict[int, Any]:
    def forward(primals: dict[int, Any]) -> list[dict[int, Any]]:
        results = []
        for piece, given in share:
            operands = [primals.get(position, pool[position]) for position in piece.reads]
            arrays = compat.eval_jaxpr(piece.jaxpr, (), operands)
            results.append({index: arrays[index] for index in given})
        return results

    results, pull = jax.vjp(forward, {i: pool[i] for piece, _ in share for i in piece.reads if i in moving})
    return pull(jax.tree.map(_typed_like, [given for _, given in share], results))[0]


def _typed_like(x: Any, primal: Any) -> Any:
    """A sharding on Explicit axes is part of an array's type, as are the mapped axes that it varies over."""
    aval = jax.typeof(primal)
    if any(aval.sharding.spec) or any(jax.typeof(x).sharding.spec):
        x = jax.sharding.reshard(x, aval.sharding)
    return _vary(x, _varying(aval))


run = compat.plain_vjp(_launch, nondiff_argnums=(0,))
run.defvjp(_forward, _backward, symbolic_zeros=True)
