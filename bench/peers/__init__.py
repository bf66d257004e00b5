"""The ways to run a workload: raggedshard, and what one would write without it."""
