"""A file of finished fits, so that a long run continues where it was stopped."""

import hashlib
import json
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import zoo
from zoo.evaluation.protocol import Record

# What a fit's numbers depend on, apart from its settings.
_SOURCES = ("callbacks", "datamodules", "estimators", "models")
_FILES = ("fitting.py", "evaluation/folds.py", "evaluation/measures.py", "evaluation/protocol.py")
_LIBRARIES = ("torch", "lightning", "scikit-learn", "numpy")


class Journal:
    """Records by description. Those that other code or other library versions made are never found."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._records: dict[str, Record] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+", encoding="utf-8") as file:
            file.seek(0)
            for line in file:
                with suppress(json.JSONDecodeError):  # a kill may have cut the line short
                    self._records.update(json.loads(line))

    def get(self, description: str) -> Record | None:
        return self._records.get(_key(description))

    def add(self, description: str, record: Record) -> None:
        self._records[_key(description)] = record
        with self._path.open("a", encoding="utf-8") as file:
            # The line break comes first, to part this record from a broken one.
            file.write("\n" + json.dumps({_key(description): record}))


def _key(description: str) -> str:
    return hashlib.sha256(f"{_code_digest()} {description}".encode()).hexdigest()[:24]


@cache
def _code_digest() -> str:
    root = Path(zoo.__file__).parent
    paths = [path for folder in _SOURCES for path in sorted((root / folder).rglob("*.py"))]
    digest = hashlib.sha256(" ".join(map(version, _LIBRARIES)).encode())
    for path in [*paths, *(root / name for name in _FILES)]:
        digest.update(path.read_bytes())
    return digest.hexdigest()
