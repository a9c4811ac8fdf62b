"""`zoo configs`"""

from zoo.cli import presets
from zoo.cli.arguments import verb_parser


def run(argv: list[str]) -> None:
    parser = verb_parser("configs")
    parser.add_argument("name", nargs="?", help="the preset to print")
    if name := parser.parse_args(argv).name:
        print(presets.find(name).read_text(encoding="utf-8"), end="")
        return
    width = max(map(len, presets.names()))
    for name in presets.names():
        print(f"{name:<{width}}  {presets.description(name)}")
