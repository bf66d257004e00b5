"""What tells one source from another, without running the user's code on any item. A stored state holds it."""

import collections
import dataclasses
import enum
import functools
import inspect
import json
import numbers
import os
import re
import zlib
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any, TypeAlias, TypeGuard

import jax
import numpy as np

from raggedshard._batch.containers import known_length
from raggedshard._interop.sources.source_items import comes_from, digest, sampled

Identity: TypeAlias = Mapping[str, int | str]

IN_MEMORY = (list, tuple, range, np.ndarray, jax.Array)
AUGMENTATION = "random_map"  # The entry in which processes that share out a source may differ.

_OF_GRAIN = {"pipeline", "arguments", AUGMENTATION}
_ADDED = {*_OF_GRAIN, "items"}  # The entries that states of earlier releases lack.

# Grain describes no pipeline in public. These attributes of its steps and their iterators decide which items come, and
# unlike the rest, they depend neither on the machine nor on how far the pipeline has got.
_INPUTS = ("_parents", "_map_parent", "_iter_parent", "_maybe_nonnative_parent", "_source", "_datasets")
_SETTINGS = (
    *("_seed", "_global_seed", "_window_size", "_num_epochs", "_reseed_each_epoch", "_batch_size", "_drop_remainder"),
    *("start", "stop", "step", "_start", "_step", "_indices"),
    *("_proportions", "_selection_map", "_cycle_length", "_map_fn", "_filter_fn"),
)
_NEUTRAL = ("Prefetch", "WithOptions", "WithSeed", "MpContext")  # In the names of steps that pass on what they get.

# A step's other arguments count too, unless they name its inputs, its place, or how the machine is to run it.
_NO_ARGUMENT = re.compile(r"parent|source|datasets|ds$|row_group|options|buffer|thread|profil|_fn$|_name$")
_KEPT_AS = ("_config", "_paths", "_pq_path", "_read_kwargs")  # Arguments that are kept under another name.


def sample(items: Sequence[object] | np.ndarray | jax.Array) -> int:
    return digest([items[i] for i in sampled(len(items))])


def of_sequence(source: Any) -> Identity:
    if isinstance(source, IN_MEMORY):
        return {"type": "sequence", "length": len(source), "sample": sample(source)}
    if comes_from(source, "datasets"):
        from raggedshard._interop.sources.hugging_face import sample_of

        rows = sample_of(source)
        if rows is not None:
            return {"type": "datasets", "length": len(source), "sample": rows}
    kind = "grain" if comes_from(source, "grain") else type(source).__name__
    return {"type": kind, "length": len(source), **_pipeline(source), **_order(source)}


def _order(source: object) -> Identity:
    """Of a `deque`, or of PyTorch's `Subset`, which `random_split` draws anew in each run unless it is seeded."""
    if isinstance(source, collections.deque):
        return {"items": sample(source)}
    indices = []
    while comes_from(source, "torch") and {"indices", "dataset"} <= vars(source).keys():
        indices.append(np.asarray(vars(source)["indices"], np.int64).tobytes())
        source = vars(source)["dataset"]
    return {"items": zlib.crc32(b"".join(indices))} if indices else {}


def of_iterable(source: object) -> Identity:
    return {"type": source.__name__ if inspect.isgenerator(source) else type(source).__name__, **_pipeline(source)}


def differences(stored: Identity, own: Identity, ignored: Collection[str] = ()) -> set[str]:
    names = (stored.keys() | (own.keys() - _ADDED)) - set(ignored)
    return {name for name in names if stored.get(name) != own.get(name)}


def is_another_pipeline(differing: set[str]) -> bool:
    return bool(differing) and differing <= _OF_GRAIN


def inputs_of(step: object) -> list[object]:
    """What a step of a Grain pipeline reads from."""
    own = getattr(step, "__dict__", {})
    found = []
    for value in (own[key] for key in _INPUTS if key in own):
        found += value if _are_steps(value) else [value]
    return found


def _are_steps(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, (list, tuple)) and all(comes_from(inner, "grain") for inner in value)


def _pipeline(source: object) -> dict[str, int]:
    if not comes_from(source, "grain"):
        return {}
    apart: dict[str, list[object]] = {AUGMENTATION: [], "arguments": [], "items": []}
    facts = {"pipeline": _described(source, apart), **apart}
    return {name: zlib.crc32(json.dumps(value).encode()) for name, value in facts.items() if value}


def _described(value: object, apart: dict[str, list[object]]) -> Any:
    """A part of a Grain pipeline, in JSON's types. The seeds of random maps, and further arguments, go `apart`."""
    if value is None or isinstance(value, numbers.Real):
        return np.asarray(value).tolist()
    if comes_from(value, "grain") and not callable(value):
        own = getattr(value, "__dict__", {})
        name = type(value).__name__
        inputs = [_described(own[key], apart) for key in _INPUTS if key in own]
        if "RandomMap" in name:
            apart[AUGMENTATION].append(_described(getattr(own.get("_rng_pool", value), "_seed", None), apart))
            own = {key: inner for key, inner in own.items() if key != "_seed"}
        if any(word in name for word in _NEUTRAL):
            return [step for steps in inputs for step in steps]
        apart["arguments"] += _arguments(value)
        settings = {key: _described(own[key], apart) for key in _SETTINGS if key in own}
        return [[name, known_length(value), settings, inputs]]
    if _are_steps(value):
        return [step for inner in value for step in _described(inner, apart)]
    if isinstance(value, IN_MEMORY) or (comes_from(value, "datasets") and hasattr(value, "__len__")):
        return of_sequence(value)
    apart["items"] += _order(value).values()
    while isinstance(value, functools.partial):
        value = value.func
    value = value.__self__ if inspect.ismethod(value) else value
    return [getattr(value, "__name__", type(value).__name__), known_length(value)]


def _arguments(step: object) -> list[object]:
    """What Grain's own constructors were given, as far as the step keeps it."""
    classes = [base for base in type(step).__mro__ if base.__module__.startswith("grain.")]
    names = {name for base in classes for name in inspect.signature(base.__init__).parameters}
    keys = {f"_{name}" for name in names if not _NO_ARGUMENT.search(name)}.union(_KEPT_AS).difference(_SETTINGS)
    own = getattr(step, "__dict__", {})
    return [[key, _plain(own[key])] for key in sorted(keys & own.keys())]


def _plain(value: object) -> object:
    """In JSON's types, and the same in every run. A file is known by its name, wherever it has been moved."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, (str, os.PathLike)):
        return os.path.basename(value)
    if isinstance(value, (numbers.Real, np.ndarray, np.generic)):
        return str(np.asarray(value).tolist())
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    if isinstance(value, Set):
        return sorted(map(str, value))
    if isinstance(value, Mapping):
        return sorted([str(key), json.dumps(_plain(inner))] for key, inner in value.items())
    if dataclasses.is_dataclass(value) and value.__module__.startswith("grain."):
        return _plain(vars(value))
    return getattr(value, "__name__", type(value).__name__)
