"""The transformer packed by hand, as one straight line. Its capacities are fitted to the very batches that it runs."""

import abc
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from bench.accelerators.transformer import Attend, Weights, hidden_rows, row_losses

_TILE_STARTS = (0, 1 / 32, 1 / 8, 3 / 8)  # As shares of the items, longest first.


class Pack(NamedTuple):
    """Items end to end, longest first."""

    tokens: np.ndarray
    targets: np.ndarray
    lengths: np.ndarray
    tables: tuple[np.ndarray, ...]  # What the way of attending needs.


class Rows(NamedTuple):
    item: jax.Array
    position: jax.Array
    is_real: jax.Array


def next_multiple(count: float | np.integer, step: int) -> int:
    return step * math.ceil(count / step)


class ByHand(abc.ABC):
    def __init__(self, batches: Sequence[Sequence[np.ndarray]], training: bool, step: int = 128) -> None:
        """Its rows are a multiple of `step`."""
        self.training = training
        self.ranked = np.array([sorted((len(item) - training for item in items), reverse=True) for items in batches])
        self.rows = next_multiple(self.ranked.sum(axis=1).max(), step)
        self.program = jax.jit(jax.value_and_grad(self._run) if training else self._run)

    @abc.abstractmethod
    def attend(self, pack: Pack, rows: Rows) -> Attend: ...

    def _tables(self, lengths: np.ndarray) -> tuple[np.ndarray, ...]:
        return ()

    def pack(self, items: Sequence[np.ndarray]) -> tuple[Pack, np.ndarray]:
        """And the items' order in it."""
        lengths = np.fromiter(map(len, items), np.int32, len(items)) - np.int32(self.training)
        order = np.argsort(-lengths, kind="stable")
        ordered = [items[index] for index in order.tolist()]
        tokens, targets = np.zeros((2, self.rows), np.int32)
        np.concatenate([item[:-1] for item in ordered] if self.training else ordered, out=tokens[: lengths.sum()])
        if self.training:
            np.concatenate([item[1:] for item in ordered], out=targets[: lengths.sum()])
        return Pack(tokens, targets, lengths[order], self._tables(lengths[order])), order

    def __call__(self, weights: Weights, items: Sequence[np.ndarray]) -> object:
        pack, order = self.pack(items)
        result = self.program(weights, pack)
        return jax.block_until_ready(result) if self.training else list(np.asarray(result)[np.argsort(order)])

    def rows_of(self, pack: Pack) -> Rows:
        lengths = jnp.asarray(pack.lengths)
        ends = lengths.cumsum()
        row = jnp.arange(self.rows)
        item = jnp.zeros(self.rows, np.int32).at[ends].add(1, mode="drop").cumsum()
        is_real = row < ends[-1]
        return Rows(item, jnp.where(is_real, row - (ends - lengths)[item], 0), is_real)

    def _run(self, weights: Weights, pack: Pack) -> jax.Array:
        lengths = jnp.asarray(pack.lengths)
        rows = self.rows_of(pack)
        x = hidden_rows(weights, jnp.asarray(pack.tokens), rows.position, self.attend(pack, rows))
        if not self.training:
            sums = jax.ops.segment_sum(x.astype(np.float32), rows.item, len(lengths), indices_are_sorted=True)
            return sums / lengths[:, None]
        losses = row_losses(weights, x, jnp.asarray(pack.targets)) / lengths[rows.item]
        return jnp.where(rows.is_real, losses, 0).sum() / len(lengths)


class WithOffsets(ByHand):
    """cuDNN's kernel, through JAX's wrapper. It is shown the rows as a batch of stretches, each as long as any item."""

    def __init__(self, batches: Sequence[Sequence[np.ndarray]], training: bool, step: int = 128) -> None:
        super().__init__(batches, training, step)
        self.stretches = max(1, self.rows // next_multiple(self.ranked.max(), 8))
        self.stretch = next_multiple(self.rows / self.stretches, 8)
        self.rows = self.stretches * self.stretch
        count = self.ranked.shape[1]
        self.slots = next(
            slots for slots in itertools.count(max(2, math.ceil(count / self.stretches))) if self._suffice(slots)
        )

    def _suffice(self, slots: int) -> bool:
        """The wrapper takes an item's offset from the start of the stretch that lists it, and none that is negative."""
        starts = self.ranked.cumsum(axis=1) - self.ranked
        return bool((starts >= np.arange(starts.shape[1]) // slots * self.stretch).all())

    def _tables(self, lengths: np.ndarray) -> tuple[np.ndarray, ...]:
        stretch, slot = np.divmod(np.arange(len(lengths)), self.slots)
        own = np.full((self.stretches, self.slots), -1, np.int32)
        offsets = np.full((self.stretches, self.slots + 1), -1, np.int32)
        own[stretch, slot] = lengths
        offsets[stretch, slot] = lengths.cumsum() - lengths - stretch * self.stretch
        return own, offsets

    def attend(self, pack: Pack, rows: Rows) -> Attend:
        lengths, offsets = map(jnp.asarray, pack.tables)
        mask = cudnn.MaskType.PADDING_CAUSAL if self.training else cudnn.MaskType.PADDING
        kernel = functools.partial(
            cudnn.dot_product_attention, q_seqlen=lengths, kv_seqlen=lengths, q_offsets=offsets, kv_offsets=offsets
        )

        def kept(x: jax.Array) -> jax.Array:
            """The kernel writes no row past the end, and what lies there must not reach a weight's gradient."""
            return jnp.where(rows.is_real[:, None, None], x, 0) if self.training else x

        def attend(*operands: jax.Array) -> jax.Array:
            shape = operands[0].shape
            q, k, v = (kept(x).reshape(self.stretches, self.stretch, *shape[1:]) for x in operands)
            return kept(jnp.reshape(kernel(q, k, v, mask_type=mask, scale=shape[-1] ** -0.5), shape))  # pyright: ignore[reportArgumentType]

        return attend


@jax.custom_vjp
def _permuted(x: jax.Array, sources: jax.Array, destinations: jax.Array) -> jax.Array:
    """A row whose source is -1 gets zeros. The gradient is a gather too."""
    return x.at[sources].get(mode="fill", fill_value=0, wrap_negative_indices=False)


_permuted.defvjp(
    lambda x, sources, destinations: (_permuted(x, sources, destinations), (destinations, sources)),
    lambda indices, cotangent: (_permuted(cotangent, *indices), None, None),
)


class InTiles(ByHand):
    """Plain attention, in a few tiles that each hold a range of ranks by length."""

    def attend(self, pack: Pack, rows: Rows) -> Attend:
        lengths = jnp.asarray(pack.lengths)
        starts = lengths.cumsum() - lengths
        cuts = sorted({len(lengths), *(int(share * len(lengths)) for share in _TILE_STARTS)})
        tiles = []
        widths = []
        for first, stop in itertools.pairwise(cuts):
            places = jnp.arange(next_multiple(self.ranked[:, first].max(), 8))
            tiles.append(jnp.where(places < lengths[first:stop, None], starts[first:stop, None] + places, -1))
            widths += [len(places)] * (stop - first)
        sources = jnp.concatenate([tile.ravel() for tile in tiles])
        destinations = jnp.where(rows.is_real, jnp.asarray(np.cumsum([0, *widths]))[rows.item] + rows.position, -1)
        bounds = np.cumsum([tile.size for tile in tiles])[:-1]

        def attend(*operands: jax.Array) -> jax.Array:
            parts = zip(*(jnp.split(_permuted(x, sources, destinations), bounds) for x in operands))
            results = []
            for tile, own in zip(tiles, parts):
                q, k, v = (x.reshape(*tile.shape, *x.shape[1:]) for x in own)
                result = jax.nn.dot_product_attention(q, k, v, mask=(tile >= 0)[:, None, None], is_causal=self.training)
                results.append(result.reshape(own[0].shape))
            return _permuted(jnp.concatenate(results), destinations, sources)

        return attend


def peers(dtype: str) -> dict[str, type[ByHand]]:
    """The strongest first. cuDNN's kernel takes no float32."""
    return {"tiles": InTiles} if dtype == "float32" else {"offsets": WithOffsets, "tiles": InTiles}
