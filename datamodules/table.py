"""A DataModule for a user's own file."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from .base import TabularDataModule
from .loading import Loader, fingerprint, read_rows
from .reading.opened import FileOptions
from .report import DataReport
from .source import Source
from .splitting.hashes import cell_hashes


class TableDataModule(TabularDataModule):
    """A CSV, TSV, Parquet, Excel, JSON Lines or ARFF file, a DataFrame, or an OpenML data set.

    A column is given by its name, by its position counted from 1, or as "first" or "last".

    Args:
        path: The file, which may be compressed, or a folder of Parquet parts, or in Python a DataFrame.
        target: The column to predict.
        openml_id: An OpenML data set, in place of a path.
        val_path: A file of validation rows, in place of `val_fraction`.
        test_path: A file of test rows, in place of `test_fraction`. To score a trained model it needs no `path`.
        ignore: Columns to leave out.
        categorical: Columns to take as categories, whatever they hold.
        numeric: Columns to take as numbers, even if they look like identifiers or codes.
        text: Columns to take as free text, even if they look like keys or categories, or do not seem to help.
        weight: The column that holds each row's weight.
        separator: The character between cells, or "tab". This and the next five are found from the file by default.
        decimal: The decimal mark.
        encoding: The text encoding, such as cp1252.
        header: Whether a row names the columns.
        sheet: The name of a workbook's sheet.
        day_first: Whether 01/02/2024 is the first of February.
        options: Those of `TabularDataModule`.

    Example:
        >>> import pandas as pd
        >>> loans = pd.DataFrame({"amount": [f"${n}" for n in range(100, 140)], "status": ["paid", "late"] * 20})
        >>> TableDataModule(loans, target="status").summary()[1:]
        ["Task: classification of 'status', 2 classes: 'late', 'paid'", 'Numbers: amount']
    """

    unsaved = ("path", "val_path", "test_path")

    def __init__(
        self,
        path: Any = None,
        target: str | int | None = None,
        *,
        openml_id: int | None = None,
        val_path: Any = None,
        test_path: Any = None,
        ignore: list[str | int] | str | None = None,
        categorical: list[str | int] | str | None = None,
        numeric: list[str | int] | str | None = None,
        text: list[str | int] | str | None = None,
        weight: str | int | None = None,
        separator: str | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
        header: bool | None = None,
        sheet: str | None = None,
        day_first: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.path, self.val_path, self.test_path = map(_locate, (path, val_path, test_path))
        self.target, self.weight = (None if name is None else str(name) for name in (target, weight))
        self.openml_id = openml_id
        self._reading: object = None
        self.roles = {
            "ignore": _names(ignore),
            "categorical": _names(categorical),
            "numeric": _names(numeric),
            "text": _names(text),
        }
        self.file_options: dict[str, Any] = {
            "separator": separator,
            "decimal": decimal,
            "encoding": encoding,
            "header": header,
            "sheet": sheet,
            "day_first": day_first,
        }
        self.hparams.update({role: names or None for role, names in self.roles.items()})
        for name in TableDataModule.unsaved:  # a path is saved after all, and a frame is not
            self.hparams[name] = str(each) if isinstance(each := getattr(self, name), Path) else None

    def load(self) -> Source:
        held_out = {"val": self.val_path, "test": self.test_path}
        held_out = {split: each for split, each in held_out.items() if each is not None}
        loader = Loader(FileOptions(**self.file_options, rules=self._rules), self.task, self._given_schema)
        only_scores = self.path is None and self.openml_id is None and self._given_schema and held_out
        if not only_scores:
            if (self.path is None) == (self.openml_id is None):
                raise ValueError("Give either path, the file to learn from, or openml_id.")
            rows, target = (self.path, self.target) if self.openml_id is None else self._fetch()
            loader.read_training(rows, target, self.weight, self.roles)
        for split, each in held_out.items():
            loader.read_held_out(split, each, self.target)
        source = loader.finish()
        if self.openml_id is not None:
            source.origin = source.fingerprint = f"OpenML {self.openml_id}"
        elif isinstance(self.path, Path):
            source.origin, source.fingerprint = str(self.path), fingerprint(self.path)
        return source

    def _prepare(self) -> None:
        # A checkpoint may be loaded after the file was read. If it has other rules or types, the file is read again.
        reading = self._rules, self._given_schema and self._given_schema.encoder.types
        if reading != self._reading:
            self._reading = reading
            vars(self).pop("source", None)
        super()._prepare()
        if self._given_schema is not None:
            return
        name, y = self.schema.target.name, self.train_rows.y
        if y.min() == y.max():
            raise ValueError(
                f"The target {name!r} is the same in every training row: there is nothing to learn."
            )
        if self.classes and len(self.classes) > max(20, 0.9 * len(y)):
            raise ValueError(f"Nearly every row has its own label in {name!r}; choose another target.")

    def has_trained_rows(self, trained: dict[str, Any]) -> bool:
        """Whether the file has the cells that this `state_dict` records, in order, however it was saved again."""
        if not isinstance(self.path, Path) or not self.path.exists():
            return False
        if trained.get("fingerprint") == fingerprint(self.path):
            return True
        if "cells" not in trained or (schema := self._given_schema) is None:
            return False
        try:
            # A different file is usually recognised by its first rows, and need not be read to the end.
            first = next(read_rows(self.path, schema, report=DataReport(), **self.file_options)).rows[:10]
            if int(trained["first_row"], 16) not in cell_hashes(first, [*first.columns]).tolist():
                return False
            self._prepare()
            self._ready = True
        except ValueError:
            return False
        return bool(self.state_dict().get("cells") == trained["cells"])

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a spawned process's, reads the rows anew: open files cannot be pickled."""
        loaded = ("source", "train_rows", "val_rows", "test_rows", "_guard", "splitter")
        state = {name: value for name, value in vars(self).items() if name not in loaded}
        return state | {"_ready": False}

    def _fetch(self) -> tuple[Any, str | None]:
        from sklearn.datasets import fetch_openml

        try:
            data = fetch_openml(data_id=self.openml_id, as_frame=True)
        except OSError as error:
            raise ValueError(f"Cannot fetch OpenML data set {self.openml_id}: {error}.") from None
        target = self.target or next(iter(data.target_names), None)
        # Its other targets are not known when a row is to be predicted.
        others = [name for name in data.target_names if name != target and target in data.target_names]
        return data.frame.drop(columns=others), target


def _locate(source: Any) -> Any:
    """A frame as it is, and a path made absolute so that a checkpoint finds it from any folder."""
    if source is None or hasattr(source, "iloc") or hasattr(source, "to_pandas"):
        return source
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"A path or a DataFrame is needed, not a {type(source).__name__}.")
    return Path(source).expanduser().absolute()


def _names(names: Iterable[str | int] | str | int | None) -> list[str]:
    """Any collection of columns, or a single one, as a list."""
    if names is None:
        return []
    return [*map(str, names)] if isinstance(names, Iterable) and not isinstance(names, str) else [str(names)]
