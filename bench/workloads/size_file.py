"""Reads item sizes from a CSV file, as a script or a spreadsheet would have saved it."""

import csv
import io
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import clevercsv
import numpy as np

from bench.harness.errors import BenchError

_HEADERS = (("height", "width"), ("length",), ("nodes", "edges"), ("rows", "columns"), ("rows",))
HEADERS = " or ".join(repr(",".join(header)) for header in _HEADERS)
_NUMBER = re.compile(r"[0-9]+(?!\.000$)(\.[0-9]*)?(e[+-]?[0-9]{1,2})?")  # 1.000 may be a thousand.
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?")
_FEWEST_SUMMED = 4  # With fewer rows above it, a row may well equal their sum by chance.


class _Record(NamedTuple):
    line: int  # On which it ends.
    cells: list[str]  # In lower case, and trimmed.


def read(path: Path) -> tuple[tuple[str, ...], np.ndarray]:
    """The column names and one row of sizes per item. Other columns, and a title above the header, are skipped."""
    columns, header, rows, last = (), [], [], _Record(0, [])
    for record in _records(path):
        if not rows and (found := next((names for names in _HEADERS if set(names) <= set(record.cells)), None)):
            columns, header = found, record.cells
        elif columns:
            rows.append(_sizes(path, record, header, columns))
            last = record
    if not columns:
        raise BenchError(f"{path} has no header line: expected {HEADERS}")
    if not rows:
        raise BenchError(f"{path} has no sizes after its header")
    sizes = np.array(rows)
    if _says_total(last) or (len(sizes) > _FEWEST_SUMMED and (sizes[-1] == sizes[:-1].sum(axis=0)).all()):
        raise _totals_error(path, last)
    return columns, sizes


def _records(path: Path) -> Iterator[_Record]:
    """Those that are not blank."""
    try:
        text = charset_normalizer.from_path(path).best()
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    if text is None:
        raise BenchError(f"{path} is not text: save it as CSV")
    try:
        dialect = clevercsv.Detector().detect(str(text), delimiters=[",", ";", "\t"])
    except clevercsv.Error as error:
        raise BenchError(f"cannot read {path} as a table: {error}") from None
    if dialect is None:
        raise BenchError(f"cannot tell what separates the columns of {path}: save it as CSV with commas")
    # A single column has no separator, and any will do.
    reader = csv.reader(io.StringIO(str(text), newline=""), delimiter=dialect.delimiter or ",", skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip().lower() for cell in cells]):
                yield _Record(reader.line_num, cells)
    except csv.Error as error:
        raise BenchError(f"{path}, line {reader.line_num}: {error}; is a quotation mark left open?") from None


def _sizes(path: Path, record: _Record, header: list[str], columns: tuple[str, ...]) -> list[int]:
    named = dict(zip(header, record.cells))
    sizes = [_whole(named.get(column, "")) for column in columns]
    if all(sizes) and not any(record.cells[len(header) :]):
        return sizes
    if _says_total(record):
        raise _totals_error(path, record)
    wanted = " and ".join(columns)
    raise BenchError(f"{path}, line {record.line}: expected a positive whole {wanted} in digits, got {record.cells}")


def _whole(cell: str) -> int:
    """0 for what is not a size."""
    value = Decimal(cell if _NUMBER.fullmatch(cell) else 0)
    return int(value) if value < 10**9 and value == int(value) else 0


def _says_total(record: _Record) -> bool:
    return any(map(_TOTAL.fullmatch, record.cells))


def _totals_error(path: Path, record: _Record) -> BenchError:
    return BenchError(f"{path}, line {record.line}: {record.cells} looks like a totals row, not an item: delete it")
