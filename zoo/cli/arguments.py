"""The argparse parser of the verbs that take no Trainer options, and the options that verbs share."""

import argparse
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NoReturn

from zoo.cli import VERBS


class VerbParser(argparse.ArgumentParser):
    """Raises ValueError, which `main` prints as one line."""

    def __init__(self, verb: str, epilog: str | None = None) -> None:
        super().__init__(f"zoo {verb}", description=VERBS[verb], epilog=epilog, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. Usage: {self.format_usage().removeprefix('usage: ')}")

    def parse_with_checkpoint(self, argv: list[str]) -> argparse.Namespace:
        """Also takes a checkpoint: as the first argument, or as `--ckpt_path` like the other verbs."""
        either = self.add_mutually_exclusive_group(required=True)
        either.add_argument("checkpoint", nargs="?", metavar="CKPT", help="Such as runs/version_0/best.ckpt.")
        either.add_argument("--ckpt_path", help="The same as CKPT.")
        options = self.parse_args(argv)
        options.checkpoint = options.checkpoint or options.ckpt_path
        return options

    def add_cross_validation_options(self) -> None:
        self.add_argument("--seeds", type=int, nargs="+", help="One round of folds for each. Default: 0 1 2.")
        self.add_argument("--jobs", type=int, default=1, help="Fits to run at once; -1 for one on each core.")
        self.add_argument(
            "--output", type=_results_path, help="A .md file for the table, or .json for all folds."
        )


def column_names(options: Iterable[str], known: Collection[str]) -> list[str]:
    """Splits each option at its commas, unless it is the name of a known column. Repeated names are dropped."""
    names = (name for each in options for name in ([each] if each in known else each.split(",")))
    return [*dict.fromkeys(names)]


def _results_path(text: str) -> Path:
    if Path(text).suffix not in (".md", ".json") or Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} must name a .md or a .json file")
    return Path(text)
