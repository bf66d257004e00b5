"""Finish sentences with a pretrained DistilGPT2, from a function of one prompt, and compare with the plain loop."""

import argparse
import sys

import jax
import jax.numpy as jnp
import numpy as np
from common import set_up_jax
from distilgpt2 import (
    END_OF_TEXT,
    LAYERS,
    Affine,
    Embeddings,
    attention_inputs,
    load_pretrained,
    load_tokenizer,
    mix,
    norm,
)

import raggedshard as rs

PROMPTS = [
    "The lighthouse keeper opened",
    "My favourite meal is",
    "After three days of rain, the river",
    "When the train finally arrived, nobody",
    "The best way to learn a language is",
    "Scientists have found that",
]
FULL_STOP, MOST_NEW, TEMPERATURE = 13, 24, 0.7

Model = tuple[Embeddings, list[dict[str, Affine]], Affine]  # With the layers and the last norm.
Caches = list[tuple[jax.Array, jax.Array]]  # Each layer's keys and values.
State = tuple[jax.Array, jax.Array, Caches]  # How many tokens there are, the tokens, and the caches.


def logits_after(model: Model, x: jax.Array) -> jax.Array:
    embeddings, _, last_norm = model
    return norm(last_norm, x[-1]) @ embeddings.words.T


def read_prompt(model: Model, prompt: jax.Array) -> tuple[jax.Array, Caches]:
    """The logits of the next token, and caches with room for all that may follow."""
    embeddings, layers, _ = model
    x = embeddings.words[prompt] + embeddings.positions[: len(prompt)]
    room = [(0, MOST_NEW), (0, 0), (0, 0)]
    caches = []
    for layer in layers:
        q, k, v = attention_inputs(layer, x)
        x = mix(layer, x, jax.nn.dot_product_attention(q, k, v, is_causal=True))
        caches.append((jnp.pad(k, room), jnp.pad(v, room)))
    return logits_after(model, x), caches


def read_token(model: Model, token: jax.Array, position: jax.Array, caches: Caches) -> tuple[jax.Array, Caches]:
    embeddings, layers, _ = model
    x = (embeddings.words[token] + embeddings.positions[position])[None]
    updated = []
    for layer, (keys, values) in zip(layers, caches):
        q, k, v = attention_inputs(layer, x)
        keys = keys.at[position].set(k[0])
        values = values.at[position].set(v[0])
        written = jnp.arange(len(keys)) <= position
        x = mix(layer, x, jax.nn.dot_product_attention(q, keys, values, mask=written[None]))
        updated.append((keys, values))
    return logits_after(model, x), updated


def generate(model: Model, prompt: jax.Array, key: jax.Array) -> rs.Padded:
    """Samples up to a full stop, which is the result's last token."""

    def sample(logits: jax.Array, count: jax.Array | int) -> jax.Array:
        return jax.random.categorical(jax.random.fold_in(key, count), logits / TEMPERATURE)

    def goes_on(state: State) -> jax.Array:
        count, tokens, _ = state
        last = tokens[count - 1]
        return (count < MOST_NEW) & (last != FULL_STOP) & (last != END_OF_TEXT)

    def step(state: State) -> State:
        count, tokens, caches = state
        logits, caches = read_token(model, tokens[count - 1], len(prompt) + count - 1, caches)
        return count + 1, tokens.at[count].set(sample(logits, count)), caches

    logits, caches = read_prompt(model, prompt)
    tokens = jnp.zeros(MOST_NEW, int).at[0].set(sample(logits, 0))
    count, tokens, _ = jax.lax.while_loop(goes_on, step, (jnp.array(1), tokens, caches))
    return rs.Padded(tokens, (count,))


def load_model() -> Model:
    """With the layers in a list, so that each has a cache of its own to write into."""
    weights, embeddings = load_pretrained()
    layers = [jax.tree.map(lambda stack, i=i: stack[i], weights.layers) for i in range(LAYERS)]
    return jax.device_put((embeddings, layers, weights.norm))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, help="(default: six openings)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    set_up_jax(cpu_devices=2)
    model = load_model()
    tokenizer = load_tokenizer()
    prompts = [np.array(tokenizer.encode(text).ids or [END_OF_TEXT], np.int32) for text in options.prompts]
    longest = len(model[0].positions) - MOST_NEW
    if max(map(len, prompts)) > longest:
        sys.exit(f"A prompt may have at most {longest} tokens.")
    key = jax.random.key(options.seed)

    mapped = rs.map(generate, in_axes=(None, 0), fallback="error")
    endings = mapped(model, prompts, rs.PerItem(key))
    print(f"\n{mapped.plan(model, prompts, rs.PerItem(key))}\n")
    for text, tokens in zip(options.prompts, endings):
        print(f"{len(tokens):2} tokens: {text}|{tokenizer.decode(tokens.tolist())}".replace("\n", " "))

    jitted = jax.jit(generate)
    for index, (prompt, tokens) in enumerate(zip(prompts, endings)):
        expected = jax.device_get(jitted(model, prompt, jax.random.fold_in(key, index)))
        if not np.array_equal(tokens, expected.data[: expected.shape[0]]):
            sys.exit(f"The tokens of prompt {index} differ from the loop's.")
    print("\nAll tokens equal the loop's.")


if __name__ == "__main__":
    main()
