"""Whose code a frame is, and words for what kept a function from running padded."""

import functools
import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType

import einops
import equinox
import numpy as np

from raggedshard._jax.askers import JAX

Line = tuple[str, int]


def _folder(module: object) -> str:
    return os.path.dirname(getattr(module, "__file__", "")) + os.sep


OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
EQUINOX_INTERNALS = os.path.join(_folder(equinox), "internal", "")
_NUMPY = _folder(np)
_BENEATH = (JAX, OURS, _NUMPY, "<frozen")
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_STAND_INS = os.path.join(OURS, "_trace", "stand_ins.py")
_IS_SCALAR = getattr(np.isscalar, "__code__", None)
_PACKAGE = re.compile(r"(?:site|dist)-packages[/\\](\w+)")
_WRITERS = {"__str__", "__repr__", "__format__", "str_short", "tree_pformat"}

NEEDS_INTEGER = "a size must be a plain integer (as for range or np.zeros, or where it indexes a list or a NumPy array)"
WITHOUT_INTEGER = "a JAX array, jax.numpy, jax.vmap or lax.scan"

# What a summary of JAX's error would not help a user with.
_JARGON = re.compile(r"_DimExpr|b/\d+|[Ss]ymbolic|polymorph|non-constant|\bn\d+\b|rounded_|Number|_Typed")


def _is_beneath(file: str) -> bool:
    return file.startswith(_BENEATH) or (file.startswith(_STANDARD) and not _PACKAGE.search(file))


@functools.cache
def is_framework(file: str) -> bool:
    """Whether the file belongs to this library, to one that it is built on, or to Python."""
    return _is_beneath(file) or file.startswith((_folder(equinox), _folder(einops)))


def package_of(file: str) -> str | None:
    """The installed package that it belongs to."""
    found = _PACKAGE.search(file)
    return found[1] if found else None


@functools.cache
def is_users(file: str) -> bool:
    """Whether its code was written for sizes that are integers, as opposed to knowing about symbols."""
    return not (_is_beneath(file) or file.startswith(_folder(einops)))


@functools.cache
def _relays(file: str) -> bool:
    return file.startswith(("<frozen", _STAND_INS)) or (file.startswith(_STANDARD) and not _PACKAGE.search(file))


def asker(frame: FrameType) -> FrameType:
    """The frame, or the one on whose behalf the standard library, a test of types or a stand-in acts."""
    while frame.f_back and (_relays(frame.f_code.co_filename) or frame.f_code is _IS_SCALAR):
        frame = frame.f_back
    return frame


def expects_numbers(frame: FrameType) -> bool:
    """Whether it acts for code that `is_users`. So does a thread that runs nothing but the standard library."""
    file = asker(frame).f_code.co_filename
    return is_users(file) or _relays(file)


def outside_numpy(frame: FrameType) -> FrameType:
    while frame.f_back and frame.f_code.co_filename.startswith(_NUMPY):
        frame = frame.f_back
    return frame


def reads_text(frame: FrameType) -> bool:
    """Whether what it writes goes to code that is no framework's, as does the `repr` of an array or of its type."""
    frame = asker(frame)
    writes = True
    while frame.f_back and (is_framework(frame.f_code.co_filename) or _writes_fields(frame)):
        if not _relays(frame.f_code.co_filename):
            writes = frame.f_code.co_name in _WRITERS or frame.f_code.co_filename.startswith(_NUMPY)
        frame = frame.f_back
    return writes


def _writes_fields(frame: FrameType) -> bool:
    """Whether it is the `__repr__` that is generated for a dataclass."""
    return frame.f_code.co_name == "__repr__" and frame.f_code.co_filename == "<string>"


def is_own_code(namespace: dict[str, object]) -> bool:
    """Whether these are the globals of a notebook, or of a module that is not installed."""
    file = namespace.get("__file__")
    if not isinstance(file, str):
        return namespace.get("__spec__") is None
    return not (is_framework(file) or _PACKAGE.search(file))


def place(lines: Iterable[Line], instead: str | None = "") -> str:
    """Words for where something happened, given the stack from the innermost line on.

    Only a line of the user's own comes with advice to change it, and none if `instead` is `None`.
    """
    foreign = [line for line in lines if not _is_beneath(line[0])]
    if not foreign:
        return ""
    file, number = foreign[0]
    text = linecache.getline(file, number).strip()
    quoted = f"{file}:{number} (`{text[:100]}`)" if text else f"{file}:{number}"
    if package := _PACKAGE.search(file):
        own = [line for line in foreign if not _PACKAGE.search(line[0])]
        return f" inside {package[1]}, at {quoted}" + "".join(f", called from {a}:{b}" for a, b in own[:1])
    if instead is None:
        return f" at {quoted}"
    return f" at {quoted}; rewrite that line with {instead}" if instead else f" at {quoted}; rewrite that line"


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


class UnmaskableError(Exception):
    """Padding cannot give this function's answer. The message says what, and on which line."""

    def __init__(self, what: str, instead: str = "") -> None:
        super().__init__(what)
        self.instead = instead
        self.frames: list[Line] = []  # Innermost first, gathered on the way out of nested jaxprs.

    def __str__(self) -> str:
        return super().__str__() + place(self.frames, self.instead)


def stack_of(frame: FrameType) -> list[Line]:
    return [(step.f_code.co_filename, line) for step, line in traceback.walk_stack(frame)]


def refusal(frame: FrameType, what: str, instead: str = "") -> UnmaskableError:
    error = UnmaskableError(what, instead)
    error.frames = stack_of(frame)
    return error


def lines_of(error: Exception) -> list[Line]:
    return [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)][::-1]


def explain(error: Exception) -> str:
    """Why a symbolic trace failed where a plain one does not, in words that do not assume JAX's symbols."""
    if isinstance(error, UnmaskableError):
        return str(error)
    lines = lines_of(error)
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(code.co_name == "__iter__" and code.co_filename.startswith(JAX) for code in codes):
        return "Python loops over a ragged axis" + place(lines, "jax.vmap or lax.scan")
    if any(code.co_name == "associative_scan" and code.co_filename.startswith(JAX) for code in codes[-2:]):
        return "lax.associative_scan needs a plain length" + place(lines, "lax.scan, or jnp.cumsum and its like")
    if isinstance(error, TypeError) and "ufunc" in str(error):
        return "a function of NumPy's is given a size" + place(lines, "jax.numpy")
    by_python = isinstance(error, (TypeError, IndexError)) and not codes[-1].co_filename.startswith(JAX)
    if by_python or codes[-1].co_name == "__int__":
        return NEEDS_INTEGER + place(lines, WITHOUT_INTEGER)
    detail = "" if _JARGON.search(summary(error)) else f" ({summary(error)})"
    return f"the code needs to know the exact sizes{detail}{place(lines)}"
