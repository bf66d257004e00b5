"""What a workload of this folder gives to the study."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax.sharding import Mesh

from bench.harness.measure import Runner


class Contest(NamedTuple):
    fn: Callable[[Any, Any], Any]  # From the weights and one item.
    weights: Any  # On the host.
    items: list[Any]
    peers: dict[str, Callable[[Any, Mesh], Runner]]  # Each is made from the weights, which it sends to the devices.
    tolerance: float
