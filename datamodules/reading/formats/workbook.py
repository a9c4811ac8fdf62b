"""A sheet of an Excel or OpenDocument workbook, with each cell of the type that it has there."""

import datetime as dt
import io
import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from ...names import fold, quote
from ...report import DataReport
from ..cells import cell_text, to_arrow
from ..header import HEAD_ROWS, find_header
from ..opened import FileOptions, Opened
from .archives import format_suffix, open_bytes

# calamine lays out the whole rectangle round a sheet's cells, at 32 bytes a place.
_MOST_EMPTY_PLACES = 5_000_000
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?r="([A-Z]+)(\d+)"[^>]*(?<!/)><(?!/)')

Merged = list[tuple[tuple[int, int], tuple[int, int]]]


def open_sheet(path: Path, expected: Collection[str], options: FileOptions, report: DataReport) -> Opened:
    try:
        with open_bytes(path) as file:
            content = file.read()
        with CalamineWorkbook.from_filelike(io.BytesIO(content)) as book:
            title, cells, merged = _choose_sheet(book, content, format_suffix(path), expected, options.sheet)
            if len(book.sheet_names) > 1 and not options.sheet:
                report.notes.append(f"The sheet {title!r} was read, of {quote(book.sheet_names)}.")
    except (CalamineError, zipfile.BadZipFile, ElementTree.ParseError) as error:
        raise ValueError(error) from None
    for (top, left), (bottom, _) in merged:
        cells[top : bottom + 1, left] = cells[top, left]
    used = np.flatnonzero(np.not_equal(cells, np.array(None)).any(0))
    names, start, has_header, passed_over = find_header(_head(cells[:, used]), expected, options)
    report.dropped["of titles or units"] += passed_over
    for (top, left), (bottom, right) in merged:
        if top >= start and right - left + 1 < len(used):  # one across the table is a remark
            cells[top : bottom + 1, left : right + 1] = cells[top, left]
    table = pa.table([_column(cells[start:, at]) for at in used], names)
    return Opened(path.name, names, lambda: [table], hand_made=True, has_header=has_header)


def _choose_sheet(
    book: CalamineWorkbook, content: bytes, suffix: str, expected: Collection[str], title: str | None
) -> tuple[str, NDArray[Any], Merged]:
    """The first visible sheet that holds an expected name, which skips a cover sheet, or else the first with cells."""
    if title not in (None, *book.sheet_names):
        raise ValueError(f"it has no sheet {title!r}, only {quote(book.sheet_names)}")
    visible = [
        each.name
        for each in book.sheets_metadata
        if each.visible == SheetVisibleEnum.Visible and each.typ == SheetTypeEnum.WorkSheet
    ]
    wanted, first = set(map(fold, expected)), None
    for name in [title] if title else visible:
        found = name, *_read_sheet(book, content, suffix, name)
        if any(wanted & set(map(fold, row)) for row in _head(found[1])):
            return found
        first = first or (found if found[1].size else None)
    if first is None:
        raise ValueError("it is empty")
    return first


def _read_sheet(
    book: CalamineWorkbook, content: bytes, suffix: str, title: str
) -> tuple[NDArray[Any], Merged]:
    if suffix in (".xlsx", ".xlsm"):
        _refuse_stray_cell(content, title)
    merges = suffix != ".ods"
    sheet = book.get_sheet_by_name(title, load_merged_cells=merges)
    rows = sheet.to_python(skip_empty_area=False, empty_as_none=True)
    cells = np.array(rows, object).reshape(len(rows), -1 if rows else 0)
    cells[cells == ""] = None
    ranges = sheet.merged_cell_ranges if merges else []
    return cells, [each for each in ranges if each[0][0] < len(cells) and each[0][1] < cells.shape[1]]


def _refuse_stray_cell(content: bytes, title: str) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        sheets, links = (
            [each.attrib for each in ElementTree.fromstring(archive.read(name)).iter()]
            for name in ("xl/workbook.xml", "xl/_rels/workbook.xml.rels")
        )
        titled = (each for each in sheets if each.get("name") == title)
        ids = {value for each in titled for key, value in each.items() if key.endswith("}id")}
        target = next(each["Target"] for each in links if each.get("Id") in ids)
        places = _FILLED_CELL.findall(archive.read(target[1:] if target.startswith("/") else f"xl/{target}"))
    if places:
        column = max({letters for letters, _ in places}, key=lambda letters: (len(letters), letters))
        width = sum((letter - 64) * 26**power for power, letter in enumerate(reversed(column)))
        if width * int(places[-1][1]) > max(_MOST_EMPTY_PLACES, 20 * len(places)):
            raise ValueError(
                f"the sheet {title!r} has a stray cell, in column {column.decode()} or row {int(places[-1][1])}, "
                "far from its table; delete it"
            )


def _head(cells: NDArray[Any]) -> list[list[str]]:
    return [["" if cell is None else cell_text(cell) for cell in row] for row in cells[:HEAD_ROWS]]


def _column(cells: NDArray[Any]) -> pa.Array:
    """Restores two types that a sheet loses: whole numbers come as floats, and durations under a day as times."""
    if any(isinstance(cell, dt.timedelta) for cell in cells):
        midnight = dt.datetime.min
        cells = np.array(
            [
                dt.datetime.combine(midnight, each) - midnight if isinstance(each, dt.time) else each
                for each in cells
            ]
        )
    array = to_arrow(cells)
    try:
        return array.cast(pa.int64()) if pa.types.is_floating(array.type) else array
    except pa.ArrowInvalid:
        return array
