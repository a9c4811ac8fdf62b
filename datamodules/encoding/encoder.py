"""Raw rows to float32 features: the one preprocessing of every DataModule, estimator and export."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..names import check_limit, check_width, match_columns, own_names, quote
from ..reading.cells import dictionary_encoded, to_arrow
from ..reading.column_types import decide_types, identifies_rows, read_values, refuse_unreadable
from ..reading.opened import Origin
from ..reading.spelling import ColumnType, Kind
from ..report import DataReport, listed, reporting
from ..source import (
    Raw,
    as_raw,
    column_names,
    columns_by_name,
    columns_of,
    is_numeric_array,
    is_plain_number,
    take,
)
from .columns import COLUMN_KINDS, CategoryColumn, Column, NumberColumn, as_state
from .expansion import Expansion, in_blocks
from .features import DerivedFeature, Feature
from .scaling import Floats
from .text.column import TextColumn, read_scores

MAX_FEATURES = 50_000
FREE_TEXT = "free text"  # the reason to leave a column out until labels give it scores
_UNINFORMATIVE = ("ignored", "constant", "empty")  # the reasons to leave a column out that lose nothing
BLOCK_CELLS = 1 << 18  # 2 MB of float64 values, which stay in a processor's cache
_MANY_NUMBERS = 20  # from so many columns on, a frame gives them up faster as one matrix than one by one


@dataclass(frozen=True)
class Encoder:
    """Takes raw rows to a model's features, in two steps: ``transform(rows)`` is ``expand(values(rows))``.

    The docstring of ``zoo.datamodules.encoding`` follows one column through them.

    Attributes:
        input_names: Every column seen in training, in order. An array's are x0, x1...
        columns: The columns that are used. A text column appears once for each of its scores, after all others.
        left_out: The other columns' names, each with its reason.
        named: Whether the names came with the data. If not, a frame's columns match by position.

    Example:
        >>> import pandas as pd
        >>> encoder = Encoder.fit(pd.DataFrame({"price": ["$1", "$3"], "city": ["Oslo", "Rome"]}))
        >>> encoder.transform(pd.DataFrame({"city": ["ROME"], "price": [3.0]})).tolist()
        [[0.5, 0.0, 1.0]]
    """

    input_names: tuple[str, ...]
    columns: tuple[Column, ...]
    left_out: dict[str, str]
    named: bool = True

    @classmethod
    def fit(
        cls,
        rows: Any,
        *,
        weights: Floats | None = None,
        ignore: Collection[str] = (),
        categorical: Collection[str] = (),
        numeric: Collection[str] = (),
        text: Collection[str] = (),
        types: Mapping[str, ColumnType] | None = None,
        report: DataReport | None = None,
        sampled: float | None = None,
        allow_empty: bool = False,
    ) -> Self:
        """Learns from a frame or array of training rows, which may have weights above zero.

        Args:
            ignore, categorical, numeric: Columns to leave out, or to take as such whatever they hold.
            text: Columns of free text. They are left out here, since their scores need the labels.
            types: What the columns are, where that was decided when they were read from a file.
            report: Collects the columns that are left out. Without one, they are a ``DataWarning``.
            sampled: The share of the training rows that these are, if target statistics will be added.
            allow_empty: Whether every column may be left out, since scores of text may follow.
        """
        rows = as_raw(rows)
        names = column_names(rows)
        check_width(len(names))
        ignore, categorical, numeric, text = (
            own_names(each, names) for each in (ignore, categorical, numeric, text)
        )
        if both := [name for name in text if name in numeric or name in categorical]:
            raise ValueError(f"{quote(both)} cannot be under text and also under numeric or categorical.")
        kinds: dict[str, Kind] = dict.fromkeys(numeric, "number")
        kinds.update(dict.fromkeys(categorical, "category"))
        unread = dict.fromkeys(text, FREE_TEXT) | dict.fromkeys(ignore, "ignored")
        cells = {name: each for name, each in columns_by_name(rows).items() if name not in unread}
        fitted: dict[str, Column | str] = {name: unread.get(name, "") for name in names}
        named = not isinstance(rows, np.ndarray)
        if is_numeric_array(rows) and not categorical:
            fitted |= {name: NumberColumn.fit(name, each, weights) for name, each in cells.items()}
        else:
            fitted |= _fit_columns(cells, weights, kinds, types or {}, declared=named, sampled=sampled)
        left_out = {name: reason for name, reason in fitted.items() if isinstance(reason, str)}
        columns = tuple(column for column in fitted.values() if isinstance(column, Column))
        encoder = cls(tuple(names), columns, left_out, named)
        if not allow_empty:
            encoder.refuse_empty(len(rows))
        check_limit(encoder.n_features, MAX_FEATURES, "encoded features", "ignore some columns of categories")
        with reporting(report) as report:
            report.left_out |= encoder.unusable
        return encoder.with_variants([rows])

    def refuse_empty(self, n_rows: int) -> None:
        if not self.columns:
            reasons = quote(f"{name}: {reason}" for name, reason in self.left_out.items())
            advice = (
                " Only the zoo's models use free text, if it helps on held-out rows or is listed under text."
            )
            raise ValueError(
                f"No column to learn from in {n_rows} sample(s) ({reasons or 'no columns'})."
                + advice * (FREE_TEXT in self.left_out.values())
            )

    def with_columns(self, changed: Iterable[Column]) -> Self:
        """With each of these in place of the column that has its name and its kind."""
        by_key = {(each.name, each.kind): each for each in changed}
        return replace(self, columns=tuple(by_key.get((each.name, each.kind), each) for each in self.columns))

    def with_variants(self, chunks: Iterable[Any]) -> Self:
        """Records ``CategoryColumn.variants`` from these pieces of the training table."""
        if not (columns := [each for each in self.columns if isinstance(each, CategoryColumn)]):
            return self
        written: dict[str, set[str]] = {each.name: set() for each in columns}
        for cells in map(columns_by_name, chunks):
            for name, texts in written.items():
                texts.update(dictionary_encoded(to_arrow(cells[name])).dictionary.drop_null().to_pylist())
        return self.with_columns(each.with_variants(written[each.name]) for each in columns)

    @property
    def unusable(self) -> dict[str, str]:
        """The part of ``left_out`` that the user is warned of: columns that hold something, such as identifiers."""
        return {name: why for name, why in self.left_out.items() if why not in _UNINFORMATIVE}

    @property
    def types(self) -> dict[str, ColumnType]:
        return {name: self.columns[at].type for name, at in self.places.items()}

    @cached_property
    def places(self) -> dict[str, int]:
        """Where each used column of the table first stands in ``columns``."""
        places: dict[str, int] = {}
        for at, column in enumerate(self.columns):
            places.setdefault(column.name, at)
        return places

    @cached_property
    def texts(self) -> dict[str, dict[int, TextColumn]]:
        """The scores of each column of text, by their positions in ``columns``."""
        texts: dict[str, dict[int, TextColumn]] = {}
        for at, column in enumerate(self.columns):
            if isinstance(column, TextColumn):
                texts.setdefault(column.name, {})[at] = column
        return texts

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        """The scaled values in column order, then each column's flags, then the derived features."""
        return in_blocks(each for at, column in enumerate(self.columns) for each in column.features(at))

    @property
    def n_features(self) -> int:
        return len(self.features)

    @property
    def owners(self) -> Tensor:
        """For each feature, the position in ``columns`` at which its table column first stands, (n_features,)."""
        return torch.tensor([self.places[feature.column_name] for feature in self.features])

    @property
    def feature_names(self) -> list[str]:
        return [feature.name for feature in self.features]

    def describe(self, report: DataReport) -> list[str]:
        """The lines on the columns in the summary of a fit. Those that ``report`` leaves out are not named again."""
        groups: dict[str, list[str]] = {kind.heading: [] for kind in COLUMN_KINDS.values()}
        for column in self.columns:
            groups[column.heading].append(
                f"{column.name} ({len(column.categories)})" if column.categories else column.name
            )
        derived: dict[str, dict[str, None]] = {}
        for feature in self.features:
            if isinstance(feature, DerivedFeature):
                derived.setdefault(feature.column_name, {})[feature.summary] = None
        groups["Derived"] = [f"{name} ({', '.join(parts)})" for name, parts in derived.items()]
        groups["Missing cells filled and flagged"] = [each.name for each in self.columns if each.flag_missing]
        unreported = {name: why for name, why in self.left_out.items() if name not in report.left_out}
        groups["Not used"] = [f"{name} ({why})" for name, why in unreported.items()]
        return [listed(title, dict.fromkeys(names)) for title, names in groups.items() if names]

    def transform(self, rows: Any, report: DataReport | None = None) -> Tensor:
        """A frame (matched by name) or an array (by position) to float32 features (rows, n_features).

        Args:
            report: Collects what was amiss in the cells. Without one, that is a ``DataWarning``.
        """
        rows = as_raw(rows)
        if len(rows) <= self.block_rows:
            return self.expand(self.values(rows, report))
        features, start = torch.empty(len(rows), self.n_features, dtype=torch.float32), 0
        with reporting(report) as report:
            for block in map(self.expand, self.value_blocks(rows, report)):
                features[start : start + len(block)] = block
                start += len(block)
        return features

    @cached_property
    def block_rows(self) -> int:
        """How many rows to expand at once."""
        return max(1, BLOCK_CELLS // max(len(self.columns), self.n_features // 4))

    def value_blocks(self, rows: Raw, report: DataReport, step: int | None = None) -> Iterator[Tensor]:
        """``values`` in consecutive pieces of ``step`` rows, or ``block_rows``. There is at least one."""
        step = step or self.block_rows
        # Reading a frame's column has a fixed cost, so cells are read in longer runs than they are expanded.
        run = step if is_numeric_array(rows) else step * max(1, 8 * BLOCK_CELLS // len(self.columns) // step)
        for start in range(0, max(1, len(rows)), run):
            values = self.values(take(rows, slice(start, start + run)) if len(rows) > run else rows, report)
            yield from values.split(step) if len(values) > step else [values]

    def values(self, rows: Any, report: DataReport | None = None) -> Tensor:
        """Raw rows to float64 (rows, columns), as ``Column`` defines a value. ``report`` is as in ``transform``."""
        rows = rows if isinstance(rows, pa.Table) else as_raw(rows)
        where = self.locate(rows.shape[1] if isinstance(rows, np.ndarray) else column_names(rows))
        if self._all_numbers and hasattr(rows, "iloc") and all(map(is_plain_number, set(rows.dtypes))):
            rows = rows.to_numpy(np.float64)  # taking a frame apart by columns costs far more
        with reporting(report) as report:
            if self._all_numbers and is_numeric_array(rows):
                in_order = where is self._training_positions and len(where) == rows.shape[1]
                values = (rows if in_order else rows.take(where, axis=1)).astype(np.float64, order="C")
            else:
                found = dict(zip(self.places, where, strict=True))
                values = self._read_columns(rows, [found[each.name] for each in self.columns], report).T
            self._count_strays(values, report)
        return torch.from_numpy(values)

    def locate(
        self, names: Sequence[str] | int, label: str = "The table", besides: str | None = None
    ) -> list[int]:
        """Where each used column stands among ``names``, or among that many columns with no names.

        Every route for rows comes through here. Columns match by name, and by position only where the training
        table or this one has no names of its own. ``besides`` is a column that is no input.
        """
        if isinstance(names, int):
            if names != len(self.input_names):
                raise ValueError(f"The rows have {names} columns, but training had {len(self.input_names)}.")
            return self._training_positions
        if tuple(names) == self.input_names:
            return self._training_positions
        others = [at for at, name in enumerate(names) if name != besides]
        given, trained = {names[at] for at in others}, {*self.input_names}
        both_named = _has_own_names([names[at] for at in others]) and _has_own_names(self.input_names)
        by_name = self.named and (trained == given or both_named)
        if not by_name and len(others) == len(self.input_names):
            return [others[at] for at in self._training_positions]
        # A user's own x1, x2 and x3 must not be matched with the names x0, x1... that an array's columns get.
        # They are taken for those only if all of those are there, or no others are.
        if not self.named and not (trained <= given or {*self.places} <= given <= trained):
            raise ValueError(
                f"{label} has {len(others)} columns{f' besides {besides!r}' if besides else ''}, but the model was "
                f"trained on an array of {len(self.input_names)}; give just those, or name them x0, x1 and so on."
            )
        return match_columns([*self.places], names, label)

    def frame(self, values: Tensor) -> pd.DataFrame:
        """The inverse of ``values``: the used columns as numbers, dates and text. Any other category is "(other)"."""
        own = values.cpu().double().numpy().T
        return pd.DataFrame({name: self.columns[at].cells(own[at]) for name, at in self.places.items()})

    def expand(self, values: Tensor) -> Tensor:
        """Float64 values (rows, columns) to float32 features (rows, n_features), in ops that export to ONNX."""
        return self._expansion(values)

    def to_dict(self) -> dict[str, Any]:
        return dict(as_state(self))

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        columns = tuple(map(Column.from_dict, state["columns"]))
        return cls(tuple(state["input_names"]), columns, dict(state["left_out"]), state["named"])

    def __post_init__(self) -> None:
        # Fills every cache now, since tracing `expand` for an export would fill them with fake tensors.
        _ = self._expansion
        if any(each.derived for each in self.features):
            self.expand(torch.zeros(1, len(self.columns), dtype=torch.float64))

    @cached_property
    def _expansion(self) -> Expansion:
        return Expansion(self.features)

    @cached_property
    def _all_numbers(self) -> bool:
        return all(column.kind == "number" for column in self.columns)

    @cached_property
    def _training_positions(self) -> list[int]:
        return match_columns([*self.places], self.input_names)

    @cached_property
    def _expected(self) -> tuple[Floats, Floats, NDArray[np.bool_]]:
        """Each column's lowest and highest expected value, and whether it had no missing cell in training."""
        low, high = np.array([each.expected_range for each in self.columns]).T.copy()
        return low, high, np.array([not each.flag_missing for each in self.columns])

    def _read_columns(self, rows: Any, where: list[int], report: DataReport) -> Floats:
        """The values (columns, rows) of the used columns, which stand ``where`` in ``rows``."""
        values, to_parse = np.empty((len(self.columns), len(rows))), {}
        if together := self._many_numbers(rows, where):
            values[together] = rows.take([where[at] for at in together], axis=1).to_numpy(np.float64).T
            others = sorted({*range(len(self.columns))}.difference(together))
            rest = columns_of(rows.take([where[at] for at in others], axis=1))
            cells = dict(zip(others, rest, strict=True))
        else:
            cells = dict(enumerate(map(columns_of(rows).__getitem__, where)))
        for scores in self.texts.values():
            text, *_ = [cells.pop(at) for at in scores]
            values[[*scores]] = read_scores([*scores.values()], text)
        for at, each in cells.items():
            # An unseen category is not reported in a column that is also scored as text.
            counted = DataReport() if self.columns[at].name in self.texts else report
            if (own := self.columns[at].read(each, counted)) is None:
                to_parse[self.columns[at].name] = to_arrow(each)
            else:
                values[at] = own
        if to_parse:  # together, since one column may show the decimal mark of all
            types = decide_types(to_parse, Origin(), {}, self.types)
            for at, column in enumerate(self.columns):
                if column.name in to_parse:
                    values[at] = read_values(column.name, to_parse[column.name], types[column.name], report)
            refuse_unreadable(types, report)
        return values

    def _many_numbers(self, rows: Any, where: list[int]) -> list[int]:
        """The columns that a frame holds as plain numbers, if they are many."""
        numbers = [at for at, each in enumerate(self.columns) if each.kind == "number"]
        if len(numbers) < _MANY_NUMBERS or not hasattr(rows, "iloc"):
            return []
        dtypes = rows.dtypes.tolist()
        return [at for at in numbers if is_plain_number(dtypes[where[at]])]

    def _count_strays(self, values: Floats, report: DataReport) -> None:
        """Counts the values beyond the training range, and the missing ones in columns that had none."""
        low, high, never_missing = self._expected
        strays = (values < low) | (values > high) | (np.isnan(values) & never_missing)
        report.n_rows += len(values)
        for at in np.flatnonzero(strays.any(0)) if strays.any() else ():
            column, gaps = self.columns[at], np.isnan(values[:, at])
            report.count("missing", column.name, (strays[:, at] & gaps).sum())
            report.count("beyond", column.name, beyond := (strays[:, at] & ~gaps).sum())
            if beyond and isinstance(column, NumberColumn):
                column.refuse_bare_percentages(values[:, at])


def _fit_columns(
    cells: Mapping[str, Any],
    weights: Floats | None,
    kinds: Mapping[str, Kind],
    types: Mapping[str, ColumnType],
    *,
    declared: bool,
    sampled: float | None,
) -> dict[str, Column | str]:
    """Each column, or the reason to leave it out. ``kinds`` are the user's, and ``types`` were decided on reading."""
    arrays = {name: to_arrow(each) for name, each in cells.items()}
    types = {
        name: each
        for name, each in types.items()
        if (each.kind == "category") == (kinds.get(name, each.kind) == "category")
    }
    types, report = decide_types(arrays, Origin(declared=declared), kinds, types), DataReport()
    fitted: dict[str, Column | str] = {}
    for name, array in arrays.items():
        if (column := types[name]).kind == "category":
            fitted[name] = CategoryColumn.fit(name, array, column, forced=name in kinds, sampled=sampled)
            continue
        values = read_values(name, array, column, report)
        if column.kind == "number" and name not in kinds and identifies_rows(name, values):
            fitted[name] = "identifier"
        else:
            fitted[name] = COLUMN_KINDS[column.kind].fit(name, values, weights, column.spelling)
    refuse_unreadable(types, report)
    return fitted


def _has_own_names(names: Sequence[str]) -> bool:
    """Whether they are other than 0, 1, 2..., which pandas gives to an array's columns."""
    return [*names] != [*map(str, range(len(names)))]
