"""Keeping tensors in temporary files until they are needed."""

import shutil
import weakref
from collections.abc import Callable
from itertools import count
from pathlib import Path
from tempfile import mkdtemp

import torch
from torch import Tensor


class Shelf:
    """A temporary folder, which is deleted once nothing can ask for its tensors any more."""

    def __init__(self) -> None:
        self._folder, self._numbers = Path(mkdtemp(prefix="growzoo-")), count()
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    def put(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Gives a function that reads the tensor back, to its device."""
        name = f"{next(self._numbers)}.pt"
        torch.save(tensor, self._folder / name)
        return lambda: torch.load(self._folder / name, weights_only=True)
