"""`jit`: a function of plain arrays, compiled for sharded ones."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from raggedshard._batch.batch import Batch, UnsuitableBatchError, frame_of
from raggedshard._batch.repack import RefusedLayouts
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import Structure, is_array, is_array_or_struct, split
from raggedshard._core.mesh import default_mesh, entered, with_auto_axes
from raggedshard._core.sizes import Shape
from raggedshard._interop import flax
from raggedshard._jax import compat
from raggedshard._jax.types import PyTreeDef
from raggedshard._sharded import layouts
from raggedshard._sharded.array import ShardedArray, is_sharded, values_of
from raggedshard._sharded.faults import mended
from raggedshard._sharded.in_place import Updated, call_in_place, with_traced_steps
from raggedshard._sharded.notices import Notices
from raggedshard._sharded.shard import UNITS, as_stored, cut, wrapped
from raggedshard._sharded.split import Split, Stored, pin
from raggedshard._sharded.unsafe_axes import safe_axes
from raggedshard._trace.faults import without_faults
from raggedshard._trace.trace import is_tracing_item

T = TypeVar("T")

_CLOSURE_NOTE = "raggedshard: if the function closes over an array on the Explicit mesh, make that an argument."


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Call:
    """The arrays of a call that are never donated, and the structure of the whole."""

    structure: Structure = dataclasses.field(metadata={"static": True})
    splits: tuple[tuple[int, Split], ...] = dataclasses.field(metadata={"static": True})  # As in `Stored`.
    is_kept: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    kept: list[jax.Array]
    donated: bool = dataclasses.field(metadata={"static": True})  # Whether the others are deleted.
    is_mapped: bool = dataclasses.field(metadata={"static": True})  # Whether a mapped function makes the call.


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Result:
    """A result that has sharded arrays."""

    treedef: PyTreeDef = dataclasses.field(metadata={"static": True})
    stored: Stored


def _mesh_of(unit: ShardedArray | Batch) -> Mesh:
    return frame_of(unit).data_mesh.mesh if isinstance(unit, Batch) else unit._own_split.mesh


def _common_mesh(tree: object) -> Mesh | None:
    """`tree` has a `Split` in the place of each sharded array."""
    meshes = {}
    for path, leaf in jax.tree.leaves_with_path(tree, layouts.is_batch):
        if isinstance(leaf, (Split, Batch)):
            meshes.setdefault(leaf.mesh if isinstance(leaf, Split) else _mesh_of(leaf), path)
    if len(meshes) > 1:
        first, second = (f"{jax.tree_util.keystr(path[1:])} is on {mesh}" for mesh, path in list(meshes.items())[:2])
        raise RaggedError(
            f"Of the arguments, {first}, but {second}. Give rs.shard and rs.pack the same mesh=, "
            "or call both under jax.set_mesh."
        )
    return next(iter(meshes), None)


def _outcome(call: _Call, arrays: list[jax.Array], notices: Notices, known: layouts.Known) -> object:
    """Call the function with the true arrays. Results that are to be sharded leave as padded data."""
    with layouts.recording(known):
        plain = call.structure.build(cut(Stored(arrays, call.splits)))
        result = call_in_place(plain, bool(call.splits), call.donated, notices)
    leaves, treedef = jax.tree.flatten(result, layouts.is_batch)
    splits = tuple((position, known[id(leaf)].split) for position, leaf in enumerate(leaves) if id(leaf) in known)
    if not splits:
        return result
    return _Result(treedef, Stored([known[id(leaf)].data if id(leaf) in known else leaf for leaf in leaves], splits))


def _shardings(result: object, mesh: Mesh, splits: Collection[Split]) -> list[NamedSharding]:
    """Where each array of the result is to lie. Left to itself, the compiler picks what JAX cannot express.

    A plain array is split along an axis as long as one that an argument splits evenly, so that a mean over
    another axis needs no gather. On an Explicit mesh it is whole, or ordinary operations would refuse it.
    """
    even = {n: entry for split in splits for n, entry in zip(split.shape, split.even_spec) if entry}
    given = {(len(split.shape), axis) for split in splits for axis, entry in enumerate(split.even_spec) if entry}

    def plain(shape: Shape) -> NamedSharding:
        allowed = {0, *safe_axes(shape), *(axis for rank, axis in given if rank == len(shape))}
        axis = next((axis for axis, n in enumerate(shape) if n in even and axis in allowed), None)
        if axis is None or AxisType.Explicit in mesh.axis_types:
            return NamedSharding(mesh, PartitionSpec())
        return NamedSharding(mesh, PartitionSpec(*[None] * axis, even[shape[axis]]))

    stored = result.stored if type(result) is _Result else Stored(jax.tree.leaves(result, layouts.is_batch), ())
    own = dict(stored.splits)
    found = []
    for position, leaf in enumerate(stored.leaves):
        if isinstance(leaf, Batch):
            found += [frame_of(leaf).data_mesh.by_device] * len(jax.tree.leaves(leaf))
        elif is_array(leaf):
            found.append(own[position].sharding if position in own else plain(leaf.shape))
    return found


def _run(call: _Call, arrays: list[jax.Array], notices: Notices) -> object:
    """Under `jit`: call the function, on Auto axes if it takes or makes anything sharded."""
    splits = dict(call.splits)
    outline = call.structure.build(splits.get(position, array) for position, array in enumerate(arrays))
    notices.note_numbers(outline, arrays)
    mesh = _common_mesh(outline)
    if mesh is not None:
        return _on_auto_axes(call, arrays, notices, mesh)
    if jax.sharding.get_abstract_mesh().explicit_axes and not (_is_debugged() or compat.in_manual_region()):
        known: layouts.Known = {}
        # What an initialiser makes on Explicit axes is whole until `rs.shard` gets it. Only a trace tells of that call.
        outcome = eqx.filter_jit(lambda arrays: _outcome(call, arrays, notices, known))
        eqx.filter_eval_shape(outcome, arrays)
        if not known:
            return mended(outcome)(arrays)
        return _on_auto_axes(call, arrays, notices, next(iter(known.values())).split.mesh)
    if call.is_mapped:
        return _without_mesh(call, arrays, notices)
    return mended(lambda arrays: _without_mesh(call, arrays, notices))(arrays)


def _without_mesh(call: _Call, arrays: list[jax.Array], notices: Notices) -> object:
    known: layouts.Known = {}
    result = _outcome(call, arrays, notices, known)
    made = [record.split for record in known.values()]  # By `rs.shard`, in the function.
    if not made:
        return result
    places = iter(_shardings(result, made[0].mesh, made))
    return jax.tree.map(lambda leaf: pin(leaf, next(places)) if is_array(leaf) else leaf, result)


def _is_debugged() -> bool:
    return not compat.tracing() or jax.config.values["jax_disable_jit"]  # `debug_nans` reruns eagerly.


def _on_auto_axes(call: _Call, arrays: list[jax.Array], notices: Notices, mesh: Mesh) -> object:
    specs: list[PartitionSpec] = []  # Filled in during the trace, before `with_auto_axes` reads it.
    traced = []

    def body(arrays: list[jax.Array]) -> list[jax.Array]:
        try:
            with default_mesh(mesh):
                result = _outcome(call, arrays, notices, {})
        except ValueError as error:
            if AxisType.Explicit in mesh.axis_types and not isinstance(error, RaggedError):
                error.add_note(_CLOSURE_NOTE)
            raise
        form, results = split(result, "The function's result")
        traced.extend((form, _shardings(result, mesh, dict(call.splits).values())))
        specs.extend(sharding.spec for sharding in traced[1])
        return jax.lax.with_sharding_constraint(results, specs)

    results = with_auto_axes(mended(body), mesh, specs)(arrays)
    form, shardings = traced
    return form.build(map(pin, results, shardings))


class _Jitted(eqx.Module):
    """A pytree, so that it binds as a method and the arrays of a module that it wraps stay traced."""

    fn: Callable[..., object]
    _compiled: Callable[[_Call, list[jax.Array]], object] = eqx.field(static=True)
    _refused: RefusedLayouts = eqx.field(static=True)
    _notices: Notices = eqx.field(static=True)
    _donate: bool = eqx.field(static=True)

    @property
    def __wrapped__(self) -> Callable[..., object]:
        return self.fn

    def __get__(self, instance: object, _: type | None = None) -> Any:
        return self if instance is None else eqx.Partial(self, instance)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        graph = flax.Graph()
        result = self._apply(self._compiled, graph, args, kwargs, is_array, values_of)
        if type(result) is _Result:
            result = result.treedef.unflatten(wrapped(result.stored))
        if type(result) is Updated:
            result = result.deliver(graph)
        self._refused.release(result)
        self._notices.issue()
        return result

    def lower(self, /, *args: object, **kwargs: object) -> jax.stages.Lowered:
        """The program of a call, as `jax.jit`'s `.lower` gives it. Arrays may be `jax.ShapeDtypeStruct`s."""

        def sharded_call(call: _Call, rest: list[jax.Array]) -> list[jax.Array]:
            return [leaf for leaf in jax.tree.leaves(self._compiled(call, rest)) if is_array(leaf)]

        jitted = jax.jit(sharded_call, donate_argnums=1 if self._donate else ())
        return self._apply(jitted.lower, flax.Graph(), args, kwargs, is_array_or_struct, lambda array: array.data)

    def _apply(
        self,
        program: Callable[[_Call, list[jax.Array]], T],
        graph: flax.Graph,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        is_traced: Callable[[object], bool],
        data_of: Callable[[ShardedArray], jax.Array],
    ) -> T:
        """Give `program` the call's arrays, again if a `Batch` has to be packed anew."""
        leaves, treedef = graph.flatten((self.fn, args, kwargs), UNITS)
        if graph.has_train_state:
            leaves = with_traced_steps(leaves, treedef)
        mesh = next((_mesh_of(leaf) for leaf in leaves if isinstance(leaf, UNITS)), None)
        own = treedef.children()[0].num_leaves  # The function's leaves come first.
        is_outermost = not compat.tracing()
        is_mapped = not is_outermost and is_tracing_item()
        donated = self._donate and is_outermost
        while True:
            checked = [self._refused.repacked(leaf) if isinstance(leaf, Batch) else leaf for leaf in leaves]
            structure, arrays = split(treedef.unflatten(checked), "The call", is_traced)
            is_kept = tuple(
                position < own or isinstance(leaf, Batch)
                for position, leaf in enumerate(checked)
                for array in (jax.tree.leaves(leaf) if isinstance(leaf, Batch) else [leaf])
                if is_traced(array)
            )
            splits = ()
            if ShardedArray in map(type, arrays):
                splits = as_stored(arrays).splits
                arrays = [data_of(array) if is_sharded(array) else array for array in arrays]
            kept_arrays = [array for array, kept in zip(arrays, is_kept) if kept]
            call = _Call(structure, splits, is_kept, kept_arrays, donated, is_mapped)
            try:
                with self._refused.listening(), entered(mesh):
                    return program(call, [array for array, kept in zip(arrays, is_kept) if not kept])
            except UnsuitableBatchError as error:
                if not self._refused.learn(error, [leaf for leaf in checked if isinstance(leaf, Batch)]):
                    raise


def jit(fn: Callable[..., object], *, donate: bool = False) -> _Jitted:
    """Compile `fn`, which sees each `ShardedArray` as a plain array of its true shape, still distributed.

    >>> x = rs.shard(np.arange(15.0).reshape(3, 5))
    >>> doubled, mean = rs.jit(lambda x: (2 * x, x.mean()))(x)
    >>> type(doubled).__name__, round(float(mean), 3)
    ('ShardedArray', 7.0)

    As with `eqx.filter_jit`, arrays are traced and all else is static. A result with the form of a sharded
    argument (a model, its gradients, an optimiser's state) keeps that layout. A `Batch` that does not suit
    a mapping inside `fn` is packed again at exact shapes.

    Flax NNX objects that `fn` changes in place are changed for the caller, as under `nnx.jit`. Any other change
    to an argument is lost, with a warning. A Python number that forces compile after compile also warns.
    The result has `.lower(*args)`, as that of `jax.jit` does.

    Args:
        fn: Any function or module.
        donate: Whether the results may take over the arguments' memory, which deletes the arguments.
            A `Batch` is never donated.
    """
    if not callable(fn):
        raise RaggedError(f"rs.jit takes a function; got a {type(fn).__name__}.")

    def sharded_call(call: _Call, rest: list[jax.Array]) -> object:
        kept, others = iter(call.kept), iter(rest)
        arrays = [next(kept if is_kept else others) for is_kept in call.is_kept]
        if call.is_mapped:  # The mapping avoids the faults itself, and needs the same trace at every length.
            return _run(call, arrays, notices)
        return without_faults(lambda arrays: _run(call, arrays, notices))(arrays)

    notices = Notices()
    compiled = eqx.filter_jit(sharded_call, donate="all-except-first" if donate else "none")
    jitted = eqx.module_update_wrapper(_Jitted(fn, functools.partial(compiled), RefusedLayouts(), notices, donate))
    object.__setattr__(jitted, "fn", fn)  # Equinox has copied it, and a copy of an NNX module is another module.
    return cast(_Jitted, jitted)
