"""`distribute`."""

import math
import numbers
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr
from jax.sharding import Mesh

from raggedshard._core.cache import Cache
from raggedshard._core.errors import RaggedError
from raggedshard._core.mesh import DataMesh, axes_of, choose_data_mesh, choose_mesh, entered
from raggedshard._distribute.lift import lift
from raggedshard._distribute.program import Piece, Results, Team, ThunkProgram, execute, run
from raggedshard._distribute.thunks import Thunk, collective_in, trace_thunk
from raggedshard._hosts.replicas import on_mesh
from raggedshard._jax import compat, xla_bugs
from raggedshard._jax.types import Array
from raggedshard._plan.balance import owners_of
from raggedshard._trace.fingerprint import fingerprint
from raggedshard._trace.trace import is_tracing_item
from raggedshard._trace.work import counted_cost

_owners: Cache[tuple[int, ...]] = Cache(32)
_programs: Cache[Callable[..., Results]] = Cache(32)
compat.clear_with_jax(_programs)


def distribute(
    thunks: Iterable[Callable[[], object]],
    *,
    cost: Sequence[float] | np.ndarray | None = None,
    mesh: Mesh | None = None,
    axis_name: Hashable | tuple[Hashable, ...] | None = None,
) -> list[Any]:
    """Run different functions on different devices, each once, and give every device all the results.

    `rs.distribute(thunks)` equals `[thunk() for thunk in thunks]`.

    >>> a, b = 2 * jnp.eye(2), jnp.arange(5)
    >>> inverse, summary = rs.distribute([lambda: jnp.linalg.inv(a), lambda: {"total": b.sum(), "of": "b"}])
    >>> float(inverse[0, 0]), int(summary["total"]), summary["of"]
    (0.5, 10, 'b')

    Every call traces the thunks, and compiles only if they are a new program: new arrays of the same shapes are not.

    Args:
        thunks: Functions of no arguments that `jit` can trace. Each returns any pytree; leaves that are not
            arrays come back untouched. With several processes, all pass the same ones.
        cost: The work of each thunk, in any unit. Counted from its trace by default.
        mesh: All of its devices take part. By default the mesh of `jax.set_mesh`, or else all devices.
        axis_name: Inside your own `shard_map` or `pmap`, the mapped axis, or axes, to spread the thunks over.
    """
    thunks = _checked_thunks(thunks)
    costs = None if cost is None else _checked_costs(cost, len(thunks))
    team = _team(mesh, axis_name)
    if not thunks:
        return []
    traced = [trace_thunk(thunk, _name(index)) for index, thunk in enumerate(thunks)]
    with entered(team.data_mesh and team.data_mesh.mesh):
        launch = _under_trace if team.data_mesh is None or compat.tracing() else _eagerly
        results = launch(team, traced, costs)
    return [thunk.result(arrays) for thunk, arrays in zip(traced, results)]


def _name(index: int) -> str:
    return f"thunk {index}"


def _checked_thunks(thunks: object) -> list[Callable[[], object]]:
    if not isinstance(thunks, Iterable) or isinstance(thunks, (dict, str, set)):
        raise RaggedError(f"distribute takes a list of functions of no arguments; got a {type(thunks).__name__}.")
    thunks = list(thunks)
    for index, thunk in enumerate(thunks):
        if not callable(thunk):
            raise RaggedError(
                f"Thunk {index} is a {type(thunk).__name__}, not a function. Pass the call, not its result: "
                "functools.partial(fn, x), or lambda x=x: fn(x)."
            )
    return thunks


def _checked_costs(cost: object, count: int) -> tuple[float, ...]:
    if any(isinstance(leaf, compat.Tracer) for leaf in jax.tree.leaves(cost)):
        raise RaggedError("cost is traced, but the devices are chosen before anything runs. Pass Python numbers.")
    if not isinstance(cost, Iterable) or isinstance(cost, (dict, str, set)) or getattr(cost, "ndim", 1) != 1:
        raise RaggedError(f"cost must be a list with a number per thunk; got {cost!r}.")
    values = [value.item() if getattr(value, "shape", None) == () else value for value in cost]
    if len(values) != count:
        raise RaggedError(
            f"cost has length {len(values)}, but there are {count} thunks. Give a number per thunk, or leave cost out."
        )
    for index, value in enumerate(values):
        if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise RaggedError(f"The cost of thunk {index} is {value!r}. Give a finite number that is not negative.")
    return tuple(map(float, values))


def _team(mesh: Mesh | None, axis_name: Hashable) -> Team:
    if is_tracing_item():
        raise RaggedError("distribute cannot run inside a mapping, which has all the devices. Call the thunks there.")
    mapped = tuple(jax.sharding.get_abstract_mesh().manual_axes)
    if axis_name is None:
        if mapped:
            raise RaggedError(
                f"Inside shard_map or pmap, distribute needs axis_name. The mapped axes are {mapped}; name one or more."
            )
        mesh = choose_mesh(mesh)
        return Team(mesh.axis_names, mesh.axis_sizes, choose_data_mesh(mesh, mesh.axis_names))
    if mesh is not None:
        raise RaggedError("Pass axis_name inside your own shard_map or pmap, and mesh outside, but not both.")
    axes = axes_of(axis_name)
    try:
        sizes = tuple(int(lax.axis_size(axis)) for axis in axes)
    except NameError:
        sizes = ()
    if not sizes or len(set(axes)) < len(axes):
        fix = f"Name one or more of {mapped}, each once" if mapped else "Outside shard_map and pmap, leave it out"
        raise RaggedError(f"axis_name is {axis_name!r}, which does not name the axes that are mapped here. {fix}.")
    return Team(axes, sizes, None)


def _deal(team: Team, jaxprs: Sequence[Jaxpr], costs: Sequence[float] | None) -> tuple[int, ...]:
    """The device of each thunk, which must be able to run there alone."""
    for index, jaxpr in enumerate(jaxprs):
        primitive = collective_in(jaxpr, None if team.data_mesh else team.axes)
        if primitive:
            raise RaggedError(
                f"Thunk {index} needs several devices, for '{primitive}', but each thunk runs on one. "
                "Compute that part before distribute, and close over its result."
            )
    return owners_of(costs or [counted_cost(jaxpr) for jaxpr in jaxprs], team.devices)


def _under_trace(team: Team, thunks: Sequence[Thunk], costs: Sequence[float] | None) -> Results:
    owners = _deal(team, [thunk.jaxpr for thunk in thunks], costs)
    program, pool = ThunkProgram.of(team, thunks, owners, [_name(index) for index in range(len(thunks))])
    if compat.in_forward_mode(pool):
        raise RaggedError(
            "Forward-mode derivatives (jax.jvp, jax.jacfwd) cannot pass through distribute. Use jax.grad, "
            "jax.vjp or jax.jacrev around it, or take the forward derivative inside each thunk."
        )
    return run(program, pool)


def _eagerly(team: Team, thunks: Sequence[Thunk], costs: Sequence[float] | None) -> Results:
    """Every value is an argument of the program, so thunks that differ only in values share it."""
    assert team.data_mesh is not None
    jaxprs, operands = zip(*(lift(thunk.jaxpr, thunk.operands) for thunk in thunks))
    arrays: list[Array] = []
    scalars: dict[str, list[Array]] = {}  # They travel together, since a transfer takes as long as a small thunk.
    sources = []
    for jaxpr, values in zip(jaxprs, operands):
        for var, value in zip(jaxpr.invars, values):
            name = None if isinstance(value, jax.Array) or var.aval.shape else var.aval.dtype.name
            column = arrays if name is None else scalars.setdefault(name, [])
            sources.append((name, len(column)))
            column.append(value if isinstance(value, jax.Array) else np.asarray(value, var.aval.dtype))
    key = (team, tuple(map(fingerprint, jaxprs)), tuple(sources), compat.trace_settings())
    owners = _owners.get((key, costs), lambda: _deal(team, jaxprs, costs))
    program = _programs.get((key, owners), lambda: _program(team, jaxprs, owners, sources))
    placed = _replicated([*arrays, *map(np.stack, scalars.values())], team.data_mesh)
    return program(placed[: len(arrays)], dict(zip(scalars, placed[len(arrays) :])))


def _program(
    team: Team, jaxprs: Sequence[Jaxpr], owners: Sequence[int], sources: Sequence[tuple[str | None, int]]
) -> Callable[..., Results]:
    assert team.data_mesh is not None
    positions = iter(range(len(sources)))
    reads = [tuple(next(positions) for _ in jaxpr.invars) for jaxpr in jaxprs]
    program = ThunkProgram(team, tuple(map(Piece, jaxprs, reads, owners, map(_name, range(len(jaxprs))))))

    def distributed(arrays: list[jax.Array], scalars: dict[str, jax.Array]) -> Results:
        return execute(program, [arrays[i] if name is None else scalars[name][i] for name, i in sources])

    return xla_bugs.never_queued(jax.jit(distributed, out_shardings=team.data_mesh.replicated))


def _replicated(arrays: Sequence[Array], data_mesh: DataMesh) -> list[Array]:
    """The arrays on all the devices. One that several thunks close over is sent once."""
    keys = [id(x) if isinstance(x, jax.Array) else (x.ctypes.data, x.shape, x.strides, x.dtype) for x in arrays]
    distinct = dict(zip(keys, arrays))
    placed = dict(zip(distinct, on_mesh([*distinct.values()], data_mesh)))
    return [placed[key] for key in keys]
