"""Train a small CNN on images of mixed sizes, with the model and its optimiser sharded over all devices.

The task is made up on the spot: tell horizontal stripes from vertical ones, in noise.
"""

from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from common import set_up_jax

import raggedshard as rs

OPTIMISER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))


class Classifier(eqx.Module):
    """It takes one `(1, height, width)` image, and knows nothing of padding."""

    conv: eqx.nn.Conv2d
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self, classes: int, key: jax.Array) -> None:
        first, second = jax.random.split(key)
        self.conv = eqx.nn.Conv2d(1, 7, 3, stride=2, padding=1, key=first)
        self.dropout = eqx.nn.Dropout(0.1)
        self.head = eqx.nn.Linear(7, classes, key=second)

    def __call__(self, image: jax.Array, key: jax.Array | None = None) -> jax.Array:
        return self.head(self.dropout(jax.nn.relu(self.conv(image)), key=key).mean(axis=(1, 2)))


def examples(seed: int, count: int = 32) -> list[tuple[np.ndarray, int]]:
    rng, made = np.random.default_rng(seed), []
    for _ in range(count):
        shape, label = rng.integers(8, 48, 2).tolist(), int(rng.integers(2))
        stripes = np.sin(1.5 * np.indices(shape)[label])
        made.append(((stripes + rng.normal(0, 0.5, shape))[None].astype(np.float32), label))
    return made


def loss_of_one(model: Classifier, example: tuple[jax.Array, jax.Array], key: jax.Array) -> jax.Array:
    image, label = example
    return -jax.nn.log_softmax(model(image, key))[label]


def update(model: Classifier, state: Any, batch: rs.Batch, key: jax.Array) -> tuple[Any, Any, jax.Array]:
    loss, grads = rs.value_and_grad(loss_of_one)(model, batch, rs.PerItem(key))
    updates, state = OPTIMISER.update(grads, state, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, updates), state, loss


def fresh(classes: int = 2) -> tuple[Any, Any]:
    model = Classifier(classes, jax.random.key(0))
    return model, OPTIMISER.init(eqx.filter(model, eqx.is_array))


def train(model: Any, state: Any, steps: range, mesh: jax.sharding.Mesh | None = None) -> tuple[Any, Any]:
    """Takes a plain model and state, and returns them plain."""
    step = rs.jit(update, donate=True)
    model, state = rs.shard((model, state), mesh=mesh)
    for number in steps:
        batch = rs.pack(examples(number), buckets=4, mesh=mesh)
        model, state, loss = step(model, state, batch, jax.random.key(number))
        if number % 10 == 0:
            print(f"step {number:>2}  loss {loss:.4f}")
    return rs.unshard((model, state))


def main() -> None:
    set_up_jax()
    model, _ = train(*fresh(), range(41))
    images, labels = zip(*examples(seed=1000, count=200))
    logits = rs.map(eqx.nn.inference_mode(model), buckets=4, out="stack")(images)
    print(f"Accuracy on new images: {np.mean(np.asarray(logits).argmax(axis=1) == labels):.0%}")


if __name__ == "__main__":
    main()
