"""Convolutional networks of a real size, as ordinary Equinox models of one item each. They know nothing of padding."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp

from bench.workloads.models import CLASSES

RESNET_18 = (64, 64, 128, 128, 256, 256, 512, 512)  # The width of each block.
U_NET = (16, 32, 64)  # Of each level.


class Residual(eqx.Module):
    """Batch norms are folded into the convolutions, as is usual for inference. A wider block halves the image."""

    first: eqx.nn.Conv2d
    second: eqx.nn.Conv2d
    shortcut: eqx.nn.Conv2d | None

    def __init__(self, key: jax.Array, inputs: int, width: int) -> None:
        keys, stride = jax.random.split(key, 3), 1 if inputs == width else 2
        self.first = eqx.nn.Conv2d(inputs, width, 3, stride, padding=1, key=keys[0])
        self.second = eqx.nn.Conv2d(width, width, 3, padding=1, key=keys[1])
        self.shortcut = None if stride == 1 else eqx.nn.Conv2d(inputs, width, 1, stride, key=keys[2])

    def __call__(self, x: jax.Array) -> jax.Array:
        skipped = x if self.shortcut is None else self.shortcut(x)
        return jax.nn.relu(self.second(jax.nn.relu(self.first(x))) + skipped)


class ResNet(eqx.Module):
    """The 1,000 logits of a `(3, height, width)` image."""

    stem: eqx.nn.Conv2d
    pool: eqx.nn.MaxPool2d
    blocks: list[Residual]
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array, widths: tuple[int, ...]) -> None:
        keys = jax.random.split(key, 2 + len(widths))
        self.stem = eqx.nn.Conv2d(3, widths[0], 7, stride=2, padding=3, key=keys[0])
        self.pool = eqx.nn.MaxPool2d(3, stride=2, padding=1)
        self.blocks = [Residual(key, *pair) for key, pair in zip(keys[2:], itertools.pairwise((widths[0], *widths)))]
        self.head = eqx.nn.Linear(widths[-1], 1000, key=keys[1])

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.pool(jax.nn.relu(self.stem(x)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=(1, 2)))


def doubled(x: jax.Array, like: jax.Array) -> jax.Array:
    """Each pixel twice along both axes, cut to the size of `like`."""
    return jnp.repeat(jnp.repeat(x, 2, axis=1), 2, axis=2)[:, : like.shape[1], : like.shape[2]]


class UNet(eqx.Module):
    """Labels each pixel of a `(3, height, width)` image, and gives the share of the image that each class has."""

    downs: list[eqx.nn.Conv2d]
    levels: list[eqx.nn.Conv2d]
    ups: list[eqx.nn.Conv2d]  # From the deepest level up.
    head: eqx.nn.Conv2d

    def __init__(self, key: jax.Array, widths: tuple[int, ...]) -> None:
        keys = iter(jax.random.split(key, 3 * len(widths)))

        def conv(inputs: int, width: int, stride: int = 1) -> eqx.nn.Conv2d:
            return eqx.nn.Conv2d(inputs, width, 3, stride, padding=1, key=next(keys))

        self.downs = [conv(3, widths[0]), *(conv(*pair, stride=2) for pair in itertools.pairwise(widths))]
        self.levels = [conv(width, width) for width in widths]
        self.ups = [conv(deep + width, width) for deep, width in itertools.pairwise(widths[::-1])]
        self.head = eqx.nn.Conv2d(widths[0], CLASSES, 1, key=next(keys))

    def __call__(self, x: jax.Array) -> jax.Array:
        skips = []
        for down, level in zip(self.downs, self.levels):
            skips.append(x := jax.nn.relu(level(jax.nn.relu(down(x)))))
        for up, skip in zip(self.ups, skips[-2::-1]):
            x = jax.nn.relu(up(jnp.concatenate([doubled(x, skip), skip])))
        return jax.nn.softmax(self.head(x), axis=0).mean(axis=(1, 2))
