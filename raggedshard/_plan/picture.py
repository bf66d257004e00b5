"""A plan as a picture: one row per device, drawn with Matplotlib or as plain SVG."""

import html
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = ("#2f6db0", "#e58a1f", "#2e9670", "#c9473f", "#8663b8", "#3fb0cc", "#a8a12c", "#d06fa8", "#8a6244")
_OTHERS, _IDLE, _INK = "#66707a", "#ececec", "#222222"
_PALE = 0.35  # How much of a bucket's colour its padding has.
_ROOMY = 32  # Up to this many rows have a label each, and a gap between them.
_LONGEST_LABEL = 32
_AXIS = "work, as a share of the busiest device's"


class Bucket(NamedTuple):
    label: str
    real: np.ndarray  # By device.
    padded: np.ndarray


class Band(NamedTuple):
    """A bar on each device, from 0 to 1 of the width. Bars of no length are not drawn."""

    name: str
    colour: str
    start: np.ndarray
    length: np.ndarray

    def bars(self) -> list[tuple[int, float, float]]:
        return [(row, self.start[row], self.length[row]) for row in np.flatnonzero(self.length > 1e-9).tolist()]


class Chart(NamedTuple):
    title: str
    devices: int
    bands: list[Band]
    legend: list[tuple[str, str]]  # A label and its colour.

    @property
    def bar_height(self) -> float:
        return 0.76 if self.devices <= _ROOMY else 1.0

    @property
    def labelled_rows(self) -> range:
        return range(0, self.devices, 1 if self.devices <= _ROOMY else 1 << (self.devices // 16).bit_length())


def _pale(colour: str) -> str:
    return "#" + bytes(round(255 - _PALE * (255 - part)) for part in bytes.fromhex(colour[1:])).hex()


def _short(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 3]}..."


def chart(title: str, buckets: Sequence[Bucket], devices: int) -> Chart:
    """The buckets with the most work come first. Those that no colour is left for are drawn as one."""
    buckets = sorted(buckets, key=lambda bucket: -bucket.padded.sum())
    if len(buckets) > len(_COLOURS) + 1:
        _, real, padded = zip(*buckets[len(_COLOURS) :])
        others = Bucket(f"{len(real)} other buckets", np.stack(real).sum(0), np.stack(padded).sum(0))
        buckets[len(_COLOURS) :] = [others]
    busiest = sum((bucket.padded for bucket in buckets), np.zeros(devices)).max() or 1.0
    bands, legend, start, useful = [], [], np.zeros(devices), 0.0
    for bucket, colour in zip(buckets, (*_COLOURS, _OTHERS)):
        real, padded = np.minimum(bucket.real, bucket.padded) / busiest, bucket.padded / busiest
        bands.append(Band(f"{bucket.label}: real work", colour, start, real))
        bands.append(Band(f"{bucket.label}: padding", _pale(colour), start + real, padded - real))
        legend.append((_short(bucket.label), colour))
        start, useful = start + padded, useful + real.mean()
    bands.append(Band("idle", _IDLE, start, 1 - start))
    legend.append((f"padding (pale): {max(0, start.mean() - useful):.0%}", _pale(_OTHERS)))
    legend.append((f"idle: {max(0, 1 - start.mean()):.0%}", _IDLE))
    return Chart(title, devices, bands, legend)


def figure(chart: Chart) -> "Figure":
    """The figure is not registered with pyplot, so it opens no window and is freed like any object."""
    try:
        from matplotlib.collections import PolyCollection
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch
        from matplotlib.ticker import PercentFormatter
    except ImportError as error:
        raise ImportError(
            'Plan.plot needs Matplotlib: pip install "raggedshard[plots]". print(plan) works without it.'
        ) from error

    height = 1 + max(0.22 * len(chart.legend), min(0.3 * chart.devices, 6))
    drawn = Figure(figsize=(9, height), layout="constrained")
    axes, half = drawn.subplots(), chart.bar_height / 2
    for band in chart.bands:
        corners = [[(x, y - half), (x + w, y - half), (x + w, y + half), (x, y + half)] for y, x, w in band.bars()]
        axes.add_collection(PolyCollection(corners, fc=band.colour, lw=0, antialiased=False, label=band.name))
    axes.set(xlim=(0, 1), ylim=(chart.devices - 0.5, -0.5), yticks=chart.labelled_rows, xlabel=_AXIS, ylabel="device")
    axes.set_title(chart.title, loc="left")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    handles = [Patch(color=colour, label=label.replace("$", r"\$")) for label, colour in chart.legend]
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, borderaxespad=0)

    def png() -> bytes:
        drawn.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()

    vars(drawn)["_repr_png_"] = png  # Otherwise a notebook shows a figure only once pyplot has been used.
    return drawn


def svg(chart: Chart) -> str:
    """On white, to be legible in any theme. Hovering over a bar names it."""
    left, top, width, line = 60, 34, 520, 18
    height = max(line * len(chart.legend), min(26 * chart.devices, 520))
    pitch, whole = height / chart.devices, (left + width + 270, top + height + 46)

    def text(x: float, y: float, words: object, anchor: str = "start", more: str = "") -> str:
        return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="{_INK}"{more}>{html.escape(str(words))}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{whole[0]}" viewBox="0 0 {whole[0]} {whole[1]}" '
        'font-family="sans-serif" font-size="12" style="max-width:100%" shape-rendering="crispEdges">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(left, 22, chart.title, more=' font-size="14"'),
        text(left + width / 2, top + height + 36, _AXIS, "middle"),
        text(-top - height / 2, 18, "device", "middle", ' transform="rotate(-90)"'),
    ]
    for band in chart.bands:
        path = "".join(
            f"M{left + width * x:.1f} {top + pitch * (row + 0.5 - chart.bar_height / 2):.2f}"
            f"h{width * w:.1f}v{pitch * chart.bar_height:.2f}h{-width * w:.1f}z"
            for row, x, w in band.bars()
        )
        parts += [f'<path d="{path}" fill="{band.colour}"><title>{html.escape(band.name)}</title></path>'] * bool(path)
    parts += [text(left - 6, top + pitch * (row + 0.5) + 4, row, "end") for row in chart.labelled_rows]
    parts += [text(left + width * share / 100, top + height + 16, f"{share}%", "middle") for share in range(0, 101, 20)]
    for number, (label, colour) in enumerate(chart.legend):
        x, y = left + width + 16, top + line * number
        parts += [f'<rect x="{x}" y="{y}" width="18" height="12" fill="{colour}"/>', text(x + 24, y + 10, label)]
    return "".join([*parts, "</svg>"])
