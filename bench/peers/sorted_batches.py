"""Sequences sorted by length and cut into batches, each padded only to its own longest."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from bench.harness.errors import NotApplicable
from bench.peers import padding
from bench.peers.padding import Batching, Launch
from bench.workloads.catalogue import Domain
from bench.workloads.language_models import Decoder, Encoder
from bench.workloads.models import Transformer

# The tokens in a launch on each device, tuned for a CPU. More pad more, and fewer make small products.
_TOKENS = {Transformer: 512, Encoder: 256, Decoder: 256}
_LENGTHS_AN_OCTAVE = 4
_LEAST_STEP = 4


def batching(model: Any, domain: Domain, mesh: Mesh) -> Batching:
    if type(model) not in _TOKENS:
        raise NotApplicable("its items are not sequences of tokens")
    tokens = padding.launch_size(_TOKENS[type(model)], mesh)
    return Batching(lambda items: launches(items, tokens, mesh), padding.each_row(domain))


def launches(items: Sequence[np.ndarray], tokens: int, mesh: Mesh) -> Iterator[Launch]:
    """Longest first. The padded length decides the number of rows, so shapes are few. The last launch may shrink."""
    lengths = padding.lengths_of(items)
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        length = padding.round_up(int(lengths[waiting[0]]), _LENGTHS_AN_OCTAVE, _LEAST_STEP)
        rows = max(1, tokens // length)
        while rows // 2 * mesh.size >= len(waiting):
            rows //= 2
        rows *= mesh.size
        indices, waiting = waiting[:rows], waiting[rows:]
        data, shapes = padding.aligned_zeros((rows, length), items[0].dtype), np.full((rows, 1), length, np.int32)
        shapes[: len(indices), 0] = lengths[indices]
        padding.pad_lengths(data, [items[index] for index in indices.tolist()], shapes[: len(indices)])
        yield Launch(indices, *padding.shard((data, shapes), mesh), slots=np.arange(len(indices)))
