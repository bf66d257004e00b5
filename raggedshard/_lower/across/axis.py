"""The named axis over a call's items, whose size is known only at run time."""

import functools
import itertools
import traceback
from collections.abc import Hashable, Sequence
from types import FrameType

import jax

from raggedshard._core.errors import RaggedError
from raggedshard._jax import psum
from raggedshard._trace import blame

_TAKE_TRACED_SIZES = ("psum", "pmean", "pmax", "pmin", "axis_index", "axis_size")


def binding(name: Hashable) -> Sequence[tuple[Hashable, int]]:
    """The `axis_env` to trace an item with."""
    if name is None:
        return ()
    if not _sums_constants():
        raise RaggedError(
            f"This version of raggedshard cannot bind axis_name on JAX {jax.__version__}, whose psum has changed. "
            "Upgrade raggedshard, or go back to an earlier JAX."
        )
    return ((name, psum.UNKNOWN_SIZE),)


@functools.cache
def _sums_constants() -> bool:
    return psum.trace_constants(_check_caller)


def unsupported(what: str) -> RaggedError:
    return RaggedError(f"{what} is not supported. Across items there are {', '.join(_TAKE_TRACED_SIZES)}.")


def _check_caller(frame: FrameType, file: str) -> None:
    """Raise unless the collective that the user called, which is the outermost in `file`, can do without the size."""
    codes = (one.f_code for one, _ in traceback.walk_stack(frame))
    inside = itertools.takewhile(lambda code: blame.is_framework(code.co_filename), codes)
    *_, called = (code.co_name for code in inside if code.co_filename == file)
    if called not in _TAKE_TRACED_SIZES:
        raise unsupported(f"The {called}{blame.place(blame.stack_of(frame), None)}")
