"""`zoo validate`"""

from zoo.cli.verbs.test import score


def run(argv: list[str]) -> None:
    score("validate", "val", argv)
