"""`.stream`: a call for each batch of an iterable. The next is read and packed while one runs."""

import collections
import contextlib
import dataclasses
import itertools
import math
import operator
import re
import statistics
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from raggedshard._batch.batch import Batch
from raggedshard._batch.containers import adopt, known_length
from raggedshard._batch.joined import Columns, offsets_of
from raggedshard._batch.ragged import Ragged
from raggedshard._core.errors import RaggedError
from raggedshard._core.options import check_count
from raggedshard._core.sizes import power_of_two_below
from raggedshard._interop import flax
from raggedshard._jax import compat
from raggedshard._jax.settings import current_settings
from raggedshard._map.stream_items import Keeper, part, weigh
from raggedshard._map.stream_reader import Reader, side_by_side
from raggedshard._run.arguments import item_lists, mapped_positions
from raggedshard._run.function import Continued, PerItem, Shared
from raggedshard._run.invocation import Invocation
from raggedshard._run.task import Task
from raggedshard._sharded.shard import UNITS
from raggedshard.progress._stream import stream_bar

_FIRST_ITEMS = 128  # In a batch, unless that leaves a device too few.
_MOST_ITEMS = 2**15  # To which quick batches may grow.
_DEVICE_BYTES = 2**25  # Of a batch's items, and of its results.
_SHORT = 0.05  # Seconds. A batch that takes less is worth enlarging.
_LONG = 4.0  # Seconds that the enlarged batch may take.
_LEAST_GROWTH = 4  # A larger batch costs a compile.
_TIMED = 3  # Batches, before the size grows.
_KEYS = 2**32


def stream(
    task: Task, args: Sequence[object], kwargs: dict[str, object], batch_size: int | None
) -> Generator[Any, None, None]:
    """Whatever can be refused without an item is refused before the generator is made."""
    _check(task)
    size = None if batch_size is None else check_count("batch_size", batch_size)
    positions = mapped_positions(task, args, kwargs)
    data_mesh = Invocation(task, [() if i in positions else arg for i, arg in enumerate(args)], kwargs).data_mesh
    if len(data_mesh.processes) > 1:
        raise RaggedError(
            "A stream cannot run across processes, since each one's batches follow its own source. Pass a mesh of this "
            'process\'s own devices, as mesh=jax.sharding.Mesh(jax.local_devices(), ("data",)), or map the batches of '
            "an rs.Loader."
        )
    in_memory = all(type(args[i]) in (list, tuple, range, np.ndarray) for i in positions)
    source = side_by_side({i: _iterator(args[i], i) for i in positions})
    lengths = [known_length(args[i]) for i in positions]
    total = min((length for length in lengths if length is not None), default=None)
    sizes = _Sizes(size, data_mesh.devices)
    calls = _Calls(task, Shared.of(task.fn, args, kwargs, positions), positions)
    return _results(calls, source, Keeper(in_memory=in_memory), sizes, stream_bar(total, task.options.progress))


def _check(task: Task) -> None:
    if compat.tracing():
        raise RaggedError("A stream cannot run under jit, grad or another transformation. Call the mapping on a list.")
    refused = {
        f"reduce={task.reduce!r}": task.reduce is not None,
        f"axis_name={task.axis_name!r}": task.axis_name is not None,
        f"out={task.options.out!r}": task.options.out not in (None, "numpy", "jax"),
        "out_axes": task.out_axes is not None,
    }
    for option in filter(refused.get, refused):
        raise RaggedError(
            f"A stream gives each item's result by itself, but {option} needs all the items at once. Leave it out and "
            "combine the results as they come, or call the mapping on a list."
        )


def _iterator(arg: Any, position: int) -> Iterator[object]:
    arg = adopt(arg, f"Argument {position}")
    if isinstance(arg, (Batch, Columns, Ragged, jax.Array, *UNITS)):
        return iter(item_lists([arg] * (position + 1), [position])[0])
    iterable = hasattr(arg, "__iter__") or hasattr(arg, "__getitem__")
    if not iterable or isinstance(arg, (str, bytes, Mapping, np.generic)) or getattr(arg, "ndim", None) == 0:
        raise RaggedError(
            f"Argument {position} is a {type(arg).__name__}, not an iterable of items. Pass a list, a generator or the "
            "like; use in_axes=None for an argument that all items share."
        )
    return iter(arg)


class _Started(NamedTuple):
    first: int  # The position of its first item in the stream.
    items: Sequence[object]
    finish: Callable[[], list[object]]  # Waits for the results, or raises.


class _Calls:
    """Calls on a stream's batches, which together do what one call on all its items would."""

    def __init__(self, task: Task, shared: Shared, positions: list[int]) -> None:
        self._task = task._replace(options=dataclasses.replace(task.options, progress=False))
        self._shared = shared
        self._positions = positions
        self._begun = False
        self.settings = current_settings()
        graph = flax.Graph()
        leaves, _ = graph.flatten(shared, (PerItem, *UNITS))
        self._draws_keys = bool(graph.objects) or any(isinstance(leaf, PerItem) for leaf in leaves)

    def start_in_parts(self, first: int, items: Sequence[object], sizes: "_Sizes") -> Iterator[_Started]:
        """Each part's results are within the limit, as the function's traces tell before anything runs."""
        if sizes.most_bytes == math.inf or len(items) <= sizes.fewest:
            yield self.start(first, items)
            return
        try:
            with self.settings():
                call = self._call(first, items)
                stops = sizes.stops(call.result_bytes())
        except Exception:
            call = None
            stops = []
        if call is None:  # The call raises that again, or has a way round it. A first call finds it on a few items.
            count = len(items) if self._begun else sizes.fewest
            yield self.start(first, part(items, 0, count))
            if count < len(items):
                yield from self.start_in_parts(first + count, part(items, count, len(items)), sizes)
        elif len(stops) == 1:
            yield self.start(first, items, call)
        else:
            for start, stop in itertools.pairwise([0, *stops]):
                yield self.start(first + start, part(items, start, stop))

    def start(self, first: int, items: Sequence[object], call: Invocation | None = None) -> _Started:
        """Pack and launch. An error waits until the results are asked for."""
        try:
            with self.settings():
                return _Started(first, items, self._launch(call or self._call(first, items)))
        except Exception as error:

            def fail(error: Exception = error) -> list[object]:
                raise error

            return _Started(first, items, fail)

    def _call(self, first: int, items: Sequence[Any]) -> Invocation:
        shared = self._shared
        if self._draws_keys and first + len(items) > _KEYS:
            raise RaggedError(f"Item 0 can have no random key of its own: there are {_KEYS:,}. Start another stream.")
        fn = Continued(shared.fn, np.uint32(first)) if self._draws_keys else shared.fn
        args = list(shared.args)
        for column, position in enumerate(self._positions):
            args[position] = items if len(self._positions) == 1 else list(map(operator.itemgetter(column), items))
        return Invocation(self._task._replace(fn=fn), args, shared.kwargs)

    def _launch(self, call: Invocation) -> Callable[[], list[object]]:
        """The first call changes the caller's NNX objects. The others see a copy from before that."""
        if self._begun:
            return call.start()
        kept = flax.copied(self._shared, UNITS)
        _, results = call.run()
        self._shared = kept
        self._begun = True
        return lambda: results

    def finish(self, started: _Started) -> Iterator[list[object]]:
        """The results, in runs. A batch that fails is run again in parts, down to the first item that fails alone."""
        first, items, finish = started
        try:
            with self.settings():
                results = finish()
        except Exception as error:
            if len(items) == 1:
                _renumber(error, first)
                raise
        else:
            yield results
            return
        middle = 1 + len(items) // 2  # The first goes alone, since a fault of the function's is every item's.
        for start, stop in ((0, 1), (1, middle), (middle, len(items))):
            if start < stop:
                yield from self.finish(self.start(first + start, part(items, start, stop)))


def _renumber(error: Exception, position: int) -> None:
    """The error is from a call on one item, which is item 0 to that call."""
    named = []

    def renumbered(text: str) -> str:
        text, count = re.subn(r"\b([Ii]tem) 0\b", rf"\1 {position}", text, count=1)
        named.append(count)
        return text

    notes: list[str] = getattr(error, "__notes__", [])
    notes[:] = [renumbered(note) if note.startswith("raggedshard:") else note for note in notes]
    if isinstance(error, RaggedError):
        error.args = (renumbered(str(error)),)
    if not any(named):
        error.add_note(f"raggedshard: raised for item {position}.")


class _Sizes:
    """Unless the size is given, batches start small. They grow if they pass so fast that a call's overhead counts."""

    def __init__(self, given: int | None, devices: int) -> None:
        self._given = given
        self.fewest = 2 * devices
        self.size = given or max(_FIRST_ITEMS, 16 * devices)
        self.most_bytes = math.inf if given else _DEVICE_BYTES * devices
        self._paces: collections.deque[float] = collections.deque(maxlen=_TIMED)  # Items a second.
        self._last = time.perf_counter()

    def stops(self, nbytes: np.ndarray) -> list[int]:
        """Where to cut items whose results have these sizes."""
        before = offsets_of(nbytes)
        stops = [0]
        while stops[-1] < len(nbytes):
            fitting = int(before.searchsorted(before[stops[-1]] + self.most_bytes, "right")) - 1
            stops.append(min(len(nbytes), max(fitting, stops[-1] + self.fewest)))
        return stops[1:]

    def after(self, results: list[object]) -> int:
        """The next size. The time includes the source and the consumer: if they are slow, growth gains nothing."""
        if self._given:
            return self._given
        previous = self._last
        self._last = time.perf_counter()
        self._paces.append(len(results) / max(self._last - previous, 1e-9))
        sample = results[:: 1 + len(results) // 8]
        room = max(self.fewest, int(self.most_bytes * len(sample) / (1 + weigh(sample))))
        pace = statistics.median(self._paces)
        if len(self._paces) == _TIMED and self.size < _SHORT * pace:
            wanted = power_of_two_below(min(_MOST_ITEMS, room, _LONG * pace))
            self.size = wanted if wanted >= _LEAST_GROWTH * self.size else self.size
        self.size = min(self.size, room)
        return self.size


def _results(
    calls: _Calls,
    source: Iterator[object],
    keeper: Keeper,
    sizes: _Sizes,
    bar: contextlib.AbstractContextManager[Callable[[int], object]],
) -> Generator[object, None, None]:
    reader = Reader(source, keeper, calls.settings, size=sizes.size, most_bytes=sizes.most_bytes, fewest=sizes.fewest)
    try:
        with bar as advance:
            running: _Started | None = None
            parts: Iterator[_Started] = iter(())
            count = 0
            while True:
                previous = running
                running = next(parts, None)
                if running is None and (items := reader.take(wait=previous is None)):
                    parts = calls.start_in_parts(count, items, sizes)
                    running = next(parts)
                    count += len(items)
                if running is None and previous is None:
                    break
                for results in calls.finish(previous) if previous else ():
                    reader.resize(sizes.after(results))
                    advance(len(results))
                    yield from results
            reader.raise_error()
    finally:
        reader.stop()
