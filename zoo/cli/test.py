"""`zoo test`"""

from zoo.cli.scoring import score


def run(argv: list[str]) -> None:
    score("test", "test", argv)
