"""Shard an array whose rows the devices do not divide, and compute on it as if they did."""

import jax
import numpy as np
from common import set_up_jax

import raggedshard as rs


@rs.jit
def standardise(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return (x - x.mean(axis=0)) / x.std(axis=0), x.mean()


def main() -> None:
    set_up_jax()
    rows = np.arange(15, dtype=np.float32).reshape(5, 3)
    sharded = rs.shard(rows, jax.sharding.PartitionSpec("data"))
    print(sharded)
    result, mean = standardise(sharded)
    print(f"Mean: {mean:.2f}. Over the padded data it would be {np.mean(np.asarray(sharded.data)):.2f}.")
    print(f"The result is still a {type(result).__name__}:\n{np.asarray(result).round(2)}")


if __name__ == "__main__":
    main()
