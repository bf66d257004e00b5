"""Who takes part, and on how many devices."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from bench.harness.errors import BenchError
from bench.harness.measure import Runner
from bench.peers import inference, training
from bench.workloads.catalogue import Workload

OURS = "raggedshard"
TORCH_PEERS = ("torch-loop", "torch-nested", "torch-sorted")
PEERS = (*(name for name in inference.CONTENDERS if name != OURS), *TORCH_PEERS)
_ONE_DEVICE = ("loop", "whole-tree", *TORCH_PEERS)


class Contender(NamedTuple):
    name: str
    devices: int | None = None  # None if it runs the same whatever the count, and so is timed once for all.

    def __str__(self) -> str:
        return self.name if self.devices is None else f"{self.name} on {self.devices}"


LOOP = Contender("loop")
PLAIN_JIT = Contender("plain jit")  # No peer: it runs one item, as the unit of start-up.


def line_up(workload: Workload, peers: Sequence[str], counts: Sequence[int]) -> list[Contender]:
    """Ours first. Only a tree can be compiled whole."""
    names = [OURS, *(name for name in PEERS if name in peers and (name != "whole-tree" or workload.domain.tree))]
    return [Contender(name, count) for name in names for count in ([None] if name in _ONE_DEVICE else counts)]


def make(contender: Contender, workload: Workload, model: Any) -> Runner:
    if contender.name in TORCH_PEERS:
        return import_module("bench.peers.torch_peers").CONTENDERS[contender.name](model, workload)
    count, devices = contender.devices or 1, jax.devices()
    if len(devices) < count:
        raise BenchError(f"asked for {count} devices but found {len(devices)}: pass --devices {len(devices)}")
    task = training if workload.training else inference
    build = task.plain_jit if contender == PLAIN_JIT else task.CONTENDERS[contender.name]
    return build(model, workload.domain, Mesh(np.array(devices[:count]), ("data",)))


def tolerance(workload: Workload) -> Any:
    return (training if workload.training else inference).TOLERANCE
