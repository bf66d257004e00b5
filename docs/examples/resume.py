"""Save a model and its optimiser on one device count, and resume on another."""

import tempfile
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
from common import set_up_jax
from train_images import fresh, train


def main() -> None:
    set_up_jax()
    fewer = jax.sharding.Mesh(np.array(jax.devices()[: max(1, jax.device_count() - 1)]), ("data",))
    halfway = train(*fresh(), range(10))  # `train` ends with `rs.unshard`, so these are plain arrays.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "checkpoint.eqx"
        eqx.tree_serialise_leaves(path, halfway)
        model, state = eqx.tree_deserialise_leaves(path, fresh())
    print(f"Resuming on {fewer.size} of the {jax.device_count()} devices")
    resumed, _ = train(model, state, range(10, 21), fewer)
    print("Carrying on without a break")
    unbroken, _ = train(*halfway, range(10, 21))
    weights = (jax.device_get(jax.tree.leaves(eqx.filter(m, eqx.is_array))) for m in (resumed, unbroken))
    print(f"Largest difference in a weight: {max(np.abs(a - b).max() for a, b in zip(*weights)):.1e}")


if __name__ == "__main__":
    main()
