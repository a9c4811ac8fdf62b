"""`zoo configs`"""

from zoo.cli import presets
from zoo.cli.arguments import VerbParser


def run(argv: list[str]) -> None:
    parser = VerbParser("configs")
    parser.add_argument("name", nargs="?", help="the preset to print")
    if name := parser.parse_args(argv).name:
        print(presets.read(presets.find(name)), end="")
    else:
        print(presets.listing())
