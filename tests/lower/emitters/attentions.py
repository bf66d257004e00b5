"""Attention as people write it. Each function takes queries and other rows, both `(rows, WIDTH)`."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from tests.optional import require

HEADS, HEAD = 4, 8
WIDTH = HEADS * HEAD


def heads(x, count=HEADS):
    return x[:, : count * HEAD].reshape(len(x), count, HEAD)


def jax_nn(x, y, *, groups=HEADS, **options):
    return jax.nn.dot_product_attention(heads(x), heads(y, groups), heads(jnp.cos(y), groups), **options)


def causal(x):
    return jnp.tril(jnp.ones((len(x), len(x)), bool))


def window(x):
    distance = jnp.arange(len(x))[:, None] - jnp.arange(len(x))
    return (distance >= 0) & (distance < 3)


def equinox(x, y, mask=None):
    with jax.ensure_compile_time_eval():
        layer = eqx.nn.MultiheadAttention(HEADS, WIDTH, dtype=x.dtype, key=jax.random.key(0))
    return layer(x, y, y, mask=mask)


def linen(x, y, mask=None):
    layer = require("flax.linen").MultiHeadDotProductAttention(HEADS, dtype=x.dtype)
    with jax.ensure_compile_time_eval():
        variables = layer.init(jax.random.key(0), np.zeros((1, WIDTH), x.dtype))
    return layer.apply(variables, x, y, mask=mask)


def nnx(x, y, **options):
    return require("flax.nnx").dot_product_attention(heads(x), heads(y), heads(jnp.cos(y)), **options)


def by_einsum(x, y, *, logits=lambda x: x, weights=lambda x: x, axis=-1, groups=HEADS):
    k, v = (jnp.repeat(heads(z, groups), HEADS // groups, axis=1) for z in (y, jnp.cos(y)))
    scores = jnp.einsum("qhd,khd->hqk", heads(x), k) / jnp.sqrt(HEAD).astype(x.dtype)
    probabilities = jax.nn.softmax(logits(scores).astype(np.float32), axis=axis).astype(x.dtype)
    return jnp.einsum("hqk,khd->qhd", weights(probabilities), v)


def merged_groups(x, y):
    """Heads are merged for the softmax, and parted again."""
    q, k = heads(x).reshape(len(x), 2, 2, HEAD), heads(y, 2)
    scores = jnp.einsum("tkgd,skd->tkgs", q, k).reshape(len(x), HEADS, len(y))
    weights = jax.nn.softmax(jnp.where(causal(x)[:, None], scores * 0.3, -np.inf))
    return jnp.einsum("tkgs,skd->tkgd", weights.reshape(len(x), 2, 2, len(y)), jnp.cos(k))


def layers_in_a_scan(x, _):
    mask = causal(x)

    @jax.checkpoint
    def layer(x, gain):
        attended = by_einsum(x, x, logits=lambda scores: jnp.where(mask, scores, -np.inf))
        return x + gain * attended.reshape(x.shape), None

    return jax.lax.scan(layer, x, jnp.array([0.5, 0.25], x.dtype))[0]


def hidden(mask):
    return lambda scores: jnp.where(mask, scores, jnp.finfo(scores.dtype).min)


def on_itself(fn):
    return lambda x, _: fn(x, x / 2)


# With how many keys before and after its own a query sees.
FUSED = {
    "jax.nn": (on_itself(jax_nn), None, None),
    "jax.nn causal": (on_itself(functools.partial(jax_nn, is_causal=True)), None, 0),
    "jax.nn window": (on_itself(functools.partial(jax_nn, is_causal=True, local_window_size=(2, 0))), 2, 0),
    "jax.nn grouped": (on_itself(functools.partial(jax_nn, groups=2, is_causal=True)), None, 0),
    "jax.nn cross": (functools.partial(jax_nn, groups=1), None, None),
    "equinox causal": (lambda x, _: equinox(x, x, causal(x)), None, 0),
    "equinox window": (lambda x, _: equinox(x, x, window(x)), 2, 0),
    "equinox cross": (equinox, None, None),
    "linen causal": (lambda x, _: linen(x, x, require("flax.linen").make_causal_mask(x[:, 0])), None, 0),
    "linen cross": (linen, None, None),
    "nnx window": (lambda x, _: nnx(x, x, mask=window(x)[None]), 2, 0),
    "einsum window": (lambda x, _: by_einsum(x, x, logits=hidden(window(x))), 2, 0),
    "einsum grouped cross": (functools.partial(by_einsum, groups=2), None, None),
    "one head": (lambda x, y: jax.nn.softmax(x @ y.T / 4) @ y, None, None),
    "keys first": (lambda x, y: y.T @ jax.nn.softmax(y @ x.T / 4, axis=0), None, None),
    "merged groups": (on_itself(merged_groups), None, 0),
    "layers in a scan": (layers_in_a_scan, None, 0),
}


def filling(fill, mask):
    """Each of its logits is -10 ** 12 or less for every other query, so that a finite `fill` outweighs them."""

    def attend(x, y):
        q = jnp.where(jnp.arange(len(x))[:, None] % 2, x, -1e12 * (1 + jnp.abs(jax.lax.stop_gradient(x))))
        scores = jnp.einsum("qhd,khd->hqk", heads(q), heads(1 + jnp.abs(x)))
        return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(jnp.where(mask(x), scores, fill) / 4), heads(jnp.cos(x)))

    return attend


def distances(x):
    return jnp.abs(jnp.arange(len(x))[:, None] - jnp.arange(len(x)))


def dropped(weights):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.8, (HEADS, 1, 1)), weights / 0.8, 0)


def with_weights(x, y):
    weights = jax.nn.softmax(x @ y.T / 4)
    return weights @ y, weights


def altered(**changes):
    return lambda x, _: by_einsum(x, x / 2, **{name: functools.partial(change, x) for name, change in changes.items()})


# With what the plan says.
NEAR_MISSES = {
    "bias": (altered(logits=lambda x, s: s + x[:, 0]), "get a bias"),
    "bias by distance": (altered(logits=lambda x, s: s - distances(x)), "get a bias"),
    "mask from the data": (altered(logits=lambda x, s: hidden(x[:, 0] > -0.5)(s)), "get a bias"),
    "dropout": (altered(weights=lambda _, w: dropped(w)), "weights pass through 'div'"),
    "another axis": (functools.partial(by_einsum, axis=1), "not over the keys"),
    "over heads": (functools.partial(by_einsum, axis=0), "not over the keys"),
    "returned weights": (with_weights, "also used elsewhere"),
    "capped logits": (altered(logits=lambda _, s: jnp.tanh(s)), "pass through 'tanh'"),
    "rounded logits": (altered(logits=lambda _, s: s.astype(jnp.float8_e5m2).astype(s.dtype)), "fewer bits"),
    "rounded weights": (altered(weights=lambda _, w: w.astype(jnp.bfloat16).astype(w.dtype)), "fewer bits"),
    "two fills": (
        altered(logits=lambda x, s: jnp.where(causal(x), hidden(distances(x) < 3)(s), -3)),
        "different values",
    ),
    "added mask": (altered(logits=lambda x, s: s + jnp.where(causal(x), 0, -np.inf)), "mask that is added"),
    "not itself": (altered(logits=lambda x, s: hidden(distances(x) > 0)(s)), "neither a causal one nor a window"),
    "fixed weights": (altered(weights=lambda _, w: jax.lax.stop_gradient(w)), "pass through 'stop_gradient'"),
}
