"""What `zoo compare` and `zoo reproduce` print and save: the count of their fits, and tables of results."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from zoo.cli.terminal import progress_bar
from zoo.output import printable, write_file


@contextmanager
def counting_fits(title: str) -> Iterator[Callable[[int, int], None]]:
    """A function that shows how many fits are done, of how many: as a bar, or in a log as a line each tenth."""
    with progress_bar(disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("fits", total=None)

        def show(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if bar.disable and done and 10 * done // total > 10 * (done - 1) // total:
                print(printable(f"{title}: {done} of {total} fits"), file=sys.stderr)

        yield show


def format_p(p_value: float) -> str:
    return "< 0.0001" if p_value < 1e-4 else f"{p_value:.4f}" if p_value < 0.1 else f"{p_value:.3f}"


def print_table(header: Sequence[str], *rows: Sequence[str]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # a file or a pipe has no edge to wrap at
    table = Table(*map(printable, header), box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(table, "")


def markdown_table(header: Sequence[str], *rows: Sequence[str]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def write_results(path: Path, blocks: Iterable[str], details: object) -> None:
    """The details as JSON if `path` ends in .json, and else the blocks of Markdown."""
    write_file(path, (json.dumps(details, indent=1) if path.suffix == ".json" else "\n".join(blocks)) + "\n")
