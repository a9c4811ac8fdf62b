"""The base of every DataModule. Its `setup` takes four steps:

1. `load` gives the raw rows and their labels, as a `Source`.
2. A `Splitter` chooses the training, validation and test rows.
3. The `Schema`, which is the encoder and the target, is fitted on the training rows alone. A trained model brings its
   own, through `use_schema`.
4. All rows are encoded into one tensor, from which `Batches` are cut.
"""

import math
import os
from collections import Counter, defaultdict
from copy import deepcopy
from dataclasses import asdict
from typing import Any, ClassVar, Literal, get_args

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from numpy.typing import NDArray
from torch import Tensor

from zoo.callbacks.migrations import migrate_data_state

from .batches import Batches, Rows
from .encoding.schema import Schema
from .encoding.target import Target, Task, distinct, has_label, infer_task
from .names import plain, quote
from .report import DataReport
from .source import Indices, Raw, Source, allocate
from .splitting.held_out import HeldOutGuard
from .splitting.rules import RowRules
from .splitting.splitter import Splitter
from .training_rows import TrainingRows
from .weights import ClassWeight, row_weights

EVALUATION_BATCH = 4096  # large, since scoring keeps no gradients


class TabularDataModule(LightningDataModule):
    """One table, split into training, validation and test rows, and encoded. Subclasses write `load`.

    Args:
        batch_size: Rows in a training batch, for each process. By default the model and the row count decide.
        val_fraction: The share of the rows outside the test split that is held out for validation.
        test_fraction: The share of all rows that is held out for testing.
        fold: Test on this fold, counted from 0, in place of `test_fraction`.
        n_folds: How many folds there are.
        time: A column of dates or numbers. The latest rows are then held out, and each fold is tested after training
            on earlier rows. By default, a column of dates that the rows are in order of, if there is one and
            `test_fraction` or `fold` gives the test rows. False always draws the rows at random.
        season: "year" trusts a yearly season that the dates are too few to prove, as under a year of them is.
        group: A column, such as a patient's number, whose rows of one value stay in one split. It is no feature.
        seed: Fixes the split and the shuffling. By default Lightning's global seed, or 0.
        class_weight: "balanced", or a weight for each label.
        task: Inferred from the labels by default.
        derive_features: Add target statistics and the parts of dates, where held-out rows show that they help.
        memory_cap_mb: Encoded rows beyond this size are kept in a memory-mapped temporary file.

    Example:
        >>> from zoo.datamodules import MemoryTable, Source
        >>> class Squares(TabularDataModule):
        ...     def load(self):
        ...         x = np.linspace(0, 1, 50)
        ...         return Source(MemoryTable(x[:, None]), x**2)
        >>> Squares().summary()[0]
        'Rows: 50 (36 to train, 4 to validate, 10 to test)'
    """

    #: Init arguments that hold rows, and so stay out of checkpoints.
    unsaved: ClassVar[tuple[str, ...]] = ()

    schema: Schema
    source: Source
    #: Positions in the source of the "train", "val" and "test" rows.
    indices: dict[str, Indices]
    splitter: Splitter
    train_rows: Rows
    val_rows: Rows
    test_rows: Rows
    #: What was left out, unreadable or unseen. `setup` gives it as a `DataWarning` too.
    report: DataReport

    def __init__(
        self,
        *,
        batch_size: int | None = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.2,
        fold: int | None = None,
        n_folds: int = 5,
        time: bool | str | None = None,
        season: Literal["year"] | None = None,
        group: str | None = None,
        seed: int | None = None,
        class_weight: ClassWeight = None,
        task: Task | None = None,
        derive_features: bool = True,
        memory_cap_mb: float = 1024,
    ) -> None:
        super().__init__()
        self._seed_given = seed is not None
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0) if seed is None else seed)
        if isinstance(class_weight, dict):
            class_weight = {plain(label): float(weight) for label, weight in class_weight.items()}
        self.batch_size, self.val_fraction, self.test_fraction = batch_size, val_fraction, test_fraction
        self.fold, self.n_folds, self.memory_cap_mb = fold, n_folds, memory_cap_mb
        self.class_weight: ClassWeight = class_weight
        self.task: Task | None = task
        self.time, self.group, self.derive_features = time, group, derive_features
        self.season: Literal["year"] | None = season
        self._check_options()
        self.save_hyperparameters(ignore=self.unsaved, logger=False)
        self.hparams.update(
            {name: plain(value) for name, value in self.hparams.items() if np.isscalar(value)}
        )
        self.hparams.update(seed=self.seed, class_weight=class_weight)
        self._given_schema: Schema | None = None
        self._plan: tuple[int, int, int | None] | None = None
        self._numbered = False
        self._quantile: float | None = None
        self._embed = self._may_embed = self._schema_is_own = False
        self._rules = RowRules()
        self._ready = False

    def load(self) -> Source:
        """The raw rows and their labels. Called once."""
        raise NotImplementedError

    def setup(self, stage: str | None = None) -> None:
        if not self._ready:
            self._prepare()
            self._ready = True
            self.report.warn()

    def use_schema(self, schema: Schema) -> None:
        """Encode as a trained model expects, in place of fitting a new schema."""
        self._given_schema, self._rules = schema, schema.rules
        if self._ready and schema != self.schema:
            self._ready = False
            self.setup()

    def plan_batches(
        self, batch_size: int, min_steps: int, max_steps: int | None = None, numbered: bool = False
    ) -> None:
        """Records the batch size that a model asks for, and the fewest and the most steps of an epoch.

        A `batch_size` that the user gave overrules all. With `numbered`, each training batch ends with its rows'
        positions in `train_rows`.
        """
        self._plan, self._numbered = (batch_size, min_steps, max_steps), numbered

    def plan_features(self, quantile: float | None, embed: bool) -> None:
        """Records which derived features suit a model.

        A schema that this DataModule has fitted for an earlier model is fitted again, if it does not suit this one.

        Args:
            quantile: The quantile that its loss predicts, or None for the mean. Target statistics measure the same.
            embed: Whether it can learn embeddings, for which categories then get codes.
        """
        changed = quantile != self._quantile or (embed != self._embed and self._may_embed)
        self._quantile, self._embed = quantile, embed
        if changed and self._ready and self._schema_is_own:
            self._given_schema = None
            self._prepare()

    def train_folds(self, n_folds: int) -> Indices:
        """A fold for each training row, stratified by the target. There are fewer if groups must stay whole."""
        self.setup()
        return self.splitter.inner_folds(self.indices["train"], n_folds, self.seed, self.train_rows.y.numpy())

    def raw(self, split: Literal["train", "val", "test", "all"] = "all") -> tuple[Raw, NDArray[Any]]:
        """A split's rows before encoding and their labels, in the order of its encoded rows."""
        rows = self.positions(split)
        return self.source.table.take(rows), self.source.labels[rows]

    def positions(self, split: str = "all") -> Indices:
        """Where a split's rows stand in the source. "all" leaves out those that are in no split."""
        self.setup()
        return np.sort(np.concatenate([*self.indices.values()])) if split == "all" else self.indices[split]

    def summary(self) -> list[str]:
        """What was understood: the rows, the task, each column's kind, and what was left out and why."""
        self.setup()
        target = self.schema.target
        train, val, test = (len(rows) for rows in self.indices.values())
        rows = f"Rows: {train + val + test:,} ({train:,} to train, {val:,} to validate, {test:,} to test)"
        if weightless := len(self.source.labels) - train - val - test - self.report.dropped["with no label"]:
            rows += f", and {weightless:,} of weight zero"
        task = f"Task: {target.task} of {target.name!r}, "
        if target.classes is None:
            task += f"mean {target.mean:.4g}, sd {target.scale:.4g}"
        else:
            task += f"{len(target.classes)} classes: {quote(target.classes, 8)}"
        return [
            rows,
            task,
            *self.splitter.describe(),
            *self.schema.encoder.describe(self.report),
            *self.report.lines(),
        ]

    @property
    def feature_names(self) -> list[str]:
        return self.schema.encoder.feature_names

    @property
    def classes(self) -> list[Any] | None:
        return self.schema.target.classes

    def train_dataloader(self) -> Batches:
        self.setup()
        if not len(self.train_rows.x):
            raise ValueError("There are held-out rows only; give a path to train on.")
        options = {"shuffle": True, "numbered": self._numbered}
        if self.batch_size is None and self._plan is not None:
            size, fewest, most = self._plan
            return self._batches(self.train_rows, size, min_steps=fewest, max_steps=most, **options)
        # For a module that asks for no batch size: the power of two nearest to 2 √rows.
        derived = min(4096, max(32, 2 ** round(math.log2(2 * math.sqrt(len(self.train_rows.x))))))
        return self._batches(self.train_rows, self.batch_size or derived, **options)

    def val_dataloader(self) -> Batches | list[Batches]:
        return self._evaluation_batches("val")

    def test_dataloader(self) -> Batches | list[Batches]:
        return self._evaluation_batches("test")

    def predict_dataloader(self) -> Batches | list[Batches]:
        """The test rows, or the training rows where none are held out."""
        return self.test_dataloader() or self._evaluation_batches("train")

    def state_dict(self) -> dict[str, Any]:
        """What a later run needs to make the same split, and to check that it has."""
        if not self._ready:
            return {}
        return {"seed": self.seed, "rules": asdict(self._rules)} | self._guard.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Splits the table as the checkpoint's run did, and refuses to score rows that it may have trained on."""
        stage = self.trainer.state.fn if self.trainer else None
        if stage is None or stage == "predict":
            return
        migrate_data_state(state_dict)
        self.setup()
        splits = {"test": ["test"], "validate": ["val"]}.get(stage.value, ["val", "test"])
        if notes := self._guard.check_given(state_dict, splits):
            self.report.notes += notes
            self.report.warn()
        if not self._guard.is_training_data(state_dict):
            return
        trained = self.seed if self._seed_given else state_dict["seed"], RowRules(**state_dict["rules"])
        if trained != (self.seed, self._rules):
            self.seed, self._rules = trained
            self.hparams["seed"], self._ready = self.seed, False
            self.setup()
        self._guard.check_drawn(state_dict, splits)

    def _prepare(self) -> None:
        if not hasattr(self, "source"):
            self.source = self.load()
        source, given, self.report = self.source, self._given_schema, deepcopy(self.source.report)
        labelled = has_label(source.labels)
        if not labelled.any():
            raise ValueError(f"No row has a value for the target {source.target_name!r}.")
        self.report.dropped["with no label"] += int((~labelled).sum())
        labels = source.labels[labelled]
        target = given.target if given else None
        task = target.task if target else self.task
        task = task or ("classification" if source.categorical_labels else infer_task(labels))
        class_of_row = np.zeros(len(labelled), np.intp)
        if task == "classification":
            class_of_row[labelled] = distinct(labels)[1]
            target = target or Target.of_classes(source.target_name, labels)
            self.report.notes += target.spelling_notes()
        self.indices = self._split(class_of_row if task == "classification" else None)
        train, robust = self.indices["train"], self._quantile is not None
        target = target or Target.of_numbers(source.target_name, source.labels[train], robust=robust)
        ys = [target.encode(source.labels[rows]) for rows in self.indices.values()]
        training = TrainingRows(source, train, target, ys[0], self.splitter, self.seed)
        self.schema = given or training.fit_schema(
            class_of_row,
            self.report,
            derive=self.derive_features,
            quantile=self._quantile,
            embed=self._embed,
            yearly=self.season == "year",
        )
        self._schema_is_own, self._may_embed = not given, training.has_many_categories
        self._encode(training, ys)
        self._guard = HeldOutGuard(source, self.indices, self.splitter, [*self.schema.encoder.types])
        if source.given and not given:
            self.report.notes += self._guard.check_given(self._guard.state(), source.given)

    def _check_options(self) -> None:
        for name, valid, expected in (
            ("batch_size", self.batch_size is None or self.batch_size >= 1, "at least 1"),
            ("val_fraction", 0 <= self.val_fraction < 1, "at least 0 and under 1"),
            ("test_fraction", 0 <= self.test_fraction < 1, "at least 0 and under 1"),
            ("n_folds", self.n_folds >= 2, "at least 2"),
            ("fold", self.fold is None or 0 <= self.fold < self.n_folds, f"from 0 to {self.n_folds - 1}"),
            ("seed", 0 <= self.seed < 2**32, "from 0 to 2**32 - 1"),
            ("time", not (self.time and self.group), "left unset where group is given"),
            ("season", self.season in (None, "year"), "'year' or None"),
            ("season", self.derive_features or not self.season, "left unset where derive_features is off"),
            ("task", self.task in (None, *get_args(Task)), "'classification' or 'regression'"),
            (
                "class_weight",
                isinstance(self.class_weight, dict) or self.class_weight in (None, "balanced"),
                "'balanced' or a dict from label to weight",
            ),
        ):
            if not valid:
                raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}.")

    def _split(self, classes: Indices | None) -> dict[str, Indices]:
        source, fractions = self.source, {"test": self.test_fraction, "val": self.val_fraction}
        draws_test_rows = (self.fold is not None or self.test_fraction > 0) and "test" not in source.given
        time = draws_test_rows if self.time is None else self.time
        self.splitter = Splitter(source, time, self.group, self._rules)
        indices = self.splitter.split(classes, fractions, self.fold, self.n_folds, self.seed)
        if self.splitter.group:  # new rows are of other groups, so it is no use as a feature
            ignore = dict.fromkeys([*source.encoder_options.get("ignore", ()), self.splitter.group])
            source.encoder_options = source.encoder_options | {"ignore": [*ignore]}
        if not len(indices["train"]) and not (self._given_schema and source.given):
            raise ValueError("No training row has both a label and a weight above zero.")
        return indices

    def _encode(self, training: TrainingRows, ys: list[Tensor]) -> None:
        """Fills one tensor, split after split, in a single pass over the source."""
        source, encoder = self.source, self.schema.encoder
        sizes = [len(rows) for rows in self.indices.values()]
        # Rows that are in no split all land on one spare row at the end.
        place = np.full(len(source.labels), sum(sizes))
        place[np.concatenate([*self.indices.values()])] = np.arange(sum(sizes))
        x = allocate((sum(sizes) + 1, encoder.n_features), self.memory_cap_mb)
        found, start = DataReport(), 0
        for chunk in source.table.chunks():
            for block in map(encoder.expand, encoder.value_blocks(chunk, found)):
                x[place[start : start + len(block)]] = block.numpy()
                start += len(block)
        if not self._given_schema:  # unseen or out-of-range cells are to be expected among held-out rows
            found.cells = defaultdict(Counter, {"unreadable": found.cells["unreadable"]})
        self.report.add(found)
        for at, feature in training.out_of_fold_features(encoder):
            x[: sizes[0], at] = feature
        xs = torch.from_numpy(x[:-1]).split(sizes)
        own = [training.weights, *(source.weights_of(self.indices[split]) for split in ("val", "test"))]
        weights = row_weights(own, ys, self.class_weight, self.classes)
        self.train_rows, self.val_rows, self.test_rows = map(Rows, xs, ys, weights)

    def _evaluation_batches(self, split: str) -> Batches | list[Batches]:
        self.setup()
        rows, size = getattr(self, f"{split}_rows"), max(EVALUATION_BATCH, self.batch_size or 0)
        origin = self.source.table, self.indices[split]
        return self._batches(rows, size, origin=origin) if len(rows.x) else []

    def _batches(self, rows: Rows, batch_size: int, **options: Any) -> Batches:
        if trainer := self.trainer:
            options.update(
                rank=trainer.global_rank, world_size=trainer.world_size, device=trainer.strategy.root_device
            )
        return Batches(rows, batch_size, seed=self.seed, **options)
