"""Prompts of mixed length for `gpt2.generate`, and the same decoding batched by hand."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from bench.harness.measure import Runner
from bench.peers import padding
from bench.stepping import gpt2
from bench.stepping.contest import Contest
from bench.stepping.gpt2 import Cache, Request, Size, State, Weights
from bench.workloads import sizes
from bench.workloads.weights import replicate

ITEMS = 128
_FEWEST_NEW = 4
_PREFILL_ROWS = 16  # On each device.

Group = tuple[jax.Array, jax.Array]  # Prompts padded to their longest, and their lengths.


def decode_batch(size: Size, weights: Weights, groups: list[Group], stop_after: jax.Array) -> jax.Array:
    """Each group, longest first, has its own prefill. Then all decode in one loop, until the last has stopped.

    The loop is outside `vmap`, and every item writes the same row of its cache, so a step copies no cache.
    """
    longest = groups[0][0].shape[1]
    rows = jnp.arange(longest + size.new)

    def begin(prompt: jax.Array, length: jax.Array) -> tuple[jax.Array, list[Cache]]:
        x, caches = gpt2.prefill(size, weights, prompt)
        return x[length - 1], gpt2.extended(caches, len(rows) - len(prompt))

    def one_step(
        count: jax.Array, token: jax.Array, caches: list[Cache], length: jax.Array
    ) -> tuple[jax.Array, list[Cache]]:
        row = longest + count - 1
        x = weights.words[token] + weights.positions[length + count - 1]
        return gpt2.advance(size, weights, x, caches, row, (rows < length) | ((longest <= rows) & (rows <= row)))

    def step(state: State) -> State:
        count, tokens, caches = state
        token, caches = jax.vmap(partial(one_step, count))(tokens[count - 1], caches, lengths)
        return count + 1, tokens.at[count].set(token), caches

    lengths = jnp.concatenate([lengths for _, lengths in groups])
    last, caches = jax.tree.map(lambda *parts: jnp.concatenate(parts), *(jax.vmap(begin)(*group) for group in groups))
    tokens = jnp.zeros((size.new, len(last)), int).at[0].set(jax.vmap(partial(gpt2.likeliest, weights))(last))
    _, tokens, _ = jax.lax.while_loop(lambda state: state[0] < stop_after.max(), step, (jnp.array(1), tokens, caches))
    return jnp.where(jnp.arange(size.new) < stop_after[:, None], tokens.T, 0)


def by_hand(size: Size, rows: int, weights: Weights, mesh: Mesh) -> Runner:
    """Sorts by the prompt's length, and decodes `rows` at a time on each device. When an item stops is not known."""
    weights = replicate(weights, mesh)
    split = PartitionSpec("data")
    specs = (PartitionSpec(), split, split)
    program = jax.jit(
        jax.shard_map(partial(decode_batch, size), mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
    )

    def run(items: list[Request]) -> list[np.ndarray]:
        lengths = padding.lengths_of([item.prompt for item in items])
        prompts = np.zeros((len(items), lengths.max()), np.int32)
        padding.pad_lengths(prompts, [item.prompt for item in items], lengths[:, None])
        stop_after = np.array([item.stop_after for item in items])
        order = np.pad(np.argsort(-lengths, kind="stable"), (0, -len(items) % mesh.size), "edge")
        launched = []
        for dealt in _cut(order.reshape(-1, mesh.size), rows):
            groups = [group.T.ravel() for group in _cut(dealt, _PREFILL_ROWS)]
            data: Any = [(prompts[group, : lengths[group[0]]], lengths[group]) for group in groups]
            indices = dealt.T.ravel()
            launched.append((indices, program(weights, *padding.shard((data, stop_after[indices]), mesh))))
        tokens = np.empty((len(items), size.new), np.int32)
        for indices, result in launched:
            tokens[indices] = result
        return list(tokens)

    return run


def _cut(array: np.ndarray, rows: int) -> list[np.ndarray]:
    return [array[start : start + rows] for start in range(0, len(array), rows)]


def requests(rng: np.random.Generator, count: int, size: Size, *, stopping: bool) -> list[Request]:
    prompts = [rng.integers(size.vocabulary, size=length, dtype=np.int32) for length in sizes.sentences(rng, count)]
    stops = rng.integers(_FEWEST_NEW if stopping else size.new, size.new + 1, count)
    return [Request(prompt, np.array(stop, np.int32)) for prompt, stop in zip(prompts, stops)]


def contest(rng: np.random.Generator, count: int, small: bool, *, stopping: bool) -> Contest:
    size = gpt2.SMALL if small else gpt2.DISTILGPT2
    items = requests(rng, count, size, stopping=stopping)
    peers = {"together": partial(by_hand, size, count), "sorted-32": partial(by_hand, size, 32)}
    return Contest(partial(gpt2.generate, size), gpt2.draw(rng, size), items, peers, tolerance=0)
