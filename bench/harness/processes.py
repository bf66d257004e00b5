"""Fresh processes that start at once: each is forked from a server that has done the imports and run nothing."""

import multiprocessing
from typing import Any

_METHOD = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
CONTEXT: Any = multiprocessing.get_context(_METHOD)


def preload(*modules: str) -> None:
    """What the server imports, if it has not started yet."""
    if _METHOD == "forkserver":
        CONTEXT.set_forkserver_preload(list(modules))
