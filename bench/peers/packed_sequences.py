"""Sequences end to end in packs of one size, kept apart by segment ids and block-diagonal attention."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from bench.harness.errors import NotApplicable
from bench.peers import masked_language_models, padding
from bench.peers.padding import Batching, Launch
from bench.workloads.catalogue import Domain
from bench.workloads.language_models import Decoder, Encoder

# Tuned for a CPU. Attention spans a whole pack, so a small one is best, but it has to hold the longest item.
_LEAST_ROWS = {Encoder: 128, Decoder: 192}
_LAUNCH_ROWS = {Encoder: 384, Decoder: 192}  # On each device.
_ROWS_A_SLOT = 4  # A pack has results for at most its rows over this many items.


class Pack(NamedTuple):
    """An entry for each row."""

    tokens: Any
    targets: Any  # The token that follows, for the decoder.
    positions: Any
    segments: Any  # The item's slot in the pack. Rows past the end have one that does not exist.


def batching(model: Any, domain: Domain, mesh: Mesh) -> Batching:
    if type(model) not in _LEAST_ROWS:
        raise NotApplicable("it is written for the real-size language models")
    decodes, rows = isinstance(model, Decoder), _LEAST_ROWS[type(model)]
    launch_rows = padding.launch_size(_LAUNCH_ROWS[type(model)], mesh)

    def growing_launches(items: Sequence[np.ndarray]) -> Iterator[Launch]:
        """One program, until an item is longer than a pack."""
        nonlocal rows
        rows = max(rows, padding.round_up(max(map(len, items)) - decodes, 4, 64))
        return launches(items, rows, max(1, launch_rows // rows), mesh, shifted=decodes)

    def forward(model: Any, packs: Pack, counts: jax.Array) -> jax.Array:
        results = jax.vmap(partial(_decode if decodes else _encode, model))(
            packs, counts.reshape(len(packs.tokens), -1)
        )
        return results.reshape(len(counts), *results.shape[2:])

    return Batching(growing_launches, forward)


def launches(items: Sequence[np.ndarray], rows: int, packs: int, mesh: Mesh, *, shifted: bool) -> Iterator[Launch]:
    """Each has `packs` packs of `rows` on every device. If `shifted`, an item's last token is only a target."""
    lengths, slots, packs = padding.lengths_of(items) - shifted, rows // _ROWS_A_SLOT, packs * mesh.size
    filled = _first_fit(lengths.tolist(), rows, slots)
    for first in range(0, len(filled), packs):
        data = Pack(*np.zeros((4, packs, rows), np.int32))
        data.segments[:] = slots
        counts, indices, used = np.ones(packs * slots, np.int32), [], []
        for number, members in enumerate(filled[first : first + packs]):
            sizes = lengths[members]
            end, slot = sizes.sum(), np.arange(len(members))
            data.tokens[number, :end] = np.concatenate([items[index][: lengths[index]] for index in members])
            if shifted:
                data.targets[number, :end] = np.concatenate([items[index][1:] for index in members])
            data.positions[number, :end] = np.arange(end) - np.repeat(sizes.cumsum() - sizes, sizes)
            data.segments[number, :end] = np.repeat(slot, sizes)
            counts[number * slots + slot] = sizes
            indices += members
            used.append(number * slots + slot)
        yield Launch(np.array(indices), *padding.shard((data, counts), mesh), slots=np.concatenate(used))


def _first_fit(lengths: list[int], rows: int, slots: int) -> list[list[int]]:
    """The items of each pack. Longest first, each goes into the first pack that has room."""
    packs: list[list[int]] = []
    free: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        number = next((number for number, room in enumerate(free) if room >= lengths[index]), len(packs))
        if number == len(packs):
            packs.append([])
            free.append(rows)
        packs[number].append(index)
        free[number] = free[number] - lengths[index] if len(packs[number]) < slots else 0
    return packs


def _encode(model: Encoder, pack: Pack, counts: jax.Array) -> jax.Array:
    x = masked_language_models.encoder_rows(model, pack.tokens, pack.positions, pack.segments[:, None] == pack.segments)
    means = jax.ops.segment_sum(x, pack.segments, len(counts), indices_are_sorted=True) / counts[:, None]
    return masked_language_models.unit_length(means)


def _decode(model: Decoder, pack: Pack, counts: jax.Array) -> jax.Array:
    mask = jnp.tril(pack.segments[:, None] == pack.segments)
    losses = masked_language_models.token_losses(model, pack.tokens, pack.targets, pack.positions, mask)
    return jax.ops.segment_sum(losses, pack.segments, len(counts), indices_are_sorted=True) / counts
