"""Reads item sizes from a CSV file, as a script or a spreadsheet would have saved it."""

import codecs
import re
from pathlib import Path

import numpy as np

from bench.errors import BenchError

_HEADERS = (("height", "width"), ("length",), ("nodes", "edges"), ("rows",), ("rows", "columns"))
HEADERS = " or ".join(repr(",".join(header)) for header in _HEADERS)


def read(path: Path) -> tuple[tuple[str, ...], np.ndarray]:
    """The column names and one row of sizes per item. Anything above the header is a title."""
    columns: tuple[str, ...] = ()
    rows = []
    for number, line in enumerate(_text(path).splitlines(), start=1):
        cells = tuple(cell.strip(' "').lower() for cell in re.split("[,;\t]", line.rstrip(",;\t ")))
        if not any(cells):
            continue
        if not columns:
            columns = cells if cells in _HEADERS else ()
        elif len(cells) == len(columns) and all(re.fullmatch(r"[1-9]\d{0,8}(\.0*)?", c) for c in cells):
            rows.append([int(float(cell)) for cell in cells])
        else:
            raise BenchError(f"{path}, line {number}: expected a positive whole {' and '.join(columns)}, got {line!r}")
    if not columns:
        raise BenchError(f"{path} has no header line: expected {HEADERS}")
    if not rows:
        raise BenchError(f"{path} has no sizes after its header")
    return columns, np.array(rows)


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
