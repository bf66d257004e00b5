"""JAX's coordination service, where any process can leave a note for the others without a collective."""

import contextlib

from raggedshard._jax import private


def process_id() -> int:
    """Unlike `jax.process_index`, it starts no backend."""
    return private.find("distributed", "global_state.process_id")


def post(key: str, text: str) -> None:
    with contextlib.suppress(Exception):  # Another process may have been first, or the service may have gone.
        private.find("distributed", "global_state.client").key_value_set(key, text)


def posted(folder: str) -> list[tuple[str, str]]:
    """The keys and texts under `folder`; none if the service has gone."""
    with contextlib.suppress(Exception):
        return private.find("distributed", "global_state.client").key_value_dir_get(folder)
    return []
