"""What reaches standard error: one line for each thing that the user can act on."""

import logging
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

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
            warnings.showwarning = lambda message, *_, **__: complain("warning", message)
            yield
    finally:
        logging.disable(earlier)


def complain(kind: str, problem: object) -> None:
    if isinstance(problem, OSError) and problem.filename:
        problem = f"{problem.filename}: {problem.strerror}."
    print(f"zoo: {kind}: {printable(str(problem))}", file=sys.stderr)


def printable(text: str) -> str:
    """One line, without the control characters with which a file's text could drive the terminal."""
    return "".join(each if each.isprintable() else "?" for each in " ".join(text.split()))


def choices(wrong: str, known: Iterable[str], most: int = 30) -> str:
    """A sentence that names the likely spelling of `wrong`, or else what there is to choose from."""
    known = list(known)
    if close := get_close_matches(wrong, known, n=1, cutoff=0.75):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(known[:most])}{', ...' if len(known) > most else '.'}"
