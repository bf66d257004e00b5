"""Train in two processes of two CPU devices each, which this script starts on this machine.

On a cluster, run `work` on every host, with `jax.distributed.initialize()` in place of its first three statements.
"""

import socket
import subprocess
import sys

import jax
from train_images import examples, fresh, update

import raggedshard as rs


def work(address: str, process: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    items = examples(seed=process, count=(100, 60)[process])  # Each has its own, and one runs out first.
    shapes = [image.shape for image, _ in items]
    loader = rs.Loader(items, batch_size=16, shuffle=True, shard=False, shapes=shapes, buckets=2)
    (model, state), step, number = rs.shard(fresh()), rs.jit(update, donate=True), 0
    for epoch in range(4):
        own, total, loss = 0, 0, None
        for batch in loader:
            model, state, loss = step(model, state, batch, jax.random.key(number))
            own, total, number = own + len(batch), total + batch.count, number + 1
        sys.stdout.write(f"process {process}  epoch {epoch}  {own} of {total} items  loss {loss:.5f}\n")
        sys.stdout.flush()


def main() -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, __file__, address, str(process)]) for process in range(2)]
    sys.exit(any([worker.wait() for worker in workers]))


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
