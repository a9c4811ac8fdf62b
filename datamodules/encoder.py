"""Raw rows to float32 features: the one preprocessing of every DataModule, estimator and export."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .columns import PLAIN, Column, Kind, Spelling, fit_numbers
from .limits import MAX_COLUMNS, MAX_FEATURES, check_limit
from .names import quote, require_columns
from .scaling import Floats, Scaling
from .tables import Raw, as_raw, column_names, is_numeric_array, take

if TYPE_CHECKING:
    import pandas as pd

BLOCK_CELLS = 1 << 18  # rows are encoded in blocks whose float64 temporaries stay in the cache


class Feature(NamedTuple):
    """One input of the model, made from ``encoder.columns[column]``.

    A ``"value"`` is the column's scaled value. The others are 1 or 0: whether the cell is ``"missing"``, or is
    the ``"category"`` at position ``code``.
    """

    name: str
    column: int
    role: Literal["value", "missing", "category"]
    code: int = 0


@dataclass(frozen=True)
class Encoder:
    """``transform(rows)`` is ``expand(values(rows))``: cells are read as floats, then turned into features.

    Attributes:
        input_names: Every column seen in training, in order. An array's are x0, x1...
        columns: Those that are used.
        left_out: The others, each with its reason.
        named: Whether the names came with the data. If not, a frame's columns match by position.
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
        spellings: Mapping[str, Spelling] | None = None,
    ) -> Self:
        """Learns from a frame or array of training rows, which may have weights above zero.

        The other options override what a column is taken for.
        """
        rows = as_raw(rows)
        names = column_names(rows)
        check_limit(len(names), MAX_COLUMNS, "columns", "select fewer")
        require_columns([*ignore, *categorical, *numeric], names)
        kinds: dict[str, Kind] = dict.fromkeys(numeric, "number")
        kinds.update(dict.fromkeys(categorical, "category"))
        fitted: dict[str, Column | str] = {}
        for name, cells in zip(names, _columns_of(rows), strict=True):
            if name in ignore:
                fitted[name] = "ignored"
            elif is_numeric_array(rows) and name not in categorical:
                fitted[name] = fit_numbers(name, cells, weights)
            else:
                from .kinds import fit_column  # plain arrays need neither pandas nor Arrow

                spelling = (spellings or {}).get(name, PLAIN)
                fitted[name] = fit_column(name, cells, weights, kinds.get(name), spelling)
        left_out = {name: reason for name, reason in fitted.items() if isinstance(reason, str)}
        columns = tuple(column for column in fitted.values() if isinstance(column, Column))
        if not columns:
            reasons = quote(f"{name}: {reason}" for name, reason in left_out.items())
            raise ValueError(f"No column to learn from in {len(rows)} sample(s) ({reasons or 'no columns'}).")
        encoder = cls(tuple(names), columns, left_out, not isinstance(rows, np.ndarray))
        check_limit(encoder.n_features, MAX_FEATURES, "encoded features", "ignore some columns of categories")
        return encoder

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        """The scaled values in column order, then each column's flags."""
        scaled = [
            Feature(column.name, at, "value") for at, column in enumerate(self.columns) if column.scaling
        ]
        flags = []
        for at, column in enumerate(self.columns):
            for code, category in enumerate(column.categories):
                flags.append(Feature(f"{column.name}={category}", at, "category", code))
            if column.flag_missing:
                flags.append(Feature(f"{column.name} is missing", at, "missing"))
        return (*scaled, *flags)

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

    def transform(self, rows: Any, unseen: Counter[str] | None = None) -> Tensor:
        """A frame (matched by name) or an array (by position) to float32 features (rows, n_features).

        ``unseen`` gains, for each column, the number of cells whose category has no feature or that cannot be read.
        """
        rows = as_raw(rows)
        if len(rows) * self.n_features <= BLOCK_CELLS:
            return self.expand(self.values(rows, unseen))
        features = torch.empty(len(rows), self.n_features, dtype=torch.float32)
        start = 0
        for block in self.blocks(rows, unseen):
            features[start : start + len(block)] = block
            start += len(block)
        return features

    def blocks(self, rows: Raw, unseen: Counter[str] | None = None) -> Iterator[Tensor]:
        """``transform`` in consecutive pieces of bounded size."""
        step = max(1, BLOCK_CELLS // self.n_features)
        # Reading a frame's column has a fixed cost, so cells are read in longer runs than they are expanded.
        run = max(step, 8 * BLOCK_CELLS // len(self.columns)) if not is_numeric_array(rows) else step
        for start in range(0, len(rows), run):
            for values in self.values(take(rows, slice(start, start + run)), unseen).split(step):
                yield self.expand(values)

    def values(self, rows: Any, unseen: Counter[str] | None = None) -> Tensor:
        """Raw rows to float64 (rows, columns), as ``Column`` defines a value."""
        rows = as_raw(rows)
        where = self._locate(rows)
        if self._all_numbers and not isinstance(rows, np.ndarray) and _holds_only_numbers(rows):
            rows = rows.to_numpy(np.float64)  # taking a frame apart by columns costs far more
        if self._all_numbers and is_numeric_array(rows):
            in_order = np.array_equal(where, np.arange(rows.shape[1]))
            used = rows if in_order else rows.take(where, axis=1)
            return torch.from_numpy(used.astype(np.float64, order="C"))
        from .kinds import read_column

        unseen = Counter() if unseen is None else unseen
        values, cells = np.empty((len(self.columns), len(rows))), _columns_of(rows)
        for at, column in enumerate(self.columns):
            values[at] = read_column(column, cells[where[at]], unseen)
        return torch.from_numpy(values).T

    def frame(self, values: Tensor) -> "pd.DataFrame":
        """The inverse of ``values``: the used columns as numbers, dates and text. Any other category is "(other)"."""
        import pandas as pd

        from .dates import to_dates

        cells = {}
        for column, value in zip(self.columns, values.double().cpu().numpy().T, strict=True):
            if column.kind == "category":
                value = np.array([*column.categories, None, "(other)"])[
                    np.nan_to_num(value, nan=-2).astype(int)
                ]
            cells[column.name] = to_dates(value) if column.kind == "date" else value
        return pd.DataFrame(cells)

    def expand(self, values: Tensor) -> Tensor:
        """Float64 values (rows, columns) to float32 features (rows, n_features), in ops that export to ONNX."""
        table = self._table
        numbers = values if len(table["scaled"]) == len(self.columns) else values[:, table["scaled"]]
        centred = numbers.clamp(table["lower"], table["upper"]).sub_(table["center"])
        features = centred.div_(table["spread"]).float().nan_to_num_(0.0)
        if self._squashes:
            squashed = (features.sign() * features.abs().log1p() - table["shift"]) / table["scale"]
            features = torch.where(table["squash"], squashed, features)
        if len(table["flagged"]):
            cells = values.T.index_select(0, table["flagged"]).float().T
            flags = (cells == table["code"]) | (cells.isnan() & table["code"].isnan())
            features = torch.cat([features, flags.float()], dim=1)
        return features.contiguous()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        columns = tuple(
            Column(
                **column
                | {"scaling": column["scaling"] and Scaling(**column["scaling"])}
                | {"categories": tuple(column["categories"]), "spelling": Spelling(**column["spelling"])}
            )
            for column in state["columns"]
        )
        return cls(tuple(state["input_names"]), columns, dict(state["left_out"]), state["named"])

    def __post_init__(self) -> None:
        # Built now, so that tracing `expand` for an export never caches fake tensors.
        _ = self._table

    @cached_property
    def _table(self) -> dict[str, Tensor]:
        """Every feature's parameters, side by side."""
        scalings = [column.scaling for column in self.columns if column.scaling]
        flags = self.features[len(scalings) :]
        dtypes = {"squash": np.bool_, "shift": np.float32, "scale": np.float32}
        arrays: dict[str, NDArray[Any]] = {
            field.name: np.array(
                [getattr(each, field.name) for each in scalings], dtypes.get(field.name, float)
            )
            for field in fields(Scaling)
        }
        arrays["scaled"] = np.array([each.column for each in self.features[: len(scalings)]], np.int64)
        arrays["flagged"] = np.array([each.column for each in flags], np.int64)
        arrays["code"] = np.array(
            [np.nan if each.role == "missing" else each.code for each in flags], np.float32
        )
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    @cached_property
    def _squashes(self) -> bool:
        return any(column.scaling and column.scaling.squash for column in self.columns)

    @cached_property
    def _all_numbers(self) -> bool:
        return all(column.kind == "number" for column in self.columns)

    @cached_property
    def _training_positions(self) -> NDArray[np.intp]:
        return self._positions(self.input_names)

    def _positions(self, names: Sequence[str]) -> NDArray[np.intp]:
        require_columns((column.name for column in self.columns), names)
        index = {name: at for at, name in enumerate(names)}
        return np.array([index[column.name] for column in self.columns])

    def _locate(self, rows: Raw) -> NDArray[np.intp]:
        """Where each used column stands in these rows."""
        if not isinstance(rows, np.ndarray):
            names = column_names(rows)
            if self.named or {column.name for column in self.columns} <= set(names):
                return self._positions(names)
        if rows.shape[1] != len(self.input_names):
            raise ValueError(
                f"The rows have {rows.shape[1]} columns, but training had {len(self.input_names)}."
            )
        return self._training_positions


def _holds_only_numbers(frame: "pd.DataFrame") -> bool:
    return all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in set(frame.dtypes))


def _columns_of(rows: Raw) -> list[Any]:
    return list(rows.T) if isinstance(rows, np.ndarray) else [cells for _, cells in rows.items()]
