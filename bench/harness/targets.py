"""The project's goals for speed, and whether a run meets them."""

from typing import NamedTuple

from bench.harness.results import Row
from bench.peers.contenders import TORCH_PEERS

_LOOPS = ("loop", "round-robin")


class Target(NamedTuple):
    title: str
    regime: str
    peers: tuple[str, ...]  # The fastest counts.
    ratios: tuple[float, float, float]  # Its time over ours, for each of `_WORKLOADS`.


_WORKLOADS = ("images", "text", "tiny")
_TARGETS = (
    Target("faster jitted loop", "warm", _LOOPS, (1.0, 1.1, 5)),
    Target("powers of two", "warm", ("powers-of-two",), (1.8, 1.3, 1.0)),
    Target("batch maximum", "warm", ("batch-max",), (7, 4, 1.0)),
    Target("faster PyTorch way", "warm", TORCH_PEERS, (1.3, 1.3, 2.5)),
    Target("fastest JAX peer", "stream", (*_LOOPS, "batch-max", "powers-of-two"), (1.5, 1.5, 1.0)),
)


def judge(rows: list[Row]) -> list[Row]:
    """A verdict is "open" where a peer that was left out, or stopped early, could still change it."""
    verdicts = []
    for workload, devices in dict.fromkeys((row["workload"], row["devices"]) for row in rows):
        for target in _TARGETS if workload in _WORKLOADS else ():
            key = {"workload": workload, "regime": target.regime, "devices": devices}
            if ran := [row for row in rows if key.items() <= row.items()]:
                goal = target.ratios[_WORKLOADS.index(workload)]
                verdicts.append(key | {"against": target.title, "target": goal} | _verdict(target.peers, goal, ran))
    return verdicts


def _verdict(peers: tuple[str, ...], goal: float, rows: list[Row]) -> Row:
    rivals = [row for row in rows if row["contender"] in peers]
    timed = [row for row in rivals if row["time_over_ours"] is not None]
    if not timed:
        return {"peer": None, "time_over_ours": None, "bound": False, "verdict": "not run"}
    misses = [row for row in timed if row["time_over_ours"] < goal and not row["bound"]]
    best = min(misses or timed, key=lambda row: row["time_over_ours"])
    complete = len(timed) + sum(not row["applicable"] for row in rivals) == len(peers)
    verdict = "missed" if misses else "met" if complete and best["time_over_ours"] >= goal else "open"
    return {"peer": best["contender"], "verdict": verdict} | {name: best[name] for name in ("time_over_ours", "bound")}
