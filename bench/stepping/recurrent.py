"""An LSTM that scores the characters at each frame of an utterance."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bench.stepping.by_length import sorted_launches
from bench.stepping.contest import Contest

ITEMS = 128
_FEATURES, _HIDDEN, _CHARACTERS = 80, 512, 32
# Quantiles of the 10 ms frames in LibriSpeech's 5,567 development utterances, by probability.
_SHARES = (0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.98, 0.99, 0.999, 1)
_FRAMES = (106, 191, 227, 264, 358, 553, 863, 1253, 1578, 1973, 2360, 3237, 3515)

State = tuple[jax.Array, jax.Array]


class Weights(NamedTuple):
    inputs: jax.Array
    recurrent: jax.Array
    bias: jax.Array
    head: jax.Array


def transcribe(weights: Weights, frames: jax.Array) -> jax.Array:
    def step(state: State, frame: jax.Array) -> tuple[State, jax.Array]:
        hidden, cell = state
        keep, write, show, value = jnp.split(frame @ weights.inputs + hidden @ weights.recurrent + weights.bias, 4)
        cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(write) * jnp.tanh(value)
        hidden = jax.nn.sigmoid(show) * jnp.tanh(cell)
        return (hidden, cell), hidden

    zeros = jnp.zeros(len(weights.recurrent))
    _, outputs = jax.lax.scan(step, (zeros, zeros), frames)
    return outputs @ weights.head


def contest(rng: np.random.Generator, count: int, small: bool) -> Contest:
    hidden = 8 if small else _HIDDEN
    shapes = [(_FEATURES, 4 * hidden), (hidden, 4 * hidden), (4 * hidden,), (hidden, _CHARACTERS)]
    weights = Weights._make(rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes)
    lengths = np.interp(rng.random(count), _SHARES, _FRAMES).astype(int) // (100 if small else 1)
    items = [rng.standard_normal((length, _FEATURES), np.float32) for length in lengths]
    peers = {f"sorted-{rows}": partial(sorted_launches, transcribe, rows) for rows in (8, 16, 32)}
    return Contest(transcribe, weights, items, peers, tolerance=1e-4)
