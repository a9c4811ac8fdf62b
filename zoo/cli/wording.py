"""jsonargparse's nested reports, each cut down to a sentence that says what would work."""

import re
from collections.abc import Collection
from types import ModuleType

from lightning.pytorch import callbacks as lightning_callbacks
from lightning.pytorch import loggers
from torch import optim

import zoo
from zoo import callbacks
from zoo.checkpoints import DATAMODULES
from zoo.cli.messages import choices


def _subclasses(module: ModuleType, base: type) -> list[str]:
    return [
        name
        for name, each in vars(module).items()
        if base in getattr(each, "__mro__", ())[1:] and name[0] != "_"
    ]


_CLASSES = {
    "model": zoo.__all__,
    "data": [*DATAMODULES],
    "trainer.callbacks": [
        *_subclasses(callbacks, callbacks.ArchitectureCallback),
        *_subclasses(lightning_callbacks, lightning_callbacks.Callback),
    ],
    "trainer.logger": _subclasses(loggers, loggers.Logger),
    "optimizer": _subclasses(optim, optim.Optimizer),
    "lr_scheduler": _subclasses(optim.lr_scheduler, optim.lr_scheduler.LRScheduler),
}
_TYPES = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "list": "a list such as [a,b]",
    "dict": "a mapping such as {a: 1}",
}
_LONGEST = 400


def reword(message: str, options: Collection[str] = ()) -> str:
    """`options` are those of the parser that complains. The parser of a class has reworded its part already."""
    message = message.removeprefix('Parser key "config": ')
    message = re.sub(r"^Group '(.+?)' does not accept option '", r"unrecognized arguments: \1.", message)
    key = _find(r'^Parser key "(.+?)":', message)
    if wrong := _find(
        r"^(?:unrecognized arguments: -*([^\s=']+)|.*?[Oo]ption '(.+?)' is not accepted)", message
    ):
        return _unknown_option(wrong, options)
    if message.startswith("Unexpected config"):
        return "A config must be YAML with keys such as model and trainer. `zoo configs gal` prints one."
    if cause := _cause(message):
        if key == "trainer.callbacks" and "There is no option" in cause:
            cause += " On the command line, name the callback, as in --Pruning.price 4."
        return f"{key}: {cause}" if key else cause
    if key and (expected := _expected(key, message)):
        return expected
    return " ".join(message.split())[:_LONGEST]


def _unknown_option(wrong: str, options: Collection[str]) -> str:
    if not options:
        return f"There is no option {wrong!r} yet. Choose the class first, with --config or by its name."
    if same_end := [name for name in options if name.endswith(f".{wrong}")]:
        return f"There is no option {wrong!r}. Did you mean {same_end[0]}?"
    group = wrong.rpartition(".")[0]
    near = [name for name in options if name.startswith(f"{group}.")] or dict.fromkeys(
        name.partition(".")[0] for name in options
    )
    return f"There is no option {wrong!r}. {choices(wrong, near, most=16)}"


def _cause(message: str) -> str | None:
    """The first complaint from inside a class, as opposed to those about the type of a value."""
    for bullet in re.split(r"\n\s*- ", message.partition("Given value type:")[0])[1:]:
        text = " ".join(bullet.split())
        if not text.startswith(
            ("Expected ", "Does not validate", "Not a valid subclass", "a class", "a dict")
        ):
            return re.sub(r"^Problem with given class_path '(.+?)':", r"\1:", text)[:_LONGEST]
    return None


def _expected(key: str, message: str) -> str | None:
    value = (_find(r"(?:import path string|Given value|Got value): (.*)", message) or "")[:60]
    words = [
        word.strip(" '") for listed in re.findall(r"Literal\[(.+?)\]", message) for word in listed.split(",")
    ]
    words += [words for name, words in _TYPES.items() if f"Expected a <class '{name}'>" in message]
    if key in _CLASSES:
        return f"{key}: {value!r} is not a known class. {choices(value, _CLASSES[key], most=12)}"
    *others, last = dict.fromkeys(words) or [""]
    return last and f"{key} must be {' or '.join(filter(None, [', '.join(others), last]))}, not {value!r}."


def _find(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text)
    return match and next(filter(None, match.groups()), None)
