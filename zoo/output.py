"""Writing a file whole or not at all."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex


@contextmanager
def whole_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary path, with the same suffix, that replaces `path` if the block ends well."""
    given = Path(path).expanduser()
    if given.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Is a folder; name a file", str(given))
    if given.exists() and not given.is_file():
        yield given  # a pipe or a device, such as /dev/stdout, must stay what it is
        return
    final = given.resolve()
    final.parent.mkdir(parents=True, exist_ok=True)
    # In the same folder, since a move between file systems is a copy that a kill can cut short.
    partial = final.with_name(f".partial-{token_hex(4)}{final.suffix}")
    try:
        partial.touch(final.stat().st_mode if final.exists() else 0o666, exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(given)) from None
    try:
        yield partial
        partial.replace(final)
    finally:
        partial.unlink(missing_ok=True)


def spare_inputs(output: str | os.PathLike[str] | None, inputs: Iterable[object]) -> None:
    """Refuses an output that is one of the inputs, under any name. Inputs that are no paths are passed over."""
    if output is None or not (target := Path(output).expanduser()).is_file():
        return
    for each in inputs:
        path = Path(each).expanduser() if isinstance(each, str | os.PathLike) else None
        if path and path.is_file() and target.samefile(path):
            raise ValueError(f"Writing {output} would replace the input {each}. Choose another name.")
