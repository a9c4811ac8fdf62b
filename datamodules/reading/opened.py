"""What every format is opened as, and the options that say how a file is written."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import charset_normalizer
import pyarrow as pa

from ..splitting.rules import RowRules
from .archives import open_bytes

HEAD_BYTES = 1 << 20
CHUNK_CELLS = 1 << 20
#: The name given to weights that a format keeps apart from its columns.
ROW_WEIGHT = "row weight"
# In order of preference: the library's own ranking often takes valid UTF-8 for something else.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


@dataclass(frozen=True)
class FileOptions:
    """How a file is written, where that cannot be told from the file. See ``TableDataModule``.

    Attributes:
        rules: The run's own, so that it finds the same rows and columns each time it reads its file.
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

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if not self.doubt or "set encoding" in str(error):
                raise
            raise ValueError(f"{error} {self.doubt}") from None


def read_head(path: Path) -> bytes:
    """The file's first whole lines."""
    with open_bytes(path) as file:
        head: bytes = file.read(HEAD_BYTES)
    if len(head) < HEAD_BYTES or b"\0" in head[:4]:  # the whole file, or wide characters
        return head
    return head[: max(map(head.rfind, b"\n\r")) + 1] or head


def find_encoding(head: bytes) -> str:
    matches = charset_normalizer.from_bytes(head, cp_isolation=_ENCODINGS, threshold=math.inf)
    if not matches:
        raise ValueError(
            "give a CSV, TSV, Parquet, Excel, JSON Lines or ARFF file; if it is text, set encoding"
        )
    return min((match.encoding for match in matches), key=_ENCODINGS.index).replace("_", "-")
