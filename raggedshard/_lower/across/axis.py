"""The named axis over a call's items, whose size is known only at run time."""

import functools
import itertools
import traceback
from collections.abc import Hashable, Sequence
from types import FrameType

import jax

from raggedshard._core.errors import RaggedError
from raggedshard._jax import psum
from raggedshard._jax.types import Length
from raggedshard._lower.across.count import NeedsCount
from raggedshard._trace import blame

_TAKE_TRACED_SIZES = ("psum", "pmean", "pmax", "pmin", "axis_index", "axis_size")
_TAKE_LENGTHS = ("all_gather", "psum_scatter")
_THEIR_TRANSPOSES = ("_all_gather_transpose_rule", "_reduce_scatter_transpose_rule")
OVER_ALL_ITEMS = "must be over all items and no other named axis. Take two collectives, without groups."


def binding(name: Hashable, count: Length | None) -> Sequence[tuple[Hashable, int]]:
    """The `axis_env` to trace an item with."""
    if name is None:
        return ()
    if not _sums_constants():
        raise RaggedError(
            f"This version of raggedshard cannot bind axis_name on JAX {jax.__version__}, whose psum has changed. "
            "Upgrade raggedshard, or go back to an earlier JAX."
        )
    return ((name, psum.AxisSize(count)),)


@functools.cache
def _sums_constants() -> bool:
    return psum.trace_constants(_length_for)


def unsupported(what: str) -> RaggedError:
    names = ", ".join(_TAKE_TRACED_SIZES + _TAKE_LENGTHS)
    return RaggedError(f"{what} is not supported. Across items there are {names}.")


def _length_for(frame: FrameType, file: str, count: Length | None, is_plain: bool) -> Length | None:
    """The axis's size for the collective that the user called, the outermost in `file`; `None` if it can be traced."""
    codes = (one.f_code for one, _ in traceback.walk_stack(frame))
    inside = itertools.takewhile(lambda code: blame.is_framework(code.co_filename), codes)
    *_, called = (code.co_name for code in inside if code.co_filename == file)
    if called in _TAKE_TRACED_SIZES:
        return None
    what = f"The {called}{blame.place(blame.stack_of(frame), None)}"
    if called not in _TAKE_LENGTHS + _THEIR_TRANSPOSES:
        raise unsupported(what)
    if not is_plain:
        raise RaggedError(f"{what} {OVER_ALL_ITEMS}")
    if count is None:
        raise NeedsCount
    return count
