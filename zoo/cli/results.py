"""What `compare` and `reproduce` share: their common options, progress, and printing and saving tables."""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from zoo.output import whole_file

if TYPE_CHECKING:
    from zoo.evaluation.report import TextTable


def add_protocol_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, nargs="+", help="One round of folds for each. Default: 0 1 2.")
    parser.add_argument("--jobs", type=int, default=1, help="Fits to run at once; -1 for one on each core.")
    parser.add_argument(
        "--output", type=_report_path, help="A .md file for the table, or .json for all folds."
    )


@contextmanager
def progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """A function that shows how many fits are done, of how many: as a bar, or in a log as a line each tenth."""
    console = Console(stderr=True, markup=False)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), Progress.get_default_columns()[-1])
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("fits", total=None)

        def show(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if not console.is_terminal and done and 10 * done // total > 10 * (done - 1) // total:
                console.print(f"{title}: {done} of {total} fits")

        yield show


def print_tables(tables: Sequence["TextTable"], caption: str) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # a file or a pipe has no edge to wrap at
    for header, rows in tables:
        table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for column in table.columns:
            column.overflow = "fold"
        for row in rows:
            table.add_row(*row)
        console.print(table)
        console.line()
    console.print(caption)


def save(path: Path, markdown: str, details: Any) -> None:
    with whole_file(path) as partial:
        text = json.dumps(details, indent=1) + "\n" if path.suffix == ".json" else markdown
        partial.write_text(text, encoding="utf-8")


def _report_path(text: str) -> Path:
    if Path(text).suffix not in (".md", ".json") or Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} must name a .md or a .json file")
    return Path(text)
