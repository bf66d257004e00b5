"""The Python snippets of a manual, as one program for each page."""

import re

from tests.optional import require


def programs(root):
    """By the page's name without its suffix."""
    found = {}
    for page in [root / "README.md", *sorted((root / "docs").glob("*.md"))]:
        snippets = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
        if snippets:
            found[page.stem] = "\n".join(snippets)
    return found


def run(code, page):
    for library in re.findall(r"^import (diffrax|numpyro)\b", code, re.MULTILINE):
        require(library)
    if "from flax import nnx" in code:
        require("flax.nnx")
    exec(compile(code, page, "exec"), {})
