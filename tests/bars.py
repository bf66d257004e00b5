"""Real tqdm bars that remember what they showed."""

import contextlib
from unittest import mock

import jax
import tqdm.auto


@contextlib.contextmanager
def watching(phases=None):
    """Yields a list that gains each bar opened. Lines with no count go to `phases`.

    On leaving, checks that each bar only rose, filled up and closed.
    """
    bars, phases = [], [] if phases is None else phases

    class Recorded(tqdm.auto.tqdm):
        monitor_interval = 0

        def __init__(self, **options):
            super().__init__(**options)
            self.counts = [self.n]
            (phases if self.total is None else bars).append(self)

        def update(self, n=1):
            super().update(n)
            self.counts.append(self.n)

    with mock.patch.object(tqdm.auto, "tqdm", Recorded):
        yield bars
        jax.effects_barrier()
    assert all(line.disable for line in phases)
    for bar in bars:
        assert bar.counts == sorted(bar.counts) and bar.counts[0] == 0 and bar.counts[-1] == bar.total and bar.disable


def ends(bars):
    return sorted((bar.desc, bar.n) for bar in bars)


def on_devices(*counts):
    return [(f"device {number}", count) for number, count in enumerate(counts)]
