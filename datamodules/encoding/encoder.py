"""Raw rows to float32 features: the one preprocessing of every DataModule, estimator and export."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..names import MAX_COLUMNS, check_limit, match_columns, quote
from ..reading.spelling import EARLIER_READING, ColumnType, Kind, Spelling
from ..report import DataReport, reporting
from ..source import Raw, as_raw, column_names, columns_of, is_arrow, is_numeric_array, is_plain_number, take
from .columns import UNINFORMATIVE, Column, fit_numbers
from .derived import WEEKDAYS, Statistic
from .scaling import Floats, Scaling

if TYPE_CHECKING:
    import pandas as pd

MAX_FEATURES = 50_000
# A value counts as beyond the training range from this share of its width on: new rows often pass its very ends.
_RANGE_MARGIN = 0.25
BLOCK_CELLS = 1 << 18


Role = Literal["value", "missing", "category", "weekday", "season", "hour", "statistic"]
_PLAIN = ("value", "missing", "category")


class Feature(NamedTuple):
    """One input of the model, made from ``encoder.columns[column]``.

    A ``"value"`` is the column's scaled value. These are 1 or 0: whether the cell is ``"missing"``, is the
    ``"category"`` at position ``code``, or falls on the ``"weekday"`` ``code``, from 0 for Monday. A ``"season"`` and
    an ``"hour"`` are scaled parts of a date. A ``"statistic"`` is the column's target statistic at position ``code``.

    Attributes:
        name: For people, such as "city=Oslo".
        column, role, code: As above.

    Example:
        >>> Encoder.fit([[0.5], [float("nan")], [2.0]]).features[1]
        Feature(name='x0 is missing', column=0, role='missing', code=0)
    """

    name: str
    column: int
    role: Role
    code: int = 0


@dataclass(frozen=True)
class Encoder:
    """``transform(rows)`` is ``expand(values(rows))``: cells are read as floats, then turned into features.

    Attributes:
        input_names: Every column seen in training, in order. An array's are x0, x1...
        columns: Those that are used.
        left_out: The others, each with its reason.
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
        types: Mapping[str, ColumnType] | None = None,
        report: DataReport | None = None,
        sampled: float | None = None,
    ) -> Self:
        """Learns from a frame or array of training rows, which may have weights above zero.

        Args:
            ignore, categorical, numeric: Columns to leave out, or to take as such whatever they hold.
            types: What the columns are, where that was decided when they were read from a file.
            report: Collects the columns that are left out. Without one, they are a ``DataWarning``.
            sampled: The share of the training rows that these are, if target statistics will be added.
        """
        rows = as_raw(rows)
        names = column_names(rows)
        check_limit(len(names), MAX_COLUMNS, "columns", "select fewer")
        ignore, categorical, numeric = (
            [names[at] for at in match_columns([*map(str, each)], names)]
            for each in (ignore, categorical, numeric)
        )
        kinds: dict[str, Kind] = dict.fromkeys(numeric, "number")
        kinds.update(dict.fromkeys(categorical, "category"))
        cells = {name: each for name, each in zip(names, columns_of(rows), strict=True) if name not in ignore}
        fitted: dict[str, Column | str] = dict.fromkeys(names, "ignored")
        if is_numeric_array(rows) and not categorical:
            fitted |= {name: fit_numbers(name, each, weights) for name, each in cells.items()}
        else:
            from .cell_values import fit_columns

            fitted |= fit_columns(
                cells, weights, kinds, types or {}, declared=not isinstance(rows, np.ndarray), sampled=sampled
            )
        left_out = {name: reason for name, reason in fitted.items() if isinstance(reason, str)}
        columns = tuple(column for column in fitted.values() if isinstance(column, Column))
        if not columns:
            reasons = quote(f"{name}: {reason}" for name, reason in left_out.items())
            raise ValueError(f"No column to learn from in {len(rows)} sample(s) ({reasons or 'no columns'}).")
        encoder = cls(tuple(names), columns, left_out, not isinstance(rows, np.ndarray))
        check_limit(encoder.n_features, MAX_FEATURES, "encoded features", "ignore some columns of categories")
        with reporting(report) as report:
            report.left_out |= {
                name: reason for name, reason in left_out.items() if reason not in UNINFORMATIVE
            }
        return encoder.with_variants([rows])

    def with_variants(self, chunks: Iterable[Any]) -> Self:
        """Records ``Column.variants`` from these pieces of the training table."""
        if all(column.kind != "category" for column in self.columns):
            return self
        from .cell_values import with_variants

        return replace(self, columns=with_variants(self.columns, chunks))

    @property
    def types(self) -> dict[str, ColumnType]:
        return {column.name: column.type for column in self.columns}

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        """The scaled values in column order, then each column's flags, then the derived features."""
        scaled = [
            Feature(column.name, at, "value") for at, column in enumerate(self.columns) if column.scaling
        ]
        flags = []
        for at, column in enumerate(self.columns):
            for code, category in enumerate(column.flagged):
                flags.append(Feature(f"{column.name}={category}", at, "category", code))
            if column.flag_missing:
                flags.append(Feature(f"{column.name} is missing", at, "missing"))
        return (
            *scaled,
            *flags,
            *(each for at, column in enumerate(self.columns) for each in _derived(column, at)),
        )

    @property
    def n_features(self) -> int:
        return len(self.features)

    @property
    def owners(self) -> Tensor:
        """The position in ``columns`` that each feature comes from, (n_features,)."""
        return torch.tensor([feature.column for feature in self.features])

    @property
    def feature_names(self) -> list[str]:
        return [feature.name for feature in self.features]

    def transform(self, rows: Any, unseen: DataReport | Counter[str] | None = None) -> Tensor:
        """A frame (matched by name) or an array (by position) to float32 features (rows, n_features).

        Args:
            unseen: A ``DataReport`` collects what was amiss, and a Counter gains each column's unseen and
                unreadable cells. With neither, anything amiss is a ``DataWarning``.
        """
        rows = as_raw(rows)
        if len(rows) <= self.block_rows:
            return self.expand(self.values(rows, unseen))
        features, start = torch.empty(len(rows), self.n_features, dtype=torch.float32), 0
        with reporting(unseen) as report:
            for block in self.feature_blocks(rows, report):
                features[start : start + len(block)] = block
                start += len(block)
        return features

    @cached_property
    def block_rows(self) -> int:
        """How many rows to expand at once, so that their float64 values stay in the cache."""
        return max(1, BLOCK_CELLS // max(len(self.columns), self.n_features // 4))

    def feature_blocks(self, rows: Raw, report: DataReport, step: int | None = None) -> Iterator[Tensor]:
        """``transform`` in consecutive pieces of ``step`` rows, or ``block_rows``. There is at least one."""
        step = step or self.block_rows
        # Reading a frame's column has a fixed cost, so cells are read in longer runs than they are expanded.
        run = step if is_numeric_array(rows) else step * max(1, 8 * BLOCK_CELLS // len(self.columns) // step)
        for start in range(0, max(1, len(rows)), run):
            values = self.values(take(rows, slice(start, start + run)) if len(rows) > run else rows, report)
            yield from map(self.expand, values.split(step) if len(values) > step else [values])

    def values(self, rows: Any, unseen: DataReport | Counter[str] | None = None) -> Tensor:
        """Raw rows to float64 (rows, columns), as ``Column`` defines a value. ``unseen`` is as in ``transform``."""
        rows = rows if is_arrow(rows) else as_raw(rows)
        where = self.locate(rows.shape[1] if isinstance(rows, np.ndarray) else column_names(rows))
        if self._all_numbers and hasattr(rows, "iloc") and all(map(is_plain_number, set(rows.dtypes))):
            rows = rows.to_numpy(np.float64)  # taking a frame apart by columns costs far more
        if self._all_numbers and is_numeric_array(rows):
            in_order = where is self._training_positions and len(where) == rows.shape[1]
            values = (rows if in_order else rows.take(where, axis=1)).astype(np.float64, order="C")
            if (strays := self._strays(values)).any():
                with reporting(unseen) as report:
                    self._count_strays(values, strays, report)
        else:
            from .cell_values import column_values

            with reporting(unseen) as report:
                values = column_values(self.columns, rows, where, report).T
                self._count_strays(values, self._strays(values), report)
        return torch.from_numpy(values)

    def locate(
        self, names: Sequence[str] | int, label: str = "The table", besides: str | None = None
    ) -> list[int]:
        """Where each used column stands among ``names``, or among that many columns with no names.

        Every route for rows comes through here. Columns match by name, and by position only where the training
        table or this one has no names of its own. ``besides`` is a column that is no input.
        """
        if not isinstance(names, int):
            if tuple(names) == self.input_names:
                return self._training_positions
            used = [column.name for column in self.columns]
            others = [at for at, name in enumerate(names) if name != besides]
            given, trained = [names[at] for at in others], {*self.input_names}
            if self.named and (
                trained == {*given} or (_has_own_names(given) and _has_own_names(self.input_names))
            ):
                return match_columns(used, names, label)
            if len(others) == len(self.input_names):
                return [others[at] for at in self._training_positions]
            # A user's x1, x2 and x3 are not the names that we made up. Only all of ours, or ours alone, can be.
            if not self.named and not (trained <= {*given} or {*used} <= {*given} <= trained):
                raise ValueError(
                    f"{label} has {len(others)} columns{f' besides {besides!r}' if besides else ''}, but the model was "
                    f"trained on an array of {len(self.input_names)}; give just those, or name them x0, x1 and so on."
                )
            return match_columns(used, names, label)
        if names != len(self.input_names):
            raise ValueError(f"The rows have {names} columns, but training had {len(self.input_names)}.")
        return self._training_positions

    def frame(self, values: Tensor) -> "pd.DataFrame":
        """The inverse of ``values``: the used columns as numbers, dates and text. Any other category is "(other)"."""
        import pandas as pd

        from ..reading.dates import to_dates

        cells = {}
        for column, value in zip(self.columns, values.cpu().double().numpy().T, strict=True):
            if column.kind == "category":
                value = np.array([*column.categories, None, "(other)"])[
                    np.nan_to_num(value, nan=-2).astype(int)
                ]
            cells[column.name] = to_dates(value) if column.kind == "date" else value
        return pd.DataFrame(cells)

    def expand(self, values: Tensor) -> Tensor:
        """Float64 values (rows, columns) to float32 features (rows, n_features), in ops that export to ONNX."""
        table = self._table
        numbers = values if len(table["scaled"]) == len(self.columns) else _columns(values, table["scaled"])
        centred = numbers.clamp_min(table["lower"]).clamp_max_(table["upper"]).sub_(table["center"])
        scaled = centred.div_(table["spread"]).float().nan_to_num_(0.0)
        if self._squashes:
            squashed = scaled.abs().log1p_().mul_(scaled.sign()).sub_(table["shift"]).div_(table["scale"])
            scaled = torch.where(table["squash"], squashed, scaled)
        if scaled.shape[1] == self.n_features:
            return scaled.contiguous()
        features = scaled.new_zeros(values.shape[0], self.n_features)
        features[:, : scaled.shape[1]] = scaled
        if self._derived:
            parts = [self.columns[at].derive(role, slice(None), values[:, at]) for at, role in self._derived]
            derived = torch.cat(parts).T.sub(table["origin"]).div_(table["unit"])
            features[:, -derived.shape[1] :] = derived
        if len(table["flagged"]):
            # A cell sets at most one of its column's flags: its category's, or the last if it is missing.
            codes = _columns(values, table["flagged"]).float()
            missing = codes.isnan()
            own = torch.where(missing, table["last"], codes).clamp_min_(0).clamp_max_(table["last"])
            is_set = (own == codes) & (own < table["categories"]) | missing & table["flag_missing"]
            features.scatter_(1, own.add_(table["first"]).long(), is_set.float())
        return features

    def to_dict(self) -> dict[str, Any]:
        # Not `asdict`, which would copy each of a million categories.
        columns = tuple(
            asdict(replace(each, categories=(), variants=()))
            | {"categories": each.categories, "variants": each.variants}
            for each in self.columns
        )
        return {
            "input_names": self.input_names,
            "columns": columns,
            "left_out": dict(self.left_out),
            "named": self.named,
        }

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        columns = tuple(map(_column, state["columns"]))
        return cls(tuple(state["input_names"]), columns, dict(state["left_out"]), state["named"])

    def __post_init__(self) -> None:
        # Built now, so that tracing `expand` for an export never caches fake tensors.
        _ = self._table
        if self._derived:
            self.expand(torch.zeros(1, len(self.columns), dtype=torch.float64))

    @cached_property
    def _derived(self) -> list[tuple[int, Role]]:
        """The column and the role of each run of derived features."""
        return [*dict.fromkeys((each.column, each.role) for each in self.features if each.role not in _PLAIN)]

    @cached_property
    def _table(self) -> dict[str, Tensor]:
        """Every feature's parameters, side by side."""
        scalings = [column.scaling for column in self.columns if column.scaling]
        dtypes = {"squash": np.bool_, "shift": np.float32, "scale": np.float32}
        arrays: dict[str, NDArray[Any]] = {
            field.name: np.array(
                [getattr(each, field.name) for each in scalings], dtypes.get(field.name, float)
            )
            for field in fields(Scaling)
        }
        arrays["scaled"] = np.array([each.column for each in self.features[: len(scalings)]], np.int64)
        flagged = {at: each for at, each in enumerate(self.columns) if each.flagged or each.flag_missing}
        arrays["flagged"] = np.array([*flagged], np.int64)
        arrays["categories"] = np.array([len(each.flagged) for each in flagged.values()], np.float32)
        arrays["flag_missing"] = np.array([each.flag_missing for each in flagged.values()], np.bool_)
        counts = arrays["categories"] + arrays["flag_missing"]
        arrays["first"], arrays["last"] = len(scalings) + counts.cumsum() - counts, counts - 1
        scales = [
            self.columns[at].derived_scale(role, code)
            for _, at, role, code in self.features
            if role not in _PLAIN
        ]
        arrays["origin"], arrays["unit"] = np.array(scales, float).reshape(-1, 2).T.copy()
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    @cached_property
    def _squashes(self) -> bool:
        return any(column.scaling and column.scaling.squash for column in self.columns)

    @cached_property
    def _all_numbers(self) -> bool:
        return all(column.kind == "number" for column in self.columns)

    @cached_property
    def _training_positions(self) -> list[int]:
        return match_columns([column.name for column in self.columns], self.input_names)

    @cached_property
    def _expected_range(self) -> tuple[Floats, Floats]:
        """The lowest and the highest value that is no surprise, for each column."""
        low, high = np.array([(each.minimum, each.maximum) for each in self.columns]).T
        bounded = np.array([each.kind != "category" for each in self.columns])
        margin = np.where(bounded, _RANGE_MARGIN * (high - low), np.inf)
        return low - margin, high + margin

    def _strays(self, values: NDArray[np.float64]) -> NDArray[np.bool_]:
        """The values beyond the training range, and the missing ones in columns that had none."""
        low, high = self._expected_range
        return (values < low) | (values > high) | (np.isnan(values) & self._never_missing)

    @cached_property
    def _never_missing(self) -> NDArray[np.bool_]:
        return np.array([not each.flag_missing for each in self.columns])

    def _count_strays(
        self, values: NDArray[np.float64], strays: NDArray[np.bool_], report: DataReport
    ) -> None:
        report.n_rows += len(values)
        for at in np.flatnonzero(strays.any(0)):
            column, own = self.columns[at], values[:, at]
            gaps = np.isnan(own)
            report.count("missing", column.name, (strays[:, at] & gaps).sum())
            report.count("beyond", column.name, beyond := (strays[:, at] & ~gaps).sum())
            given = np.abs(own[np.abs(own) > 0])
            if (
                beyond
                and column.spelling.percent
                and len(given)
                and given.min() >= max(1, 2 * column.maximum)
            ):
                raise ValueError(
                    f"{column.name!r} held percentages up to {column.maximum:.0%}, so {given[0]:g} would mean "
                    f"{given[0]:.0%}. Write {given[0]:g}% or {given[0] / 100:g}."
                )


def _columns(values: Tensor, which: Tensor) -> Tensor:
    """A frame's values lie column by column in memory, and are quickest picked that way."""
    return values.T.index_select(0, which).T


def _column(state: dict[str, Any]) -> Column:
    saved = Column(**state)
    return replace(
        saved,
        scaling=state["scaling"] and Scaling(**state["scaling"]),
        categories=tuple(saved.categories),
        spelling=replace(
            Spelling(**EARLIER_READING | state["spelling"]), gaps=tuple(state["spelling"].get("gaps", ()))
        ),
        parts=tuple(saved.parts),
        variants=tuple(saved.variants),
        statistics=tuple(Statistic(**each) for each in state.get("statistics", ())),
    )


def _derived(column: Column, at: int) -> Iterator[Feature]:
    for part in column.parts:
        if part == "weekday":
            yield from (
                Feature(f"{column.name} is a {day}", at, part, code) for code, day in enumerate(WEEKDAYS)
            )
        else:
            yield Feature(f"{part} of {column.name}", at, part)
    for code, each in enumerate(column.statistics):
        of = column.name if each.key == "category" else f"the {each.key} of {column.name}"
        yield Feature(f"effect of {of}{each.label and ' on '}{each.label}", at, "statistic", code)


def _has_own_names(names: Sequence[str]) -> bool:
    """As opposed to those that pandas gives to an array's columns."""
    return [*names] != [*map(str, range(len(names)))]
