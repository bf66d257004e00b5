"""The pretrained DistilGPT2 and the parts of its layers, for `language_model.py` and `generate.py`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import CompiledTokenizer, Tokenizer

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, END_OF_TEXT = 6, 12, 50256
PARTS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")

Affine = dict[str, jax.Array]  # A weight and a bias.


class Embeddings(NamedTuple):
    """Fine-tuning leaves these as they are."""

    words: jax.Array  # They also score the next token.
    positions: jax.Array


class Weights(NamedTuple):
    layers: dict[str, Affine]  # Each array has a row for every layer.
    norm: Affine


def load_pretrained() -> tuple[Weights, Embeddings]:
    """On the host, from where `rs.shard` sends each device only its share."""
    stored: dict[str, Any] = load_file(hf_hub_download(MODEL, "model.safetensors"))

    def affine(name: str) -> Affine:
        return {kind: stored[f"transformer.{name}.{kind}"] for kind in ("weight", "bias")}

    layers = [{part: affine(f"h.{layer}.{part}") for part in PARTS} for layer in range(LAYERS)]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *layers)
    embeddings = Embeddings(stored["transformer.wte.weight"], stored["transformer.wpe.weight"])
    return Weights(stacked, affine("ln_f")), embeddings


def load_tokenizer() -> CompiledTokenizer:
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()


def linear(affine: Affine, x: jax.Array) -> jax.Array:
    return x @ affine["weight"] + affine["bias"]


def norm(affine: Affine, x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-5) * affine["weight"] + affine["bias"]


def attention_inputs(layer: dict[str, Affine], x: jax.Array) -> list[jax.Array]:
    """Queries, keys and values, as (tokens, heads, head width)."""
    parts = jnp.split(linear(layer["attn.c_attn"], norm(layer["ln_1"], x)), 3, axis=1)
    return [part.reshape(len(x), HEADS, -1) for part in parts]


def mix(layer: dict[str, Affine], x: jax.Array, attended: jax.Array) -> jax.Array:
    """The rest of the layer, after its attention."""
    x += linear(layer["attn.c_proj"], attended.reshape(x.shape))
    hidden = jax.nn.gelu(linear(layer["mlp.c_fc"], norm(layer["ln_2"], x)))
    return x + linear(layer["mlp.c_proj"], hidden)
