"""Reads item sizes from a CSV file, as a script or a spreadsheet would have saved it."""

import codecs
import csv
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.errors import BenchError

_HEADERS = (("height", "width"), ("length",), ("nodes", "edges"), ("rows", "columns"), ("rows",))
HEADERS = " or ".join(repr(",".join(header)) for header in _HEADERS)
_WHOLE = re.compile(r"[1-9][0-9]{0,8}(?!\.000$)(\.0*)?")  # 1.000 may be a thousand.


class _Header(NamedTuple):
    columns: tuple[str, ...]
    cells: list[str]
    separator: str


def read(path: Path) -> tuple[tuple[str, ...], np.ndarray]:
    """The column names and one row of sizes per item. Other columns, and a title above the header, are skipped."""
    header, rows = None, []
    for number, line in enumerate(_text(path).splitlines(), start=1):
        if not line.strip(',;\t "'):
            continue
        if not rows and (found := _header(line)):
            header = found
        elif header:
            cells = _cells(line, header.separator)
            named = dict(zip(header.cells, cells))
            sizes = [named.get(column, "") for column in header.columns]
            if any(cells[len(header.cells) :]) or not all(map(_WHOLE.fullmatch, sizes)):
                wanted = " and ".join(header.columns)
                raise BenchError(f"{path}, line {number}: expected a positive whole {wanted} in digits, got {line!r}")
            rows.append([int(float(size)) for size in sizes])
    if not header:
        raise BenchError(f"{path} has no header line: expected {HEADERS}")
    if not rows:
        raise BenchError(f"{path} has no sizes after its header")
    return header.columns, np.array(rows)


def _header(line: str) -> _Header | None:
    for separator in ",;\t":
        cells = _cells(line, separator)
        for columns in _HEADERS:
            if set(columns) <= set(cells):
                return _Header(columns, cells, separator)
    return None


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip().lower() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
