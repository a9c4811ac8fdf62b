"""Every supported format, opened as column names and a stream of Arrow chunks."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from .cells import to_arrow
from .delimited import CHUNK_CELLS, DelimitedFile, find_encoding, open_bytes, read_head, text_table
from .header import HEAD_ROWS, find_header
from .limits import MAX_COLUMNS, check_limit
from .names import quote
from .tables import column_names


@dataclass(frozen=True)
class FileOptions:
    """How a file is written, where that cannot be told from the file. See ``TableDataModule``."""

    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    header: bool | None = None
    sheet: str | None = None
    day_first: bool | None = None

    def __post_init__(self) -> None:
        if self.separator in ("\\t", "tab"):  # a real tab is hard to type in a shell
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and len(self.separator) != 1:
            raise ValueError(f"separator must be one character or 'tab', not {self.separator!r}.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}.")


@dataclass
class Opened:
    """``typed`` formats tell numbers from text themselves; the others give every cell as text."""

    label: str
    names: list[str]
    chunks: Iterable[pa.Table]
    typed: bool = True
    has_header: bool = True
    separator: str | None = None
    notes: list[str] = field(default_factory=list)


def open_table(source: Any, expected: Collection[str], options: FileOptions) -> Opened:
    """Opens a path or a frame. Names that are ``expected`` help to find the header."""
    if not isinstance(source, str | Path):
        return _open_frame(source)
    path = Path(source).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {str(path)!r}.")
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    with _reading(path):
        if not path.stat().st_size:
            raise ValueError("it is empty")
        if path.suffix.lower() in (".parquet", ".pq"):
            opened = _open_parquet(path)
        elif path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
            opened = _open_sheet(path, expected, options)
        elif ".arff" in suffixes:
            opened = _open_arff(path, options)
        else:
            opened = _open_delimited(path, expected, options)
        check_limit(len(opened.names), MAX_COLUMNS, "columns", "select fewer")
    opened.chunks = _guarded(path, opened.chunks)
    return opened


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns what the libraries raise into one line that names the file."""
    try:
        yield
    except UnicodeError:
        raise ValueError(
            f"Cannot read {path.name}: set encoding to the one it is in, such as cp1252."
        ) from None
    except (ValueError, OSError, LookupError, csv.Error, pa.ArrowException) as error:
        raise ValueError(f"Cannot read {path.name}: {' '.join(str(error).split()).rstrip('.')}.") from None


def _guarded(path: Path, chunks: Iterable[pa.Table]) -> Iterator[pa.Table]:
    with _reading(path):
        yield from chunks


def _open_frame(frame: Any) -> Opened:
    names = column_names(frame)
    table = pa.table([to_arrow(frame.iloc[:, at]) for at in range(len(names))], names)
    step = max(1, CHUNK_CELLS // max(1, len(names)))
    return Opened("The frame", names, (table.slice(start, step) for start in range(0, len(table), step)))


def _open_parquet(path: Path) -> Opened:
    import pyarrow.parquet

    # Without these options a whole row group is held at once, however large.
    file = pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16)
    names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
    batches = file.iter_batches(max(1, CHUNK_CELLS // max(1, len(names))), columns=names, use_threads=False)
    return Opened(path.name, [name.strip() for name in names], (pa.table(batch) for batch in batches))


def _open_delimited(path: Path, expected: Collection[str], options: FileOptions) -> Opened:
    file = DelimitedFile(path, expected, options.separator, options.encoding, options.header)
    notes = (
        []
        if file.encoding == "utf-8"
        else [f"{path.name} was read as {file.encoding}; set encoding if its text looks wrong."]
    )
    return Opened(
        path.name, file.header.names, file.chunks(), False, file.header.present, file.separator, notes
    )


def _open_sheet(path: Path, expected: Collection[str], options: FileOptions) -> Opened:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            titles = book.sheet_names
            if options.sheet not in (None, *titles):
                raise ValueError(f"it has no sheet {options.sheet!r}, only {quote(titles)}")
            sheets = {
                title: book.get_sheet_by_name(title, load_merged_cells=False)
                for title in ([options.sheet] if options.sheet else titles)
            }
    except CalamineError as error:
        raise ValueError(error) from None
    heads = {title: _as_text(sheet.to_python(nrows=HEAD_ROWS)) for title, sheet in sheets.items()}
    # A cover sheet may come first, so prefer one that has the expected names, then any with cells.
    title = max(
        heads, key=lambda title: (any(set(expected) & set(row) for row in heads[title]), bool(heads[title]))
    )
    rows = _as_text(sheets[title].to_python())
    header = find_header(rows[:HEAD_ROWS], expected, options.header)
    notes = [f"The sheet {title!r} was read, of {quote(titles)}."] if len(sheets) > 1 else []
    table = text_table(rows[header.start :], header.names)
    return Opened(path.name, header.names, [table], False, header.present, notes=notes)


def _as_text(rows: list[list[Any]]) -> list[list[str]]:
    """A sheet stores 7 as 7.0."""
    return [
        [str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in row]
        for row in rows
    ]


def _open_arff(path: Path, options: FileOptions) -> Opened:
    import arff

    encoding = options.encoding or find_encoding(read_head(path))
    with io.TextIOWrapper(open_bytes(path), encoding) as file:
        text = file.read().removeprefix("\ufeff")
    # The library has no date type; as text, dates are recognised later.
    text = re.sub(r"""(?im)^(@attribute\s+('.*?'|".*?"|\S+)\s+)date\b.*$""", r"\1string", text)
    try:
        content = arff.loads(text)
    except arff.ArffException as error:
        raise ValueError(error) from None
    names = [name for name, _ in content["attributes"]]
    columns = [pa.array([row[at] for row in content["data"]]) for at in range(len(names))]
    for at, (_, kind) in enumerate(content["attributes"]):
        if isinstance(kind, list):
            columns[at] = columns[at].cast(pa.string()).dictionary_encode()
    return Opened(path.name, names, [pa.table(columns, names)])
