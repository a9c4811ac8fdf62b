"""From the words of a `zoo compare` command line to estimators, and the table that they share."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
import yaml
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import Checkpoint, LearningRateMonitor, ModelSummary, ProgressBar
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.pipeline import make_pipeline

from zoo.cli import presets
from zoo.cli.checkpoint_config import TRAINING_OPTIONS
from zoo.cli.lightning import ZooCLI
from zoo.cli.training_log import device_line
from zoo.datamodules import ArrayDataModule, TabularDataModule
from zoo.datamodules.splitting.counters import COUNTER
from zoo.decisions.steps import THRESHOLD_OPTIONS
from zoo.estimators import TableEncoder
from zoo.estimators.base import ZooEstimator
from zoo.estimators.module import ModuleClassifier, ModuleRegressor
from zoo.evaluation.cross_validation import Table
from zoo.evaluation.folds import SEEDS, Fold, checked_seeds
from zoo.models.objectives.losses import Loss

_SPLIT_OPTIONS = ("data.test_fraction", "data.fold", "data.n_folds", "data.seed", "seed_everything")
_OUTPUT_CALLBACKS = (Checkpoint, LearningRateMonitor, ModelSummary, ProgressBar)


class Comparison:
    """What `zoo compare` runs. `options` are those of `zoo fit`: they choose the data, and apply to each config.

    Attributes:
        table: The rows of `data`. Its classes are numbered, since not every estimator takes every type of label.
        inputs: The values that may name a file to read.
        devices: Lines that say where the presets and configs train.
    """

    def __init__(self, names: list[str], options: list[str]) -> None:
        if len(set(names)) < len(names):
            raise ValueError(f"Name each model once, not {' '.join(names)}.")
        classes = {name: made for name in names if (made := _estimator(name)) is not None}
        configs = {name: ZooCLI("fit", ["--config", name, *options]) for name in names if name not in classes}
        # Where all models are other libraries', any preset serves to parse the data's options.
        first, *others = [*configs.values()] or [ZooCLI("fit", ["--config", "knn", *options])]
        first.refuse(
            [*_SPLIT_OPTIONS, "ckpt_path"], "compare trains anew, on the folds of --seeds and --folds"
        )
        first.refuse(THRESHOLD_OPTIONS, "compare judges each model by --metric, with no threshold")
        if any(_rows_chosen(other) != _rows_chosen(first) for other in others):
            raise ValueError("The configs name different data. Choose it once, with --data or --data.path.")
        self.data = data = _tabular(first.datamodule)
        self.table = _table(data)
        self.models = {
            name: _of_config(configs[name], data) if name in configs else _adapted(name, classes[name], data)
            for name in names
        }
        self.inputs = [*names, *(each for cli in (first, *others) for each in cli.inputs)]
        trainers = (cli.make_trainer(logger=False, devices=1, strategy="auto") for cli in configs.values())
        self.devices = sorted({*map(device_line, trainers)})

    def metric_of_loss(self) -> str | None:
        """The metric of the one loss that all presets and configs train under, unless that is the usual one."""
        modules = [each.module for each in self.models.values() if isinstance(each, ModuleRegressor)]
        losses = [getattr(module, "loss", None) for module in modules]
        metrics = {each.metric if isinstance(each, Loss) else None for each in losses}
        return metrics.pop() if len(metrics) == 1 else None

    def folds(self, seeds: list[int] | None, n_folds: int) -> list[Fold]:
        """Folds that respect the DataModule's groups and times. Folds in time ignore the seed, so they get just one."""
        used, splitter, classes = self.data.positions(), self.data.splitter, None
        if self.data.classes is not None:
            classes = np.zeros(len(self.data.source.labels), np.intp)
            classes[used] = self.table.targets
        return [
            Fold(seed, *map(used.searchsorted, sides))
            for seed in checked_seeds(seeds or (SEEDS if splitter.times is None else SEEDS[:1]))
            for sides in splitter.folds(used, classes, n_folds, seed)
        ]


def _estimator(name: str) -> BaseEstimator | None:
    """The estimator that a class path, or a file with one, names. None for a preset or a config."""
    if Path(name).expanduser().is_file():
        try:
            spec = yaml.safe_load(presets.read(Path(name).expanduser()))
        except yaml.YAMLError as error:
            raise ValueError(f"{name} is not YAML: {error}") from None
        if not isinstance(spec, dict) or "class_path" not in spec:
            return None
    elif "." not in name or name.endswith((".yaml", ".yml")):
        presets.find(name)
        return None
    else:
        spec = {"class_path": name}
    try:
        cls = resolve_name(spec["class_path"])
        if not (isinstance(cls, type) and issubclass(cls, BaseEstimator)):
            raise TypeError("it is not a subclass of BaseEstimator")
        return cls(**spec.get("init_args") or {})
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot make an estimator of {spec['class_path']!r}: {error}. Give a preset "
            f"({', '.join(presets.names())}), a YAML file, or a class such as sklearn.svm.SVC."
        ) from None


def _rows_chosen(cli: ZooCLI) -> Any:
    data = cli.plain_config()["data"] or {}
    training = {"batch_size": None, "val_fraction": None, "class_weight": None}
    return data.get("class_path"), data.get("init_args", {}) | training


def _tabular(data: LightningDataModule | None) -> TabularDataModule:
    if isinstance(data, TabularDataModule):
        return data
    if data is None:
        raise ValueError(
            "No data is chosen. Add --data.path FILE with --data.target COLUMN, or --data CLASS."
        )
    data.prepare_data()
    data.setup("fit")
    batches = list(data.train_dataloader())
    if not all(isinstance(batch, list | tuple) and len(batch) == 2 for batch in batches):
        raise ValueError(f"To be compared on, {type(data).__name__} must train on batches of (x, y).")
    x, y = map(torch.cat, zip(*batches, strict=True))
    return ArrayDataModule(x.reshape(len(x), -1).numpy(), y.numpy())


def _table(data: TabularDataModule) -> Table:
    rows, labels = data.raw("all")
    targets = labels.astype(np.float64) if data.classes is None else data.schema.target.encode(labels).numpy()
    return Table.of(rows, targets, data.source.weights_of(data.positions()))


def _of_config(cli: ZooCLI, data: TabularDataModule) -> BaseEstimator:
    own = cli.datamodule if isinstance(cli.datamodule, TabularDataModule) else data
    kept = (*TRAINING_OPTIONS, "accelerator", "max_time")
    trainer_options = {name: cli.config.trainer[name] for name in kept}
    if cli.config.get("lr_scheduler"):
        trainer_options["barebones"] = False  # it may watch a logged value
    model = (ModuleRegressor if data.classes is None else ModuleClassifier)(
        module=cli.model,
        callbacks=[each for each in cli.callbacks if not isinstance(each, _OUTPUT_CALLBACKS)],
        trainer_options=trainer_options,
        batch_size=own.batch_size,
        val_fraction=own.val_fraction,
        encoder_options=_encoder_options(data),
        derive_features=own.derive_features,
        time=data.splitter.time,
        season=own.season,
        group=data.splitter.group,
    )
    return _class_weighted(model, own.class_weight, data)


def _adapted(name: str, model: BaseEstimator, data: TabularDataModule) -> BaseEstimator:
    """The estimator with the data's options. One that is not ours gets our preprocessing in front."""
    if not (is_regressor if data.classes is None else is_classifier)(model):
        raise ValueError(f"The task is {data.schema.target.task}, which {name} does not do.")
    model = _class_weighted(model, data.class_weight or getattr(model, "class_weight", None), data)
    if isinstance(model, ZooEstimator):
        return model.set_params(
            encoder_options=_encoder_options(data) | (model.encoder_options or {}),
            derive_features=model.derive_features and data.derive_features,
            time=data.splitter.time,
            season=model.season or data.season,
            group=data.splitter.group,
        )
    return make_pipeline(TableEncoder(_encoder_options(data)), model)


def _encoder_options(data: TabularDataModule) -> dict[str, Any]:
    """Also ignores any column that counts the rows. Only the labels reveal one, and `TableEncoder` sees none."""
    options = data.source.encoder_options
    counters = [name for name, why in data.schema.encoder.left_out.items() if why == COUNTER]
    return options | {"ignore": [*options.get("ignore", ()), *counters]}


def _class_weighted(model: BaseEstimator, class_weight: Any, data: TabularDataModule) -> BaseEstimator:
    if class_weight is None:
        return model
    if "class_weight" not in model.get_params():
        raise ValueError(f"{type(model).__name__} takes no class_weight. Leave out one or the other.")
    if isinstance(class_weight, dict):
        target = data.schema.target
        class_weight = {target.place_of(label, "to weigh"): each for label, each in class_weight.items()}
    return model.set_params(class_weight=class_weight)
