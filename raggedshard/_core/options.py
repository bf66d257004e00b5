"""The keyword options that several entry points share, checked in one place."""

import dataclasses
import difflib
import functools
import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, TypeAlias, TypedDict

import jax
from jax.sharding import Mesh

from raggedshard._core.errors import RaggedError
from raggedshard._core.mesh import DataMesh, choose_data_mesh

DEFAULT_BUCKETS = 16

Out: TypeAlias = Literal["numpy", "jax", "batch", "stack", "ragged"] | None


class LayoutOptions(TypedDict, total=False):
    """Taken by everything that packs."""

    padding: Literal["auto", "none", "manual"]
    pattern: str | tuple[Any, ...] | dict[Any, Any] | None
    buckets: Any
    cost: Callable[[Any], float] | None
    mesh: Mesh | None
    data_axis: str | tuple[str, ...] | None


class RunOptions(LayoutOptions, total=False):
    """Taken by everything that calls a function."""

    out: Out
    fallback: Literal["warn", "error"]
    max_bytes: int
    progress: bool


def check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise RaggedError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_count(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise RaggedError(f"{name} must be an integer of at least {least}; got {value!r}.")
    return int(value)


def _frozen_pattern(pattern: object) -> Hashable:
    entries = pattern if isinstance(pattern, tuple) else (pattern,)
    if all(entry is None or isinstance(entry, str) for entry in entries):
        return pattern
    leaves = jax.tree.leaves_with_path(entries[0] if len(entries) == 1 else entries)
    if not all(isinstance(text, str) for _, text in leaves):
        raise RaggedError(f'pattern must be a string such as "n, 3", or a tuple or dict of those; got {pattern!r}.')
    return frozenset((jax.tree_util.keystr(path), text) for path, text in leaves)


@dataclasses.dataclass(frozen=True)
class Options:
    padding: str = "auto"
    pattern: str | tuple[str | None, ...] | frozenset[tuple[str, str]] | None = None  # The last is by path.
    buckets: Any = DEFAULT_BUCKETS
    cost: Callable[[Any], float] | None = None
    mesh: Mesh | None = None
    data_axis: str | tuple[str, ...] | None = None
    out: Out = None
    fallback: str = "warn"
    max_bytes: int = 2**28
    progress: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any], allowed: type[LayoutOptions]) -> "Options":
        """Check `given`, whose keys must be among those of the TypedDict `allowed`."""
        known = sorted(allowed.__optional_keys__)
        for name in given.keys() - known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The shared options are {', '.join(known)}."
            raise TypeError(f"Unexpected keyword argument {name!r}. {hint}")
        frozen = {k: tuple(v) for k, v in given.items() if k in ("pattern", "data_axis") and isinstance(v, list)}
        frozen |= {"pattern": _frozen_pattern(frozen.get("pattern", given.get("pattern")))}
        options = cls(**{**given, **frozen})
        check_choice("padding", options.padding, ("auto", "none", "manual"))
        check_choice("out", options.out, (None, "numpy", "jax", "batch", "stack", "ragged"))
        check_choice("fallback", options.fallback, ("warn", "error"))
        check_count("max_bytes", options.max_bytes)
        if not isinstance(options.progress, bool):
            raise RaggedError(f"progress must be True or False; got {options.progress!r}.")
        if options.cost is not None and not callable(options.cost):
            raise RaggedError(f"cost must be a function from an item's shape to a number; got {options.cost!r}.")
        return options

    @functools.cached_property
    def essential(self) -> "Options":
        """Without those that change no program on a given mesh."""
        out = "stack" if self.out == "stack" else None
        return dataclasses.replace(self, out=out, fallback="warn", mesh=None, data_axis=None)

    def data_mesh(self) -> DataMesh:
        return choose_data_mesh(self.mesh, self.data_axis)
