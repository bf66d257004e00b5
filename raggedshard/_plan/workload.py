"""What is to be planned."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from raggedshard._plan.costs import Cost
from raggedshard._plan.signature import Signature


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """Items of one signature that run the same trace. `key` follows them from call to call."""

    key: Hashable
    signature: Signature
    index: np.ndarray
    lengths: np.ndarray
    cost: Cost
    true_cost: np.ndarray
    trace: Any = None  # Planning reads its work, its stages and whether it takes dense records.
    rivals: int = 1  # How many workloads share the allowance of buckets.
    packed_cost: np.ndarray | None = None  # By item, the work on packed rows. `cost` is then the rest, which is padded.
    item_stages: int = 1

    @functools.cached_property
    def top(self) -> np.ndarray:
        """The largest of each length."""
        return self.lengths.max(axis=0)

    @functools.cached_property
    def usual_packed(self) -> float:
        return 0.0 if self.packed_cost is None else float(self.packed_cost.mean())

    @property
    def has_free_room(self) -> bool:
        """Whether all runs on packed pixels, for which a program's room costs nothing until it is used."""
        return self.packed_cost is not None and self.trace.staged.on_pixels and not self.item_stages

    def take(self, rows: Any) -> "Workload":
        arrays = {name: getattr(self, name) for name in ("index", "lengths", "true_cost", "packed_cost")}
        return dataclasses.replace(self, **{name: x[rows] for name, x in arrays.items() if x is not None})
