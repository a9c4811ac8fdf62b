"""Lightning's parser, with presets by name, options for a callback by its name, and one-line errors."""

import argparse
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import chdir
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

from jsonargparse import ActionConfigFile  # type: ignore[attr-defined]
from lightning.pytorch import callbacks as lightning_callbacks
from lightning.pytorch import loggers
from lightning.pytorch.cli import LightningArgumentParser
from torch import optim

import zoo
from zoo import callbacks
from zoo.checkpoints.reading import DATAMODULES, class_name, configured_callbacks
from zoo.cli import presets
from zoo.cli.text_options import MANY_NAMES, ONE_NAME, keeping_text

_CALLBACKS = "trainer.callbacks"
_CLASS_NAMES: dict[str, Iterable[str]] = {
    "model": zoo.__all__,
    "data": DATAMODULES,
    _CALLBACKS: [each.__name__ for each in vars(callbacks).values() if hasattr(each, "on_fit_start")]
    + lightning_callbacks.__all__,
    "trainer.logger": loggers.__all__,
    "optimizer": optim.__all__,
    "lr_scheduler": optim.lr_scheduler.__all__,
}
_LONGEST_MESSAGE = 400


class Parser(LightningArgumentParser):
    def add_typed_options(self, argv: Sequence[str]) -> dict[str, str]:
        """Makes the parser ready for the callbacks and columns that `argv` names. Returns its options by name."""
        plain = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for option in dict.fromkeys(word.partition("=")[0] for word in argv if word[:2] == "--" != word):
            name = option[2:].replace(".init_args.", ".").rstrip("+")
            plain.add_argument(option, dest=name, nargs="?", const="")
            hidden: dict[str, Any] = {"dest": option, "default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            if name[:1].isupper() and "." in name:
                self.add_argument(option, action=_CallbackOption, **hidden)
            elif name in (*ONE_NAME, *MANY_NAMES) and not option.endswith("+"):
                self.add_argument(option, action=_ColumnOption, const=name, **hidden)
        return vars(plain.parse_known_args(argv)[0])

    def parse_path(self, path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        """Reads a config as UTF-8. jsonargparse would use the locale's encoding."""
        text = keeping_text(presets.read(Path(path)))
        with chdir(Path(path).parent):  # the files that it includes lie beside it
            try:
                return self.parse_string(text, path, *args, **kwargs)
            except RecursionError:
                raise ValueError(f"{path} includes itself.") from None

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """jsonargparse's report, cut down to the option and the cause, with what would work."""
        cause = first_cause(ex) if ex else message
        heading = message.partition("\n")[0]
        key = heading.split('"')[-2] if heading.startswith("Parser key") and heading.endswith('":') else ""
        if isinstance(ex, KeyError) and cause.endswith(("'", "not accepted")):
            cause += ". " + self._suggest_option(cause.split("'")[-2])
        elif cause.startswith("unrecognized arguments: -"):
            cause += ". " + self._suggest_option(cause.split()[2].partition("=")[0])
        elif cause.startswith("Expected a dot import path") and key in _CLASS_NAMES:
            name = cause.split()[-1]
            cause = f"{name!r} is not a known class. {_suggest(name, _CLASS_NAMES[key])}"
        elif cause.startswith("Unexpected config"):
            cause = "A config must be YAML with keys such as model and trainer. `zoo configs gal` prints one."
        raise ValueError(f"{key}: {cause}" if key else cause) from ex

    def _suggest_option(self, wrong: str) -> str:
        options = [*self.get_defaults().keys()]
        if not options:
            return "Choose the class first, as with --config."
        return _suggest(wrong.lstrip("-"), options)


def first_cause(error: BaseException) -> str:
    """The outermost message of one line. jsonargparse wraps it in a report on each type that it tried."""
    cause: BaseException | None = error
    while cause and "\n" in str(cause):
        cause = cause.__cause__
    return " ".join(str(cause or error).split())[:_LONGEST_MESSAGE]


def _suggest(wrong: str, known: Iterable[str], most: int = 16) -> str:
    by_ending = {name.rpartition(".")[2]: name for name in known}
    if close := get_close_matches(wrong.rpartition(".")[2], by_ending, n=1, cutoff=0.75):
        return f"Did you mean {by_ending[close[0]]}?"
    listed = ", ".join([*by_ending.values()][:most])
    return f"Choose from: {listed}{', ...' if len(by_ending) > most else '.'}"


class ConfigOrPreset(ActionConfigFile):
    """`--config` takes a preset's name, as well as a file or YAML text."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        inline = value.startswith("{") or ": " in value
        self.apply_config(
            parser, namespace, self.dest, keeping_text(value) if inline else str(presets.find(value))
        )


class _ColumnOption(argparse.Action):
    """Passes a column's name on as text. YAML would make something else of 007, no or "Price: USD"."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        if self.const in MANY_NAMES and value.startswith("[") and value.endswith("]"):
            value = [name.strip(" '\"") for name in value[1:-1].split(",") if name]
        options = {self.const.removeprefix("data."): None if value == "null" else value}
        text = json.dumps({"init_args": options}, ensure_ascii=False)
        parser._option_string_actions["--data"](parser, namespace, text, "--data")


class _CallbackOption(argparse.Action):
    """`--Name.option` does to the callbacks of that class what `--trainer.callbacks.option` does to the last."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        name, _, option = str(option_string)[2:].partition(".")
        listed = configured_callbacks(namespace)
        names = [*map(class_name, listed)]
        if name not in names:
            raise ValueError(
                f"{option_string} names none of the callbacks before it ({', '.join(names) or 'there are none'}). "
                f"Put --config first, or add one with --{_CALLBACKS}+={name}."
            )
        set_on_last = parser._option_string_actions[f"--{_CALLBACKS}"]
        for index in (index for index, each in enumerate(names) if each == name):
            namespace[_CALLBACKS] = [listed[index]]
            try:
                set_on_last(parser, namespace, value, f"--{_CALLBACKS}.{option}")
            except TypeError as error:
                raise ValueError(f"{name}: {first_cause(error)}") from error
            (listed[index],) = namespace[_CALLBACKS]
        namespace[_CALLBACKS] = listed
