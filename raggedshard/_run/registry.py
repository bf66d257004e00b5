"""Find the engine of a task. The most recently used ones are kept."""

import contextlib
from collections.abc import Hashable, Iterator

from raggedshard._core.cache import Cache
from raggedshard._core.mesh import DataMesh
from raggedshard._hosts import liveness
from raggedshard._jax import compat
from raggedshard._run.collect import Zeros
from raggedshard._run.engine import Engine
from raggedshard._run.retraces import note_new_state
from raggedshard._run.task import Task

_OTHER_STATES = 3


class _Engines:
    """Those of one mapping. They share their `Zeros`, since an empty list may follow items in another container."""

    def __init__(self) -> None:
        self._zeros = Zeros()
        # By whether the items are joined, one for each state of the function's objects, with its number. Latest first.
        self._by_state: dict[bool, dict[Engine, int]] = {}

    def current(self, task: Task, data_mesh: DataMesh) -> Engine:
        """The one for the function's objects as they are now."""
        known = self._by_state.get(task.joined)
        if known is None:
            known = self._by_state.setdefault(task.joined, {Engine(task, data_mesh, self._zeros): 0})
        latest, *others = known
        change = latest.watch.change() if latest.watch.snapshots else None
        if not change:
            return latest
        engine = next((other for other in others if not other.watch.change()), None)
        if engine is None:
            engine = Engine(task, data_mesh, self._zeros)
            known = known | {engine: 1 + max(known.values())}
            note_new_state(change, known[engine])
        kept = [other for other in known if other is not engine][:_OTHER_STATES]
        self._by_state[task.joined] = {one: known[one] for one in (engine, *kept)}
        return engine


_engines: Cache[_Engines] = Cache(64)
compat.clear_with_jax(_engines)


@contextlib.contextmanager
def engine_for(task: Task, data_mesh: DataMesh) -> Iterator[Engine]:
    """For a task that has its arguments."""
    task = task._replace(options=task.options.essential, in_axes=())
    mapping = task._replace(joined=False) if task.joined else task
    key: Hashable = (mapping, data_mesh, data_mesh.backend, compat.trace_settings())
    engine = _engines.get(key, _Engines).current(task, data_mesh)
    try:
        with liveness.explaining_loss() if len(data_mesh.processes) > 1 else contextlib.nullcontext():
            yield engine
    finally:
        if engine.holds_tracers:
            _engines.discard(key)
