"""JAX's settings belong to a thread and a moment. These functions take them along to another."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import jax

from raggedshard._jax import compat, private

SettingsScope: TypeAlias = Callable[[], contextlib.AbstractContextManager[object]]  # Each call makes a new block.

_PUBLIC = (jax.enable_x64, jax.default_device, jax.default_matmul_precision, jax.default_prng_impl)
_every = private.find("config", "config_states")


def current_precision() -> SettingsScope:
    """Only whether 64-bit types are enabled, here and now."""
    return functools.partial(jax.enable_x64, jax.enable_x64.value)


def current_settings() -> SettingsScope:
    """All of them, and the mesh, as they are here and now."""
    states = list(_every.values() if _every else _PUBLIC)
    values = [state.value for state in states]
    mesh = compat.current_mesh()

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
