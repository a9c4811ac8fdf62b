"""Reading a checkpoint as untrusted data.

- The file is read with `weights_only=True` onto the CPU, wherever it was trained, so pickled code is refused.
- The model and the DataModule are looked up among our own names. No class path in the file is imported: the
  `_class_path` and `_instantiator` that a LightningCLI adds are passed over, and a nested `class_path` is refused.
- Sizes that the file does not fill are refused before memory is taken: tensors larger than their storage, compressed
  archives, and absurd depths or starting sizes.
- A file that is cut short, fails its checksums, or has weights that are not finite or do not fit its columns gets a
  ValueError of one line.
"""

import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

import zoo
from zoo import datamodules
from zoo.callbacks.migrations import CHECKPOINT_KEY, NewerFormatError, migrate
from zoo.callbacks.records.history import Change, in_order
from zoo.datamodules import TableDataModule, TabularDataModule
from zoo.models.base import TabularModule

DATAMODULES: dict[str, type[TabularDataModule]] = {
    name: getattr(datamodules, name)
    for name in datamodules.__all__
    if name.endswith("DataModule") and name not in ("TabularDataModule", "ArrayDataModule")
}
"""The DataModules that plain options can build."""
FILE_OPTIONS = ("path", "val_path", "test_path")
CONFIG_KEY = "growzoo_config"
"""Where a checkpoint of `zoo fit` keeps the run's configuration."""
ESTIMATOR_KEY = "growzoo_estimator"
"""Where a checkpoint keeps the parameters of the estimator that saved it."""
FINDINGS_KEY = "growzoo_findings"
"""Where it keeps that estimator's importances and data summary."""


def load_model(path: str | os.PathLike[str]) -> TabularModule:
    """The model in a checkpoint, on the CPU and in eval mode. Raises ValueError if the file is not sound."""
    return Checkpoint(path).model


def configured_callbacks(config: Any) -> list[Any]:
    """The callbacks of a command's configuration, as a list. A config may also give a single one, or none."""
    listed = config.get("trainer", {}).get("callbacks") or []
    return listed if isinstance(listed, list) else [listed]


def class_name(spec: Any) -> str:
    """The short name of the class that a config describes by its `class_path` and perhaps `init_args`."""
    return str(spec["class_path"]).rpartition(".")[2]


class Checkpoint:
    """A checkpoint file, read with `weights_only` onto the CPU.

    Args:
        path: The file, such as a run's best.ckpt.

    Attributes:
        contents: What the file holds, in today's format.
        run_config: The configuration of the `zoo fit` that wrote it. It is empty if something else did.

    Example:
        >>> from tempfile import TemporaryDirectory
        >>> from zoo.cli import main
        >>> with TemporaryDirectory() as runs:
        ...     main(f"fit --config knn --data IrisDataModule --trainer.default_root_dir {runs}".split())
        ...     checkpoint = Checkpoint(f"{runs}/version_0/best.ckpt")
        Rows: ...
        >>> checkpoint.model_name, checkpoint.data_name
        ('WeightedKNN', 'IrisDataModule')
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if self.path.is_dir():
            raise ValueError(f"{path} is a folder. Name a checkpoint, such as {self.path / 'best.ckpt'}.")
        with self.path.open("rb") as file, self.blamed():
            _check_archive(zipfile.ZipFile(file))
            file.seek(0)
            self.contents: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
            for name, tensor in self.contents["state_dict"].items():
                _check_tensor(name, tensor)
            migrate(self.contents)
            self.model_name: str | None = self.contents.get(CHECKPOINT_KEY, {}).get("model")
            self.run_config: dict[str, Any] = self.contents.get(CONFIG_KEY) or {}

    @cached_property
    def model(self) -> TabularModule:
        if self.model_name not in zoo.__all__:
            raise ValueError(
                f"{self.path} holds none of growzoo's models ({', '.join(zoo.__all__)}). "
                "Load it with its own class."
            )
        # Building a model draws random numbers, which must not change the caller's random state.
        with self.blamed(), torch.random.fork_rng([]):
            # The sizes come from the weights, so that a huge number among the options cannot take memory.
            unsized = {name: 0 for name in ("n_features", "n_outputs") if name in self.model_options}
            model: TabularModule = getattr(zoo, self.model_name)(**self.model_options | unsized)
            self.load_into(model)
            _check_model(model.eval())
        return model

    def load_into(self, model: TabularModule) -> None:
        model.on_load_checkpoint(self.contents)
        model.load_state_dict(self.contents["state_dict"])

    @property
    def model_options(self) -> dict[str, Any]:
        return self._options("hyper_parameters")

    @property
    def history(self) -> list[Change]:
        """The changes that all architecture callbacks made, in order."""
        with self.blamed():
            return in_order([Change(**each) for each in state["history"]] for state in self.resizers.values())

    @property
    def findings(self) -> tuple[list[float], str]:
        """The importances and the data summary of the estimator that saved it. Otherwise both are empty."""
        with self.blamed():
            saved = self.contents.get(FINDINGS_KEY, {})
            return [*map(float, saved.get("importances", ()))], str(saved.get("data_summary", ""))

    @property
    def resizers(self) -> dict[str, dict[str, Any]]:
        """The state of each architecture callback, by its state key."""
        with self.blamed():
            states = self.contents.get("callbacks", {})
            return {key: state for key, state in states.items() if "history" in state}

    @property
    def data_name(self) -> str | None:
        """The class of the training data, where its options are enough to read the rows again."""
        return next((name for name in DATAMODULES if name in self.contents), None)

    @property
    def data_options(self) -> dict[str, Any]:
        return self._options("datamodule_hyper_parameters")

    @property
    def files(self) -> list[Any]:
        """This file, and those that its run read its rows from."""
        return [self.path, *filter(None, map(self.data_options.get, FILE_OPTIONS))]

    def datamodule(self) -> TabularDataModule:
        """The training data, split and encoded as it was."""
        if self.data_name is None:
            raise ValueError(
                f"{self.path} was not trained on a file or a built-in data set, so give it rows."
            )
        schema = self.model.schema
        with self.blamed():
            data = DATAMODULES[self.data_name](**self.data_options)
        if schema is not None:
            data.use_schema(schema)
        return data

    def checked_datamodule(self, moved_to: str | os.PathLike[str] | None = None) -> TabularDataModule:
        """`datamodule`, set up. Raises ValueError if its rows are not on disk, or are no longer those of the fit."""
        options = self.data_options
        was_a_frame = "path" in options and not (options["path"] or options.get("openml_id"))
        if self.data_name is None or was_a_frame:
            raise ValueError("The model was trained on rows in memory, which a checkpoint does not keep.")
        data = self.datamodule()
        if isinstance(data, TableDataModule) and data.path is not None:
            data.path = Path(moved_to or data.path).expanduser()
            if not self.was_trained_on(data.path):
                raise ValueError(
                    f"The training file {data.path} has gone or changed; name a copy with --data.path."
                )
        data.setup()
        return data

    def was_trained_on(self, path: str | os.PathLike[str]) -> bool:
        """Whether a file has the rows of the training file, wherever it now is and however it was saved again."""
        if self.data_name != "TableDataModule":
            return False
        with self.blamed():
            trained = dict(self.contents[self.data_name])
            rows: dict[str, Any] = {"path": path, "val_path": None, "test_path": None, "openml_id": None}
            data = TableDataModule(**self.data_options | rows)
        if self.model_name in zoo.__all__ and self.model.schema:
            data.use_schema(self.model.schema)
        return data.has_trained_rows(trained)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns any error inside the block into one ValueError, which says that the file is not usable, and why."""
        try:
            yield
        except NewerFormatError as error:
            raise ValueError(f"{self.path}: {error}") from error
        except Exception as error:
            if str(error).startswith(blame := f"{self.path} is not a usable checkpoint:"):
                raise
            raise ValueError(f"{blame} {_reason(error)}") from error

    def _options(self, key: str) -> dict[str, Any]:
        """Saved arguments, less the class paths that another LightningCLI may have put among them."""
        with self.blamed():
            saved = self.contents.get(key, {})
            options = {name: value for name, value in saved.items() if not name.startswith("_")}
            if strange := [name for name, value in options.items() if not _is_plain(name, value)]:
                raise ValueError(f"its option {strange[0]!r} is not a plain value.")
        return options


def _is_plain(name: str, value: Any) -> bool:
    if isinstance(value, dict) and name in ("class_weight", "monotonic_cst"):
        return all(isinstance(each, int | float) for each in value.values())
    items = value if isinstance(value, list | tuple) else [value]
    return name.isidentifier() and all(isinstance(item, str | int | float | None) for item in items)


def _check_archive(archive: zipfile.ZipFile) -> None:
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
        raise ValueError("it is compressed, which torch never does.")
    # torch does not look at the checksums, and would load a damaged weight as any other.
    if archive.testzip():
        raise ValueError("it is damaged.")


def _check_tensor(name: str, tensor: Any) -> None:
    if isinstance(tensor, torch.Tensor) and tensor.nbytes > tensor.untyped_storage().nbytes():
        raise ValueError(f"{name} claims the shape {tuple(tensor.shape)}, which the file does not fill.")


def _check_model(model: TabularModule) -> None:
    if schema := model.schema:
        sizes = schema.encoder.n_features, schema.target.n_outputs
        if sizes != (model.n_features, model.n_outputs):
            raise ValueError("its weights do not fit its columns and labels.")
    if model.outputs_for(torch.zeros(1, model.n_features)).isnan().any():
        raise ValueError("its weights are not finite.")


def _reason(error: Exception) -> str:
    if isinstance(error, zipfile.BadZipFile):
        return "it is cut short, or another kind of file."
    if isinstance(error, pickle.UnpicklingError):
        return "it holds objects other than tensors and plain values, and loading those could run code."
    if isinstance(error, KeyError):
        return f"it lacks {error}."
    return " ".join(str(error).split())[:200]
