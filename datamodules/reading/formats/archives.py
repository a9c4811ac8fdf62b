"""The bytes or the text of a file that may be compressed, be alone in a zip archive, or be a folder of parts."""

import bz2
import gzip
import io
import lzma
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import charset_normalizer
import pyarrow as pa

HEAD_BYTES = 1 << 20
PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
#: What the libraries raise on a damaged archive, besides OSError.
ARCHIVE_ERRORS = (EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# In order of preference: the library's own ranking often takes valid UTF-8 for something else.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def is_packed(path: Path) -> bool:
    return path.suffix.lower() in (*_OPENERS, ".zip")


def format_suffix(path: Path) -> str:
    """The suffix of the file, or of the one that is packed in it."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            return PurePath(_only_member(archive).filename).suffix.lower()
    return (PurePath(path.stem) if is_packed(path) else path).suffix.lower()


def open_bytes(path: Path) -> Any:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:  # the member keeps the file open
            try:
                return archive.open(_only_member(archive).filename)
            except RuntimeError as error:  # a password, or a method such as Deflate64
                raise ValueError(f"{error}; unpack it first") from None
    return _OPENERS[path.suffix.lower()](path) if is_packed(path) else pa.OSFile(str(path))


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


def text_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """The file's lines, each with its line break as written. A byte order mark is dropped."""
    with io.TextIOWrapper(open_bytes(path), encoding or find_encoding(read_head(path)), newline="") as file:
        yield file.readline().removeprefix("\ufeff")
        yield from file


def parts_of(folder: Path) -> list[Path]:
    """The Parquet files in a folder and below it, in a fixed order. Hidden ones and _temporary are passed over."""

    def is_part(path: Path) -> bool:
        hidden = any(each[0] in "._" and "=" not in each for each in path.relative_to(folder).parts)
        return path.is_file() and not hidden and path.suffix.lower() in (*PARQUET_SUFFIXES, "")

    return sorted(filter(is_part, folder.rglob("*")))


def _only_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    # macOS adds hidden files of its own.
    members = [
        each for each in archive.infolist() if not each.is_dir() and PurePath(each.filename).name[0] != "."
    ]
    if len(members) != 1:
        raise ValueError(f"it holds {len(members)} files; unpack it, and give the one with the table")
    return members[0]
