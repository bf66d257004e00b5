"""`fill`."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp

from raggedshard._base import compat, errors
from raggedshard._base.cache import Cache
from raggedshard._base.errors import RaggedError
from raggedshard._base.leaves import Static, Structure, is_array, jax_dtype
from raggedshard._base.mesh import Site, anchor, entered
from raggedshard._base.options import LayoutOptions, Options
from raggedshard._mask.trace import is_tracing_item
from raggedshard._plan.demands import demand_of, for_tree, sign
from raggedshard._plan.layout import Layout, Placement
from raggedshard._plan.report import Plan
from raggedshard._plan.shapes import groups_of
from raggedshard._plan.shelves import Demand
from raggedshard._plan.signature import Group, Kind, exact
from raggedshard._plan.storage import store
from raggedshard._run.call import PerItem, Shared, check_key, on_mesh, take_apart
from raggedshard._run.derive import run
from raggedshard._run.kernel import Job, Kernel
from raggedshard._run.program import Program, Step
from raggedshard._run.routes import Router
from raggedshard._slab import host
from raggedshard._slab.batch import Batch, Frame, Host
from raggedshard._slab.pack import layout_options
from raggedshard._slab.tree import Leaves, as_tree

_ONE_ARRAY = Structure(jax.tree.structure(0), (None,))


class _Filler(NamedTuple):
    """All that depends on the shapes and on `init`, but not on the key."""

    layout: Layout
    placement: Placement
    plan: Plan
    consts: list[Any]
    launch: Callable[..., Any]


_fillers: Cache[_Filler] = Cache(16)


def fill(init: Callable[..., Any], shapes: Any, *, key: jax.Array, **options: Unpack[LayoutOptions]) -> Batch:
    """Initialise a tree directly in slabs, each device its own leaves. `rs.unpack` gives the tree, also under `jit`.

    Leaf `i` is `init(jax.random.fold_in(key, i), shape, dtype)`, with the same bits on any number of devices.

    >>> shapes = {"w": jax.ShapeDtypeStruct((4, 3), "float32"), "act": "relu"}
    >>> batch = rs.fill(jax.nn.initializers.lecun_normal(), shapes, key=jax.random.key(0))
    >>> jax.tree.map(np.shape, rs.unpack(batch))
    {'act': (), 'w': (4, 3)}

    Args:
        init: A function of a key, a shape and a dtype, such as those of `jax.nn.initializers`.
        shapes: A pytree of `jax.ShapeDtypeStruct`, as `jax.eval_shape` gives. Other leaves are not counted in `i`,
            and come back untouched. With several processes, all pass the same one, and the tree is global.
        key: A single random key.
        **options: As for `rs.pack`. Unless `buckets` is given, there are as many as keep the padding small.
    """
    parsed = layout_options(options)
    _check(init, key, parsed)
    site = parsed.site()
    leaves, treedef = jax.tree.flatten(shapes)
    positions = [position for position, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)]
    tree = Leaves(treedef, leaves, positions)
    structure = _structure(tree)
    types = tuple((x.shape, jax_dtype(x.dtype, lambda i=i: tree.name(i))) for i, x in enumerate(tree.items))
    with entered(site.mesh):
        function, shared = take_apart(Shared.of(_leaf, (init, PerItem(key), None), {}, [2]), [2])
        job, capped = Job(function, _keep, False, False), "buckets" in options
        name = (job, types, parsed, capped, site, compat.trace_settings())
        filler = _fillers.get(name, lambda: _prepare(job, _groups(types), parsed, capped, site, tree.name))
        if any(isinstance(const, compat.Tracer) for const in filler.consts):
            _fillers.discard(name)
        table, pool = host.write_table(filler.layout, filler.placement), [*shared, *filler.consts]
        if not compat.tracing():
            table = jax.make_array_from_callback(table.shape, site.by_device, table.__getitem__)
        # Between processes, `jit` itself places what each has a copy of.
        slabs, table = filler.launch(on_mesh(pool, site) if site.replicated.is_fully_addressable else pool, table)
    frame = Frame(filler.layout, site, sample=filler.placement)
    return as_tree(Batch(slabs, table, frame, Host(filler.placement, filler.plan)), structure)


def _check(init: Any, key: Any, options: Options) -> None:
    if not callable(init):
        raise RaggedError(f"init must be a function of a key, a shape and a dtype; got a {type(init).__name__}.")
    try:
        check_key(PerItem(key))
    except RaggedError:
        raise RaggedError(f"key must be a single random key, such as jax.random.key(0); got {key!r}.") from None
    if options.padding == "manual":
        raise RaggedError('init is given a true shape, never a Padded, so padding must be "auto" or "none".')
    if is_tracing_item() or jax.sharding.get_abstract_mesh().manual_axes:
        raise RaggedError("fill takes all the devices itself. Call it outside the mapping or the shard_map.")


class _Kept(Static):
    """An array that is not to be filled, and so belongs to the static structure."""

    __slots__ = ()

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = id(value) if isinstance(value, jax.Array) else (value.dtype, value.shape, value.tobytes())


def _structure(tree: Leaves) -> Structure:
    arrays = {position: leaf for position, leaf in enumerate(tree.leaves) if is_array(leaf)}
    for position, array in arrays.items():
        if isinstance(array, compat.Tracer):
            raise RaggedError(
                f"{tree._replace(positions=[position]).name(0).replace('Item 0', 'A leaf')} is a traced array, which "
                "a Batch cannot keep. Make it a jax.ShapeDtypeStruct, or leave it out of shapes."
            )
    treedef, slots = tree._replace(leaves=[0 if i in arrays else x for i, x in enumerate(tree.leaves)]).structure()
    return Structure(treedef, tuple(_Kept(arrays[i]) if i in arrays else slot for i, slot in enumerate(slots)))


def _leaf(init: Callable[..., Any], key: jax.Array, like: jax.Array) -> jax.Array:
    """What is mapped. Of its item, it reads only the type."""
    leaf = init(key, like.shape, like.dtype)
    if not is_array(leaf):
        raise RaggedError(f"init must return one array; got a {type(leaf).__name__}.")
    leaf = jnp.asarray(leaf)
    if leaf.shape != like.shape or leaf.dtype != like.dtype:
        raise RaggedError(
            f"init gives {leaf.dtype}{list(leaf.shape)} where {like.dtype}{list(like.shape)} is asked for. "
            "Make it use the shape and the dtype that it is given."
        )
    return leaf


def _keep(result: Any) -> tuple[tuple[Any, ...], Any]:
    return (), result


def _groups(types: Sequence[tuple[tuple[int, ...], Any]]) -> list[Group]:
    members: dict[Kind, list[tuple[int, ...]]] = {}
    for index, (shape, dtype) in enumerate(types):
        empty = tuple(axis for axis, size in enumerate(shape) if size == 0)
        members.setdefault(Kind(_ONE_ARRAY, ((dtype, False),), (len(shape),), empty), []).append((index, *shape))
    return groups_of(members)


def _prepare(
    job: Job, groups: Sequence[Group], options: Options, capped: bool, site: Site, name: Callable[[int], str]
) -> _Filler:
    mesh = site.mesh.abstract_mesh
    router = Router(job, mesh.update(axis_types=(jax.sharding.AxisType.Auto,) * len(mesh.axis_names)))
    if for_tree(groups, options.buckets):
        options = dataclasses.replace(options, padding="none")

    def named(group: Group, row: int = 0) -> str:
        return name(int(group.index[row])).replace("Item", "leaf", 1)

    def tagged(key: Hashable, group: Group, signature: Any, kernel: Kernel) -> Demand:
        return dataclasses.replace(demand_of(key, group, signature, options), tag=kernel)

    def at_exact_shapes(group: Group) -> list[Demand]:
        parts = {exact(part): part for part in group.by_columns()}
        return [tagged(s, part, s, router.at_shape(s, (), lambda p=part: named(p))) for s, part in parts.items()]

    demands, refused = [], []
    for key, group, signature in sign(groups, options, {}):
        lengths = signature.solve(group.dims)
        for number, route, rows in router.divide(signature, lengths, lambda row, g=group: named(g, row)):
            part = group.take(rows)
            if route.kernel is not None:
                demands.append(tagged((key, number), part, signature, route.kernel))
            else:
                demands += at_exact_shapes(part)
                refused += [(part, route.reason)]
    if refused:
        (part, reason), count = refused[0], sum(len(part.index) for part, _ in refused)
        errors.warn(
            f"init cannot run padded for {named(part)}{f' and {count - 1} more' * (count > 1)}: {reason}. It runs at "
            'exact shapes, with right results but a longer compile. Accept that with padding="none".'
        )
    schedule = store(demands, site.devices, options.buckets, capped)
    consts = list({id(const): const for kernel in schedule.tags for const in kernel.trace.consts}.values())
    launch = _launcher(schedule.layout, schedule.tags, len(job.function.types), consts, site)
    return _Filler(schedule.layout, schedule.launches[0], Plan([schedule.report], site.devices), consts, launch)


def _launcher(
    layout: Layout, kernels: Sequence[Kernel], shared: int, consts: Sequence[Any], site: Site
) -> Callable[..., Any]:
    position = {id(const): shared + i for i, const in enumerate(consts)}
    steps = []
    for cell, kernel in zip(layout.cells, kernels):
        jaxpr = kernel.trace.jaxpr
        # The item's values are never read, so the program needs no input slabs.
        trace = dataclasses.replace(kernel.trace, jaxpr=jaxpr.replace(invars=jaxpr.invars[:-1]))
        reads = tuple(position[id(const)] for const in trace.consts)
        steps.append(Step(trace, reads, tuple(range(shared)), (), (), (cell.signature.leaves,), cell.tile))
    program = Program(layout, site, tuple(steps), (), (layout.slabs,))

    def ragged_fill(pool: list[Any], table: Any) -> tuple[dict[str, Any], Any]:
        return run(program, pool, table, [])[1][0], anchor(table, site.by_device)

    return jax.jit(ragged_fill)
