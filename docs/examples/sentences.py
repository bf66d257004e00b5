"""Embed sentences of mixed lengths with a pretrained MiniLM, downloaded from the Hugging Face hub."""

import argparse
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from common import compare_with_loop, set_up_jax
from einops import einsum, rearrange
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import raggedshard as rs

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS = 6, 12

# Each sentence is followed by its paraphrase.
SENTENCES = [
    "The cat is asleep.",
    "Our kitten has curled up on the sofa and is taking a long nap.",
    "I forgot my password.",
    "How can I get back into my account if I no longer remember my login details?",
    "The train was late again.",
    "Once more, the morning rail service pulled into the station well behind schedule.",
    "Heavy rain is expected tomorrow.",
    "The forecast says that a storm will bring downpours for most of the next day, so take an umbrella.",
    "Share prices fell sharply on Monday.",
    "The stock market began the week with steep losses.",
    "Bake the bread until it is golden.",
    "Leave the loaf in the oven for about forty minutes, or for as long as the crust needs to turn brown.",
]

Weights = dict[str, np.ndarray]
Affine = TypeVar("Affine", eqx.nn.Linear, eqx.nn.LayerNorm)


def with_weights(layer: Affine, weights: Weights, name: str) -> Affine:
    values = jax.device_put((weights[f"{name}.weight"], weights[f"{name}.bias"]))
    return eqx.tree_at(lambda old: (old.weight, old.bias), layer, values)


def load_linear(weights: Weights, name: str) -> eqx.nn.Linear:
    outputs, inputs = weights[f"{name}.weight"].shape
    layer = eqx.filter_eval_shape(eqx.nn.Linear, inputs, outputs, key=jax.random.key(0))
    return with_weights(layer, weights, name)


def load_norm(weights: Weights, name: str) -> eqx.nn.LayerNorm:
    return with_weights(eqx.nn.LayerNorm(weights[f"{name}.weight"].shape, eps=1e-12), weights, name)


class Layer(eqx.Module):
    query_key_value: list[eqx.nn.Linear]
    output: eqx.nn.Linear
    attention_norm: eqx.nn.LayerNorm
    widen: eqx.nn.Linear
    narrow: eqx.nn.Linear
    norm: eqx.nn.LayerNorm

    def __init__(self, weights: Weights, name: str) -> None:
        self.query_key_value = [
            load_linear(weights, f"{name}.attention.self.{part}") for part in ("query", "key", "value")
        ]
        self.output = load_linear(weights, f"{name}.attention.output.dense")
        self.attention_norm = load_norm(weights, f"{name}.attention.output.LayerNorm")
        self.widen = load_linear(weights, f"{name}.intermediate.dense")
        self.narrow = load_linear(weights, f"{name}.output.dense")
        self.norm = load_norm(weights, f"{name}.output.LayerNorm")

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = (rearrange(jax.vmap(f)(x), "n (h d) -> h n d", h=HEADS) for f in self.query_key_value)
        attention = jax.nn.softmax(einsum(q, k, "h i d, h j d -> h i j") / q.shape[-1] ** 0.5)
        attended = rearrange(attention @ v, "h n d -> n (h d)")
        x = jax.vmap(self.attention_norm)(x + jax.vmap(self.output)(attended))
        hidden = jax.nn.gelu(jax.vmap(self.widen)(x), approximate=False)
        return jax.vmap(self.norm)(x + jax.vmap(self.narrow)(hidden))


class MiniLM(eqx.Module):
    """From one sentence's token ids to a unit vector. There is no attention mask."""

    words: jax.Array
    positions: jax.Array
    segment: jax.Array
    norm: eqx.nn.LayerNorm
    layers: list[Layer]

    def __init__(self, weights: Weights) -> None:
        self.words = jax.device_put(weights["embeddings.word_embeddings.weight"])
        self.positions = jax.device_put(weights["embeddings.position_embeddings.weight"])
        self.segment = jax.device_put(weights["embeddings.token_type_embeddings.weight"][0])
        self.norm = load_norm(weights, "embeddings.LayerNorm")
        self.layers = [Layer(weights, f"encoder.layer.{index}") for index in range(LAYERS)]

    def __call__(self, ids: jax.Array) -> jax.Array:
        x = jax.vmap(self.norm)(self.words[ids] + self.positions[: ids.shape[0]] + self.segment)
        for layer in self.layers:
            x = layer(x)
        mean = x.mean(axis=0)
        return mean / jnp.linalg.norm(mean)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    set_up_jax()
    model = MiniLM(load_file(hf_hub_download(MODEL, "model.safetensors")))
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.padding = None
    encode = tokenizer.compile().encode
    ids = [np.array(encode(sentence).ids, np.int32) for sentence in SENTENCES]

    mapped = rs.map(model, fallback="error")
    embeddings = np.stack(compare_with_loop(model, mapped, ids, tolerance=1e-3))

    similarity = embeddings @ embeddings.T
    np.fill_diagonal(similarity, -np.inf)
    for sentence, row in zip(SENTENCES, similarity):
        print(f"\n{sentence}\n  nearest ({row.max():.2f}): {SENTENCES[row.argmax()]}")


if __name__ == "__main__":
    main()
