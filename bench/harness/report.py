"""The printed tables."""

from collections.abc import Sequence

from bench.harness.results import Row


def measurements(rows: list[Row]) -> str:
    header = ("workload", "regime", "devices", "contender", "ms a batch", "min to max", "timed", "total s")
    lines: list[Sequence[object]] = [(*header, "time / ours", "start-up", "compiles", "error", "note")]
    for row in rows:
        start = (row["workload"], row["regime"], row["devices"], row["contender"])
        if not row["batches"]:
            lines.append((*start, *[""] * 8, row["note"] if row["applicable"] else f"not applicable: {row['note']}"))
            continue
        ms = {name: f"{1e3 * seconds:.1f}" for name, seconds in row["seconds_a_batch"].items()}
        timed = f"{len(row['seconds'])} x {row['batches']}"
        total = f"{sum(row['seconds'][0]):.1f}" if row["regime"] == "stream" else ""
        times = (ms["median"], f"{ms['min']} to {ms['max']}", timed, total)
        start_up = "" if row["start_up"] is None else f"{row['start_up']:.1f} ({row['start_up_seconds']:.1f} s)"
        lines.append((*start, *times, ratio(row), start_up, row["compiles"], f"{row['error']:.0e}", row["note"]))
    return table(lines, "<<><>>>>>>>><")


def targets(verdicts: list[Row]) -> str:
    lines = [("workload", "regime", "devices", "against", "which is", "time / ours", "target", "verdict")]
    for row in verdicts:
        start = (row["workload"], row["regime"], row["devices"], row["against"], row["peer"] or "")
        lines.append((*start, ratio(row), f"{row['target']}", row["verdict"]))
    return table(lines, "<<><<>><")


def headline_targets(verdicts: list[Row]) -> str:
    lines: list[Sequence[object]] = [("workload", "regime", "against", "which is", "ratio", "target", "verdict")]
    for row in verdicts:
        if row["regime"] == "start-up":
            found = ("", "" if row["start_up"] is None else f"{row['start_up']:.1f}", f"at most {row['target']:g}")
        else:
            found = (row["peer"] or "", ratio(row), f"at least {row['target']}")
        lines.append((row["workload"], row["regime"], row["against"], *found, row["verdict"]))
    return table(lines, "<<<<>><")


def payoffs(rows: list[Row]) -> str:
    lines = [("workload", "devices", "against", "our compile has paid off")]
    for row in rows:
        when = f"after {row['batches']:,} batches" if row["batches"] else "never"
        lines.append((row["workload"], row["devices"], row["peer"], when + " (extrapolated)" * row["extrapolated"]))
    return table(lines, "<><<")


def ratio(row: Row) -> str:
    return "" if row["time_over_ours"] is None else f"{'> ' * row['bound']}{row['time_over_ours']:.2f}"


def table(lines: Sequence[Sequence[object]], sides: str) -> str:
    """`sides` has a `<` or a `>` per column."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*lines)]
    return "\n".join(
        "  ".join(f"{cell!s:{side}{width}}" for cell, side, width in zip(line, sides, widths)).rstrip()
        for line in lines
    )
