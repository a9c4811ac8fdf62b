"""What every format is opened as, and the options that say how a file is written."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa

from ..splitting.rules import RowRules

CHUNK_CELLS = 1 << 20
#: The name given to weights that a format keeps apart from its columns.
ROW_WEIGHT = "row weight"


@dataclass(frozen=True)
class FileOptions:
    """How a file is written, where that cannot be told from the file. See ``TableDataModule``.

    Attributes:
        rules: The run's rules, so that it finds the same rows and columns each time it reads its file.
    """

    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    header: bool | None = None
    sheet: str | None = None
    day_first: bool | None = None
    rules: RowRules = field(default_factory=RowRules)

    def __post_init__(self) -> None:
        if self.separator in ("\\t", "tab"):  # a real tab is hard to type in a shell
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and len(self.separator) != 1:
            raise ValueError(f"separator must be one character or 'tab', not {self.separator!r}.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}.")


@dataclass(frozen=True)
class Origin:
    """What is known of the place that cells come from.

    Attributes:
        declared: Its cells have types, as in a frame, a workbook or Parquet. In a text file, all cells are text.
        separator: The character between cells, for a text file.
        options: What the user has said of the file.
    """

    label: str = "the table"
    declared: bool = True
    separator: str | None = None
    options: FileOptions = field(default_factory=FileOptions)


@dataclass
class Opened:
    """Column names, and a stream of rows.

    Attributes:
        chunks: Starts the stream, as often as it is called.
        hand_made: It is a text file or a sheet, which may have empty rows, totals and repeated headers.
        separator: That of a text file, whose cells are all text. Other formats declare their types.
        weight: The column that the format itself marks as the rows' weights.
        blank_tail: How many of the last columns come only from a separator at the end of each line.
        doubt: A guess in reading the file that would explain an error, and its remedy.
    """

    label: str
    names: list[str]
    chunks: Callable[[], Iterable[pa.Table]]
    hand_made: bool = False
    has_header: bool = True
    separator: str | None = None
    weight: str | None = None
    blank_tail: int = 0
    doubt: str = ""

    @property
    def columns(self) -> list[str]:
        """The ``names``, without that of the ``weight``."""
        return [name for name in self.names if name != self.weight]

    def origin(self, options: FileOptions) -> Origin:
        return Origin(self.label, self.separator is None, self.separator, options)

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Adds the ``doubt`` to the message of any ValueError."""
        try:
            yield
        except ValueError as error:
            if not self.doubt or "set encoding" in str(error):
                raise
            raise ValueError(f"{error} {self.doubt}") from None
