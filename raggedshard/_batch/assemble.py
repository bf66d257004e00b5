"""Results as one array per leaf, stacked or end to end, with no Python work per item."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from raggedshard._batch import device_reader, host
from raggedshard._batch.arrays import as_slice
from raggedshard._batch.batch import Batch
from raggedshard._batch.host import is_traced
from raggedshard._batch.joined import offsets_of
from raggedshard._batch.ragged import Ragged, is_ragged
from raggedshard._core import sizes
from raggedshard._core.errors import RaggedError
from raggedshard._core.leaves import Structure, is_key, locate, paths_of, split
from raggedshard._core.mesh import DataMesh
from raggedshard._core.sizes import Size
from raggedshard._core.worker import map_on_cores
from raggedshard._jax import compat
from raggedshard._jax.types import Array
from raggedshard._plan.layout import Layout, Placement

ArrayType: TypeAlias = tuple[tuple[Size, ...], np.dtype]
_Form: TypeAlias = tuple[int, Structure, Sequence[ArrayType]]  # An item, and the type of its result.
_Place: TypeAlias = Callable[[np.ndarray, int, np.ndarray], None]

_ONE_ARRAY = split(np.zeros(0), "An array")[0]


class _Block(NamedTuple):
    """One leaf of a run of items."""

    dtype: np.dtype
    shapes: np.ndarray  # A row for each item, or one for all.
    data: np.ndarray  # `(items, *padded)`. Keys come as their data.
    slab: Array | None = None  # If it stays on the devices. `data` then has addresses in it.
    data_mesh: DataMesh | None = None

    def shape(self, row: int) -> tuple[int, ...]:
        return tuple(self.shapes[min(row, len(self.shapes) - 1)].tolist())


@dataclasses.dataclass(frozen=True, eq=False)
class ResultRun:
    index: np.ndarray
    structure: Structure
    blocks: list[_Block]

    def form(self, row: int) -> _Form:
        return int(self.index[row]), self.structure, [(block.shape(row), block.dtype) for block in self.blocks]


def read_runs(
    layout: Layout, placement: Placement, parts: Sequence[Batch], *, copy: bool = False, on_devices: bool = False
) -> list[ResultRun]:
    """`parts` share out the leaves of `layout`. With `copy`, the runs are no views of their slabs.

    With `on_devices`, and for traced slabs, only addresses are read, so that the devices gather the results.
    """
    stretches = [placement.at(run) for _, _, run in placement.runs]
    runs = [
        ResultRun(stretch.positions, layout.cells[cell].signature.structure, [])
        for stretch, (_, cell, _) in zip(stretches, placement.runs)
    ]
    for part in parts:
        own = part._frame.layout
        slabs = part.slabs
        by_address = is_traced(slabs) or (on_devices and not own.owned)
        if by_address and own.owned:
            raise RaggedError(
                "With several processes each has its own results, but traced values are common to all. "
                'Use reduce= or out="stack".'
            )
        rows = {
            name: dict(enumerate(np.arange(x.size).reshape(x.shape))) if by_address else host.from_devices(x, own)
            for name, x in slabs.items()
        }
        for found, (_, lengths), blocks in zip(runs, stretches, host.blocks(own, placement, rows)):
            for field, data in blocks:
                shapes = sizes.tabulate(field.leaf.dims, lengths[: None if field.leaf.ragged else 1])
                slab = slabs[field.slab] if by_address else None
                found.blocks.append(
                    _Block(field.leaf.dtype, shapes, data.copy() if copy else data, slab, part._frame.data_mesh)
                )
    return runs


def _first(runs: Sequence[ResultRun]) -> ResultRun:
    return min(runs, key=lambda run: run.index[0])


def _check_alike(runs: Sequence[ResultRun], option: str, axes: slice, advice: str) -> None:
    """Raise unless all items agree in structure, in dtypes, and in those axes."""
    first = _first(runs)
    odd: list[tuple[_Form, int | None]] = []
    for run in runs:
        if run.structure != first.structure:
            odd.append((run.form(0), None))
            continue
        for leaf, (ours, theirs) in enumerate(zip(run.blocks, first.blocks)):
            if (ours.dtype, ours.shapes.shape[1]) != (theirs.dtype, theirs.shapes.shape[1]):
                odd.append((run.form(0), leaf))
            elif (differs := (ours.shapes[:, axes] != theirs.shapes[0, axes]).any(axis=1)).any():
                odd.append((run.form(int(differs.argmax())), leaf))
    if odd:
        form, leaf = min(odd, key=lambda found: found[0][0])
        raise RaggedError(f"{_difference(first.form(0), form, leaf)}, but {option} needs results {advice}")


_ONE_SHAPE = "of one shape and dtype. Reduce the ragged axes inside the function, or take the results as a list."


def _difference(one: _Form, other: _Form, leaf: int | None) -> str:
    (first, structure, types), (second, _, other_types) = one, other
    if leaf is None:
        return f"Item {second} differs from item {first} in its structure or in a leaf that is no array"
    (shape, dtype), (other_shape, other_dtype) = types[leaf], other_types[leaf]
    where = locate(f"Item {second}", structure.array_paths()[leaf])
    return f"{where} gives {other_dtype}{list(other_shape)} and item {first} gives {dtype}{list(shape)}"


def unequal_results(option: str, *pair: _Form) -> RaggedError:
    """For two items, each with the structure of its result and the shape and dtype of its arrays."""
    (_, structure, types), (_, other_structure, other_types) = pair
    unequal = (i for i, (a, b) in enumerate(zip(types, other_types)) if a != b)
    leaf = next(unequal) if structure == other_structure else None
    return RaggedError(f"{_difference(pair[0], pair[1], leaf)}, but {option} needs results {_ONE_SHAPE}")


def _assembled(blocks: Sequence[_Block], shape: tuple[int, ...], place: _Place, as_jax: bool) -> Array:
    """An array of `shape`. `place(array, number, data)` copies into it the data of that block."""
    dtype = blocks[0].dtype
    slabs = {id(block.slab): block.slab for block in blocks if block.slab is not None}
    starts = dict(zip(slabs, offsets_of([slab.size for slab in slabs.values()]).tolist()))
    staged = host.staging((*shape, *(compat.key_shape(dtype) if is_key(dtype) else ())), blocks[0].data.dtype, False)

    def fill(number: int) -> None:
        block = blocks[number]
        place(staged, number, block.data + starts[id(block.slab)] if slabs else block.data)

    map_on_cores(fill, range(len(blocks)), staged.nbytes + 8 * len(staged))  # A row's position is read too.
    data_mesh = blocks[0].data_mesh
    if slabs and data_mesh:
        array = device_reader.take(data_mesh, list(slabs.values()), staged)
        array = array if compat.tracing() else compat.uncommitted(array)
    elif as_jax:
        with compat.eagerly():
            array = jax.device_put(staged)
    else:
        array = staged
        array.setflags(write=False)
    return compat.wrap_keys(array, dtype) if is_key(dtype) else array


def _positions(runs: Sequence[ResultRun]) -> list[slice | np.ndarray]:
    """Each run's rows in the result. With several processes, the items are numbered after the others'."""
    first = 0 if any(run.index[0] == 0 for run in runs) else min(int(run.index.min()) for run in runs)
    rows = [run.index - first if first else run.index for run in runs]
    return [as_slice(own) or own for own in rows]


def stack_runs(runs: Sequence[ResultRun]) -> object:
    """One JAX array per leaf, with a row per item."""
    if not runs:
        return jnp.zeros(0)
    _check_alike(runs, 'out="stack"', slice(None), _ONE_SHAPE)
    positions = _positions(runs)
    count = sum(len(run.index) for run in runs)

    def leaf(blocks: Sequence[_Block]) -> Array:
        shape = blocks[0].shape(0)

        def place(array: np.ndarray, number: int, data: np.ndarray) -> None:
            array[positions[number]] = data[(slice(None), *map(slice, shape))]

        return _assembled(blocks, (count, *shape), place, True)

    return runs[0].structure.build(map(leaf, zip(*(run.blocks for run in runs))))


def _offsets(runs: Sequence[ResultRun], positions: Sequence[slice | np.ndarray]) -> np.ndarray:
    """Of the items' results, if those can lie end to end."""
    advice = "that differ only in their first axis. Move the ragged axis there, or take the results as a list."
    _check_alike(runs, 'out="ragged"', slice(1, None), advice)
    first = _first(runs)
    item = int(first.index[0])
    structure = first.structure
    blocks = first.blocks
    if not blocks or any(slot is not None for slot in structure.slots):
        raise RaggedError(f'out="ragged" needs results that are arrays and nothing else, unlike that of item {item}.')
    if any(map(is_ragged, jax.tree.leaves(structure.build(blocks), is_ragged))):
        raise RaggedError(f'Item {item} gives a Ragged, which out="ragged" cannot join. Return list(it).')
    paths = structure.array_paths()
    lengths = np.empty(sum(len(run.index) for run in runs), np.int64)
    for path, block in zip(paths, blocks):
        if not block.shapes.shape[1]:
            raise RaggedError(f'{locate(f"Item {item}", path)} gives a scalar, which has no rows. Use out="stack".')
    for run, at in zip(runs, positions):
        lengths[at] = own = run.blocks[0].shapes[:, 0]
        for path, block in zip(paths[1:], run.blocks[1:]):
            if (differs := block.shapes[:, 0] != own).any():
                row = int(differs.argmax())
                raise RaggedError(
                    f"Item {run.index[row]} gives {run.blocks[0].shape(row)[0]} rows for leaf {paths[0]} and "
                    f'{block.shape(row)[0]} for leaf {path}, but with out="ragged" all leaves share their offsets. '
                    "Map once for each, or take the results as a list."
                )
    return offsets_of(lengths)


def join_runs(runs: Sequence[ResultRun], as_jax: bool) -> Ragged:
    return _ragged(runs, as_jax, _join_runs)


def join_items(items: Sequence[object], as_jax: bool) -> Ragged:
    """As `join_runs`, for results that are already apart."""
    runs = []
    for index, item in enumerate(items):
        structure, arrays = split(item, "A result")
        blocks = [_Block(x.dtype, np.array([x.shape], np.int64), x[None]) for x in arrays]
        runs.append(ResultRun(np.array([index]), structure, blocks))
    return _ragged(runs, as_jax, _join_apart)


_Join: TypeAlias = Callable[[Sequence[ResultRun], np.ndarray, bool], object]  # Gives the values for those offsets.


def _ragged(runs: Sequence[ResultRun], as_jax: bool, join: _Join) -> Ragged:
    """Lists that cannot share their offsets, as other pytrees do, become a `Ragged` of their elements."""
    if not runs:
        return Ragged((jnp if as_jax else np).zeros(0, np.float32), [0])
    try:
        offsets = _offsets(runs, _positions(runs))
    except RaggedError:
        trees = [run.structure.build(run.blocks) for run in runs if not run.structure.has_text]
        if len(trees) < len(runs) or any(type(tree) is not list for tree in trees):
            raise
        first = min(int(run.index[0]) for run in runs)
        parts = [_Part(run.index, run.index - first, tree) for run, tree in zip(runs, trees)]
        return _join_lists(parts, "", lambda runs: _ragged(runs, as_jax, join))
    return Ragged(join(runs, offsets, as_jax), offsets)


class _Part(NamedTuple):
    """What a run of items has at one place in its results."""

    items: np.ndarray
    rows: np.ndarray  # Among all that are joined with them.
    tree: object  # Of blocks.


_ALIKE = "whose lists hold arrays, or like pytrees of arrays, that differ only in their first axis"


def _join_lists(lists: Sequence[_Part], path: str, join: Callable[[Sequence[ResultRun]], Ragged]) -> Ragged:
    lengths = np.empty(sum(len(part.rows) for part in lists), np.int64)
    for part in lists:
        lengths[part.rows] = len(cast(list[object], part.tree))
    offsets = offsets_of(lengths)
    elements = [
        _Part(part.items, offsets[part.rows] + place, element)
        for part in lists
        for place, element in enumerate(cast(list[object], part.tree))
    ]
    return Ragged(_join_elements(elements, f"{path}[:]", join) if elements else join([]), offsets)


def _join_elements(parts: Sequence[_Part], path: str, join: Callable[[Sequence[ResultRun]], Ragged]) -> object:
    """A pytree of arrays and `Ragged`s, with a row for each element."""
    flat = [jax.tree.flatten(part.tree, lambda node: isinstance(node, (list, _Block, Ragged))) for part in parts]
    forms = [(treedef, list(map(type, fields))) for fields, treedef in flat]
    for part, form in zip(parts, forms):
        if form != forms[0] or not form[1] or not {list, _Block}.issuperset(form[1]):
            owner = locate(f"Item {part.items[0]}", path)
            raise RaggedError(f'{owner} has an element of another kind, but out="ragged" needs results {_ALIKE}.')
    treedef = flat[0][1]
    joined = []
    for step, fields in zip(paths_of(treedef), zip(*(fields for fields, _ in flat))):
        own = [part._replace(tree=field) for part, field in zip(parts, fields)]
        joined.append((_join_lists if isinstance(fields[0], list) else _join_blocks)(own, path + step, join))
    return treedef.unflatten(joined)


def _join_blocks(parts: Sequence[_Part], path: str, join: Callable[[Sequence[ResultRun]], Ragged]) -> object:
    """Scalars become one array, and arrays a `Ragged`."""
    blocks = [cast(_Block, part.tree) for part in parts]
    by_item = [ResultRun(part.items, _ONE_ARRAY, [block]) for part, block in zip(parts, blocks)]
    _check_alike(by_item, 'out="ragged"', slice(1, None), f"{_ALIKE}, unlike those at {path}.")
    are_scalars = not blocks[0].shapes.shape[1]
    if are_scalars:
        blocks = [block._replace(shapes=np.ones((1, 1), np.int64), data=block.data[:, None]) for block in blocks]
    joined = join([ResultRun(part.rows, _ONE_ARRAY, [block]) for part, block in zip(parts, blocks)])
    return joined.values if are_scalars else joined


def _join_runs(runs: Sequence[ResultRun], offsets: np.ndarray, as_jax: bool) -> object:
    positions = _positions(runs)

    @functools.cache
    def rows(number: int, padded: int) -> tuple[np.ndarray, np.ndarray]:
        """Which rows of a block are real, and where they go."""
        starts = offsets[:-1][positions[number], None]
        stops = offsets[1:][positions[number], None]
        targets = starts + np.arange(padded)
        real = targets < stops
        return real, targets[real]

    def leaf(blocks: Sequence[_Block]) -> Array:
        shape = blocks[0].shape(0)[1:]

        def place(array: np.ndarray, number: int, data: np.ndarray) -> None:
            if math.prod(data.shape):
                real, targets = rows(number, data.shape[1])
                array[targets] = data[(slice(None), slice(None), *map(slice, shape))][real]

        return _assembled(blocks, (int(offsets[-1]), *shape), place, as_jax)

    return runs[0].structure.build(map(leaf, zip(*(run.blocks for run in runs))))


def _join_apart(runs: Sequence[ResultRun], _: np.ndarray, as_jax: bool) -> object:
    """For runs of one item, without padding."""

    def leaf(blocks: Sequence[_Block]) -> Array:
        column = [block.data[0] for block in blocks]
        if is_traced(column) or is_key(column[0].dtype):
            return jnp.concatenate(column)
        return jax.device_put(np.concatenate(column)) if as_jax else np.concatenate(column)

    in_order = sorted(runs, key=lambda run: run.index[0])
    return runs[0].structure.build(map(leaf, zip(*(run.blocks for run in in_order))))
