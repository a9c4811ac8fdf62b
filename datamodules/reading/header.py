"""Finding the column names and the first data row among the first rows of a sheet or text file."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import zip_longest
from typing import NamedTuple

from ..names import check_width, fold
from .opened import FileOptions
from .spelling import MISSING, NO_VALUE

Row = list[str]
HEAD_ROWS = 200  # enough for any titles and a sample of the data below them
_NUMBER = re.compile(r"[-+−(]?[$€£¥]? ?[.,]?\d[\d\s.,'’:/+eE-]*\)? ?[%$€£¥]?")
_UNIT = re.compile(
    r"[(\[].*[)\]]|[^<>]{0,8}[%°$€£¥/²³µ].{0,8}|[kcmdn]?[gmlsWVAJ]|[kMh]?(Pa|Wh|Hz|B)|K|EUR|USD|GBP|mmHg"
    r"|(?i:h|hrs?|min|sec|in|ft|lbs?|oz|mph|rpm|pp[mb]|pcs|count|units?|(year|month|week|day|hour)s?)"
)


class Header(NamedTuple):
    """Where a table starts, and its column names. Without a header they are column1, column2...

    Attributes:
        start: The position of the first data row.
        passed_over: How many rows before it hold something other than the names: titles, or units.
    """

    names: list[str]
    start: int
    present: bool
    passed_over: int


def usual_width(rows: Sequence[Row]) -> int:
    """The number of cells that the table's rows have, as opposed to a title's."""
    widths = Counter(len(row) for row in rows if any(row))
    return max(widths, key=lambda width: (widths[width] * min(width, 10) ** 2, width), default=0)


def find_header(rows: Sequence[Row], expected: Collection[str], options: FileOptions) -> Header:
    """Finds the header below any titles, and skips a row of units under it.

    The header is the row with the most ``expected`` names. Failing that it is the first row that is more than half
    full, if it has words where the rows below have numbers. Otherwise the table has none.
    """
    rows, header = [[cell.strip() for cell in row] for row in rows], options.header
    if not (width := usual_width(rows)):
        raise ValueError("it is empty")
    check_width(width)
    fill = [sum(map(bool, row)) if abs(len(row) - width) <= 1 else 0 for row in rows]
    candidates = [at for at, cells in enumerate(fill) if 2 * cells > max(fill) or 2 * cells >= width]
    named = None if header is False else _row_with_names(rows, candidates, expected)
    first = next(at for at, cells in enumerate(fill) if 2 * cells > max(fill)) if named is None else named
    merged = None
    if header is not False and options.rules.reads_layouts:
        for upper in range(max(0, first - 1), min(first + 1, len(rows) - 2)):
            if merged := _merged_names(rows[upper], rows[upper + 1], _full_rows(rows[upper + 2 :], width)):
                first = upper + 1
                break
    below = _full_rows(rows[first + 1 :], width)
    numeric = numeric_columns(below, width)
    names = merged or _aligned(rows[first], width, below)
    if header is None:
        header = bool(merged) or named is not None or _looks_like_names(names, below, numeric)
    if not header:
        while first and len(rows[first - 1]) == width and _is_sparse_data(rows[first - 1], numeric):
            first -= 1
        return Header([f"column{at + 1}" for at in range(width)], first, False, sum(map(any, rows[:first])))
    units = len(below) > 2 and rows[first + 1] is below[0] and _looks_like_units(below[0], numeric)
    titles = sum(map(any, rows[:first])) - (bool(merged) and names != rows[first])
    return Header(_unique(names), first + 1 + units, True, titles + units)


def numeric_columns(rows: Sequence[Row], width: int) -> list[int]:
    return [at for at in range(width) if _mostly_numbers([row[at].strip() for row in rows[:50]])]


def lacks_last_cells(row: Row, width: int, numeric: list[int]) -> bool:
    """Whether a short row is one whose empty last cells were left out, and no remark or half of a broken line."""
    fits = not any(_is_word(row[at].strip()) for at in numeric if at < len(row))
    return min(2, width - 1) <= len(row) < width and fits


def _full_rows(rows: Sequence[Row], width: int) -> list[Row]:
    return [row for row in rows if len(row) == width and any(row)]


def _merged_names(upper: Row, lower: Row, below: list[Row]) -> list[str] | None:
    """The names in a header of two rows, whose upper one names groups of columns. None if these are no such rows.

    A lower name stands alone unless it repeats, as "in" does under "morning" and "evening".
    """
    if not below or len(lower) != len(below[0]) or len(upper) > len(lower) or not any(upper[1:]):
        return None
    # In a sheet, a cell that is merged downwards stands in both rows.
    lower = ["" if cell == above else cell for above, cell in zip_longest(upper, lower)]
    repeated = {cell for cell, count in Counter(lower).items() if cell and count > 1}
    if len(upper) < len(lower) and not repeated:
        return None
    upper = [*upper, *[""] * (len(lower) - len(upper))]
    groups = upper[:1]
    for cell in upper[1:]:
        groups.append(cell or groups[-1])
    spanned = [at for at in range(1, len(lower)) if lower[at] and groups[at] and groups[at] == groups[at - 1]]
    names = [
        f"{group} {cell}".strip() if cell in repeated else cell or above
        for group, above, cell in zip(groups, upper, lower, strict=True)
    ]
    # A title is no name of a group: it ends in a colon, has a blank below it, or leaves two names the same.
    if not spanned or upper[0].endswith(":") or not all(lower[at - 1] for at in spanned):
        return None
    if len({*filter(None, names)}) < sum(map(bool, names)):
        return None
    return names if _is_second_header_row(lower, below, bool(repeated)) else None


def _is_second_header_row(row: Row, below: list[Row], repeats: bool) -> bool:
    """Whether it has words, or repeating years, where the rows below have numbers. If not, it is data."""
    if not (numeric := numeric_columns(below, len(row))):
        return repeats and _looks_like_names(row, below, numeric)
    cells = [row[at] for at in numeric if row[at]]
    return bool(cells) and all(
        _is_word(cell) or (repeats and re.fullmatch(r"(19|20)\d\d", cell)) for cell in cells
    )


def _row_with_names(rows: list[Row], candidates: list[int], expected: Collection[str]) -> int | None:
    """The row with the most expected names. Data and comments may hold one too, so on a tie they come last."""
    # A number names a column, as a year may, only in the first row and if it cannot be a column's position.
    words = {fold(name) for name in expected if not _NUMBER.fullmatch(name)}
    numbers = {name for name in expected if name.isdecimal() and int(name) > max(map(len, rows))}
    found = {
        at: len((words | numbers if at == candidates[0] else words) & set(map(fold, set(rows[at]))))
        for at in candidates
    }
    return min(
        (at for at in candidates if found[at]),
        key=lambda at: (-found[at], any(map(_NUMBER.fullmatch, rows[at])), rows[at][0].startswith("#")),
        default=None,
    )


def _has_no_value(cell: str) -> bool:
    return cell in MISSING or bool(re.match(NO_VALUE, cell))


def _mostly_numbers(cells: list[str]) -> bool:
    cells = [cell for cell in cells if cell not in MISSING]
    return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > len(cells)


def _is_word(cell: str) -> bool:
    return not _has_no_value(cell) and any(map(str.isalpha, cell)) and not _NUMBER.fullmatch(cell)


def _is_sparse_data(row: Row, numeric: list[int]) -> bool:
    """Whether a mostly empty row is data. A title starts in the first cell, or has words where numbers belong."""
    words = any(_is_word(row[at]) for at in numeric)
    return any(row) and not words and (not _is_word(row[0]) or any(map(_NUMBER.fullmatch, row)))


def _looks_like_names(row: list[str], below: list[Row], numeric: list[int]) -> bool:
    if len(row) > 2 and row[:-1] == [str(at) for at in range(len(row) - 1)]:  # a frame's default names
        return True
    if numeric:
        return 2 * sum(_is_word(row[at]) for at in numeric) >= sum(bool(row[at]) for at in numeric) > 0
    return all(cell != other[at] for at, cell in enumerate(row) if cell for other in below)


def _looks_like_units(row: Row, numeric: list[int]) -> bool:
    """Whether a row holds mostly known units, some of them in numeric columns. Any other row is data."""
    filled = {at: cell for at, cell in enumerate(row) if not _has_no_value(cell)}
    units = {at for at, cell in filled.items() if _UNIT.fullmatch(cell)}
    return (
        bool(units & set(numeric))
        and 2 * len(units) >= len(filled)
        and not any(re.search(r"(?<![A-Za-z^/-])\d", filled[at]) for at in filled.keys() & numeric)
        and filled.keys() - set(numeric) <= units
    )


def _aligned(names: Row, width: int, below: list[Row]) -> list[str]:
    """Pads or cuts the header to the rows' width.

    A trailing separator may add a cell to the header or to the rows, and R does not name its first column.
    """
    if any(names[width:]):
        raise ValueError(
            f"its header has {len(names)} names, but its rows have {width} cells; remove a name, or add the cells"
        )
    unnamed = [""] * (width - len(names))
    return [*unnamed, *names][:width] if any(row[-1] for row in below) else [*names, *unnamed][:width]


def _unique(names: list[str]) -> list[str]:
    result: dict[str, None] = {}
    for position, name in enumerate(names, start=1):
        name = " ".join(name.split()) or f"Unnamed: {position - 1}"  # as pandas calls it
        result[f"{name} ({position})" if name in result else name] = None
    return list(result)
