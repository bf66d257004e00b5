"""`python -m bench.feeding`: whether loading hides behind the steps, and whether memory stays flat."""

import argparse
import statistics
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import psutil

import raggedshard as rs
from bench.harness.errors import BenchError
from bench.workloads.catalogue import WORKLOADS


class Waiting:
    """A sequence that waits once a batch, as a disk or a network does."""

    def __init__(self, items: list[Any], every: int, seconds: float) -> None:
        self.items, self.every, self.seconds = items, every, seconds

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, position: int) -> Any:
        if position % self.every == 0:
            time.sleep(self.seconds)
        return self.items[position]


def _epoch(step: Callable[[rs.Batch], Any], batches: Iterable[rs.Batch]) -> tuple[float, list[float]]:
    start = time.perf_counter()
    losses = [float(step(batch)[0]) for batch in batches]
    return time.perf_counter() - start, losses


def overlap(items: list[Any], size: int, model: Any, repeats: int) -> None:
    def loss(model: Any, item: Any) -> jax.Array:
        return -jax.nn.log_softmax(model(item[0]))[item[1]]

    gradient = eqx.filter_jit(rs.value_and_grad(loss))
    options: dict[str, Any] = {"batch_size": size, "shapes": [x.shape for x, _ in items], "buckets": 4}
    ready, ratios = list(rs.Loader(items, **options)), {2: [], 0: []}
    step = eqx.Partial(gradient, model)
    _epoch(step, ready)
    for _ in range(repeats):
        alone, expected = _epoch(step, ready)
        for prefetch, found in ratios.items():
            source = Waiting(items, size, alone / len(ready))
            seconds, losses = _epoch(step, rs.Loader(source, prefetch=prefetch, **options))
            if losses != expected:
                raise BenchError(f"with prefetch={prefetch} the losses differ from those of the same batches")
            found.append(seconds / alone)
    print(f"An epoch of {len(ready)} steps over the steps alone, from a source that waits as long as they take:")
    for prefetch, found in ratios.items():
        print(f"  prefetch={prefetch}: {statistics.median(found):.2f} ({min(found):.2f} to {max(found):.2f})")


def memory(items: list[Any], size: int, count: int) -> None:
    total = jax.jit(rs.map(lambda item: item[0].sum(), reduce="sum"))
    threads, resident = threading.active_count(), []
    loader = rs.Loader(items, batch_size=size, shuffle=True, shapes=[x.shape for x, _ in items], buckets=4)
    while len(resident) < count:
        for batch in loader:
            total(batch).block_until_ready()
            resident.append(psutil.Process().memory_info().rss / 2**20)
    quarters = [max(resident[part * count // 4 : (part + 1) * count // 4]) for part in range(4)]
    print(f"Peak resident MiB in each quarter of {count:,} batches: {', '.join(f'{x:.0f}' for x in quarters)}")
    print(f"Threads left over: {threading.active_count() - threads}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.feeding", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke test on a few items")
    quick = parser.parse_args().quick
    jax.config.update("jax_num_cpu_devices", 2)
    size = 4 if quick else 64
    workload = WORKLOADS["train-images"]
    (sizes,) = workload.draw_sizes(0, 1, size * (2 if quick else 40), None)
    model, items = workload.model(0, sizes), workload.items(0, 0, sizes)
    overlap(items, size, model, 1 if quick else 3)
    memory(items, size, 8 if quick else 2000)


if __name__ == "__main__":
    main()
