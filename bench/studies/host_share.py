"""The host's share of a call that is planned for a GPU, against packing by hand. No GPU is needed."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from bench.accelerators import by_hand, estimates, transformer
from bench.workloads.weights import replicate
from raggedshard._core import mesh as meshes
from raggedshard._core.backend import GPU
from raggedshard._run.program import executable

_LAYERS = 12


def _once_each() -> Callable[..., object]:
    """In the place of a launch: each program runs once, and later launches get that result at no cost."""
    results: dict[Callable[..., object], object] = {}

    def launch(program: Callable[..., object], *operands: object) -> object:
        if program not in results:
            results[program] = jax.block_until_ready(program(*operands))
        return results[program]

    return launch


def seconds(quick: bool) -> tuple[float, float]:
    """Ours from a list of sentences to a list of results, and the peer's to pack and send them. Both are medians."""
    batches = transformer.WORKLOADS["sentences"].batches(2 if quick else estimates.BATCHES)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("data",))
    types = transformer.weight_types("float32", small=True)
    types = types if quick else types._replace(layers=[types.layers[0]] * _LAYERS)  # Narrow, but as many arrays.
    weights = replicate(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types), mesh)
    peer = by_hand.peers("bfloat16")["offsets"](batches, False)

    def by_peer(items: Sequence[np.ndarray]) -> object:
        return jax.device_put(peer.pack(items)[0])

    with mock.patch.object(meshes, "CPU", GPU), mock.patch.object(executable, "call_untyped", _once_each()):
        ways = [functools.partial(estimates.mapping(False, mesh), weights), by_peer]
        times: list[list[float]] = [[], []]
        for _ in range(1 if quick else 20):
            for way, own in zip(ways, times):
                for items in batches:
                    start = time.perf_counter()
                    way(items)
                    own.append(time.perf_counter() - start)
    return statistics.median(times[0]), statistics.median(times[1])
