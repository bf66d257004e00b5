"""What the caller tells the planner besides the items."""

from typing import NamedTuple

from raggedshard._core.backend import CPU, Backend
from raggedshard._plan.buckets import Buckets


class Settings(NamedTuple):
    devices: int
    buckets: int | Buckets
    spare: bool = False  # Whether later calls are expected, and worth leaving room for.
    backend: Backend = CPU
    max_bytes: int | None = None  # Of a device's items in one launch. Without it, there is one launch.
    capacity: int | None = None
    budget: float | None = None  # What the costs of a call's items add up to at most.
    shares: tuple[int, ...] = ()  # How many items each process has, if they must stay on its devices.
    owners: tuple[int, ...] = ()  # Then, by device, its process.
    kept: bool = False  # Whether the plan itself is reused, as a tree's is, and so worth a longer search.
    refit: bool = True  # Whether waste is a reason to change the layout.
    dense: bool = False  # Whether records are to have no padding.
