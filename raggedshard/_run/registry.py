"""Find the engine of a task. The most recently used ones are kept."""

import contextlib
from collections.abc import Hashable, Iterator

from raggedshard._core.cache import Cache
from raggedshard._core.mesh import DataMesh
from raggedshard._hosts import liveness
from raggedshard._jax import compat
from raggedshard._run.engine import Engine
from raggedshard._run.retraces import note_new_state
from raggedshard._run.task import Task

_OTHER_STATES = 3

_engines: Cache[Engine] = Cache(64)
compat.clear_with_jax(_engines)


@contextlib.contextmanager
def engine_for(task: Task, data_mesh: DataMesh) -> Iterator[Engine]:
    """For a task that has its arguments."""
    task = task._replace(options=task.options.essential, in_axes=())
    key: Hashable = (task, data_mesh, data_mesh.backend, compat.trace_settings())
    engine = _engines.get(key, lambda: Engine(task, data_mesh))
    if engine.watch.snapshots and (change := engine.watch.change()):
        engine = _for_new_state(key, engine, change, Engine(task, data_mesh))
    try:
        with liveness.explaining_loss() if len(data_mesh.processes) > 1 else contextlib.nullcontext():
            yield engine
    finally:
        if engine.holds_tracers:
            _engines.discard(key)


def _for_new_state(key: Hashable, outdated: Engine, change: str, fresh: Engine) -> Engine:
    """The engine for a function's objects as they are now. It takes the `outdated` one's place."""
    known = [outdated, *outdated.others]
    engine = next((other for other in outdated.others if not other.watch.change()), fresh)
    if engine is fresh:
        engine.state = 1 + max(other.state for other in known)
        note_new_state(change, engine.state)
    outdated.others = []
    engine.others = [other for other in known if other is not engine][:_OTHER_STATES]
    _engines.discard(key)
    return _engines.get(key, lambda: engine)
