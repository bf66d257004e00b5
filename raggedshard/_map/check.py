"""`.check`: compare a mapping with the plain loop that it must equal."""

import dataclasses
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import is_inexact, is_key, locate, stored_data
from raggedshard._core.mesh import DataMesh
from raggedshard._interop import flax
from raggedshard._jax.types import Array
from raggedshard._map.nested.choice import Finish, run_folded
from raggedshard._run import manual
from raggedshard._run.arguments import item_lists, mapped_positions
from raggedshard._run.function import Shared, take_apart
from raggedshard._run.invocation import Invocation
from raggedshard._run.program.totals import Terms
from raggedshard._run.task import Task
from raggedshard._sharded.shard import UNITS, unshard
from raggedshard._trace.faults import without_faults
from raggedshard._trace.results import split_result
from raggedshard._trace.trace import tracing_item


def _plain_loop(task: Task, args: Sequence[object], kwargs: dict[str, object]) -> list[object]:
    """`jit(fn)` on each item at its own shape. With manual padding, a `Padded` has no padding."""
    positions = mapped_positions(task, args, kwargs)
    graph = flax.Graph()
    whole = graph.untie(Shared.of(task.fn, args, kwargs, positions), UNITS)
    function, shared = take_apart(*jax.tree.flatten(unshard(whole)), positions, graph)
    lists = unshard([list(items) for items in item_lists(args, positions)])
    is_manual = task.options.padding == "manual"

    @eqx.filter_jit
    @without_faults
    def one(shared: list[Array], item: object, index: Array | np.int32) -> object:
        if is_manual:
            item = jax.tree.map(_unpadded, item)
        with tracing_item():  # An inner mapping is then a plain loop too.
            structure, arrays = split_result(function(shared, item, jnp.asarray(index)))
        return structure.build(arrays)

    results = []
    for index, item in enumerate(lists[0] if len(lists) == 1 else zip(*lists)):
        structure, arrays = split_result(jax.tree.map(_as_array, item))
        result = one(shared, structure.build(arrays), np.int32(index))
        results.append(jax.tree.map(_cut, result, is_leaf=manual.is_padded))
    return results


def _as_array(leaf: object) -> object:
    return np.asarray(leaf) if hasattr(leaf, "__array__") and not isinstance(leaf, (jax.Array, str, type)) else leaf


def _unpadded(leaf: object) -> object:
    if isinstance(leaf, (jax.Array, np.ndarray)) and leaf.ndim:
        return manual.Padded(leaf, tuple(map(jnp.int32, leaf.shape)))
    return leaf


def _cut(value: object) -> object:
    if not isinstance(value, manual.Padded):
        return value
    data = value.data if is_key(value.data.dtype) else np.asarray(value.data)
    return data[tuple(slice(max(0, int(length))) for length in value.shape)]


def _excess(got: Array, want: Array) -> tuple[float, float]:
    """The largest difference, as a multiple of what rounding explains and as it is."""
    got, want = (np.asarray(stored_data(x)) for x in (got, want))
    wide = np.complex128 if np.iscomplexobj(want) else np.float64
    with np.errstate(all="ignore"):
        a, b = got.astype(wide), want.astype(wide)
        differs = (got != want) & ~(np.isnan(a) & np.isnan(b))
        gap = float(np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)[differs].max(initial=0))
    if not is_inexact(want.dtype):
        return (np.inf if differs.any() else 0.0), gap
    scale = float(np.abs(b[np.isfinite(b)]).max(initial=0))
    tolerance = min(float(jnp.finfo(want.dtype).eps) ** 0.5, 0.05)
    return gap / (tolerance * (scale + 0.01)), gap


def _worst(got: Sequence[object], want: Sequence[object], name: Callable[[int], str]) -> str:
    """The item and leaf that differ most, if any differs by more than rounding."""
    worst = (1.0, "")
    for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        (structure, arrays), (expected, wanted) = split_result(ours), split_result(theirs)
        if structure != expected:
            worst = max(worst, (np.inf, f"{name(index)} gives {ours!r}, and the plain loop {theirs!r}."))
            continue
        for path, a, b in zip(structure.array_paths(), arrays, wanted):
            where = locate(name(index), path)
            if (a.shape, a.dtype) != (b.shape, b.dtype):
                found = (np.inf, f"{where} is {a.dtype}{list(a.shape)}, and the plain loop's {b.dtype}{list(b.shape)}.")
            else:
                excess, gap = _excess(a, b)
                found = excess, f"{where} differs from the plain loop by up to {gap:.3g}."
            worst = found if found[0] > worst[0] else worst
    return worst[1]


def compare(task: Task, args: Sequence[object], kwargs: dict[str, object], phases: Finish) -> None:
    """Raise if any item's result differs from the loop's."""

    def want() -> Sequence[object]:
        meet = task.axis_name is not None
        return Invocation(task, args, kwargs).reference()[1] if meet else _plain_loop(task, args, kwargs)

    def run(task: Task) -> Sequence[object]:
        done = run_folded(task, args, kwargs, phases)
        return done.result if done else Invocation(task, args, kwargs).run(in_place=False)[1]

    _compare(task, run, want, "Item {}".format, Invocation(task, args, kwargs).data_mesh)


def compare_gradients(
    task: Task, args: Sequence[object], kwargs: dict[str, object], folded: Callable[[Task], Sequence[object] | None]
) -> None:
    """Raise if the loss or its gradient differs from the loop's. `folded` gives them if the items' lists are folded."""

    def first(terms: Terms | None) -> Sequence[object]:
        return terms[0] if terms else ()

    _compare(
        task,
        lambda task: folded(task) or first(Invocation(task, args, kwargs).run(in_place=False)[0]),
        lambda: first(Invocation(task, args, kwargs).reference()[0]),
        ("The loss", "The gradient").__getitem__,
        Invocation(task, args, kwargs).data_mesh,
    )


def _compare(
    task: Task,
    run: Callable[[Task], Sequence[object]],
    loop: Callable[[], Sequence[object]],
    name: Callable[[int], str],
    data_mesh: DataMesh,
) -> None:
    """A fresh trace tells whether the padding is to blame."""
    got = run(task)
    want = loop()
    found = _worst(got, want, name)
    if not found:
        return
    fresh = task._replace(edition=object(), options=dataclasses.replace(task.options, fallback="ignore"))
    again = run(fresh)
    remains = _worst(again, want, name)
    if remains and data_mesh.backend.rounds_products:  # Perhaps that rounding is all the difference.
        with jax.default_matmul_precision("highest"):
            remains = _worst(run(fresh), loop(), name)
        if not remains and not _worst(got, again, name):
            return
    if not remains:
        raise RaggedError(
            f"{found} A fresh trace agrees with the loop, so something that the function reads has changed since it "
            "was traced, such as a global or an attribute. Pass that as an argument, or call jax.clear_caches()."
        )
    raise RaggedError(
        f"{found} The function may depend on padding, or test a size's type in a way that its witnesses do not show. "
        'padding="none" runs it at exact shapes.'
    )
