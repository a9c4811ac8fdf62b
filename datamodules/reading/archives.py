"""The bytes of a file that may be compressed, be the only one in a zip archive, or be a folder of parts."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from pathlib import Path, PurePath
from typing import Any

import pyarrow as pa

#: What the libraries raise on a damaged archive, besides OSError.
ARCHIVE_ERRORS = (EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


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


def parts_of(folder: Path) -> list[Path]:
    """The Parquet files in a folder and below it, in a fixed order. Hidden ones and _temporary are passed over."""

    def is_part(path: Path) -> bool:
        if not path.is_file() or any(
            each[0] in "._" and "=" not in each for each in path.relative_to(folder).parts
        ):
            return False
        return path.suffix.lower() in (".parquet", ".pq", ".parq", "")

    return sorted(filter(is_part, folder.rglob("*")))


def _only_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    # macOS adds hidden files of its own.
    members = [
        each for each in archive.infolist() if not each.is_dir() and PurePath(each.filename).name[0] != "."
    ]
    if len(members) != 1:
        raise ValueError(f"it holds {len(members)} files; unpack it, and give the one with the table")
    return members[0]
