"""Printing for the command. Control characters in a user's text are escaped, so that a terminal cannot act on them."""

import io
import logging
import shutil
import sys
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from zoo.output import printable

if TYPE_CHECKING:  # rich is imported where it is used, to keep `zoo --help` instant
    from rich.progress import Progress

# Advice about DataLoaders, loggers and devices that the command has already settled.
_NOT_FOR_USERS = (
    r".*smaller than the logging interval",
    r"Be aware that when using `ckpt_path`",
    r"\s*Dump of a value that does not round-trip: a \w*Path",
    r"GPU available but not used",
    r"No (positive|negative) samples in targets",
    r"Total length of .* across ranks is zero",
    r"Using `DistributedSampler` with the dataloaders",
)


def set_output_encoding() -> None:
    """Redirected output is UTF-8, like every file that we write. A terminal gets escapes for what it lacks."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide tips, banners and deprecations, and show any other warning as one line."""
    earlier = logging.root.manager.disable
    # Not a logger's level, which Lightning resets when it is imported.
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings():
            for category in (DeprecationWarning, FutureWarning):
                warnings.simplefilter("ignore", category)
            for message in _NOT_FOR_USERS:
                warnings.filterwarnings("ignore", message)
            # The verbs print the record of what was amiss in the data themselves.
            warnings.filterwarnings("ignore", module=r"zoo\.datamodules\.report")
            warnings.showwarning = lambda message, *_, **__: complain("warning", message)
            yield
    finally:
        logging.disable(earlier)


def say(*lines: str) -> None:
    """Print each line. A terminal gets long ones broken between words."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    for line in map(printable, lines):
        print(textwrap.fill(line, width, subsequent_indent="  ", break_on_hyphens=False), flush=True)


def complain(kind: str, *problems: object) -> None:
    """One line on standard error for each problem."""
    for problem in problems:
        if isinstance(problem, OSError) and problem.filename:
            problem = f"{problem.filename}: {problem.strerror}."
        print(f"zoo: {kind}: {printable(' '.join(str(problem).split()))}", file=sys.stderr)


def progress_bar(*, disable: bool) -> "Progress":
    """A bar on standard error that leaves no trace. Lines printed to the same terminal go above it."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    return Progress(
        *("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=disable,
    )
