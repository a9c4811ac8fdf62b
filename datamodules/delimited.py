"""CSV and its relatives, as chunks of text cells."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import pyarrow as pa
import pyarrow.csv

from .header import HEAD_ROWS, Header, find_header, usual_width

HEAD_BYTES = 1 << 20
CHUNK_CELLS = 1 << 20
SEPARATORS = (
    "\t",
    ";",
    "|",
    ",",
    " ",
)  # a tie goes to the first, since the later ones also occur inside cells
# In order of preference: the library's own ranking often takes valid UTF-8 for something else.
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_NOT_A_ROW = re.compile(r"(?i)\s*(#.*|```|\x1a|\(\d+ rows.*\)|(source|note)s?:.*)?\s*")


def open_bytes(path: Path) -> Any:
    return pa.input_stream(path, compression={".gz": "gzip", ".bz2": "bz2"}.get(path.suffix.lower()))


def read_head(path: Path) -> bytes:
    """The file's first whole lines."""
    with open_bytes(path) as file:
        head: bytes = file.read(HEAD_BYTES)
    wide_characters = b"\0" in head[:4]
    return (
        head
        if len(head) < HEAD_BYTES or wide_characters
        else head[: max(map(head.rfind, b"\n\r")) + 1] or head
    )


def find_encoding(head: bytes) -> str:
    matches = charset_normalizer.from_bytes(head, cp_isolation=ENCODINGS, threshold=math.inf)
    if not matches:
        raise ValueError("give a CSV, TSV, Parquet, Excel or ARFF file; if it is text, set encoding")
    return min((match.encoding for match in matches), key=ENCODINGS.index).replace("_", "-")


class DelimitedFile:
    """The layout of a text file, found from its first lines where not given."""

    header: Header

    def __init__(
        self,
        path: Path,
        expected: Collection[str],
        separator: str | None,
        encoding: str | None,
        header: bool | None,
    ) -> None:
        head = read_head(path)
        self.path, self.encoding = path, encoding or find_encoding(head)
        text = head.decode(self.encoding).removeprefix("\ufeff")
        lines = list(islice(io.StringIO(text, newline=""), HEAD_ROWS))
        self.separator = separator or _find_separator(lines, expected)
        reader = self._rows(lines)
        rows, ends = [], [0]
        for row in reader:
            rows.append([] if self._skips(row) or "".join(row).startswith("sep=") else row)
            ends.append(reader.line_num)
        self.header = find_header(rows, expected, header)
        self._skipped_lines = ends[self.header.start]
        self._has_rows = (
            len(head) > HEAD_BYTES / 2 or len(lines) == HEAD_ROWS or any(rows[self.header.start :])
        )
        self._padded = self.separator == " " or f'{self.separator} "' in text

    def chunks(self) -> Iterator[pa.Table]:
        if not self._has_rows:
            return
        width, last = len(self.header.names), ""
        for chunk in self._padded_chunks() if self._padded else self._chunks():
            last = (chunk[-1][-1].as_py() if len(chunk) else last) or ""
            yield chunk
        if last.endswith(("\n", "\r")) and last.count(self.separator) >= width - 1:
            raise ValueError(f"a quote before {last[:30]!r} is never closed")

    def _chunks(self) -> Iterator[pa.Table]:
        names, refused = self.header.names, []

        def on_uneven_row(row: Any) -> str:
            if _NOT_A_ROW.fullmatch(row.text):
                return "skip"
            refused.append(self._uneven(row.number, row.actual_columns, row.text))
            return "error"

        options = (
            pa.csv.ReadOptions(
                use_threads=False,
                block_size=max(HEAD_BYTES, 1024 * len(names)),
                skip_rows=self._skipped_lines,
                column_names=names,
                encoding=self.encoding,
            ),
            pa.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=True,
                ignore_empty_lines=len(names) > 1,  # in a single column, an empty line is a missing cell
                invalid_row_handler=on_uneven_row,
            ),
            pa.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
        try:
            with open_bytes(self.path) as file, pa.csv.open_csv(file, *options) as reader:
                batches = []
                for batch in reader:
                    batches.append(batch)
                    if sum(map(len, batches)) * len(names) >= CHUNK_CELLS:
                        yield pa.Table.from_batches(batches)
                        batches = []
                yield pa.Table.from_batches(batches, reader.schema)
        except pa.ArrowInvalid as error:
            if refused:
                raise refused[0] from None
            raise UnicodeError(str(error)) if "UTF8" in str(error) else error from None

    def _padded_chunks(self) -> Iterator[pa.Table]:
        """Arrow cannot split at runs of spaces, nor see a quote that follows a space."""
        with io.TextIOWrapper(
            open_bytes(self.path), self.encoding.replace("utf-8", "utf-8-sig"), newline=""
        ) as file:
            names, reader = self.header.names, self._rows(islice(file, self._skipped_lines, None))
            rows = []
            for row in reader:
                if len(row) == len(names):
                    rows.append(row)
                elif not _NOT_A_ROW.fullmatch(text := self.separator.join(row)):
                    raise self._uneven(self._skipped_lines + reader.line_num, len(row), text)
                if len(rows) * len(names) >= CHUNK_CELLS / 4:
                    yield text_table(rows, names)
                    rows = []
            yield text_table(rows, names)

    def _rows(self, lines: Any) -> Any:
        return _split(lines, self.separator)

    def _skips(self, row: list[str]) -> bool:
        return (len(row) == 1 or self.separator == " ") and bool(_NOT_A_ROW.fullmatch(" ".join(row)))

    def _uneven(self, line: int, cells: int, text: str) -> ValueError:
        return ValueError(
            f"row {line} has {cells} cells where the others have {len(self.header.names)}: {text[:60]!r}. "
            f"The file may be cut short, or lack quotes round a cell, or have another separator than {self.separator!r}"
        )


def text_table(rows: list[list[str]], names: list[str]) -> pa.Table:
    return pa.table(
        [pa.array([row[at] or None for row in rows], pa.string()) for at in range(len(names))], names
    )


def _split(lines: Any, separator: str) -> Any:
    if separator == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _find_separator(lines: list[str], expected: Collection[str]) -> str:
    """The one that splits the most lines alike."""
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):
        return declared[1]
    top = "".join(lines[:1]).strip().strip('"')
    if list(expected) == [top] and not any(top in line for line in lines[1:10]):
        return SEPARATORS[0]  # a single column

    def lines_alike(separator: str) -> float:
        width, rows = usual_width(list(_split(lines, separator)))
        return 0 if width < 2 else rows / 2 if separator == " " else rows

    return max(SEPARATORS, key=lines_alike)
