"""Draw the plan for a batch of photos of mixed sizes: `python docs/examples/plot_plan.py [FILE]`."""

import sys
from pathlib import Path

import numpy as np

import raggedshard as rs


def main() -> None:
    rng = np.random.default_rng(0)
    scale, aspect = rng.lognormal(np.log(400), 0.35, 64), rng.lognormal(0, 0.15, 64)
    shapes = [(3, round(s / a), round(s * a)) for s, a in zip(scale, aspect)]
    plan = rs.plan(shapes, devices=8, buckets=8)
    target = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[1] / "plan.png"
    plan.plot().savefig(target, dpi=100)
    print(f"{plan!r} is drawn in {target}")


if __name__ == "__main__":
    main()
