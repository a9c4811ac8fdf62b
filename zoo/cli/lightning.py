"""The LightningCLI behind fit, validate, test and predict."""

import os
from argparse import SUPPRESS
from collections.abc import Iterable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import set_parsing_settings
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, instantiate_class

import zoo
from zoo.callbacks import ArchitectureCallback
from zoo.callbacks.checkpointing.saving import WholeFileIO
from zoo.checkpoints import Checkpoint
from zoo.checkpoints.reading import FILE_OPTIONS, configured_callbacks
from zoo.cli import VERBS, presets
from zoo.cli.checkpoint_config import Config, recorded_config, require_agreement
from zoo.cli.decisions import add_threshold_options
from zoo.cli.parser import ConfigOrPreset, Parser, first_cause
from zoo.cli.text_options import arguments_keeping_text
from zoo.datamodules import TabularDataModule
from zoo.decisions.steps import THRESHOLD_OPTIONS
from zoo.fitting import MAX_EPOCHS
from zoo.models.objectives.losses import Loss
from zoo.models.training import GradientModule

TABLE = "zoo.datamodules.TableDataModule"
SPLIT_OPTIONS = tuple(
    f"data.{name}" for name in ("val_fraction", "test_fraction", "fold", "n_folds", "seed", "time", "group")
)
TEXT_SUFFIXES = (".csv", ".data", ".txt")
OTHER_TABLE_SUFFIXES = (".arff", ".gz", ".jsonl", ".parquet", ".tsv", ".xls", ".xlsx", ".xz", ".zip")

# A file's name, which may come from a checkpoint, must never be taken for a class to build.
set_parsing_settings(instantiate_subclass_spec_in_any=False)


class ZooCLI(LightningCLI):
    """Parses one verb's command line, over what its checkpoint records, and builds the model and the data.

    Attributes:
        checkpoint: The file that `--ckpt_path` names.
        given: The options typed on the command line, by dotted name.
    """

    parser: Parser

    def __init__(self, verb: str, argv: Sequence[str], examples: str = "") -> None:
        self.verb = verb
        self.checkpoint: Checkpoint | None = None
        for name in zoo.__all__:
            getattr(zoo, name)  # the parser knows a class by its short name once it is imported
        super().__init__(
            args=arguments_keeping_text(argv),
            run=False,
            seed_everything_default=0,
            save_config_callback=None,
            trainer_defaults=_trainer_defaults(verb),
            parser_kwargs={
                "prog": f"zoo {verb}",
                "description": VERBS[verb],
                "usage": "\n       ".join(examples.strip().splitlines()) or None,
                "allow_abbrev": False,
            },
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    @property
    def ckpt_path(self) -> Path | None:
        return self.checkpoint.path if self.checkpoint else None

    @property
    def inputs(self) -> list[object]:
        """What an output must not replace: the checkpoint's files, and every setting, since any may name a file."""
        settings = [value for name, value in self.config.items() if name != "output"]
        listed = [each for value in settings for each in (value if isinstance(value, list) else [value])]
        return listed + (self.checkpoint.files if self.checkpoint else [])

    def init_parser(self, **kwargs: Any) -> Parser:
        parser = Parser(dump_header=[f"lightning.pytorch=={version('lightning')}"], **kwargs)
        parser.add_argument("-c", "--config", action=ConfigOrPreset, help="A preset or a YAML file.")
        return parser

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint to resume." if self.verb == "fit" else "The checkpoint to use.",
        )
        parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True, required=False)
        parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True, required=False)
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in self.trainer_defaults.items()})
        add_threshold_options(parser, shown=self.verb == "fit")
        refit = (
            "After the test, train a second model that learns from the test rows too. That one gets no score."
        )
        parser.add_argument(
            "--refit", type=bool, default=False, help=refit if self.verb == "fit" else SUPPRESS
        )
        parser.add_optimizer_args()
        parser.add_lr_scheduler_args()

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Parses the command line over the checkpoint's settings, and refuses options that would have no effect."""
        self.given = self.parser.add_typed_options(args)
        if Path(self.given.get("data", "")).suffix in TEXT_SUFFIXES + OTHER_TABLE_SUFFIXES:
            raise ValueError(f"--data takes a class. For a file, use --data.path {self.given['data']}.")
        path = self.given.get("ckpt_path")
        self._parse(args, None if path in ("", "null") else path)
        if self.checkpoint is None and self.config.ckpt_path:  # named in a config file
            self._parse(args, self.config.ckpt_path)
        if self.checkpoint is None and self.verb != "fit":
            raise ValueError(
                f"zoo {self.verb} needs a checkpoint, as in --ckpt_path runs/version_0/best.ckpt."
            )
        if self.config.get("model") is None:
            if self.checkpoint:
                raise ValueError(
                    f"{self.checkpoint.path} holds none of growzoo's models. Add the --config that trained it."
                )
            raise ValueError(f"No model is chosen. Add --config with one of: {', '.join(presets.names())}.")
        if self.verb != "fit":
            self.refuse(THRESHOLD_OPTIONS, "zoo fit sets the threshold, also for a finished run's last.ckpt")
            self.refuse(["refit"], "only zoo fit trains")
        for typed, other in (("threshold", "costs"), ("costs", "threshold")):
            if typed in self.given and other not in self.given:
                self.config[other] = None  # that of a config file or of the run that is resumed
        for name in self.given:
            # The parser drops the options of a class when a later argument names another.
            group, option, *_ = *name.split("."), ""
            if group in ("model", "data") and option not in ("", "class_path", "dict_kwargs", "init_args"):
                spec = self.config[group]
                if spec is None or option not in spec.get("init_args", ()):
                    self.refuse([name], f"a later argument chooses another {group} class")
        if self.checkpoint:
            self.config.ckpt_path = str(self.checkpoint.path.absolute())
            require_agreement(self.plain_config(), self.checkpoint, resuming=self.verb == "fit")

    def before_instantiate_classes(self) -> None:
        data = self.config.get("data")
        if data is None or data.class_path != TABLE:
            return
        options = data.init_args
        for name in FILE_OPTIONS:
            if (path := options[name]) is not None:
                if not isinstance(path, str | Path):  # YAML has made something else of the name
                    path = self.given.get(f"data.{name}", str(path))
                # Absolute, so that the saved config runs from any folder.
                options[name] = Path(path).expanduser().absolute()
        if all(options[name] is None for name in (*FILE_OPTIONS, "openml_id")):
            if self.config.model.class_path.startswith("zoo."):
                raise ValueError(
                    "No data is chosen. Add --data.path FILE with --data.target COLUMN, "
                    "or a built-in set such as --data IrisDataModule."
                )
            self.config.data = None  # anyone else's module may bring its own DataLoaders

    def instantiate_classes(self) -> None:
        """Builds all but the Trainer, which a verb makes when it has its own callbacks ready."""
        try:
            self.config_init = self.parser.instantiate(self.config)
        except (ValueError, TypeError, MisconfigurationException) as error:
            raise ValueError(first_cause(error)) from error
        self.model, self.datamodule = self.config_init.model, self.config_init.get("data")
        self.callbacks: list[Callback] = configured_callbacks(self.config_init)
        self.has_progress_bar = any(isinstance(each, ProgressBar) for each in self.callbacks)
        if self.checkpoint and self.checkpoint.model_name in zoo.__all__:
            self.model = self.checkpoint.model.train()
            if self.model.schema is not None and hasattr(self.datamodule, "use_schema"):
                self.datamodule.use_schema(self.model.schema)
        has_loss_for_numbers = isinstance(getattr(self.model, "loss", None), Loss)
        if has_loss_for_numbers and isinstance(self.datamodule, TabularDataModule):
            self.datamodule.task = self.datamodule.task or "regression"  # or counts may be taken for classes
        for callback in self.callbacks:
            if isinstance(callback, ArchitectureCallback):
                callback.find_target(self.model)  # refuses a wrong pairing before the data is read
        if self.config.get("optimizer"):
            self._replace_optimizer()
        elif self.config.get("lr_scheduler"):
            raise ValueError("--lr_scheduler needs an optimizer to drive, as in --optimizer Adam.")

    def make_trainer(self, *callbacks: Callback, **overrides: Any) -> Trainer:
        options = self.config_init.trainer.as_dict() | {"enable_progress_bar": self.has_progress_bar}
        try:
            trainer = Trainer(**options | overrides | {"callbacks": [*callbacks, *self.callbacks]})
        except (MisconfigurationException, RuntimeError, TypeError, ImportError) as error:
            raise ValueError(error) from error
        if not options["plugins"]:
            trainer.strategy.checkpoint_io = WholeFileIO()
        return trainer

    def refuse(self, options: Iterable[str], reason: str) -> None:
        """Stop if the command line has one of `options`, which this run would not use."""
        for name in options:
            if name in self.given:
                raise ValueError(f"--{name} would have no effect, since {reason}. Leave it out.")

    def is_training_file(self, path: Path) -> bool:
        """Whether a file has the name or the contents of the one that the checkpoint was trained on."""
        assert self.checkpoint is not None
        saved = self.checkpoint.data_options.get("path")
        same_name = isinstance(saved, str) and Path(saved).resolve() == path.expanduser().resolve()
        return same_name or self.checkpoint.was_trained_on(path)

    def config_text(self) -> str:
        return str(self.parser.dump(self.config, skip_validation=True))

    def plain_config(self) -> Config:
        config: Config = yaml.safe_load(self.config_text())
        return config

    def _replace_optimizer(self) -> None:
        if isinstance(self.model, GradientModule):
            # Adam's plan has more steps than that of the model's own optimizer.
            self.model.optimizer_name = "adam"
        # Lightning's own CLI would make it now, before the data has given the model its parameters.
        self.model.configure_optimizers = partial(_configure_optimizers, self.model, self.plain_config())

    def _parse(self, argv: Sequence[str], ckpt_path: str | None) -> None:
        base: Config = {"data": {"class_path": TABLE}}
        if ckpt_path:
            self.checkpoint = Checkpoint(ckpt_path)
            recorded = recorded_config(self.checkpoint, resuming=self.verb == "fit")
            if self.verb != "fit" and self._names_other_rows():
                recorded.pop("data", None)
            base |= recorded
        self.config = self.parser.parse_args(argv, self.parser.parse_object(base, defaults=False))

    def _names_other_rows(self) -> bool:
        """Whether the command names another file, for which the saved separator, encoding and so on may be wrong."""
        if "data.path" in self.given:
            return not self.is_training_file(Path(self.given["data.path"]))
        return "data.val_path" in self.given or "data.test_path" in self.given


def _trainer_defaults(verb: str) -> dict[str, Any]:
    # One device, unless torchrun has started more.
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    defaults = {
        # Apple's GPUs lack the float64 that growth computes in.
        "accelerator": "cpu" if torch.backends.mps.is_available() else "auto",
        "devices": devices,
        "num_nodes": int(os.environ["WORLD_SIZE"]) // devices if "LOCAL_WORLD_SIZE" in os.environ else 1,
        "enable_model_summary": False,
    }
    return defaults | ({"max_epochs": MAX_EPOCHS} if verb == "fit" else {})


def _configure_optimizers(model: LightningModule, config: Config) -> Any:
    optimizer = instantiate_class(model.parameters(), config["optimizer"])
    scheduler = instantiate_class(optimizer, config["lr_scheduler"]) if config.get("lr_scheduler") else None
    return LightningCLI.configure_optimizers(model, optimizer, scheduler)
