"""`python -m bench.planner FILE...`: the planner's efficiency on real sizes. It runs no model."""

import argparse
import sys
from pathlib import Path

import numpy as np

import raggedshard as rs
from bench.harness.errors import BenchError
from bench.workloads import size_file

_BATCH, _DEVICES, _SHUFFLES = 256, 8, 3


def efficiency(path: Path) -> float:
    """Fit 16 buckets on a shuffled half, and plan the other half in batches."""
    columns, sizes = size_file.read(path)
    half = len(sizes) // 2
    if half < _BATCH:
        raise BenchError(f"{path} has {len(sizes)} sizes, and two batches need {2 * _BATCH}")
    cost = sum if columns == ("nodes", "edges") else None
    found = []
    for seed in range(_SHUFFLES):
        shuffled = np.random.default_rng(seed).permutation(sizes)
        buckets = rs.Buckets.fit(shuffled[:half], cost=cost)
        for start in range(half, len(sizes) - _BATCH + 1, _BATCH):
            plan = rs.plan(shuffled[start : start + _BATCH], devices=_DEVICES, buckets=buckets, cost=cost)
            found.append(plan.efficiency)
    return float(np.mean(found))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.planner", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="CSV headed 'length', 'height,width' or 'nodes,edges'")
    try:
        for file in parser.parse_args().files:
            print(f"{efficiency(file):.3f}  {file.name}")
    except BenchError as error:
        sys.exit(f"error: {error}")
