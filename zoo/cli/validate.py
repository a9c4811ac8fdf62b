"""`zoo validate`"""

from zoo.cli.scoring import score


def run(argv: list[str]) -> None:
    score("validate", "val", argv)
