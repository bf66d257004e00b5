"""The table of rules in the manual. `python -m tests.lower.padded.coverage` rewrites it."""

import re
from pathlib import Path

from raggedshard._lower.padded.registry import RULES

PAGE = Path(__file__).parents[3] / "docs" / "reference" / "operations.md"


def table():
    families = {}
    for name, rule in sorted(RULES.items()):
        families.setdefault(rule.family, []).append(f"`{name}`")
    rows = [f"| {family} | {' '.join(names)} |\n" for family, names in sorted(families.items())]
    return "| Family | Primitives |\n|---|---|\n" + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(re.sub(r"\| Family \|.*\n(\|.*\n)+", table(), PAGE.read_text(encoding="utf-8")), encoding="utf-8")
