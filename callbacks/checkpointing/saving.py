"""Saving a checkpoint whole or not at all."""

import os
from pathlib import Path
from typing import IO, Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO


def write_checkpoint(checkpoint: dict[str, Any], file: IO[bytes]) -> None:
    """`torch.save`, but a failed write raises its own OSError. torch hides that behind a RuntimeError."""
    try:
        torch.save(checkpoint, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


class WholeFileIO(TorchCheckpointIO):
    """Writes beside the checkpoint, then renames.

    Lightning writes to the system's temporary folder and moves the file from there. Across file systems that
    is a copy over the earlier checkpoint, which a kill can cut short.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        final = Path(path).expanduser()
        final.parent.mkdir(parents=True, exist_ok=True)
        partial = final.with_name(f".partial-{os.getpid()}-{id(self):x}")
        try:
            with partial.open("wb") as file:
                write_checkpoint(checkpoint, file)
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)
