"""Telling a column's kind from its cells, and reading cells as the kind that it had in training."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from . import cells as text_cells
from .columns import UNSEEN, Column, Kind, Spelling, fit_numbers
from .dates import find_day_first, is_date, look_like_dates, read_dates
from .limits import MAX_CATEGORIES
from .names import positions
from .scaling import Floats

FEW_CATEGORIES = 32
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uid)\.?$|^id[\W_]|^(idx|unnamed: 0)$)|[a-z]I[dD]$")


def fit_column(
    name: str, cells: Any, weights: Floats | None, kind: Kind | None, spelling: Spelling
) -> Column | str:
    """The column that these training cells make, or the reason to leave it out. ``kind`` overrides the guess."""
    array = text_cells.to_arrow(cells)
    if kind == "category":
        return _fit_categories(name, array, forced=True)
    if is_date(array):
        return fit_numbers(name, read_dates(name, array, None)[0], weights, "date", spelling)
    if text_cells.is_text(array) or kind == "number":
        sample = text_cells.sample(array)
        if look_like_dates(sample):
            spelling = replace(spelling, day_first=find_day_first(name, array, spelling.day_first))
            return fit_numbers(
                name, read_dates(name, array, spelling.day_first)[0], weights, "date", spelling
            )
        unit = text_cells.number_unit(sample)
        if unit is None and kind is None:
            return _fit_categories(name, array, forced=False)
        if text_cells.is_text(array):
            decimal = text_cells.only(text_cells.decimal_marks(sample, unit or "")) or spelling.decimal
            spelling = replace(spelling, decimal=decimal, unit=unit or "")
    elif not (text_cells.is_number(array) or pa.types.is_duration(array.type)):
        return _fit_categories(name, array, forced=False)
    values = _read_numbers(array, spelling)[0]
    if kind is None and _identifies_rows(name, values):
        return "identifier"
    return fit_numbers(name, values, weights, "number", spelling)


def read_column(column: Column, cells: Any, unseen: Counter[str]) -> NDArray[np.float64]:
    """The cells' values. Unknown categories and unreadable cells are counted in ``unseen``."""
    if column.kind == "number" and isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "biuf":
        return np.asarray(getattr(cells, "values", cells), np.float64)
    array = text_cells.to_arrow(cells)
    if column.kind == "category":
        found, codes = text_cells.factorize(array)
        values = np.array([*positions(found, column.categories), np.nan])[codes]
        strange = int((values == UNSEEN).sum())
    else:
        if column.kind == "date":
            values, unreadable = read_dates(column.name, array, column.spelling.day_first)
        else:
            values, unreadable = _read_numbers(array, column.spelling)
        if strange := len(unreadable):
            refuse_unreadable(
                column.name, column.kind, unreadable[0], strange, int((~np.isnan(values)).sum())
            )
    if strange:
        unseen[column.name] += strange
    return values


def refuse_unreadable(name: str, kind: Kind, example: str, unreadable: int, read: int) -> None:
    """A few bad cells are taken as missing. When they are most, the column is not what it was taken for."""
    if unreadable > read:
        raise ValueError(
            f"{name!r} should hold {kind}s, but {unreadable:,} cell(s) such as {example[:60]!r} do not. "
            "Correct them, or train with the column under categorical or ignore."
        )


def _read_numbers(array: pa.Array, spelling: Spelling) -> tuple[NDArray[np.float64], list[str]]:
    if pa.types.is_duration(array.type):
        return array.to_numpy(zero_copy_only=False) / np.timedelta64(1, "D"), []
    return text_cells.read_numbers(array, spelling.decimal, spelling.unit)


def _identifies_rows(name: str, values: NDArray[np.float64]) -> bool:
    """Whole numbers that hardly repeat and are named as a key."""
    if len(values) < 5 or not (np.isfinite(values) & (values == np.floor(values))).all():
        return False
    return bool(_ID_NAME.search(name)) and len(np.unique(values)) > 0.9 * len(values)


def _fit_categories(name: str, array: pa.Array, *, forced: bool) -> Column | str:
    found, codes = text_cells.factorize(array)
    counts = np.bincount(codes[codes >= 0], minlength=len(found))
    present = int(counts.sum())
    missing = present < len(codes)
    if not found:
        return "empty"
    if len(found) == 1 and not missing:
        return "constant"
    mostly_unique = len(found) > max(FEW_CATEGORIES, present / 2) or len(found) == present >= 5
    if mostly_unique and not forced:
        return "free text" if np.mean([len(text.split()) for text in found[:200]]) > 3 else "identifier"
    # Among many categories, one that training barely saw could only be memorised.
    fewest = 1 if len(found) <= FEW_CATEGORIES else max(2, present // 2000)
    ranked = sorted(zip(-counts, found, strict=True))[:MAX_CATEGORIES]
    categories = tuple(text for negative_count, text in ranked if -negative_count >= fewest)
    return Column(name, "category", missing, categories=categories) if categories else "only rare categories"
