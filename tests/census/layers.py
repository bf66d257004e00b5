"""Every layer in `eqx.nn`."""

import functools

import jax
import jax.numpy as jnp
from equinox import nn

from tests.census.entry import (
    IMAGE,
    LABELS,
    OTHER_TOKENS,
    SIGNAL,
    TOKENS,
    VOLUME,
    Entry,
    call,
    key,
    normal,
)

NOT_LAYERS = frozenset(
    {"State", "StateIndex", "StatefulLayer", "delete_init_state", "inference_mode", "make_with_state"}
)


def layer(build, use, *makers):
    """Calls `use(build(key), *args)`. The layer is built once, with the first item, outside any trace."""
    built = functools.cache(lambda: build(jax.random.key(0)))
    entry = call(lambda *args: use(built(), *args), *makers)

    def make(rng, n, m):
        built()
        return entry.make(rng, n, m)

    return Entry(entry.fn, make)


def whole(build, maker):
    return layer(build, lambda module, x: module(x), maker)


def per_token(build, maker=TOKENS):
    return layer(build, lambda module, x: jax.vmap(module)(x), maker)


def attention(key, **options):
    return nn.MultiheadAttention(2, 8, key=key, **options)


def attend_causally(module, x):
    return module(x, x, x, mask=jnp.tril(jnp.ones((x.shape[0], x.shape[0]), bool)))


def run_gru(cell, x):
    return jax.lax.scan(lambda state, token: (cell(token, state),) * 2, jnp.zeros(5), x)


def run_lstm(cell, x):
    return jax.lax.scan(lambda state, token: (cell(token, state), state[0]), (jnp.zeros(5), jnp.zeros(5)), x)


def batch_norm(key, inference):
    return nn.make_with_state(nn.BatchNorm)(8, "tokens", mode="batch", inference=inference)


def trained_batch_norm(key):
    module, state = batch_norm(key, inference=False)
    apply = jax.vmap(module, in_axes=(0, None), out_axes=(0, None), axis_name="tokens")
    _, state = apply(jax.random.normal(key, (32, 8)), state)
    return nn.inference_mode(module), state


def spectral_norm(key):
    linear = nn.Linear(8, 5, key=key)
    return nn.make_with_state(nn.SpectralNorm)(linear, "weight", inference=True, key=key)


def stateful_per_token(module_and_state, x):
    module, state = module_and_state
    state = jax.tree.map(lambda leaf: leaf, state)  # A state may be used only once, so use a copy.
    return jax.vmap(lambda token: module(token, state)[0], axis_name="tokens")(x)


def tied_embedding(key):
    pair = (nn.Embedding(7, 8, key=key), nn.Linear(8, 7, key=key))
    return nn.Shared(pair, where=lambda pair: pair[1].weight, get=lambda pair: pair[0].weight)


def run_tied(shared, ids):
    embedding, head = shared()
    return jax.vmap(head)(jax.vmap(embedding)(ids))


def small_cnn(key):
    return nn.Sequential([nn.Conv2d(4, 3, 3, key=key), nn.Lambda(jax.nn.relu), nn.MaxPool2d(2, 2)])


def conv2d(*args, **options):
    return whole(lambda k: nn.Conv2d(4, 6, *args, **options, key=k), IMAGE)


LAYERS = {
    "AdaptiveAvgPool1d": call(nn.AdaptiveAvgPool1d(4), normal("4, 4 * n")),
    "AdaptiveAvgPool2d": call(nn.AdaptiveAvgPool2d(1), IMAGE),
    "AdaptiveAvgPool2d uneven": call(nn.AdaptiveAvgPool2d(3), IMAGE),
    "AdaptiveAvgPool3d": call(nn.AdaptiveAvgPool3d(1), VOLUME),
    "AdaptiveMaxPool1d": call(nn.AdaptiveMaxPool1d(1), SIGNAL),
    "AdaptiveMaxPool1d uneven": call(nn.AdaptiveMaxPool1d(4), SIGNAL),
    "AdaptiveMaxPool2d": call(nn.AdaptiveMaxPool2d(2), normal("4, 2 * n, 2 * m")),
    "AdaptiveMaxPool3d": call(nn.AdaptiveMaxPool3d(1), VOLUME),
    "AdaptivePool": call(nn.AdaptivePool(1, 2, jnp.sum), IMAGE),
    "AvgPool1d": call(nn.AvgPool1d(3, 2), SIGNAL),
    "AvgPool2d": call(nn.AvgPool2d(2, 2), IMAGE),
    "AvgPool2d padded": call(nn.AvgPool2d(3, 2, padding=1), IMAGE),
    "AvgPool2d use_ceil": call(nn.AvgPool2d(2, 2, use_ceil=True), IMAGE),
    "AvgPool3d": call(nn.AvgPool3d(2, 2), VOLUME),
    "BatchNorm inference": layer(trained_batch_norm, stateful_per_token, TOKENS),
    "BatchNorm over an item's tokens": layer(lambda k: batch_norm(k, False), stateful_per_token, TOKENS),
    "Conv": whole(lambda k: nn.Conv(2, 4, 3, (3, 2), key=k), IMAGE),
    "Conv1d": whole(lambda k: nn.Conv1d(4, 3, 3, padding=1, key=k), SIGNAL),
    "Conv1d causal": whole(lambda k: nn.Conv1d(4, 3, 3, dilation=2, padding=[(4, 0)], key=k), SIGNAL),
    "Conv2d": conv2d(3, padding=1),
    "Conv2d strided": conv2d(3, stride=2, padding=1),
    "Conv2d SAME": conv2d(4, padding="SAME"),
    "Conv2d SAME strided": conv2d(3, stride=2, padding="SAME"),
    "Conv2d dilated": conv2d(3, dilation=2, padding=2),
    "Conv2d grouped": conv2d(3, groups=2),
    "Conv2d reflect": conv2d(3, padding=1, padding_mode="REFLECT"),
    "Conv2d replicate": conv2d(3, padding=1, padding_mode="REPLICATE"),
    "Conv2d circular": conv2d(3, padding=1, padding_mode="CIRCULAR"),
    "Conv3d": whole(lambda k: nn.Conv3d(4, 2, 3, padding=1, key=k), VOLUME),
    "ConvTranspose": whole(lambda k: nn.ConvTranspose(2, 4, 3, 3, key=k), IMAGE),
    "ConvTranspose1d": whole(lambda k: nn.ConvTranspose1d(4, 3, 4, stride=2, padding=1, key=k), SIGNAL),
    "ConvTranspose2d": whole(lambda k: nn.ConvTranspose2d(4, 3, 2, stride=2, key=k), IMAGE),
    "ConvTranspose2d SAME": whole(lambda k: nn.ConvTranspose2d(4, 3, 3, 2, padding="SAME", key=k), IMAGE),
    "ConvTranspose3d": whole(lambda k: nn.ConvTranspose3d(4, 2, 2, stride=2, key=k), VOLUME),
    "Dropout": call(lambda x, k: nn.Dropout(0.3)(x, key=k), IMAGE, key),
    "Dropout inference": call(nn.Dropout(0.3, inference=True), TOKENS),
    "Embedding": per_token(lambda k: nn.Embedding(7, 8, key=k), LABELS),
    "GRUCell": layer(lambda k: nn.GRUCell(8, 5, key=k), run_gru, TOKENS),
    "GroupNorm": whole(lambda k: nn.GroupNorm(2, 4), IMAGE),
    "Identity": call(nn.Identity(), TOKENS),
    "LSTMCell": layer(lambda k: nn.LSTMCell(8, 5, key=k), run_lstm, TOKENS),
    "Lambda": call(nn.Lambda(jax.nn.softmax), SIGNAL),
    "LayerNorm": per_token(lambda k: nn.LayerNorm(8)),
    "LayerNorm whole item": call(lambda x: nn.LayerNorm(x.shape, use_weight=False, use_bias=False)(x), IMAGE),
    "Linear": per_token(lambda k: nn.Linear(8, 5, key=k)),
    "MLP": per_token(lambda k: nn.MLP(8, 3, 9, 2, key=k)),
    "MaxPool1d": call(nn.MaxPool1d(2, 2), SIGNAL),
    "MaxPool2d": call(nn.MaxPool2d(3, 2, padding=1), IMAGE),
    "MaxPool2d use_ceil": call(nn.MaxPool2d(2, 2, use_ceil=True), IMAGE),
    "MaxPool3d": call(nn.MaxPool3d(2, 2), VOLUME),
    "MultiheadAttention": layer(attention, lambda f, x: f(x, x, x), TOKENS),
    "MultiheadAttention causal": layer(attention, attend_causally, TOKENS),
    "MultiheadAttention cross": layer(attention, lambda f, x, y: f(x, y, y), TOKENS, OTHER_TOKENS),
    "MultiheadAttention dropout": layer(
        lambda k: attention(k, dropout_p=0.2), lambda f, x, k: f(x, x, x, key=k), TOKENS, key
    ),
    "PReLU": whole(lambda k: nn.PReLU(), IMAGE),
    "Pool": call(nn.Pool(jnp.inf, jax.lax.min, 2, kernel_size=3, stride=2), IMAGE),
    "RMSNorm": per_token(lambda k: nn.RMSNorm(8)),
    "RotaryPositionalEmbedding": call(nn.RotaryPositionalEmbedding(8), TOKENS),
    "Sequential": whole(small_cnn, IMAGE),
    "Shared": layer(tied_embedding, run_tied, LABELS),
    "SpectralNorm": layer(spectral_norm, stateful_per_token, TOKENS),
    "WeightNorm": whole(lambda k: nn.WeightNorm(nn.Conv1d(4, 3, 3, key=k)), SIGNAL),
}

ENTRIES = {f"eqx.nn.{name}": entry for name, entry in LAYERS.items()}
