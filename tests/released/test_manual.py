"""The snippets of a released manual still run."""

import pytest

from tests.released import FOLDER, manual

CURRENT = manual.programs(FOLDER.parents[1])
PAGES = sorted(FOLDER.glob("*/manual/*.txt"))


def test_the_pages_are_on_record():
    assert len(PAGES) >= 13


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parts[-3]}-{page.stem}")
def test_a_released_page_runs(page):
    """While the present page starts with the same code, `tests/test_docs.py` runs that code."""
    code = page.read_text(encoding="utf-8")
    if not CURRENT.get(page.stem, "").startswith(code):
        manual.run(code, page.name)
