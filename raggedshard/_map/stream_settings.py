"""JAX's settings belong to a thread and a moment. A stream takes them along to its other threads and moments."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from raggedshard._jax import compat, private

_PUBLIC = (jax.enable_x64, jax.default_device, jax.default_matmul_precision, jax.default_prng_impl)
_every = private.find("config", "config_states")


def current_settings() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes blocks in which the settings are as they are here and now."""
    states: list[Any] = list(_every.values() if _every else _PUBLIC)
    values, mesh = [state.value for state in states], compat.current_mesh()

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if compat.tracing():
                stack.enter_context(compat.eagerly())
            for state, value in zip(states, values):
                if state.value != value:
                    stack.enter_context(state(value))
            if compat.current_mesh() != mesh:
                stack.enter_context(jax.set_mesh(mesh))
            yield

    return restored
