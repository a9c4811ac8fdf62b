"""Writing a file whole or not at all, and never over an input."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO


@contextmanager
def whole_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """An atomic write: a temporary file, open for bytes, that replaces `path` unless the block raises an error."""
    given = Path(path).expanduser()
    if given.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Is a folder; name a file", str(given))
    if given.exists() and not given.is_file():
        with given.open("wb") as file:  # a pipe or a device, such as /dev/stdout, must stay what it is
            yield file
        return
    final = given.resolve()
    final.parent.mkdir(parents=True, exist_ok=True)
    # In the same folder, since a move between file systems is a copy that a kill can cut short.
    partial = final.with_name(f".partial-{token_hex(4)}{final.suffix}")
    try:
        partial.touch(final.stat().st_mode if final.exists() else 0o666, exist_ok=False)
        with partial.open("wb") as file:
            yield file
        partial.replace(final)
    except OSError as error:
        # Name the user's file, and not the temporary one. A failed write names none.
        if error.errno and error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, str(given)) from error
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def write_file(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Writes it whole or not at all, and text as UTF-8."""
    with whole_file(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def spare_inputs(output: str | os.PathLike[str] | None, inputs: Iterable[object]) -> None:
    """Refuses an output that is one of the inputs, under any name. Inputs that are no paths are passed over."""
    if output is None or not (target := Path(output).expanduser().resolve()).is_file():
        return
    for each in inputs:
        try:
            same = isinstance(each, str | os.PathLike) and target.samefile(Path(each).expanduser())
        except (OSError, RuntimeError, ValueError):  # it names no file
            continue
        if same:
            raise ValueError(f"Writing {output} would replace the input {each}. Choose another name.")
