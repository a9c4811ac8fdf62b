"""The packaged presets and studies. Each opens with two comments: the command that runs it, and what it is."""

from pathlib import Path

from zoo import configs

_PRESETS = Path(configs.__file__).parent
STUDIES = _PRESETS / "studies"


def names(folder: Path = _PRESETS) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def find(name: str, folder: Path = _PRESETS) -> Path:
    """The file at `name`, or else the packaged one of that name."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    if (stem := name.removesuffix(".yaml")) in names(folder):
        return folder / f"{stem}.yaml"
    one, many = ("study", "studies") if folder == STUDIES else ("preset", "presets")
    raise ValueError(f"{name!r} is neither a file nor a {one}. The {many} are: {', '.join(names(folder))}.")


def read(path: Path) -> str:
    """The text of a YAML file, which is UTF-8 whatever the locale."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Name a YAML file, saved as UTF-8.") from None


def listing(folder: Path = _PRESETS) -> str:
    """A line for each file, with its name and its description."""
    comments = {name: read(folder / f"{name}.yaml").splitlines()[1] for name in names(folder)}
    width = max(map(len, comments))
    return "\n".join(f"{name:<{width}}  {comment.removeprefix('# ')}" for name, comment in comments.items())
