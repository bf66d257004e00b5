"""Shampoo's preconditioners: inverse fourth roots of each layer's gradient statistics, spread over devices."""

import sys
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from common import set_up_jax

import raggedshard as rs

WIDTHS = (64, 160, 160, 4)
STEPS, BATCH = 8, 64


@eqx.filter_jit
def make_model(key: jax.Array) -> eqx.nn.Sequential:
    layers = []
    for inputs, outputs, own in zip(WIDTHS, WIDTHS[1:], jax.random.split(key, len(WIDTHS))):
        layers += [eqx.nn.Linear(inputs, outputs, key=own), eqx.nn.Lambda(jax.nn.tanh)]
    return eqx.nn.Sequential(layers[:-1])


def stripes(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Noisy 8 x 8 images, and in which of four directions their stripes run."""
    labels = rng.integers(0, 4, BATCH)
    angle, (rows, columns) = labels[:, None] * np.pi / 4, np.divmod(np.arange(64), 8)
    waves = np.sin(2 * (rows * np.cos(angle) + columns * np.sin(angle)) + rng.uniform(0, 2 * np.pi, (BATCH, 1)))
    return (waves + rng.normal(0, 0.5, waves.shape)).astype(np.float32), labels


def loss(model: eqx.nn.Sequential, images: jax.Array, labels: jax.Array) -> jax.Array:
    return -jax.nn.log_softmax(jax.vmap(model)(images))[jnp.arange(BATCH), labels].mean()


@eqx.filter_jit
def accumulate(model: eqx.nn.Sequential, statistics: Any, images: Any, labels: Any) -> tuple[Any, Any]:
    """A step of gradient descent, which adds G Gᵀ and Gᵀ G to the statistics of each weight's gradient G."""
    grads = eqx.filter_grad(loss)(model, images, labels)
    new = jax.tree.map(lambda g: {"left": g @ g.T, "right": g.T @ g} if g.ndim == 2 else None, grads)
    return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads)), jax.tree.map(jnp.add, statistics, new)


@jax.jit
def inverse_root(statistic: jax.Array) -> jax.Array:
    values, vectors = jnp.linalg.eigh(statistic)
    damped = jnp.maximum(values, 0) + 1e-3 * values[-1]  # A few gradients do not span a wide layer.
    return vectors * damped**-0.25 @ vectors.T


def main() -> None:
    set_up_jax()
    model, rng = make_model(jax.random.key(0)), np.random.default_rng(0)
    statistics = jax.tree.map(
        lambda w: dict(zip(("left", "right"), (np.zeros((n, n), w.dtype) for n in w.shape))) if w.ndim == 2 else None,
        eqx.filter(model, eqx.is_array),
    )
    for _ in range(STEPS):
        model, statistics = accumulate(model, statistics, *stripes(rng))
    matrices = jax.tree.leaves(statistics)
    print(f"Statistics of {STEPS} gradients, of widths {[len(matrix) for matrix in matrices]}\n")

    # One function over a tree. Without out="batch" the result is the tree itself, and has no plan to show.
    batch = rs.tree_map(inverse_root, statistics, out="batch")
    print(f"{batch.plan}\n")
    # A function each. They could all be different ones.
    distributed = rs.distribute([partial(inverse_root, matrix) for matrix in matrices])

    expected = [np.asarray(inverse_root(matrix)) for matrix in matrices]
    differences = []
    for name, roots in {"rs.tree_map": jax.tree.leaves(rs.unpack(batch)), "rs.distribute": distributed}.items():
        pairs = zip(jax.device_get(roots), expected, strict=True)
        differences.append(np.max([np.abs(got - want).max() / np.abs(want).max() for got, want in pairs]))
        print(f"{name:<14}{differences[-1]:.1e} from the loop, relative to each root's largest entry")
    print(f"Largest difference from the loop: {np.max(differences):.1e}")
    if not np.max(differences) <= 1e-3:  # NaN fails too.
        sys.exit("That is more than the tolerance of 1e-03.")


if __name__ == "__main__":
    main()
