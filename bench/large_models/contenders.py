"""The sharded decoder's loss, gradient and training step: ours, and FSDP written by hand."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import raggedshard as rs
from bench.accelerators.by_hand import ByHand, Pack
from bench.large_models.decoder import OPTIMISER, Decoder, Layer, Weights, is_scale

Texts: TypeAlias = Sequence[np.ndarray]


class Contender(abc.ABC):
    """The loss is the mean over all the texts' tokens."""

    jit: Callable[..., Any]

    def __init__(self, decoder: Decoder, mesh: Mesh) -> None:
        self.decoder = decoder
        self.mesh = mesh

    @abc.abstractmethod
    def place(self, tree: Any) -> Any:
        """Weights or an optimiser's state, sharded. Types stay types."""

    @abc.abstractmethod
    def pack(self, texts: Texts) -> Any: ...

    @abc.abstractmethod
    def loss(self, weights: Weights, batch: Any) -> jax.Array: ...

    @abc.abstractmethod
    def gradient(self, weights: Weights, batch: Any) -> tuple[jax.Array, Weights]: ...

    @abc.abstractmethod
    def donating_step(self) -> Any: ...

    def step(self, weights: Weights, state: optax.OptState, batch: Any) -> tuple[object, optax.OptState, jax.Array]:
        loss, grads = self.gradient(weights, batch)
        updates, state = OPTIMISER.update(grads, state)
        return optax.apply_updates(weights, updates), state, loss


class Ours(Contender):
    jit = staticmethod(rs.jit)

    def __init__(self, decoder: Decoder, mesh: Mesh) -> None:
        super().__init__(decoder, mesh)
        loss = functools.partial(decoder.loss)  # A function of its own, so that no trace or program is remembered.
        self.forward = rs.map(loss, in_axes=(None, 0), reduce="weighted", mesh=mesh, fallback="error")
        self.backward = rs.value_and_grad(loss, reduce="weighted", mesh=mesh, fallback="error")

    def place(self, tree: Any) -> Any:
        return rs.shard(tree, mesh=self.mesh)

    def pack(self, texts: Texts) -> rs.Batch:
        return rs.pack(texts, mesh=self.mesh)

    def loss(self, weights: Weights, batch: rs.Batch) -> jax.Array:
        return self.forward(weights, batch)

    def gradient(self, weights: Weights, batch: rs.Batch) -> tuple[jax.Array, Weights]:
        return self.backward(weights, batch)

    def donating_step(self) -> Any:
        return rs.jit(self.step, donate=True)


def deal(texts: Texts, devices: int) -> list[list[np.ndarray]]:
    """Equal numbers of texts with about equal numbers of tokens. The longest left goes to the lightest share."""
    ranked = sorted(texts, key=len, reverse=True)
    room = len(ranked) // devices
    shares: list[list[np.ndarray]] = [[] for _ in range(devices)]
    for text in ranked:
        min((share for share in shares if len(share) < room), key=lambda share: sum(map(len, share))).append(text)
    return shares


class Fsdp(Contender):
    """Each device packs its texts into one line of rows, whose capacity is fitted to the very batches that it runs.

    A matrix is split by rows, which gather with no copy. It is cast and then gathered in its layer, and again for the
    backward pass, where its gradient is reduce-scattered. Vectors are whole everywhere.
    """

    jit = staticmethod(jax.jit)

    def __init__(self, decoder: Decoder, mesh: Mesh, packing: type[ByHand], batches: Sequence[Texts]) -> None:
        super().__init__(decoder, mesh)
        shares = [share for texts in batches for share in deal(texts, mesh.size)]
        self.packing = packing(shares, training=True, step=8)
        self.specs = jax.tree.map_with_path(self._spec, decoder.weight_types())

    @staticmethod
    def _spec(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> PartitionSpec:
        return PartitionSpec() if is_scale(path) or not leaf.ndim else PartitionSpec(*[None] * (leaf.ndim - 2), "data")

    def _put(self, leaf: jax.ShapeDtypeStruct | np.ndarray, spec: PartitionSpec) -> object:
        sharding = NamedSharding(self.mesh, spec)
        if self.mesh.devices.flat[0] in jax.devices() and not isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.device_put(leaf, sharding)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    def place(self, tree: Any) -> Any:
        return jax.tree.map_with_path(lambda path, leaf: self._put(leaf, self._spec(path, leaf)), tree)

    def pack(self, texts: Texts) -> Pack:
        packs = [self.packing.pack(share)[0] for share in deal(texts, self.mesh.size)]
        return jax.tree.map(lambda *parts: self._put(np.concatenate(parts), PartitionSpec("data")), *packs)

    def _fetch(self, stored: jax.Array) -> jax.Array:
        weight = self.decoder.cast(stored)
        return jax.lax.all_gather(weight, "data", tiled=True) if weight.ndim == 2 else weight

    def _own_loss(self, weights: Weights, pack: Pack) -> jax.Array:
        """One device's term."""
        decoder = self.decoder
        rows = self.packing.rows_of(pack)
        attend = self.packing.attend(pack, rows)
        policy = None if decoder.checkpointed else jax.checkpoint_policies.dots_saveable

        @functools.partial(jax.checkpoint, policy=policy, prevent_cse=not decoder.scanned)
        def gathering(x: jax.Array, layer: Layer) -> jax.Array:
            return decoder.block(x, layer, positions=rows.position, attend=attend, fetch=self._fetch)

        def in_turn(x: jax.Array, layer: Layer) -> jax.Array:
            """Or the compiler would start all of a list's gathers at once."""
            return gathering(*jax.lax.optimization_barrier((x, layer)))

        block = gathering if decoder.scanned else in_turn
        losses = decoder.row_losses(weights, jnp.asarray(pack.tokens), jnp.asarray(pack.targets), block, self._fetch)
        return jnp.where(rows.is_real, losses, 0).sum() / jax.lax.psum(pack.lengths.sum(), "data")

    def _on_each_device(self, fn: Callable[[Weights, Pack], Any], out_specs: object) -> Callable[[Weights, Pack], Any]:
        in_specs = (self.specs, PartitionSpec("data"))
        return jax.shard_map(fn, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def loss(self, weights: Weights, batch: Pack) -> jax.Array:
        def summed(weights: Weights, pack: Pack) -> jax.Array:
            return jax.lax.psum(self._own_loss(weights, pack), "data")

        return self._on_each_device(summed, PartitionSpec())(weights, batch)

    def gradient(self, weights: Weights, batch: Pack) -> tuple[jax.Array, Weights]:
        specs = (PartitionSpec(), self.specs)

        def summed(weights: Weights, pack: Pack) -> tuple[jax.Array, Weights]:
            own = jax.value_and_grad(self._own_loss)(weights, pack)
            return jax.tree.map(lambda x, spec: x if any(spec) else jax.lax.psum(x, "data"), own, specs)

        return self._on_each_device(summed, specs)(weights, batch)

    def donating_step(self) -> Any:
        return jax.jit(self.step, donate_argnums=(0, 1))
