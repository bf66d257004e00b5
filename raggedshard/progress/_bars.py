"""The host's side of progress: from reports that arrive in any order to tqdm bars that only rise.

A report says that one device has done the steps from `start` to `stop` of `total`. The step from -1 to 0 stands for
the beginning. Reports carry no name of their call, since a compiled program runs many times with the same constants.
But each step is reported once, so a call is over when all are in, and a step that comes again is another call's.
"""

import dataclasses
import threading
from typing import TYPE_CHECKING, NoReturn

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from tqdm import tqdm

_lock = threading.Lock()  # Each device reports from a thread of its own.


@dataclasses.dataclass(eq=False)
class _Run:
    """One call on one device."""

    device: int
    total: int
    spans: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    bar: "tqdm[NoReturn] | None" = None
    done: int = 0
    begun: bool = False
    rivals: list[tuple["_Run", int]] = dataclasses.field(default_factory=list)  # Open before it, and how far along.

    @property
    def finished(self) -> bool:
        return self.begun and self.done == self.total

    def lacks(self, start: int, stop: int) -> bool:
        return all(stop <= first or last <= start for first, last in self.spans)

    def hide(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None


class Bars:
    """The bars of one loop. Call it with a report: an array of `device, start, stop, total`."""

    def __init__(self, desc: str | None, unit: str, *, numbered: bool, leave: bool = True) -> None:
        self._desc = desc
        self._unit = unit
        self._numbered = numbered
        self._leave = leave
        self._runs: list[_Run] = []  # Oldest first.

    def __call__(self, report: ArrayLike) -> None:
        device, start, stop, total = np.asarray(report).tolist()
        with _lock:
            run = self._run_for(device, start, stop, total)
            if run.bar is None:
                run.bar = self._open(run)
            steps = stop - max(start, 0)
            run.spans.append((start, stop))
            run.begun |= start < 0
            run.done += steps
            run.bar.update(steps)
            if run.finished:
                run.bar.refresh()
                self._finish(run)

    def _run_for(self, device: int, start: int, stop: int, total: int) -> _Run:
        """The newest run that this report continues, or else the newest that lacks it, or else a new one."""
        going = [run for run in reversed(self._runs) if run.device == device and not run.finished]
        fitting = [run for run in going if run.total == total and run.lacks(start, stop)]
        if fitting:
            return next((run for run in fitting if run.done == start), fitting[0])
        self._runs.append(_Run(device, total, rivals=[(run, len(run.spans)) for run in going]))
        return self._runs[-1]

    def _open(self, run: _Run) -> "tqdm[NoReturn]":
        from tqdm.auto import tqdm  # On import it looks for notebook widgets, and warns if they are missing.

        device = f"device {run.device}" if self._numbered else None
        label = " ".join(filter(None, [self._desc, device]))
        return tqdm(desc=label, total=run.total, initial=run.done, unit=self._unit, leave=self._leave, miniters=1)

    def _finish(self, run: _Run) -> None:
        for rival, heard in run.rivals:
            if len(rival.spans) == heard:  # Silent for a whole call, so probably interrupted. If not, it reopens.
                rival.hide()
        # A terminal prints a closed bar on the topmost line, so bars close together, in order.
        if all(other.finished or other.bar is None for other in self._runs):
            for other in sorted(self._runs, key=lambda other: other.device):
                other.hide()
            self._runs = [other for other in self._runs if not other.finished]
