"""Which of a call's arguments are mapped, and their items."""

from collections.abc import Sequence

from raggedshard._batch.batch import Batch
from raggedshard._batch.containers import as_lists
from raggedshard._batch.unpack import unpack_items
from raggedshard._core.errors import RaggedError
from raggedshard._run.function import PerItem, check_key
from raggedshard._run.task import Task
from raggedshard._sharded.shard import gathered


def check_in_axes(in_axes: object) -> tuple[int | None, ...]:
    axes = tuple(in_axes) if isinstance(in_axes, (tuple, list)) else (in_axes,)
    if not axes or not all(axis is None or (type(axis) is int and axis == 0) for axis in axes):
        raise RaggedError(
            f"in_axes must be 0 (mapped), None (shared) or a tuple of those, one per argument; got {in_axes!r}."
        )
    return tuple(None if axis is None else 0 for axis in axes)


def mapped_positions(task: Task, args: Sequence[object], kwargs: dict[str, object]) -> list[int]:
    for arg in (*args, *kwargs.values()):
        if isinstance(arg, PerItem):
            check_key(arg)
    axes = task.in_axes
    positions = [i for i, arg in enumerate(args) if axes[min(i, len(axes) - 1)] == 0 and not isinstance(arg, PerItem)]
    if not positions:
        raise RaggedError(
            f"None of the {len(args)} positional argument(s) is mapped by in_axes={axes}. Pass the items by "
            "position, where in_axes has a 0; keyword arguments are shared."
        )
    return positions


def _container(arg: object) -> object:
    if isinstance(arg, Batch):
        return unpack_items(arg, None, weak=True)
    return arg if isinstance(arg, (list, tuple)) else gathered(arg)


def item_lists(args: Sequence[object], positions: Sequence[int]) -> list[Sequence[object]]:
    lists: list[Sequence[object]] = [items for i in positions if isinstance(items := args[i], (list, tuple))]
    if len(lists) < len(positions):
        lists = as_lists({f"Argument {i}": _container(args[i]) for i in positions})
    for position, items in zip(positions, lists):
        if len(items) != len(lists[0]):
            raise RaggedError(
                f"The mapped arguments differ in length: argument {positions[0]} has {len(lists[0])} items and "
                f"argument {position} has {len(items)}, so item {min(len(items), len(lists[0]))} has no partner. "
                "Give each one entry per item, or share an argument with in_axes=None."
            )
    return lists
