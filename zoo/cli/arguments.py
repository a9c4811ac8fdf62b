"""The parser of the verbs that need no Trainer options."""

import argparse
from typing import NoReturn

from zoo.cli import VERBS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. Usage: {self.format_usage().removeprefix('usage: ')}")


def verb_parser(verb: str) -> argparse.ArgumentParser:
    """An argparse parser that raises ValueError, which `main` prints as one line."""
    return _Parser(prog=f"zoo {verb}", description=VERBS[verb], allow_abbrev=False)
