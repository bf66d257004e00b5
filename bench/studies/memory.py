"""`python -m bench.memory`: the temporary memory of a gradient step, for 64 items and for 640."""

import equinox as eqx
import jax

import raggedshard as rs
from bench.workloads.catalogue import WORKLOADS, Workload


def temporary_bytes(workload: Workload, copies: int) -> int:
    """By the compiler's own account. The larger batch repeats the smaller, so their largest items agree."""
    (sizes,) = workload.draw_sizes(0, 1, 64, None)
    model, items = workload.model(0, sizes), workload.items(0, 0, sizes)
    weights, rest = eqx.partition(model, eqx.is_array)
    gradient = rs.value_and_grad(workload.domain.loss, fallback="error")
    step = jax.jit(lambda weights, batch: gradient(eqx.combine(weights, rest), batch))
    batch = rs.pack(items * copies, capacity=64 * copies, buckets=4)
    analysis = step.lower(weights, batch).compile().memory_analysis()
    assert analysis is not None
    return analysis.temp_size_in_bytes


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    for name, workload in WORKLOADS.items():
        if workload.training:
            small, large = (temporary_bytes(workload, copies) / 2**20 for copies in (1, 10))
            print(f"{name}: {small:.1f} MiB a device for 64 items, {large:.1f} MiB for 640, ratio {large / small:.2f}")
