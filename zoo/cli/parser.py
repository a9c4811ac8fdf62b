"""Lightning's parser, with presets by name, options for a callback by its name, and one-line errors."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NoReturn

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from zoo.cli import presets
from zoo.cli.wording import reword

_CALLBACK_OPTION = re.compile(r"--[A-Z]\w*\.[\w.]+\+?")
_COLUMN_OPTION = re.compile(r"--data\.(?:init_args\.)?(target|weight|sheet|ignore|categorical|numeric)")
_CALLBACKS = "trainer.callbacks"
_TABLE_SUFFIXES = {".arff", ".csv", ".data", ".gz", ".parquet", ".tsv", ".txt", ".xlsx"}


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ValueError(reword(message, [*self.get_defaults().keys()])) from ex

    def parse_over(self, base: Namespace, argv: Sequence[str]) -> Namespace:
        """Parse a command line whose options, in order, override `base`."""
        argv = [_resolved(each) for each in joined(argv)]
        for option in (each.partition("=")[0] for each in argv):
            if _CALLBACK_OPTION.fullmatch(option) and option not in self._option_string_actions:
                self.add_argument(
                    option, action=_CallbackOption, default=argparse.SUPPRESS, help=argparse.SUPPRESS
                )
        return self.parse_args(argv, base)


class _CallbackOption(argparse.Action):
    """`--Name.option` does to the callbacks of that class what `--trainer.callbacks.option` does to the last."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        name, _, option = str(option_string)[2:].partition(".")
        listed = namespace[_CALLBACKS] or []
        listed = listed if isinstance(listed, list) else [listed]
        names = [each.class_path.rpartition(".")[2] for each in listed]
        if name not in names:
            raise ValueError(
                f"{option_string} names none of the callbacks before it ({', '.join(names) or 'there are none'}). "
                f"Put --config first, or add one with --{_CALLBACKS}+={name}."
            )
        set_on_last = parser._option_string_actions[f"--{_CALLBACKS}"]
        for index in (index for index, each in enumerate(names) if each == name):
            namespace[_CALLBACKS] = [listed[index]]
            try:
                set_on_last(parser, namespace, values, f"--{_CALLBACKS}.{option}")
            except TypeError as error:
                raise TypeError(str(error).replace(_CALLBACKS, name, 1)) from error
            (listed[index],) = namespace[_CALLBACKS]
        namespace[_CALLBACKS] = listed


def joined(argv: Sequence[str]) -> list[str]:
    """The same command line with each option and its value in one word, as `--name=value`."""
    words: list[str] = []
    for word in argv:
        last = words[-1] if words else ""
        takes_value = last.startswith("--") and "=" not in last and last not in ("--help", "--print_config")
        if takes_value and not word.startswith("--"):
            words[-1] += f"={word}"
        else:
            words.append("--config" if word == "-c" else word)
    return words


def _resolved(word: str) -> str:
    option, _, value = word.partition("=")
    if option == "--data" and PurePath(value).suffix in _TABLE_SUFFIXES:
        raise ValueError(f"--data takes a class. For a file, use --data.path {value}.")
    if (match := _COLUMN_OPTION.fullmatch(option)) and value not in ("", "null"):
        # A column's name is text, whatever YAML would make of 007, no or "Price: USD".
        listed = match[1] in ("ignore", "categorical", "numeric") and value[0] + value[-1] == "[]"
        names = [name.strip(" '\"") for name in value[1:-1].split(",") if name] if listed else value
        return f"--data={json.dumps({'init_args': {match[1]: names}}, ensure_ascii=False)}"
    inline = value.startswith("{") or ": " in value or "://" in value
    return f"--config={presets.find(value)}" if option == "--config" and value and not inline else word
