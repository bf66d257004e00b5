"""What tells one source from another, without running the user's code on any item. A stored state holds it."""

import functools
import inspect
import json
import numbers
import zlib
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from raggedshard._batch.containers import known_length
from raggedshard._interop.sources.source_items import comes_from, digest, sampled

Identity: TypeAlias = Mapping[str, int | str]

IN_MEMORY = (list, tuple, range, np.ndarray, jax.Array)
AUGMENTATION = "random_map"  # The entry in which processes that share out a source may differ.

_ADDED = {"pipeline", AUGMENTATION}  # The entries that states of earlier releases lack.

# Grain describes no pipeline in public. These attributes of its steps and their iterators decide which items come, and
# unlike the rest, they depend neither on the machine nor on how far the pipeline has got.
_INPUTS = ("_parents", "_map_parent", "_iter_parent", "_maybe_nonnative_parent", "_source", "_datasets")
_SETTINGS = (
    *("_seed", "_global_seed", "_window_size", "_num_epochs", "_reseed_each_epoch", "_batch_size", "_drop_remainder"),
    *("start", "stop", "step", "_start", "_step", "_indices"),
    *("_proportions", "_selection_map", "_cycle_length", "_map_fn", "_filter_fn"),
)
_NEUTRAL = ("Prefetch", "WithOptions", "WithSeed", "MpContext")  # In the names of steps that pass on what they get.


def of_sequence(source: Any) -> Identity:
    if isinstance(source, IN_MEMORY):
        return {"type": "sequence", "length": len(source), "sample": digest([source[i] for i in sampled(len(source))])}
    if comes_from(source, "datasets"):
        from raggedshard._interop.sources.hugging_face import sample_of

        sample = sample_of(source)
        if sample is not None:
            return {"type": "datasets", "length": len(source), "sample": sample}
    kind = "grain" if comes_from(source, "grain") else type(source).__name__
    return {"type": kind, "length": len(source), **_pipeline(source)}


def of_iterable(source: object) -> Identity:
    return {"type": source.__name__ if inspect.isgenerator(source) else type(source).__name__, **_pipeline(source)}


def differences(stored: Identity, own: Identity, ignored: Collection[str] = ()) -> set[str]:
    names = (stored.keys() | (own.keys() - _ADDED)) - set(ignored)
    return {name for name in names if stored.get(name) != own.get(name)}


def is_another_pipeline(differing: set[str]) -> bool:
    return bool(differing) and differing <= _ADDED


def _pipeline(source: object) -> dict[str, int]:
    if not comes_from(source, "grain"):
        return {}
    seeds: list[object] = []
    facts = {"pipeline": _described(source, seeds), AUGMENTATION: seeds}
    return {name: zlib.crc32(json.dumps(value).encode()) for name, value in facts.items() if value}


def _described(value: object, seeds: list[object]) -> Any:
    """A part of a Grain pipeline, in JSON's types. The seeds of random maps are set apart."""
    if value is None or isinstance(value, numbers.Real):
        return np.asarray(value).tolist()
    if comes_from(value, "grain") and not callable(value):
        own = getattr(value, "__dict__", {})
        name = type(value).__name__
        inputs = [_described(own[key], seeds) for key in _INPUTS if key in own]
        if "RandomMap" in name:
            seeds.append(_described(getattr(own.get("_rng_pool", value), "_seed", None), seeds))
            own = {key: inner for key, inner in own.items() if key != "_seed"}
        if any(word in name for word in _NEUTRAL):
            return [step for steps in inputs for step in steps]
        settings = {key: _described(own[key], seeds) for key in _SETTINGS if key in own}
        return [[name, known_length(value), settings, inputs]]
    if isinstance(value, (list, tuple)) and all(comes_from(inner, "grain") for inner in value):
        return [step for inner in value for step in _described(inner, seeds)]
    if isinstance(value, IN_MEMORY) or (comes_from(value, "datasets") and hasattr(value, "__len__")):
        return of_sequence(value)
    while isinstance(value, functools.partial):
        value = value.func
    value = value.__self__ if inspect.ismethod(value) else value
    return [getattr(value, "__name__", type(value).__name__), known_length(value)]
