"""Items joined into one long array, with models rewritten to pool by segment sums. Graphs are joined as jraph does."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from bench.harness.errors import NotApplicable
from bench.peers import padding
from bench.peers.masked_models import linear
from bench.peers.padding import Batching, Launch
from bench.workloads.catalogue import Domain
from bench.workloads.models import Graph, GraphNet, Pooler

# The most that a launch holds on each device, on average. Tuned for a CPU, where a small launch stays in cache.
_NODES_AND_EDGES = 8192
_ROWS = 32_768
_SIZES_AN_OCTAVE = 8  # A launch's arrays are rounded up to one of these.


def graphs(model: Any, domain: Domain, mesh: Mesh) -> Batching:
    if not isinstance(model, GraphNet):
        raise NotApplicable("its items are not graphs")
    return Batching(lambda items: _graph_launches(items, mesh), _graph_net)


def rows(model: Any, domain: Domain, mesh: Mesh) -> Batching:
    if not isinstance(model, Pooler):
        raise NotApplicable("its model does more than pool rows")
    return Batching(lambda items: _row_launches(items, mesh), _pooler)


def _graph_net(model: GraphNet, data: tuple[Graph, jax.Array], counts: jax.Array) -> jax.Array:
    (nodes, edges), segments = data
    senders, receivers = edges[:, 0], edges[:, 1]
    x = linear(model.encoder, nodes)
    for layer in model.layers:
        messages = x.at[senders].get(mode="promise_in_bounds", wrap_negative_indices=False)
        x = x.at[receivers].add(messages, mode="promise_in_bounds", wrap_negative_indices=False)
        x = jax.nn.relu(linear(layer, x))
    return _pool(model, x, segments, counts)


def _pooler(model: Pooler, data: tuple[jax.Array, jax.Array], counts: jax.Array) -> jax.Array:
    x, segments = data
    return _pool(model, jnp.tanh(linear(model.encoder, x)), segments, counts)


def _pool(model: GraphNet | Pooler, x: jax.Array, segments: jax.Array, counts: jax.Array) -> jax.Array:
    means = jax.ops.segment_sum(x, segments, len(counts), indices_are_sorted=True) / counts[:, None]
    return linear(model.head, means)


def _graph_launches(items: Sequence[Graph], mesh: Mesh) -> Iterator[Launch]:
    """Edges are offset by their graph's first node. Those past the end join a spare node to itself."""
    nodes, edges = zip(*items)
    node_counts, edge_counts = padding.lengths_of(nodes), padding.lengths_of(edges)
    cuts = _cuts(node_counts + edge_counts, _NODES_AND_EDGES, mesh)
    most_nodes, most_edges, slots = _capacity(node_counts, cuts, 1), _capacity(edge_counts, cuts), _slots(cuts)
    for shares in _shares(cuts, mesh):
        graph = Graph(_join(nodes, shares, most_nodes), _join(edges, shares, most_edges))
        for block, share in zip(np.split(graph.edges, mesh.size), shares):
            offsets = np.repeat(node_counts[share].cumsum() - node_counts[share], edge_counts[share])
            block[: len(offsets)] += offsets[:, None]
            block[len(offsets) :] = most_nodes - 1
        yield _launch(graph, node_counts, shares, most_nodes, slots, mesh)


def _row_launches(items: Sequence[np.ndarray], mesh: Mesh) -> Iterator[Launch]:
    lengths = padding.lengths_of(items)
    cuts = _cuts(lengths, _ROWS, mesh)
    capacity, slots = _capacity(lengths, cuts), _slots(cuts)
    for shares in _shares(cuts, mesh):
        yield _launch(_join(items, shares, capacity), lengths, shares, capacity, slots, mesh)


def _cuts(costs: np.ndarray, most: int, mesh: Mesh) -> np.ndarray:
    """The bounds of runs of items of about equal cost: one for each device in each launch."""
    runs = mesh.size * -(-int(costs.sum()) // (padding.launch_size(most, mesh) * mesh.size))
    middles = costs.cumsum() - costs / 2
    return np.searchsorted(middles, np.linspace(0, costs.sum(), runs + 1))


def _shares(cuts: np.ndarray, mesh: Mesh) -> list[list[slice]]:
    """Each device's items, by launch."""
    runs = [slice(start, stop) for start, stop in itertools.pairwise(cuts.tolist())]
    return [runs[first : first + mesh.size] for first in range(0, len(runs), mesh.size)]


def _capacity(lengths: np.ndarray, cuts: np.ndarray, spare: int = 0) -> int:
    totals = np.diff(np.concatenate([[0], lengths.cumsum()])[cuts])
    return padding.round_up(int(totals.max()) + spare, _SIZES_AN_OCTAVE, 8)


def _slots(cuts: np.ndarray) -> int:
    """An unused slot costs little, so a few sizes will do."""
    return padding.round_up(int(np.diff(cuts).max()), 2, 64)


def _join(arrays: Sequence[np.ndarray], shares: list[slice], capacity: int) -> np.ndarray:
    """Each share's arrays end to end, in a block of `capacity` rows."""
    data = padding.aligned_zeros((len(shares) * capacity, *arrays[0].shape[1:]), arrays[0].dtype)
    for block, share in zip(data.reshape(len(shares), -1), shares):
        joined = padding.joined(arrays[share]) if arrays[share] else block[:0]
        block[: len(joined)] = joined
    return data


def _launch(data: Any, lengths: np.ndarray, shares: list[slice], capacity: int, slots: int, mesh: Mesh) -> Launch:
    """Rows past the end get a segment that does not exist, and are dropped."""
    segments, counts = np.full((mesh.size, capacity), slots, np.int32), np.ones((mesh.size, slots), np.int32)
    used = []
    for device, share in enumerate(shares):
        sizes = lengths[share]
        segments[device, : sizes.sum()] = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        counts[device, : len(sizes)] = sizes
        used.append(device * slots + np.arange(len(sizes)))
    arrays = padding.shard(((data, segments.ravel()), counts.ravel()), mesh)
    return Launch(np.arange(shares[0].start, shares[-1].stop), *arrays, slots=np.concatenate(used))
