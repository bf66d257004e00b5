"""`python -m bench.memory`: the temporary memory of a call or a gradient step, for 64 items and for 640."""

import argparse
import sys
from collections.abc import Sequence

import equinox as eqx
import jax
import numpy as np

import raggedshard as rs
from bench.workloads.catalogue import WORKLOADS, Workload

_NAMES = [name for name, workload in WORKLOADS.items() if not workload.domain.tree]  # A tree is not packed.


def temporary_bytes(workload: Workload, copies: int, count: int = 64) -> int:
    """By the compiler's own account. The batch is `count` items over and over, so its largest item stays the same."""
    (sizes,) = workload.draw_sizes(0, 1, count, None)
    model, items = workload.model(0, sizes), workload.items(0, 0, sizes)
    weights, rest = eqx.partition(model, eqx.is_array)
    if workload.training:
        run = rs.value_and_grad(workload.domain.loss, fallback="error")
    else:
        run = rs.map(lambda model, item: model(item), in_axes=(None, 0), fallback="error")
    step = jax.jit(lambda weights, batch: run(eqx.combine(weights, rest), batch))
    buckets = rs.Buckets.fit([jax.tree.map(np.shape, item) for item in items], count=4)
    batch = rs.pack(items * copies, capacity=count * copies, buckets=buckets)
    analysis = step.lower(weights, batch).compile().memory_analysis()
    assert analysis is not None
    return analysis.temp_size_in_bytes


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.memory", description=__doc__, allow_abbrev=False)
    parser.add_argument("--workload", nargs="+", choices=_NAMES, default=_NAMES, help="default: all")
    parser.add_argument("--quick", action="store_true", help="a smoke test: 2 items against 20, and small models")
    options = parser.parse_args(arguments)
    jax.config.update("jax_num_cpu_devices", 2)
    count = 2 if options.quick else 64
    for name in options.workload:
        workload = WORKLOADS[name].miniature() if options.quick else WORKLOADS[name]
        small, large = (temporary_bytes(workload, copies, count) / 2**20 for copies in (1, 10))
        sizes = f"{small:.2f} MiB a device for {count} items, {large:.2f} MiB for {10 * count}"
        print(f"{name}: {sizes}, ratio {large / small:.2f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
