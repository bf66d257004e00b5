"""Van der Pol oscillators, each solved with adaptive steps and saved at its own times."""

from functools import partial
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bench.stepping.by_length import sorted_launches
from bench.stepping.contest import Contest

ITEMS = 512


class Oscillator(NamedTuple):
    times: np.ndarray
    start: np.ndarray  # Position and velocity.
    damping: np.ndarray


def solve(stiffness: jax.Array, oscillator: Oscillator) -> jax.Array:
    def slope(time: ArrayLike, state: jax.Array, damping: jax.Array) -> jax.Array:
        position, velocity = state
        return jnp.stack([velocity, damping * (1 - position**2) * velocity - stiffness * position])

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(slope),  # pyright: ignore[reportArgumentType]
        diffrax.Tsit5(),
        t0=0.0,
        t1=oscillator.times[-1],
        dt0=0.1,
        y0=oscillator.start,
        args=oscillator.damping,
        saveat=diffrax.SaveAt(ts=jnp.asarray(oscillator.times)),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-6),
    )
    return jnp.asarray(solution.ys)


def contest(rng: np.random.Generator, count: int, small: bool) -> Contest:
    """Rounding can change which steps are accepted, so answers agree only as far as the solver is accurate."""
    items = []
    for visits in rng.integers(4, 6 if small else 17, count):
        times = np.cumsum(rng.uniform(0.5, 2, visits), dtype=np.float32)
        items.append(Oscillator(times, rng.standard_normal(2, np.float32), np.array(rng.uniform(0.2, 4), np.float32)))
    peers = {f"sorted-{rows}": partial(sorted_launches, solve, rows) for rows in (32, 64, 256)}
    return Contest(solve, np.ones((), np.float32), items, peers, tolerance=1e-3)
