"""The JAX peers that put many items in a launch. Each serves for inference and for training."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax.sharding import Mesh

from bench.peers import concatenated, packed_sequences, padding, sorted_batches
from bench.workloads.catalogue import Domain

MakeBatching = Callable[[Any, Domain, Mesh], padding.Batching]  # From a model. May raise `NotApplicable`.

BATCHINGS: dict[str, MakeBatching] = {
    "batch-max": partial(padding.batching, padding.batch_maximum),
    "powers-of-two": partial(padding.batching, padding.powers_of_two),
    "sorted": sorted_batches.batching,
    "packed": packed_sequences.batching,
    "joined": concatenated.graphs,
    "segment-sums": concatenated.rows,
}
