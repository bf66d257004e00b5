"""Find the user's line behind an equation, an error or a stack frame."""

import os
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType

import einops
import equinox
import jax


def _folder(module: object) -> str:
    return os.path.dirname(getattr(module, "__file__", "")) + os.sep


JAX = _folder(jax)
OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (JAX, OURS, _folder(equinox), _folder(einops), "<frozen")
_STANDARD = sysconfig.get_path("stdlib") + os.sep


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def is_framework(file: str) -> bool:
    """Whether the file belongs to this library, to one that it is built on, or to Python."""
    return file.startswith(_LIBRARIES) or (file.startswith(_STANDARD) and not _is_installed(file))


def user_line(frames: Iterable[tuple[str, int]]) -> str:
    """The words " at file:line" for the innermost frame that is the user's, or nothing if none is."""
    foreign = [frame for frame in frames if not is_framework(frame[0])]
    chosen = [frame for frame in foreign if not _is_installed(frame[0])] or foreign
    return f" at {chosen[0][0]}:{chosen[0][1]}" if chosen else ""


def line_of_error(error: BaseException) -> str:
    steps = traceback.walk_tb(error.__traceback__)
    return user_line(reversed([(frame.f_code.co_filename, line) for frame, line in steps]))


def line_of_frame(frame: FrameType) -> str:
    return user_line((step.f_code.co_filename, line) for step, line in traceback.walk_stack(frame))


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


class UnmaskableError(Exception):
    """Padding cannot give this function's answer. The message says what, and on which line."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.frames: list[tuple[str, int]] = []  # Innermost first, gathered on the way out of nested jaxprs.

    def __str__(self) -> str:
        return super().__str__() + user_line(self.frames)
