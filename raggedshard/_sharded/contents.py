"""All that the arguments of a call hold, by the names that a user would write."""

import collections
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import equinox as eqx
import jax
import numpy as np

from raggedshard._core.leaves import is_array
from raggedshard._interop import flax
from raggedshard._sharded.layouts import is_batch

_MOST_ENTRIES = 10_000  # Of a container in a plain object, which may be a whole data set.
_MOST_DEPTH = 3  # Of plain objects in each other.
_LIBRARIES = sys.stdlib_module_names | {"raggedshard", "jax", "jaxlib", "numpy"}

Call: TypeAlias = tuple[Callable[..., object], tuple[object, ...], dict[str, object]]  # A function and its arguments.


class Entry(NamedTuple):
    value: object  # For a container, its type and static data.
    is_private: bool  # Whether it lies in an attribute that may be a cache.


def _named(fn: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, object]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        parameters = []
    names = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{position}]" for position in range(len(names), len(args))]
    return {"fn": fn, **dict(zip(names, args)), **kwargs}


def _attributes(node: object) -> dict[str, object]:
    if type(node) is not types.SimpleNamespace and type(node).__module__.partition(".")[0] in _LIBRARIES:
        return {}
    if isinstance(node, type) or is_array(node):
        return {}
    slots = [one for cls in type(node).__mro__ for one in vars(cls).values() if inspect.ismemberdescriptor(one)]
    found = {slot.__name__: getattr(node, slot.__name__, None) for slot in slots} | getattr(node, "__dict__", {})
    return {name: value for name, value in found.items() if isinstance(name, str) and not name.startswith("__")}


def _keeps_changes(node: object) -> bool:
    """Changes to NNX objects reach the caller. Equinox marks a state as used when it makes the next one."""
    return flax.is_object(node) or isinstance(node, eqx.nn.State)


def contents(call: Call, *, mutable: bool) -> dict[str, Entry]:
    """The leaves, containers and static fields of a function and its arguments, by path.

    With `mutable`, it enters plain objects, and leaves out those whose changes are not lost.
    """
    found: dict[str, Entry] = {}
    inside: set[int] = set()  # A plain object may hold cycles.

    def visit(node: object, path: str, depth: int, is_private: bool) -> None:
        found[path] = Entry(node, is_private)
        if is_batch(node) or id(node) in inside or (mutable and _keeps_changes(node)):
            return
        if depth and isinstance(node, (list, tuple, dict)) and len(node) > _MOST_ENTRIES:
            found[path] = Entry((type(node), len(node)), is_private)
            return
        if depth and isinstance(node, (set, collections.deque, np.ndarray)):  # These change with no sign outside.
            sign = node.flat[:_MOST_ENTRIES].tobytes() if isinstance(node, np.ndarray) else len(node)
            found[path] = Entry((id(node), sign), is_private)
            return
        if isinstance(node, dict) and depth:  # Its keys need not be sortable.
            data = dict
            children = [(f"[{key!r}]", child) for key, child in node.items()]
        else:
            keyed, treedef = jax.tree.flatten_with_path(node, lambda child: child is not node)
            data = treedef.node_data()
            children = [(jax.tree_util.keystr(key), child) for key, child in keyed] if data else []
        if data:
            found[path] = Entry(data, is_private)
        elif not mutable or depth >= _MOST_DEPTH:
            return
        inside.add(id(node))
        if inspect.ismethod(node):
            visit(node.__self__, f"{path}.__self__", depth + 1, is_private)
        for key, child in children:
            visit(child, path + key, depth, is_private)
        for name, value in _attributes(node).items():
            is_cache = name.startswith("_") or isinstance(getattr(type(node), name, None), functools.cached_property)
            if not data:
                visit(value, f"{path}.{name}", depth + 1, is_private or is_cache)
            elif not any(value is child for _, child in children):
                found.setdefault(f"{path}.{name}", Entry(value, is_private or is_cache))
        inside.remove(id(node))

    for name, value in _named(*call).items():
        visit(value, name, 0, False)
    return found
