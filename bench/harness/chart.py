"""Draws each peer's time over ours: a panel per regime and workload, and a bar per device count."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bench.harness import report
from bench.harness.results import Row
from bench.peers.contenders import OURS


def draw(rows: list[Row], title: str, path: Path) -> None:
    workloads, regimes, counts, peers = (
        list(dict.fromkeys(row[key] for row in rows)) for key in ("workload", "regime", "devices", "contender")
    )
    peers.remove(OURS)
    ratios = [row["time_over_ours"] for row in rows if row["batches"]]
    size = (max(8, 4.5 * len(regimes)), 1.2 + len(workloads) * (0.7 + 0.15 * len(peers) * len(counts)))
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(workloads), len(regimes), squeeze=False, sharex=True, sharey="row")
    for workload, panels in zip(workloads, grid):
        for regime, axes in zip(regimes, panels):
            _panel(axes, [row for row in rows if (row["workload"], row["regime"]) == (workload, regime)], counts)
            axes.set(title=f"{workload}, {regime}", xlim=(min(ratios) / 2.5, max(ratios) * 2.5))
    for axes in grid[-1]:
        axes.set_xlabel("Peer's time over ours; right of 1, raggedshard is faster")
    keys = [Patch(color=f"C{i}", label=f"{count} devices") for i, count in enumerate(counts)]
    keys.append(Patch(facecolor="grey", hatch="///", edgecolor="white", label="stopped early: a lower bound"))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.suptitle(title, fontsize="medium")
    figure.savefig(path, dpi=120)


def _panel(axes: Any, rows: list[Row], counts: list[int]) -> None:
    rows = [row for row in rows if row["contender"] != OURS]
    peers, height = list(dict.fromkeys(row["contender"] for row in rows)), 0.84 / len(counts)
    for row in rows:
        series, ratio = counts.index(row["devices"]), row["time_over_ours"] or 1
        y = peers.index(row["contender"]) + height * (series - (len(counts) - 1) / 2)
        axes.barh(y, ratio - 1, height, left=1, color=f"C{series}", edgecolor="white", hatch="///" * row["bound"])
        label = report.ratio(row) or (row["note"] if row["applicable"] else "not applicable")
        axes.text(ratio, y, f" {label} ", va="center", ha="left" if ratio >= 1 else "right", fontsize="x-small")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", yticks=range(len(peers)), yticklabels=peers, ylim=(max(len(peers), 1) - 0.5, -0.5))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.spines[["top", "right"]].set_visible(False)
