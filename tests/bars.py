"""Real tqdm bars that remember what they showed."""

import contextlib
from unittest import mock

import jax
import tqdm.auto


@contextlib.contextmanager
def watching():
    """Yields a list that gains each bar opened. On leaving, checks that each only rose, filled up and closed."""
    bars = []

    class Recorded(tqdm.auto.tqdm):
        monitor_interval = 0

        def __init__(self, **options):
            super().__init__(**options)
            self.counts = [self.n]
            bars.append(self)

        def update(self, n=1):
            super().update(n)
            self.counts.append(self.n)

    with mock.patch.object(tqdm.auto, "tqdm", Recorded):
        yield bars
        jax.effects_barrier()
    for bar in bars:
        assert bar.counts == sorted(bar.counts) and bar.counts[0] == 0 and bar.counts[-1] == bar.total and bar.disable


def ends(bars):
    return sorted((bar.desc, bar.n) for bar in bars)


def on_devices(*counts):
    return [(f"device {number}", count) for number, count in enumerate(counts)]
