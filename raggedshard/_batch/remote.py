"""Items across processes. Each learns the others' kinds and shapes, so that all make the same plan."""

import io
import itertools
import pickle
import pkgutil
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from raggedshard._batch.items import Items
from raggedshard._core.cache import Cache
from raggedshard._core.errors import RaggedError
from raggedshard._core.mesh import DataMesh
from raggedshard._hosts import processes
from raggedshard._jax import compat
from raggedshard._plan.layout import Layout
from raggedshard._plan.signature import Group, Kind

_pickled: Cache[bytes] = Cache(1024)
_kinds: Cache[Kind] = Cache(1024)


class RemoteItems(NamedTuple):
    """One process's items, without their data."""

    items: int
    groups: list[tuple[bytes, np.ndarray, np.ndarray]]

    @classmethod
    def of(cls, groups: Sequence[Group], items: int) -> "RemoteItems":
        return cls(items, [(_pickled.get(g.kind, lambda g=g: _pickle(g)), g.index, g.dims) for g in groups])


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: object) -> tuple[Callable[[str], object], tuple[str]]:
        """What is equal only to itself goes by its name in its module: a wrapped function, a lambda, a sentinel."""
        if type(obj).__eq__ is object.__eq__ and not isinstance(obj, type) and obj is not pkgutil.resolve_name:
            home = getattr(obj, "__module__", "")
            own = getattr(obj, "__name__", "")
            found = vars(sys.modules[home]) if home in sys.modules else {}
            for name in [own] if home == "__main__" else [own, *found]:  # A script's variables may differ by process.
                if found.get(name) is obj:
                    return pkgutil.resolve_name, (f"{home}:{name}",)
        return NotImplemented


def _pickle(group: Group) -> bytes:
    try:
        file = io.BytesIO()
        _Pickler(file).dump(group.kind)
        return file.getvalue()
    except Exception as error:
        raise RaggedError(
            f"Item {group.index[0]} has a part that is no array and cannot be described to the other processes "
            f"({error}). Define its class or function at the top level of a module, or leave it out."
        ) from error


def merge(outlines: Sequence[RemoteItems]) -> list[Group]:
    """The groups of all processes, with items numbered in process order.

    Even a process's own kinds are read back from their pickles, or two might be equal here and not elsewhere.
    """
    parts: dict[Kind, list[tuple[np.ndarray, np.ndarray]]] = {}
    for outline, first in zip(outlines, itertools.accumulate((o.items for o in outlines), initial=0)):
        for kind, index, dims in outline.groups:
            parts.setdefault(_kinds.get(kind, lambda kind=kind: pickle.loads(kind)), []).append((index + first, dims))
    groups = [Group(kind, *map(np.concatenate, zip(*pieces))) for kind, pieces in parts.items()]
    return [group.take(group.index.argsort(kind="stable")) for group in groups]  # Two kinds may have become one.


def among(own: Items, outlines: Sequence[RemoteItems], data_mesh: DataMesh) -> Items:
    """The global batch, in which only this process's items have arrays."""
    shares = tuple(outline.items for outline in outlines)
    starts = np.cumsum((0, *shares))
    first = int(starts[data_mesh.rank])

    def name(index: int) -> str:
        rank = int(np.searchsorted(starts, index, "right")) - 1
        return own.name(index - first) if rank == data_mesh.rank else f"An item of process {data_mesh.processes[rank]}"

    texts = {index + first: strings for index, strings in own.texts.items()}
    return own._replace(
        groups=merge(outlines), arrays=own.arrays._replace(first=first), texts=texts, name=name, shares=shares
    )


def pooled(read: Callable[[], Items], data_mesh: DataMesh, *, owned: bool) -> Items:
    """What `read` gives: `owned` items join the other processes', and the rest must be the same in all."""
    if len(data_mesh.processes) == 1:
        return read()
    if not owned:
        items = read()
        if not compat.tracing():
            leaves = (
                (items.name(index), leaf) for index in range(items.arrays.size) for leaf in items.arrays.of(index)
            )
            processes.require_same(
                data_mesh.mesh,
                leaves,
                "A tree must be the same in all. For a process's own, pass a mesh of its own devices.",
            )
        return items
    found: list[Items] = []

    def outline() -> RemoteItems:
        own = read()
        found.append(own)
        if own.traced:
            raise RaggedError(
                "With several processes a list holds each one's own items, but traced values are common to all. "
                "Pack the items outside the transformation and pass the Batch in, or use rs.tree_map."
            )
        return RemoteItems.of(own.groups, own.arrays.size)

    outlines = processes.agree(data_mesh.mesh, outline)
    return among(found[0], outlines, data_mesh)


def confirm(data_mesh: DataMesh, layouts: Callable[[], Sequence[Layout]]) -> None:
    """Check that all processes are about to run one program. Otherwise they would hang, or mix up their data."""

    def digest() -> int:
        facts = [
            ([(str(cell.signature), cell.bucket, cell.tile) for cell in one.cells], one.slabs, one.slots, one.capacity)
            for one in layouts()
        ]
        return zlib.crc32(repr(facts).encode())

    if len(data_mesh.processes) > 1 and len(set(processes.agree(data_mesh.mesh, digest))) > 1:
        raise RaggedError(
            "The processes planned different layouts. Make the same calls in each, in the same order, with the "
            "same function and options."
        )
