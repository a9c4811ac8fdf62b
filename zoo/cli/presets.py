"""The packaged presets. Each opens with two comments: the command that runs it, and what it is."""

from pathlib import Path

from zoo import configs

_FOLDER = Path(configs.__file__).parent


def names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def find(name: str) -> Path:
    """The file at `name`, or else the preset of that name."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    if (stem := name.removesuffix(".yaml")) in names():
        return _FOLDER / f"{stem}.yaml"
    raise ValueError(f"{name!r} is neither a file nor a preset. The presets are: {', '.join(names())}.")


def read(path: Path) -> str:
    """The text of a YAML file, which is UTF-8 whatever the locale."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Name a YAML file, saved as UTF-8.") from None


def description(path: Path) -> str:
    return read(path).splitlines()[1].removeprefix("# ")
