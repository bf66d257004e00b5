"""The project's goals for speed, and whether a run meets them."""

from typing import NamedTuple

from bench.harness.results import Row
from bench.peers.contenders import OURS, PEERS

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
    Target("faster PyTorch way", "warm", ("torch-loop", "torch-nested"), (1.3, 1.3, 2.5)),
    Target("fastest JAX peer", "stream", (*_LOOPS, "batch-max", "powers-of-two"), (3, 1.5, 1.0)),
)


class Headline(NamedTuple):
    """Warm, against what an expert would write for this one workload."""

    workload: str
    title: str
    peers: tuple[str, ...]  # The fastest counts.
    ratio: float  # Its time over ours.


_HEADLINE_DEVICES = 2
_SORTED = ("sorted", "torch-sorted")
_ALL = tuple(name for name in PEERS if name not in ("by-hand", "whole-tree"))  # One is ours, and one needs a tree.
_HEADLINES = (
    Headline("sentences", "sorted batches", _SORTED, 1.1),
    Headline("sentences", "packed by hand", ("packed",), 0.9),
    Headline("paragraphs", "sorted batches", _SORTED, 1.3),
    Headline("train-sentences", "sorted batches", _SORTED, 1.3),
    Headline("train-sentences", "packed by hand", ("packed",), 0.9),
    Headline("graphs", "joined by hand", ("joined",), 1.0),
    Headline("text", "the dealt loop", ("round-robin",), 1.0),
    Headline("tiny", "the fastest of all", _ALL, 1.0),
    Headline("images", "the dealt loop", ("round-robin",), 1.0),
    Headline("resnet", "the dealt loop", ("round-robin",), 0.95),
    Headline("u-net", "the dealt loop", ("round-robin",), 0.95),
)
_MOST_START_UP = {"sentences": 5, "paragraphs": 5, "train-sentences": 5, "graphs": 8, "text": 8, "tiny": 8}
_MOST_START_UP |= {"images": 8, "train-images": 8}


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


def judge_headlines(rows: list[Row]) -> list[Row]:
    """Each workload's warm targets, and then its limit on our start-up."""
    verdicts = []
    rows = [row for row in rows if row["devices"] == _HEADLINE_DEVICES]
    for workload, ours in {row["workload"]: row for row in rows if row["contender"] == OURS}.items():
        key = {"workload": workload, "devices": _HEADLINE_DEVICES}
        warm = [row for row in rows if (row["workload"], row["regime"]) == (workload, "warm")]
        for target in _HEADLINES if warm else ():
            if target.workload == workload:
                goal = {"regime": "warm", "against": target.title, "target": target.ratio}
                verdicts.append(key | goal | _verdict(target.peers, target.ratio, warm))
        if most := _MOST_START_UP.get(workload):
            found = ours["start_up"]
            goal = {"regime": "start-up", "against": "plain jit on one item", "target": most, "start_up": found}
            verdicts.append(
                key | goal | {"verdict": "not run" if found is None else "met" if found <= most else "missed"}
            )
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
