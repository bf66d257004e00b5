"""Mappings inside mappings, against flattening by hand: `python -m bench.nested`."""

import argparse
import functools
import json
import statistics
import sys
from collections.abc import Callable
from typing import NamedTuple, cast

import awkward as ak
import jax
import jax.numpy as jnp
import numpy as np

import raggedshard as rs
from bench.harness.errors import BenchError
from bench.harness.flags import parse_study
from bench.harness.measure import Runner, say, warm

_OURS, _PEER = "raggedshard", "by hand"
_COMPLETIONS = 8
_HEADS = 4
_WORDS = 1000

Layer = dict[str, jax.Array]
Cache = list[tuple[jax.Array, jax.Array]]  # By layer, the keys and the values.


class Model(NamedTuple):
    words: jax.Array
    layers: list[Layer]


class Group(NamedTuple):
    prompt: np.ndarray
    completions: list[np.ndarray]


class Contest(NamedTuple):
    runners: dict[str, Runner]
    batch: list[Group] | list[ak.Array]
    target: float  # Of the peer's speed.


def _model(rng: np.random.Generator, width: int, depth: int) -> Model:
    def matrix(rows: int, columns: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal((rows, columns), np.float32) / np.float32(rows**0.5))

    def layer() -> Layer:
        shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        return {name: matrix(rows * width, columns * width) for name, (rows, columns) in shapes.items()}

    return Model(matrix(_WORDS, width), [layer() for _ in range(depth)])


def _decode(model: Model, tokens: jax.Array, cache: Cache | None = None) -> tuple[jax.Array, Cache]:
    """The tokens follow those in the `cache`."""
    x = model.words[tokens]
    own = []
    for number, layer in enumerate(model.layers):
        q, k, v = jnp.unstack((jax.nn.standardize(x) @ layer["qkv"]).reshape(len(x), 3, _HEADS, -1), axis=1)
        own.append((k, v))
        if cache is None:
            attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        else:
            k, v = (jnp.concatenate(pair) for pair in zip(cache[number], (k, v)))
            sees = jnp.arange(len(k)) <= jnp.arange(len(k) - len(q), len(k))[:, None]
            attended = jax.nn.dot_product_attention(q, k, v, mask=sees)
        x += attended.reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    return x, own


def _likelihood(model: Model, states: jax.Array, completion: jax.Array) -> jax.Array:
    """Of each token after the first."""
    logs = jax.nn.log_softmax(jax.nn.standardize(states) @ model.words.T)
    return jnp.take_along_axis(logs[:-1], completion[1:, None], axis=1).mean()


def _of_pair(model: Model, prompt: jax.Array, completion: jax.Array) -> jax.Array:
    states, _ = _decode(model, jnp.concatenate([prompt, completion]))
    return _likelihood(model, states[len(prompt) :], completion)


def _of_group(model: Model, group: Group) -> jax.Array:
    _, cache = _decode(model, jnp.asarray(group.prompt))

    def score(completion: jax.Array) -> jax.Array:
        return _likelihood(model, _decode(model, completion, cache)[0], completion)

    return rs.map(score, out="stack")(group.completions)


def completions(quick: bool) -> Contest:
    """The peer is a mapping too, over each completion with a copy of its prompt."""
    rng = np.random.default_rng(0)
    model = _model(rng, *((16, 1) if quick else (256, 4)))

    def group(length: int) -> Group:
        lengths = rng.integers(length * 3 // 4, length * 5 // 4 + 1, _COMPLETIONS)
        return Group(rng.integers(_WORDS, size=2 * length), [rng.integers(_WORDS, size=n) for n in lengths])

    nested = rs.map(_of_group, in_axes=(None, 0), fallback="error")
    flat = rs.map(_of_pair, in_axes=(None, 0), out="stack", fallback="error")

    def pairs(groups: list[Group]) -> np.ndarray:
        prompts = [one.prompt for one in groups for _ in one.completions]
        return np.asarray(flat(model, prompts, [x for one in groups for x in one.completions]))

    runners = {_PEER: pairs, _OURS: lambda groups: np.concatenate(nested(model, groups))}
    return Contest(runners, [group(length) for length in rng.integers(16, 65, 3 if quick else 32).tolist()], 1.5)


@functools.partial(jax.jit, static_argnums=3)
def _segment_sums(hits: jax.Array, muon_of_hit: jax.Array, event_of_muon: jax.Array, events: int) -> jax.Array:
    muons = jnp.sqrt(jax.ops.segment_sum(hits**2, muon_of_hit, len(event_of_muon), indices_are_sorted=True))
    return jax.ops.segment_sum(muons, event_of_muon, events, indices_are_sorted=True)


def _by_segments(events: ak.Array) -> np.ndarray:
    """It compiles for each total length, which the timing leaves out."""

    def owners(lists: ak.contents.ListOffsetArray) -> np.ndarray:
        return np.arange(len(lists), dtype=np.int32).repeat(np.diff(np.asarray(lists.offsets)))

    outer = cast(ak.contents.ListOffsetArray, events.layout)
    muons = cast(ak.contents.ListOffsetArray, outer.content)
    hits = cast(ak.contents.NumpyArray, muons.content).data
    return np.asarray(_segment_sums(hits, owners(muons), owners(outer), len(events)))


def events(quick: bool) -> Contest:
    """Events of 0 to 4 muons, each with 1 to 16 hits."""
    rng = np.random.default_rng(0)
    muons = rng.integers(0, 5, 20_000 if quick else 10**6)
    hits = rng.integers(1, 17, muons.sum())
    batch = ak.unflatten(ak.unflatten(rng.standard_normal(hits.sum(), np.float32), hits), muons)
    norms = rs.map(lambda hits: jnp.sqrt((hits**2).sum()), reduce="sum")
    mapped = rs.map(norms, out="stack", fallback="error")
    return Contest({_PEER: lambda one: _by_segments(*one), _OURS: lambda one: np.asarray(mapped(*one))}, [batch], 0.8)


def measure(make: Callable[[bool], Contest], options: argparse.Namespace) -> dict[str, object]:
    say(make.__name__)
    runners, batch, target = make(options.quick)
    found = warm(runners, runners[_PEER], [batch], options.repeats, 1e-4)
    speeds = [theirs / ours for theirs, ours in zip(found[_PEER].seconds, found[_OURS].seconds)]
    speed = statistics.median(speeds)
    theirs, ours = (1e3 * statistics.median(found[who].seconds) for who in (_PEER, _OURS))
    print(
        f"{make.__name__}: {theirs:.0f} ms by hand and {ours:.0f} ms ours, a speed of {speed:.2f} ({min(speeds):.2f} "
        f"to {max(speeds):.2f}). At least {target}: {'met' if speed >= target else 'missed'}"
    )
    return {"part": make.__name__, "seconds": {who: one.seconds for who, one in found.items()}, "speeds": speeds}


def run(options: argparse.Namespace) -> None:
    jax.config.update("jax_num_cpu_devices", options.devices)
    rows = [measure(make, options) for make in (completions, events)]
    if options.json:
        options.json.write_text(json.dumps({"jax": jax.__version__, "rows": rows}, indent=2))


if __name__ == "__main__":
    try:
        run(
            parse_study(sys.argv[1:], "nested", __doc__, repeats=9, of="timed passes", quick="one pass, on little data")
        )
    except BenchError as error:
        sys.exit(f"error: {error}")
