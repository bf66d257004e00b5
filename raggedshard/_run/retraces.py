"""Notice a function that is made anew for every call, or whose objects keep changing, and so compiles every time."""

import functools
import types
from collections.abc import Hashable

import jax

from raggedshard._core import errors
from raggedshard._core.cache import Cache
from raggedshard._core.leaves import StaticLeaf, Structure, split

_PATIENCE = 4
_MANY_STATES = 8
_seen: Cache[set[int]] = Cache(256)


def _may_hold_itself(tree: object) -> bool:
    """Flattening such a tree overflows the stack, and jaxlib then leaves the thread with no depth to call in."""
    opened: dict[int, object] = {}

    def is_repeat(node: object) -> bool:
        if id(node) in opened:
            return True
        if issubclass(type(node), (dict, list)):
            opened[id(node)] = node
        return False

    return any(id(leaf) in opened for leaf in jax.tree.leaves(tree, is_repeat))


def _essence(fn: object) -> tuple[types.CodeType, Hashable] | None:
    """A function's code, and what it holds apart from arrays. Twins agree in both."""
    held = None
    if isinstance(fn, functools.partial):
        fn, held = fn.func, (fn.args, fn.keywords)
    code = getattr(fn, "__code__", None)
    if code is None:
        return None
    try:
        cells = [cell.cell_contents for cell in getattr(fn, "__closure__", None) or ()]
        held = held, cells, getattr(fn, "__defaults__", None)
        return None if _may_hold_itself(held) else (code, split(held, "")[0])
    except (ValueError, ReferenceError):  # An empty cell, a value that cannot be hashed, or a dead proxy.
        return None


def note_new_state(change: str, count: int) -> None:
    """Called when a function is traced again, for the `count`-th time, because an object has changed."""
    if count == _MANY_STATES:
        errors.warn(
            f"The function or an argument holds an object that keeps changing ({change}), and each change is traced "
            "and compiled. Pass what changes as an array, and keep counters and logs in another object."
        )


def note_new_function(structure: Structure, context: Hashable) -> None:
    """Called when a call finds no engine. Warns once if that keeps happening to twins of one function."""
    for slot in structure.slots:
        if isinstance(slot, StaticLeaf) and (essence := _essence(slot.value)):
            twins = _seen.get((essence, context), set)
            if len(twins) < _PATIENCE:
                twins.add(id(slot.value))
                if len(twins) == _PATIENCE:
                    code = essence[0]
                    errors.warn(
                        f"The function {code.co_name} at {code.co_filename}:{code.co_firstlineno} is made anew for "
                        "every call, so every call traces and compiles again. Define it once, and pass the arrays "
                        "that it closes over as shared arguments (in_axes=None, or by keyword)."
                    )
