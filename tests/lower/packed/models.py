"""Models that the benchmark does not have. Each is `(fn, weights, items)`, for `fn(weights, item)`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.helpers import randoms
from tests.optional import require

WIDTH, LENGTHS = 16, (9, 3, 14, 9, 3)


def weights_of(seed=0, **shapes):
    return {name: jnp.asarray(x / 3) for name, x in zip(shapes, randoms(*shapes.values(), seed=seed))}


def rows(lengths=LENGTHS, seed=1):
    return randoms(*((n, WIDTH) for n in lengths), seed=seed)


def tokens(lengths=LENGTHS, seed=1):
    rng = np.random.default_rng(seed)
    return [rng.integers(11, size=n, dtype=np.int32) for n in lengths]


def norm(x):
    return x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-3)


def attention_weights(seed=0, layers=()):
    square = (*layers, WIDTH, WIDTH)
    return weights_of(seed, q=square, k=square, v=square, o=square)


def attend(w, x, memory, causal=False):
    q, k, v = ((y @ w[name]).reshape(-1, 2, WIDTH // 2) for name, y in zip("qkv", (x, memory, memory)))
    return jax.nn.dot_product_attention(q, k, v, is_causal=causal).reshape(-1, WIDTH) @ w["o"]


def gated_mlp():
    def fn(w, x):
        y = norm(x)
        return x + (jax.nn.silu(y @ w["gate"].T) * (y @ w["up"].T)) @ w["down"].T

    return fn, weights_of(gate=(40, WIDTH), up=(40, WIDTH), down=(WIDTH, 40)), rows()


def grouped_query_attention():
    def fn(w, ids):
        x = w["table"][ids] + w["positions"][: ids.shape[0]]
        q, k, v = (jnp.einsum("nd,dhk->nhk", x, w[name]) for name in "qkv")
        scores = jnp.einsum("ihk,jhk->hij", q, jnp.repeat(k, 2, axis=1))
        mixed = jnp.einsum("hij,jhk->ihk", jax.nn.softmax(scores), jnp.repeat(v, 2, axis=1))
        return (norm(x + jnp.einsum("nhk,hkd->nd", mixed, w["o"])) @ w["table"].T).max(0)

    heads = {"q": (WIDTH, 4, 4), "k": (WIDTH, 2, 4), "v": (WIDTH, 2, 4), "o": (4, 4, WIDTH)}
    return fn, weights_of(table=(11, WIDTH), positions=(64, WIDTH), **heads), tokens()


def encoder_decoder():
    def fn(w, pair):
        source, target = w["table"][pair[0]], w["table"][pair[1][:-1]]
        memory = norm(source + attend(w["encoder"], source, source))
        x = norm(target + attend(w["decoder"], target, target, causal=True))
        logits = norm(x + attend(w["cross"], x, memory)) @ w["table"].T
        return jnp.take_along_axis(jax.nn.log_softmax(logits), pair[1][1:, None], axis=1).mean()

    layers = {name: attention_weights(seed) for seed, name in enumerate(["encoder", "decoder", "cross"], 1)}
    return fn, weights_of(table=(11, WIDTH)) | layers, list(zip(tokens(), tokens((4, 12, 2, 4, 12), 2)))


def edge_network():
    def fn(w, graph):
        x, senders, receivers = graph
        hidden = jnp.tanh(jnp.concatenate([x[senders], x[receivers]], axis=1) @ w["first"])
        gathered = jax.ops.segment_sum(hidden @ w["second"], receivers, x.shape[0])
        return jnp.tanh((x + gathered) @ w["node"]).mean(0) @ w["head"]

    rng = np.random.default_rng(0)
    graphs = [(x, *rng.integers(len(x), size=(2, e), dtype=np.int32)) for x, e in zip(rows(), (20, 4, 11, 20, 4))]
    return fn, weights_of(first=(2 * WIDTH, 24), second=(24, WIDTH), node=(WIDTH, WIDTH), head=(WIDTH, 3)), graphs


def scanned_layers():
    def fn(w, x):
        layer = jax.checkpoint(lambda x, own: (norm(x + attend(own, x, x)), None))
        return lax.scan(layer, x, w)[0].mean(0)

    return fn, attention_weights(layers=(2,)), rows()


def low_rank():
    """The gradients of `a` and `b` are products of the weight's, and that of `decay` is the same for all items."""

    def fn(w, x):
        return jnp.tanh(x @ (w["base"] + w["a"] @ w["b"])).sum(0) + (w["decay"] ** 2).sum()

    return fn, weights_of(base=(WIDTH, WIDTH), a=(WIDTH, 2), b=(2, WIDTH), decay=(3,)), rows()


def flax_encoder():
    nn = require("flax.linen")

    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, ids):
            x = nn.Embed(11, WIDTH)(ids[None])
            x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(2)(x))
            return nn.Dense(WIDTH)(nn.gelu(nn.Dense(32)(x)))[0]

    return Encoder().apply, jax.jit(Encoder().init)(jax.random.key(0), tokens()[0]), tokens()


MODELS = {
    make.__name__: make
    for make in (
        gated_mlp,
        grouped_query_attention,
        encoder_decoder,
        edge_network,
        scanned_layers,
        low_rank,
        flax_encoder,
    )
}
