"""Seeded random convolutional networks: `python -m tests.lower.packed.image_programs FIRST STOP` checks a range."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import raggedshard as rs
from tests.helpers import assert_same, loop, mesh_of, packing, randoms, staged_traces

CHANNELS = 4


def _each(rng, rank, low, high):
    return tuple(rng.integers(low, high + 1, rank).tolist())


def convolve(rng, rank):
    """In any layout, and sometimes so wide that taps are copied in runs."""
    taps, groups, wide = _each(rng, rank, 1, 3), int(rng.choice([1, 1, 2, 4])), int(rng.choice([1, 6]))
    spread = _each(rng, rank, 1, 2) if rng.random() < 0.25 else (1,) * rank
    padding = [(int(rng.integers(0, 3)), 2 * count - 2 + int(rng.integers(0, 2))) for count in taps]
    padding = "SAME" if set(spread) == {1} and rng.random() < 0.5 else padding
    strides, gaps, space = _each(rng, rank, 1, 2), _each(rng, rank, 1, 2), "DHW"[-rank:]
    image, kernel = rng.choice([f"NC{space}", f"N{space}C"]), rng.choice([f"OI{space}", f"{space[::-1]}IO"])
    lengths = {"O": CHANNELS, "I": wide * CHANNELS // groups, **dict(zip(space, taps))}

    def layer(w, x):
        x = jnp.concatenate([x * (1 + i) for i in range(wide)])[None]
        x = x if image[1] == "C" else jnp.moveaxis(x, 1, -1)
        y = lax.conv_general_dilated(x, w, strides, padding, spread, gaps, (image, kernel, f"NC{space}"), groups)
        return jnp.tanh(y[0] / wide)

    return layer, tuple(lengths[axis] for axis in kernel)


def pool(rng, rank):
    init, op = [(-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add)][rng.integers(3)]
    window, strides = (1, *_each(rng, rank, 1, 3)), (1, *_each(rng, rank, 1, 3))
    return lambda w, x: lax.reduce_window(x + 0 * w, init, op, window, strides, "SAME"), ()


def normalise(rng, rank):
    def layer(w, x):
        y = x.reshape(2, 2, *x.shape[1:])
        axes = tuple(range(1, y.ndim))
        y = (y - y.mean(axes, keepdims=True)) * lax.rsqrt(y.var(axes, keepdims=True) + 0.1)
        return y.reshape(x.shape) * w

    return layer, (CHANNELS, *[1] * rank)


def upsample(rng, rank):
    axis, times, start = int(rng.integers(1, rank + 1)), int(rng.integers(2, 4)), int(rng.integers(2))
    index = (slice(None),) * axis + (slice(start, None),)
    return lambda w, x: jnp.repeat(x, times, axis)[index] * w, ()


def border(rng, rank):
    widths = [(0, 0, 0), *zip(_each(rng, rank, 0, 2), _each(rng, rank, 0, 2), _each(rng, rank, 0, 1))]
    return lambda w, x: lax.pad(x * w, 0.5, widths), ()


def mix(rng, rank):
    return lambda w, x: x + jax.nn.softmax(jnp.tensordot(w, x, 1), axis=0), (CHANNELS, CHANNELS)


def turn(rng, rank):
    """No rule packs these, so images go to an item stage and back."""
    op = [lambda x: jnp.flip(x, -1), lambda x: jnp.cumsum(x, 1) / 4, lambda x: x.swapaxes(1, -1)][rng.integers(3)]
    return lambda w, x: op(x) * w, ()


def check(seed):
    """Results and gradients against the loop. Returns whether no item stage was needed."""
    rng = np.random.default_rng(seed)
    rank = int(rng.choice([1, 2, 2, 2, 3]))
    kinds = [convolve, *rng.choice([convolve, convolve, pool, pool, normalise, upsample, border, mix, turn], 3)]
    layers, shapes = zip(*(kind(rng, rank) for kind in rng.permutation(kinds)))
    weights = [w / 2 for w in randoms(*shapes, seed=seed)]
    sides = [_each(rng, rank, 2, 6 if rank == 3 else 12) for _ in range(2)]
    items = randoms(*((CHANNELS, *sides[i]) for i in (0, 1, 1, 0, 1)), seed=seed)

    def loss(weights, x):
        for layer, w in zip(layers, weights):
            x = layer(w, x)
        return jnp.sin(x).mean(), x

    def fn(x):
        (value, y), (to_weights, to_x) = jax.value_and_grad(loss, (0, 1), has_aux=True)(weights, x)
        return to_weights, (value, y, to_x)

    buckets = rs.Buckets([(CHANNELS, *(np.max(sides, axis=0) + 1).tolist())])
    options = {"mesh": mesh_of(2), "buckets": buckets, "fallback": "error"}
    expected = loop(fn, items)
    with packing(block_rows=int(rng.choice([4, 4, 64]))), staged_traces() as traces:
        (_, got), grads = rs.value_and_grad(
            lambda weights, x: (loss(weights, x)[0], fn(x)[1]), has_aux=True, reduce="sum", **options
        )(weights, items)
    assert_same(got, [each for _, each in expected], 1e-4)
    assert_same(grads, jax.tree.map(lambda *xs: sum(xs), *(own for own, _ in expected)), 1e-4)
    assert all(staged.windows for staged in traces)
    return not any(staged.item_stages for staged in traces)


if __name__ == "__main__":
    from tests import conftest

    conftest.host.staging = conftest.poisoned([np.nan])
    seeds, outcomes = range(int(sys.argv[1]), int(sys.argv[2])), []
    for seed in seeds:
        try:
            outcomes.append(check(seed))
        except Exception as error:
            print(f"seed {seed}: {error!r}"[:400], flush=True)
        if seed % 20 == 0:
            jax.clear_caches()
    print(f"{len(seeds)} programs, {len(seeds) - len(outcomes)} failed, {sum(outcomes)} had no item stage")
    sys.exit(len(outcomes) < len(seeds))
