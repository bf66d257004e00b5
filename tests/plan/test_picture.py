"""`Plan.plot` and the notebook display."""

import re
import runpy
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import raggedshard as rs
from tests.test_examples import ROOT

SVG = "{http://www.w3.org/2000/svg}"
# Device 0 has an item of 16. Device 1 has two in a bucket of 4, of which one is half padding.
PLAN = rs.plan([(16,), (4,), (2,)], devices=2, buckets=2)
BARS = {
    "(16,): real work": [(0, 0, 1)],
    "(4,): real work": [(1, 0, 0.375)],
    "(4,): padding": [(1, 0.375, 0.5)],
    "idle": [(1, 0.5, 1)],
}


def bars(figure):
    """By name, the row, the start and the end of each bar."""
    found = {}
    for band in figure.axes[0].collections:
        for x, y in (path.vertices.T for path in band.get_paths()):
            found.setdefault(band.get_label(), []).append((round((y.min() + y.max()) / 2), x.min(), x.max()))
    return found


def test_the_figure_shows_work_padding_and_idle_time():
    figure = PLAN.plot()
    assert bars(figure) == BARS
    legend = [text.get_text() for text in figure.axes[0].get_legend().get_texts()]
    assert legend == ["(16,)", "(4,)", "padding (pale): 6%", "idle: 25%"]
    assert figure.canvas.manager is None and figure._repr_png_().startswith(b"\x89PNG")


def test_a_notebook_shows_the_same_without_matplotlib(monkeypatch):
    for name in {"matplotlib", *(name for name in sys.modules if name.startswith("matplotlib."))}:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match="pip install"):
        PLAN.plot()
    paths = ElementTree.fromstring(PLAN._repr_html_()).iter(f"{SVG}path")
    drawn = {path[0].text: np.array(re.findall(r"[\d.]+", path.get("d"))[:3], float) for path in paths}
    left, top, width = drawn["(16,): real work"]
    assert {k: [(y > top, (x - left) / width, (x + w - left) / width)] for k, (x, y, w) in drawn.items()} == BARS


def test_labels_are_escaped():
    picture = ElementTree.fromstring(rs.plan([{"<b>&": (2,)}], devices=1)._repr_html_())
    assert "{'<b>&': (2,)}" in [text.text for text in picture.iter(f"{SVG}text")]


@pytest.mark.parametrize("shapes", [[], [(0,)]])
def test_with_no_work_every_device_is_idle(shapes):
    plan = rs.plan(shapes, devices=2)
    assert bars(plan.plot()) == {"idle": [(0, 0, 1), (1, 0, 1)]}
    assert "idle: 100%" in plan._repr_html_()


def test_1024_devices_and_many_buckets_stay_legible():
    plan = rs.plan([(1 + n % 200,) for n in range(3000)], devices=1024)
    figure = plan.plot()
    lengths = {name: sum(end - start for _, start, end in found) for name, found in bars(figure).items()}
    assert sum(lengths.values()) == pytest.approx(1024)
    assert sum(length for name, length in lengths.items() if "real" in name) / 1024 == pytest.approx(plan.efficiency)
    axes = figure.axes[0]
    assert figure.get_figheight() <= 8 and len(axes.get_yticks()) <= 16 and len(axes.get_legend().get_texts()) <= 12
    assert "other buckets" in plan._repr_html_() and len(plan._repr_html_()) < 300_000


def test_the_script_draws_the_manual_s_picture(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["plot_plan.py", str(tmp_path / "plan.png")])
    runpy.run_path(str(ROOT / "docs/examples/plot_plan.py"), run_name="__main__")
    with Image.open(tmp_path / "plan.png") as new, Image.open(ROOT / "docs/plan.png") as kept:
        assert new.size == kept.size
