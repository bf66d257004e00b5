"""Fine-tune a pretrained DistilGPT2, sharded, to answer questions about a lighthouse. Run it again to resume."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from common import set_up_jax
from distilgpt2 import (
    END_OF_TEXT,
    Affine,
    Embeddings,
    Weights,
    attention_inputs,
    load_pretrained,
    load_tokenizer,
    mix,
    norm,
)

import raggedshard as rs

OPTIMISER = optax.adam(1e-4)

ANSWERS = {
    "Who keeps the light?": "Marta does.",
    "How tall is the tower?": "It is forty metres from the rock to the lamp.",
    "When was it built?": "In 1871, after two ships were lost on the reef in one winter.",
    "Can I visit?": "Yes, on Sundays.",
    "How do I get there from the village?": "Follow the cliff path north, and cross the causeway at low tide.",
    "How many steps are there?": "Two hundred and twelve.",
    "What happens in fog?": "A horn sounds twice a minute until the keeper can see the far buoy again.",
    "Is there a shop?": "No, so bring your own lunch.",
    "What colour is it?": "White, with one red band.",
    "How far out at sea can the beam be seen on a clear night?": "About twenty miles.",
    "May I bring my dog?": "Dogs are welcome on the island, but they must stay out of the tower.",
    "Does anything nest there?": "Puffins do, from April until the end of July.",
}


class Text(NamedTuple):
    tokens: np.ndarray
    is_answer: np.ndarray


def load_texts() -> list[Text]:
    encode = load_tokenizer().encode
    texts = []
    for question, answer in ANSWERS.items():
        prompt = encode(f"Q: {question}\nA:").ids
        tokens = np.array([*prompt, *encode(f" {answer}").ids, END_OF_TEXT], np.int32)
        texts.append(Text(tokens, np.arange(len(tokens)) >= len(prompt)))
    return texts


def block(x: jax.Array, layer: dict[str, Affine]) -> tuple[jax.Array, None]:
    return mix(layer, x, jax.nn.dot_product_attention(*attention_inputs(layer, x), is_causal=True)), None


def loss_of_one(weights: Weights, text: Text, embeddings: Embeddings) -> tuple[jax.Array, jax.Array]:
    """The sum over the answer's tokens, and their number. There is no padding to mask."""
    tokens = text.tokens[:-1]
    x, _ = jax.lax.scan(block, embeddings.words[tokens] + embeddings.positions[: len(tokens)], weights.layers)
    logits = norm(weights.norm, x) @ embeddings.words.T
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, text.tokens[1:])
    return jnp.sum(losses, where=text.is_answer[1:]), jnp.sum(text.is_answer[1:])


def update(weights: Weights, moments: optax.OptState, embeddings: Embeddings, batch: rs.Batch) -> tuple[object, ...]:
    """The embeddings are returned too, since all the arguments are donated."""
    gradient = rs.value_and_grad(loss_of_one, in_axes=(None, 0, None), reduce="weighted", fallback="error")
    loss, grads = gradient(weights, batch, embeddings)
    updates, moments = OPTIMISER.update(grads, moments)
    return optax.apply_updates(weights, updates), moments, embeddings, loss


def start(pretrained: Weights, manager: ocp.CheckpointManager, loader: rs.Loader) -> tuple[int, Any, Any]:
    """The steps taken so far, the weights and Adam's moments: from the last checkpoint, if there is one."""
    number = manager.latest_step()
    if number is None:
        weights = rs.shard(pretrained)
        return 0, weights, rs.jit(OPTIMISER.init)(weights)
    target = rs.shard(jax.eval_shape(lambda weights: (weights, OPTIMISER.init(weights)), pretrained))
    items = ocp.args.Composite(state=rs.orbax_args(target), loader=ocp.args.JsonRestore())
    restored = manager.restore(number, args=items)
    loader.restore(restored["loader"])
    print(f"Resuming after step {number}")
    return number, *restored["state"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--run", type=Path, default=Path("run"), help="where the checkpoint of 0.5 GB goes (default: run)"
    )
    parser.add_argument("--steps", type=int, default=12, help="train up to this step (default: 12)")
    parser.add_argument("--save-every", type=int, default=4, metavar="STEPS", help="(default: 4)")
    options = parser.parse_args()
    set_up_jax(cpu_devices=2)
    pretrained, embeddings = load_pretrained()
    embeddings = rs.shard(embeddings)
    texts = load_texts()
    loader = rs.Loader(texts, batch_size=4, shuffle=True, shapes=[jax.tree.map(np.shape, text) for text in texts])
    step = rs.jit(update, donate=True)

    with ocp.CheckpointManager(options.run.resolve(), options=ocp.CheckpointManagerOptions(max_to_keep=1)) as manager:
        number, weights, moments = start(pretrained, manager, loader)
        while number < options.steps:
            for batch in loader:
                weights, moments, embeddings, loss = step(weights, moments, embeddings, batch)
                number += 1
                print(f"Step {number}, loss {loss:.5f}")
                if number % options.save_every == 0:
                    state = rs.orbax_args((weights, moments))
                    manager.save(number, args=ocp.args.Composite(state=state, loader=ocp.args.JsonSave(loader.state())))
                if number == options.steps:
                    break
    print("The layers' widest weight is a", weights.layers["mlp.c_fc"]["weight"])


if __name__ == "__main__":
    main()
