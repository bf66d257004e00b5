"""Turns records into JSON-ready rows: one per workload, regime, device count and contender."""

import math
import statistics
from typing import Any

import numpy as np

from bench.harness.regimes import Record
from bench.peers.contenders import OURS, TORCH_PEERS, Contender

Row = dict[str, Any]


def rows(workload: str, regime: str, records: dict[Contender, Record], errors: dict[Contender, float]) -> list[Row]:
    """A contender that was timed once for all device counts has a row under each."""
    return [
        {"workload": workload, "regime": regime, "devices": ours.devices, "contender": who.name}
        | _figures(regime, record, records[ours])
        | {"compiles": record.compiles, "error": errors.get(who, 0.0)}
        | {"applicable": record.applicable, "note": record.note}
        for ours in records
        if ours.name == OURS
        for who, record in records.items()
        if who.devices in (None, ours.devices)
    ]


def _figures(regime: str, record: Record, ours: Record) -> Row:
    """Warm, the spread is over repeats, and the ratio is over the batches that both ran.

    In a stream the spread is over batches, and the ratio is of totals: a lower bound, if the peer did not finish.
    """
    batches = len(record.passes[0]) if record.passes else 0
    figures = {"seconds": record.passes, "batches": batches, "bound": False}
    if not batches:
        return figures | {"time_over_ours": None}
    if regime == "warm":
        samples = [statistics.fmean(seconds) for seconds in record.passes]
        ratio = statistics.median(samples) / statistics.median(statistics.fmean(s[:batches]) for s in ours.passes)
    else:
        samples = record.passes[0]
        ratio = sum(samples) / sum(ours.passes[0])
        figures["bound"] = batches < len(ours.passes[0])
    spread = {"median": statistics.median(samples), "min": min(samples), "max": max(samples)}
    return figures | {"seconds_a_batch": spread, "time_over_ours": ratio}


def with_start_up(rows: list[Row], extra: dict[Contender, float], unit: float | None) -> list[Row]:
    """Adds each contender's `extra` seconds in its first call, and those over `unit`, to its rows in both regimes."""

    def figures(row: Row) -> Row:
        seconds = extra.get(Contender(row["contender"], row["devices"]), extra.get(Contender(row["contender"])))
        ratio = seconds / unit if unit and seconds is not None else None
        return {"start_up": ratio, "start_up_seconds": seconds, "plain_jit_seconds": unit}

    return [row | figures(row) for row in rows]


def payoffs(rows: list[Row]) -> list[Row]:
    """For each of our streams, when it has overtaken every PyTorch way."""
    streams = [row for row in rows if row["regime"] == "stream" and row["batches"]]
    found = []
    for ours in (row for row in streams if row["contender"] == OURS):
        key = {name: ours[name] for name in ("workload", "devices")}
        rivals = [row for row in streams if row["contender"] in TORCH_PEERS and key.items() <= row.items()]
        if rivals:
            counts = {row["contender"]: paid_off(ours["seconds"][0], row["seconds"][0]) for row in rivals}
            peer = max(counts, key=lambda name: counts[name] or math.inf)
            measured = min(row["batches"] for row in rivals if row["contender"] == peer)
            batches = counts[peer]
            found.append(key | {"peer": peer, "batches": batches, "extrapolated": not batches or batches > measured})
    return found


def paid_off(ours: list[float], theirs: list[float]) -> int | None:
    """The number of batches from which our running total stays at or below theirs, or `None` for never.

    Past its last batch, each side goes on at the mean of the later half of its batches. One of ours that is more than
    ten times the median is a compile, which would not recur at that rate, and is left out of the mean.
    """
    later = np.array(ours[len(ours) // 2 :])
    our_pace, their_pace = later[later <= 10 * np.median(later)].mean(), np.mean(theirs[len(theirs) // 2 :])
    lead = np.cumsum(np.array([*theirs, *[their_pace] * (len(ours) - len(theirs))]) - ours)
    if lead[-1] >= 0:
        return int(np.flatnonzero(lead < 0).max(initial=-1)) + 2
    return len(ours) + math.ceil(-lead[-1] / (their_pace - our_pace)) if their_pace > our_pace else None
