"""Hear `type(n)` of a size. Python tells the size nothing of it, so the interpreter is asked, as a debugger would.

Only code that is no framework's is watched, and only while a trace runs. Nothing is replaced.
"""

import contextlib
import ctypes
import functools
import itertools
import operator
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import CodeType, FrameType
from typing import TypeAlias, cast

import jax

from raggedshard._jax import hooks, patches
from raggedshard._trace import blame, numbers

_CLASSES = {id(one) for one in (hooks.ObservedSize, numbers.Number, *numbers.Number.__subclasses__())}
# They call `type` out of hearing, so whatever they are given may be a size.
_MAPS = {
    id(one) for one in (map, jax.tree.map, jax.tree_util.tree_map, functools.partial, itertools.starmap, operator.call)
}
_OF_DATACLASSES = {"__init__", "__eq__", "__hash__"}  # JAX calls those of its own very often.


def _is_watched(code: CodeType) -> bool:
    """Flax looks up the type of every value in its tables, and means nothing by it for a number."""
    is_generated = code.co_filename == "<string>" and code.co_name in _OF_DATACLASSES and "type" not in code.co_names
    if is_generated or blame.is_framework(code.co_filename):
        return False
    return "int" in code.co_names or "float" in code.co_names or blame.package_of(code.co_filename) != "flax"


def _is_type(value: object) -> bool:
    return value is type or (type(value) is functools.partial and value.func is type)


def _names_type(frame: FrameType) -> bool:
    """By that name, or by a variable's."""
    names = frame.f_code.co_names
    return "type" in names or any(map(_is_type, (*frame.f_locals.values(), *map(frame.f_globals.get, names))))


def _doubt() -> None:
    if (observer := patches.observer()) is not None:
        observer.doubt()


def _tell(observer: patches.SizeObserver | None, caller: FrameType) -> None:
    if observer is not None:
        observer.meets_type(caller)


if sys.version_info >= (3, 12):
    from sys import monitoring

    _TOOLS = (4, 3, 5, 2, 1, 0)  # Python reserves the last four for other kinds of tool.
    # They may be given `type` as a later argument, and only the first is reported.
    _RELAYS = {id(one) for one in (itertools.groupby, ThreadPoolExecutor.submit, ThreadPoolExecutor.map)}

    class _Monitor:
        """All running traces share one, as its events come from all threads."""

        def __init__(self) -> None:
            self._lock = threading.RLock()
            self._traces = 0
            self._tool: int | None = None
            self._watched: list[CodeType] = []

        def __enter__(self) -> None:
            with self._lock:
                self._traces += 1
                if self._tool is None:
                    self._start()

        def __exit__(self, *_: object) -> None:
            with self._lock:
                self._traces -= 1
                if not self._traces and self._tool is not None:
                    self._stop(self._tool)

        def _start(self) -> None:
            self._tool = next((tool for tool in _TOOLS if monitoring.get_tool(tool) is None), None)
            if self._tool is not None:
                monitoring.use_tool_id(self._tool, "raggedshard")
                monitoring.register_callback(self._tool, monitoring.events.PY_START, self._entered)
                monitoring.register_callback(self._tool, monitoring.events.CALL, self._called)
                monitoring.set_events(self._tool, monitoring.events.PY_START)

        def _stop(self, tool: int) -> None:
            self._tool = None
            monitoring.set_events(tool, 0)
            while self._watched:
                monitoring.set_local_events(tool, self._watched.pop(), 0)
            monitoring.register_callback(tool, monitoring.events.PY_START, None)
            monitoring.register_callback(tool, monitoring.events.CALL, None)
            monitoring.free_tool_id(tool)

        def _entered(self, code: CodeType, offset: int) -> object:
            if not _is_watched(code):
                return monitoring.DISABLE
            with self._lock:
                if self._tool is not None and not monitoring.get_local_events(self._tool, code):
                    monitoring.set_local_events(self._tool, code, monitoring.events.CALL)
                    self._watched.append(code)
            return None

        def _called(self, code: CodeType, offset: int, function: object, first: numbers.Number) -> None:
            if id(type(first)) in _CLASSES and _is_type(function):
                _tell(patches.observer_of(first.scope), sys._getframe(1))
            elif _is_type(first) and id(function) in _MAPS:
                _tell(patches.observer(), sys._getframe(1))
            elif id(function) in _RELAYS and _names_type(sys._getframe(1)):
                _doubt()

    _monitor = _Monitor()

    def listening() -> contextlib.AbstractContextManager[None]:
        return _monitor

else:
    _Tracer: TypeAlias = Callable[[FrameType, str, object], "_Tracer | None"]

    class _FrameData(ctypes.Structure):
        """Python 3.11 reports no call of a class. So after each step, the last value that it made is looked at."""

        _fields_ = (("pointers", ctypes.c_void_p * 8), ("depth", ctypes.c_int), ("values", ctypes.c_void_p * 2**20))

    # A tracer hears nothing of other threads.
    _HAND_OVER = {id(one.__code__) for one in (threading.Thread.start, ThreadPoolExecutor.submit, queue.Queue.put)}

    def _look_at(frame: FrameType) -> None:
        address = ctypes.c_void_p.from_address(id(frame) + object.__basicsize__ + ctypes.sizeof(ctypes.c_void_p))
        data = _FrameData.from_address(address.value or 0)
        newest = data.values[data.depth - 1] if data.depth > 0 else None
        if newest in _CLASSES or (newest == id(type) and data.depth > 1 and data.values[data.depth - 2] in _MAPS):
            _tell(patches.observer(), frame)
        elif newest == id(itertools.groupby):
            _doubt()

    def _stepping(theirs: object) -> _Tracer:
        """For one frame. A debugger's own tracer goes on getting its events."""

        def step(frame: FrameType, event: str, value: object) -> _Tracer:
            nonlocal theirs
            if event == "opcode":
                _look_at(frame)
            elif callable(theirs):
                theirs = theirs(frame, event, value) or theirs
            return step

        return step

    def _entered(frame: FrameType, event: str, value: object) -> _Tracer | None:
        code = frame.f_code
        if blame.is_framework(code.co_filename):
            if id(code) in _HAND_OVER and blame.is_users(blame.asker(frame).f_code.co_filename):
                _doubt()
            return None
        if not (_is_watched(code) and _names_type(frame)):
            return None
        frame.f_trace_opcodes = True
        return _stepping(None)

    @contextlib.contextmanager
    def listening() -> Iterator[None]:
        before = cast(_Tracer | None, sys.gettrace())

        def with_theirs(frame: FrameType, event: str, value: object) -> _Tracer | None:
            theirs = before(frame, event, value) if before else None
            sys.settrace(with_theirs)  # That of coverage.py puts itself back.
            return _stepping(theirs) if _entered(frame, event, value) else theirs

        ours = _entered if before in (None, _entered) else with_theirs
        sys.settrace(ours)
        try:
            yield
        finally:
            if sys.gettrace() is ours:  # Or the function has started a debugger.
                sys.settrace(before)
