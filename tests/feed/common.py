"""Items that say where they came from, and sources that misbehave."""

import threading

import numpy as np

import raggedshard as rs


def numbered(count, seed=0, longest=9):
    lengths = np.random.default_rng(seed).integers(1, longest + 1, count)
    return [np.full(length, number, np.float32) for number, length in enumerate(lengths)]


def positions(batches):
    """Each batch's indices, having checked that the items on the devices are those."""
    found = []
    for batch in batches:
        found.append(batch.indices.tolist())
        assert [int(item[0]) for item in rs.unpack(batch)] == found[-1]
    return found


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("raggedshard")]


class Flaky:
    """A sequence that counts its reads, and raises at one position until it is mended."""

    def __init__(self, items, broken=None):
        self.items, self.broken, self.reads = items, broken, 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, position):
        self.reads += 1
        if position == self.broken:
            raise OSError("disk on fire")
        return self.items[position]


class Stream:
    """It can be iterated again, but not indexed."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        yield from self.items
