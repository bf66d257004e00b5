"""The encoder and the decoder, rewritten to take positions and an attention mask.

The same layers then serve one padded item, here, and a pack of several, in `packed_sequences.py`.
"""

import jax
import jax.numpy as jnp
import optax

from bench.peers.masked_models import TrueShape, linear, mean_of_rows
from bench.workloads.language_models import Decoder, Encoder, rotate


def encoder(model: Encoder, tokens: jax.Array, shape: TrueShape) -> jax.Array:
    positions = jnp.arange(len(tokens))
    return unit_length(mean_of_rows(encoder_rows(model, tokens, positions, positions < shape[0]), shape[0]))


def next_token_loss(model: Decoder, tokens: jax.Array, shape: TrueShape) -> jax.Array:
    """Padding comes last, so the causal mask alone hides it from every real token."""
    positions = jnp.arange(len(tokens) - 1)
    losses = token_losses(model, tokens[:-1], tokens[1:], positions, positions[:, None] >= positions)
    return mean_of_rows(losses[:, None], shape[0] - 1)[0]


def encoder_rows(model: Encoder, tokens: jax.Array, positions: jax.Array, mask: jax.Array) -> jax.Array:
    """Each token's vector. `mask` says which keys a query sees, and broadcasts to `(queries, keys)`."""
    # A padded length may exceed the position table.
    x = model.embedding.weight[tokens] + jnp.take(model.positions, positions, axis=0, mode="clip")
    x = jax.vmap(model.norm)(x + model.token_types[0])
    for layer in model.layers:
        attention = layer.attention
        q, k, v = (
            linear(projection, x).reshape(len(x), attention.num_heads, -1)
            for projection in (attention.query_proj, attention.key_proj, attention.value_proj)
        )
        x = jax.vmap(layer.attention_norm)(x + linear(attention.output_proj, _attend(q, k, v, mask)))
        x = jax.vmap(layer.mlp_norm)(x + linear(layer.down, _exact_gelu(linear(layer.up, x))))
    return x


def token_losses(
    model: Decoder, tokens: jax.Array, targets: jax.Array, positions: jax.Array, mask: jax.Array
) -> jax.Array:
    x = model.embedding.weight[tokens]
    for layer in model.layers:
        y = jax.vmap(layer.attention_norm)(x)
        q, k, v = (linear(one, y).reshape(len(x), layer.heads, -1) for one in (layer.query, layer.key, layer.value))
        x = x + linear(layer.output, _attend(rotate(q, positions), rotate(k, positions), v, mask))
        x = x + linear(layer.down, jax.nn.gelu(linear(layer.up, jax.vmap(layer.mlp_norm)(x))))
    return optax.softmax_cross_entropy_with_integer_labels(linear(model.head, jax.vmap(model.norm)(x)), targets)


def unit_length(x: jax.Array) -> jax.Array:
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def _exact_gelu(x: jax.Array) -> jax.Array:
    """On a CPU, `erf` is cheaper than the `erfc` in `jax.nn.gelu`."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
    scores = jnp.einsum("qhd,khd->hqk", q * q.shape[-1] ** -0.5, k)
    weights = jax.nn.softmax(jnp.where(mask, scores, -1e30))
    return jnp.einsum("hqk,khd->qhd", weights, v).reshape(len(q), -1)
