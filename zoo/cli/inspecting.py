"""What `show`, `explain` and `export` share."""

import argparse

from zoo.cli.arguments import verb_parser


def checkpoint_parser(verb: str) -> argparse.ArgumentParser:
    """Takes the checkpoint as its first argument, or as `--ckpt_path` like the other verbs."""
    parser = verb_parser(verb)
    either = parser.add_mutually_exclusive_group(required=True)
    either.add_argument("checkpoint", nargs="?", metavar="CKPT", help="Such as runs/version_0/best.ckpt.")
    either.add_argument("--ckpt_path", help="The same as CKPT.")
    return parser


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    options = parser.parse_args(argv)
    options.checkpoint = options.checkpoint or options.ckpt_path
    return options
