"""CSV and its relatives, as chunks of text cells."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, dropwhile, islice, takewhile
from pathlib import Path
from typing import Any

import clevercsv
import numpy as np
import pyarrow as pa
import pyarrow.csv
from clevercsv.consistency import ConsistencyDetector
from clevercsv.dialect import SimpleDialect

from ...names import check_width, fold
from ...report import DataReport
from ..cells import matching
from ..header import HEAD_ROWS, Row, find_header, lacks_last_cells, numeric_columns, usual_width
from ..opened import CHUNK_CELLS, FileOptions, Opened
from .archives import HEAD_BYTES, find_encoding, open_bytes, read_head, text_lines

# A tie goes to the first, since the later ones also occur inside cells.
_SEPARATORS = ("\t", ";", "|", ",", " ")
_NOT_A_ROW = re.compile(r"(?i)\s*(#.*|```\w*|\x1a|\(\d+ rows.*\)|(source|note)s?:.*|\"?sep=.\"?)?\s*")
_SNIFFED_CHARACTERS = 1 << 13  # CleverCSV is slow, so it sees only the start


def open_delimited(path: Path, expected: Collection[str], options: FileOptions, report: DataReport) -> Opened:
    file = _TextFile(path, expected, options, report)
    opened = Opened(
        path.name,
        file.names,
        file.chunks,
        hand_made=True,
        has_header=file.has_header,
        separator=file.separator,
        blank_tail=file.blank_tail,
    )
    if file.encoding != "utf-8" and not options.encoding:
        opened.doubt = f"{path.name} was read as {file.encoding}; set encoding if its text looks wrong."
        report.notes.append(opened.doubt)
    return opened


class _ShortRow(Exception):
    """Arrow has met a row that it can only refuse or skip."""


def _find_dialect(lines: list[str], expected: Collection[str], separator: str | None) -> SimpleDialect:
    """The separator and the escape character.

    Candidates are ranked by how many expected names they show, then by whether they give several columns without
    splitting at spaces, then by whether their quotes are well formed, and last by CleverCSV's consistency score.
    """
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0]):
        separator = separator or declared[1]
    lines = [line for line in lines if not _NOT_A_ROW.fullmatch(line)] or lines
    widest = max(map(lines[0].count, _SEPARATORS[:-1])) or lines[0].count(" ")
    check_width(widest + 1)
    lines = lines[: max(3, _SNIFFED_CHARACTERS * len(lines) // sum(map(len, lines)))]
    text, wanted = "".join(lines).replace("\0", ""), set(map(fold, expected))
    marks = [separator] if separator else [each for each in _SEPARATORS if each in text or each == "\t"]
    escapes = ["", "\\"] if '\\"' in text else [""]
    dialects = [SimpleDialect(mark, '"', escape) for mark in marks for escape in escapes]
    try:
        scores = ConsistencyDetector(skip=False).compute_consistency_scores(text, dialects)
    except clevercsv.Error as error:
        raise csv.Error(*error.args) from None

    def rank(dialect: SimpleDialect) -> tuple[int, bool, bool, float]:
        rows = list(_split(lines, dialect))
        width = usual_width(rows)
        # R leaves the first name out, but one name over rows of two cells is a single column.
        headers = [row for row in rows if len(row) == width or (len(row) > 1 and abs(len(row) - width) == 1)]
        names = max((len(wanted & set(map(fold, row))) for row in headers), default=0)
        has_columns = width > 1 and dialect.delimiter != " "
        return names, has_columns, _quotes_fit(lines, dialect), scores[dialect].Q or 0

    return max(dialects, key=rank)


def _quotes_fit(lines: list[str], dialect: SimpleDialect) -> bool:
    reader = _split([*lines, "\n"], dialect, strict=True)
    with suppress(csv.Error):
        list(reader)
    return bool(reader.line_num > len(lines))  # the sample may end inside a cell


def _with_last_cells(rows: list[Row], later: Iterable[Row], expected: Collection[str]) -> list[Row]:
    """Where most rows lack their empty last cells, fills them up to the width that the header and some rows have."""
    usual = usual_width(rows)
    start = next((at for at, row in enumerate(rows) if len(row) >= usual and any(row)), 0)
    if not usual or (width := len(rows[start])) <= usual:
        return rows
    # Titles may be wide too, but none stands among the rows.
    is_header = not set(map(fold, expected)).isdisjoint(map(fold, rows[start]))
    others = dropwhile(lambda row: not is_header and len(row) != usual, chain(rows[start + 1 :], later))
    if not any(len(row) == width and row[-1] for row in others):
        return rows
    return [[*row, *[""] * (width - len(row))] if at > start and row else row for at, row in enumerate(rows)]


def _split(
    lines: Iterable[str], dialect: SimpleDialect, *, strict: bool = False, skip_spaces: bool = True
) -> Any:
    """A ``csv.reader`` of the lines. A space as the separator stands for any run of spaces and tabs."""
    if dialect.delimiter == " ":
        lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
    escape = dialect.escapechar or None
    return csv.reader(
        lines,
        delimiter=dialect.delimiter or "",
        escapechar=escape,
        skipinitialspace=skip_spaces,
        strict=strict,
    )


class _TextFile:
    """The layout of a text file, found from its first lines where not given."""

    def __init__(
        self, path: Path, expected: Collection[str], options: FileOptions, report: DataReport
    ) -> None:
        head = read_head(path)
        self.path, self.report, self.encoding = path, report, options.encoding or find_encoding(head)
        text = head.decode(self.encoding).removeprefix("\ufeff")
        lines = list(islice(later := io.StringIO(text, newline=""), HEAD_ROWS)) or ["\n"]
        self.dialect = _find_dialect(lines, expected, options.separator)
        self.separator = self.dialect.delimiter or ""
        reader = _split(lines, self.dialect)
        rows, ends = [], [0]
        for row in reader:
            remark = len(row) == 1 or self.separator == " " or "".join(row).startswith("sep=")
            rows.append([] if remark and _NOT_A_ROW.fullmatch(self.separator.join(row)) else row)
            ends.append(reader.line_num)
        if options.rules.reads_layouts:
            rows = _with_last_cells(rows, _split(later, self.dialect), expected)
        self.names, start, self.has_header, passed_over = find_header(rows, expected, options)
        width = len(self.names)
        self._first_rows = [row for row in rows[start:] if len(row) == width]
        self.blank_tail = self._count_blank_tail(rows[start:]) if options.rules.reads_layouts else 0
        report.dropped["of titles or units"] += passed_over
        self._skipped_lines = ends[start]
        self._has_rows = len(head) > HEAD_BYTES / 2 or len(lines) == HEAD_ROWS or any(rows[start:])
        self._padded = self.separator == " " or f'{self.separator} "' in text
        self._quotes_checked = False
        self._line_ended = False  # the latest line has its line break, so the file was not cut short there

    def chunks(self) -> Iterator[pa.Table]:
        if not self._has_rows:
            return
        try:
            for chunk in self._python_chunks() if self._padded else self._chunks():
                self._check_line_breaks(chunk)
                yield chunk
        except (pa.ArrowInvalid, csv.Error) as error:
            if "UTF8" in str(error):
                raise UnicodeError(str(error)) from None
            self._check_quotes()
            raise

    def _count_blank_tail(self, rows: list[Row]) -> int:
        def is_blank(at: int) -> bool:
            named = self.has_header and not self.names[at].startswith("Unnamed: ")
            return not named and not any("".join(row[at:]).strip() for row in rows)

        return len([*takewhile(is_blank, range(len(self.names) - 1, 0, -1))])

    def _chunks(self) -> Iterator[pa.Table]:
        """Reads with Arrow, which is fast, and switches to the csv module at the first row with too few cells."""
        done, comments = 0, self.report.dropped["of comments"]
        try:
            for chunk in self._arrow_chunks():
                done += len(chunk)
                yield chunk
        except _ShortRow:
            self.report.dropped["of comments"] = comments
            yield from self._python_chunks(skip=done)

    def _arrow_chunks(self) -> Iterator[pa.Table]:
        names, uneven = self.names, []

        def on_uneven_row(row: Any) -> str:
            if self._is_remark(row.text):
                return "skip"
            uneven.append((row.number, row.actual_columns, row.text))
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
                escape_char=self.dialect.escapechar or False,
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
                        yield pa.Table.from_batches(batches).combine_chunks()
                        batches = []
                yield pa.Table.from_batches(batches, reader.schema).combine_chunks()
        except pa.ArrowInvalid:
            if uneven and uneven[0][1] < len(names):
                raise _ShortRow from None
            if uneven:
                self._refuse_uneven(*uneven[0])
            raise

    def _python_chunks(self, skip: int = 0) -> Iterator[pa.Table]:
        """For what Arrow cannot do: split at runs of spaces, see a quote after a space, or fill up a short row."""
        rows, size = islice(self._rows(), skip, None), max(1, CHUNK_CELLS // 4 // len(self.names))
        while chunk := [*islice(rows, size)]:
            columns = ([cell or None for cell in cells] for cells in zip(*chunk, strict=True))
            yield pa.table([pa.array(cells, pa.string()) for cells in columns], self.names)

    def _rows(self) -> Iterator[Row]:
        width, n_short = len(self.names), 0
        numeric = numeric_columns(self._first_rows, width)
        reader = _split(self._lines(), self.dialect, skip_spaces=self._padded)
        for row in reader:
            if len(row) == width:
                yield row
            elif not self._is_remark(text := self.separator.join(row)):
                cut_short = not (self._line_ended or n_short) or "\n" in row[-1]
                # Between runs of spaces, any cell may be the one that is missing.
                if cut_short or self.separator == " " or not lacks_last_cells(row, width, numeric):
                    self._refuse_uneven(self._skipped_lines + reader.line_num, len(row), text)
                n_short += 1
                yield [*row, *[""] * (width - len(row))]
        note = (
            f"{n_short:,} row(s) of {self.path.name} have too few cells; their last ones are taken as empty."
        )
        if n_short and note not in self.report.notes:
            self.report.notes.append(note)

    def _lines(self) -> Iterator[str]:
        """The lines below the header."""
        for line in islice(text_lines(self.path, self.encoding), self._skipped_lines, None):
            self._line_ended = line.endswith(("\n", "\r"))
            yield line

    def _is_remark(self, text: str) -> bool:
        remark = bool(_NOT_A_ROW.fullmatch(text))
        self.report.dropped["of comments"] += remark and bool(text.strip())
        return remark

    def _check_line_breaks(self, chunk: pa.Table) -> None:
        """Raises ValueError if a stray quote has made one cell of all the rows up to the next quote."""
        separators = len(self.names) - 1
        for piece in (piece for column in chunk.columns for piece in column.chunks):
            if np.frombuffer(piece.buffers()[2] or b"", np.uint8).min(initial=255) > ord("\r"):
                continue  # its bytes hold no line break
            for cell in matching(piece, "[\r\n]").to_pylist():
                if cell.count(self.separator) >= separators:
                    self._check_quotes()
                    inner = [line.count(self.separator) for line in cell.splitlines()[1:-1]]
                    if separators and separators * len(inner) >= 4 and set(inner) == {separators}:
                        raise ValueError(
                            f"a quote before {cell[:30]!r} takes {len(inner)} rows into one cell"
                        )

    def _check_quotes(self) -> None:
        """Raises ValueError at a quote that is never closed. This takes a pass over the file, so it is done once."""
        if self._quotes_checked:
            return
        self._quotes_checked = True
        reader, start = _split(self._lines(), self.dialect, strict=True), 0
        while True:
            try:
                next(reader)
            except StopIteration:
                return
            except csv.Error:
                if reader.line_num > start + 1:
                    raise ValueError(
                        f"a quote on line {self._skipped_lines + start + 1} is never closed; "
                        'remove it, or write it twice inside a quoted cell, as in """call"'
                    ) from None
            start = reader.line_num

    def _refuse_uneven(self, line: int, cells: int, text: str) -> None:
        if "\n" in text:
            self._check_quotes()
        raise ValueError(
            f"row {line} has {cells} cells where the others have {len(self.names)}: {text[:60]!r}. The file may be "
            f"cut short, or lack quotes round a cell, or have another separator than {self.separator!r}"
        )
