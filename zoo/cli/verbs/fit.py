"""`zoo fit`"""

import atexit
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

from zoo.callbacks.scheduling.deadline import Deadline
from zoo.checkpoints import Checkpoint
from zoo.cli.decisions import decide, decision_lines, decisions_of
from zoo.cli.lightning import ZooCLI
from zoo.cli.run_folder import RUN_NAME, RunCheckpoints, keeps_last_epoch, new_run_folder
from zoo.cli.terminal import say
from zoo.cli.training_log import (
    Split,
    TrainingLog,
    cross_validated_lines,
    device_line,
    model_line,
    score_lines,
)
from zoo.datamodules import TabularDataModule
from zoo.decisions import Decisions
from zoo.fitting import interruptible, watches_validation
from zoo.models.base import TabularModule
from zoo.output import printable, write_file

_EXAMPLES = """
zoo fit --config gal --data VehicleDataModule
zoo fit --config soft_tree --data.path loans.csv --data.target status
zoo fit --config gal --data IrisDataModule --UnitInsertion.max_hidden 8 --model.lr 0.01
zoo fit --config gal --data.path payments.csv --data.target fraud --threshold f1
zoo fit --config gal_ensemble --data.path sales.csv --data.target sold --refit true
zoo fit --ckpt_path runs/version_0/last.ckpt
zoo fit --data.help TableDataModule
"""


def run(argv: list[str]) -> None:
    clock, cli = Deadline(), ZooCLI("fit", argv, _EXAMPLES)
    _require_same_rows(cli)
    again = _refit_arguments(cli) if cli.config.refit else None
    trainer = _fit(cli, clock, scored=True)
    if again:
        if trainer.is_global_zero:
            say(
                "",
                "Training again, with the test rows. Expect the new model to do about as well as the one above.",
            )
        _fit(ZooCLI("fit", again), Deadline(), scored=False)


def _refit_arguments(cli: ZooCLI) -> list[str]:
    """The arguments of the same run without test rows.

    If it needs validation rows, they are drawn at random and not by time, so that it trains on the latest rows too.
    """
    data, model = cli.datamodule, cli.model
    if not (isinstance(data, TabularDataModule) and isinstance(model, TabularModule)):
        raise ValueError("--refit needs one of growzoo's models, on one of zoo.datamodules.")
    if not len(data.positions("test")) or "test" in data.source.given:
        raise ValueError("--refit would have no effect, since no rows of the training table are tested on.")
    decisions = decisions_of(cli.config, model, data)
    validates = any(map(watches_validation, cli.callbacks)) or (
        decisions and decisions.needs_validation(model)
    )
    split = {"time": False} if validates else {"time": data.splitter.time, "val_fraction": 0}
    config: dict[str, Any] = cli.plain_config() | {"refit": False, "ckpt_path": None}
    config["data"]["init_args"] |= {"test_fraction": 0, "fold": None, **split}
    config["trainer"]["default_root_dir"] = str(_root(cli))
    return ["--config", yaml.safe_dump(config)]


def _fit(cli: ZooCLI, clock: Deadline, *, scored: bool) -> Trainer:
    decisions, options = decisions_of(cli.config, cli.model, cli.datamodule), cli.config.trainer
    leaves_files = not (options.fast_dev_run or options.barebones)
    saves = leaves_files and options.enable_checkpointing is not False
    config_text = cli.config_text()
    saver = RunCheckpoints(yaml.safe_load(config_text)) if saves else None
    default_logger, root = options.logger in (None, True), _root(cli)
    silent = options.barebones or options.enable_progress_bar is False
    log = None if silent or cli.has_progress_bar else TrainingLog()
    trainer = cli.make_trainer(
        *filter(None, [saver, log, clock if options.max_time else None]),
        default_root_dir=root,
        logger=False if default_logger else cli.config_init.trainer.logger,
    )
    summary = cli.datamodule.summary() if isinstance(cli.datamodule, TabularDataModule) else []
    if trainer.is_global_zero:
        say(*summary, device_line(trainer))

    # The other ranks write nothing, and learn the folder from the first.
    writes = leaves_files and trainer.is_global_zero
    with new_run_folder(root) if writes else nullcontext(root) as folder:
        if leaves_files and default_logger:
            trainer.logger = logger = CSVLogger(root, name="", version=folder.name)
            _ = logger.experiment  # opened while the folder is empty, or it warns
        if writes:
            write_file(folder / "config.yaml", config_text)
        if saver:
            saver.folder = folder
        with _naming_last_checkpoint(saver, cli):
            trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=cli.ckpt_path, weights_only=True)
    _report(trainer, cli, saver, decisions, scored)
    if trainer.strategy.launcher:
        # Not now: under torchrun, a later fit in this process could not form another group.
        atexit.register(_close_process_group)
    return trainer


def _close_process_group() -> None:
    """Lightning does this for NCCL alone, and a worker that exits with Gloo's threads running may abort."""
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _require_same_rows(cli: ZooCLI) -> None:
    """Refuses to resume on other data, whose held-out rows might be some that the model has already learnt."""
    if cli.checkpoint is None or cli.checkpoint.data_name is None:
        return
    path = getattr(cli.datamodule, "path", None)
    if type(cli.datamodule).__name__ != cli.checkpoint.data_name or (path and not cli.is_training_file(path)):
        trained_on = cli.checkpoint.data_options.get("path") or cli.checkpoint.data_name
        raise ValueError(
            f"{cli.ckpt_path} was trained on {trained_on}. For other rows, start a new run without --ckpt_path."
        )


def _root(cli: ZooCLI) -> Path:
    """The folder of the run folders. A resumed run goes beside the one that it continues."""
    if given := cli.config.trainer.default_root_dir:
        if "://" in str(given):
            raise ValueError(f"--trainer.default_root_dir must be a local folder, not {given}.")
        return Path(given).expanduser()
    if cli.checkpoint and RUN_NAME.fullmatch(cli.checkpoint.path.parent.name):
        return cli.checkpoint.path.parent.parent
    return Path("runs")


@contextmanager
def _naming_last_checkpoint(saver: RunCheckpoints | None, cli: ZooCLI) -> Iterator[None]:
    """Turns whatever ends training early into an error of one line, which names the checkpoint that is left."""

    def last() -> Path | None:
        return saver.last if saver and saver.last.exists() else cli.ckpt_path

    try:
        with interruptible():
            yield
    except FloatingPointError as error:
        kept = f"The last good checkpoint is {last()}." if last() else "No checkpoint was written."
        raise FloatingPointError(f"{error} {kept}") from error
    except (MisconfigurationException, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not str(error).startswith("Early stopping conditioned on"):
            raise
        raise ValueError(error) from error
    except (KeyboardInterrupt, SIGTERMException):  # the latter would exit with the code of success
        advice = f"Resume with: zoo fit --ckpt_path {shlex.quote(str(last()))}"
        raise KeyboardInterrupt(advice if last() else "") from None


def _report(
    trainer: Trainer, cli: ZooCLI, saver: RunCheckpoints | None, decisions: Decisions | None, scored: bool
) -> None:
    """Takes the model to use, gives it its threshold or intervals, and prints its scores."""
    idle = cli.checkpoint and trainer.global_step == cli.checkpoint.contents.get("global_step")
    lines = ["That run had finished, so nothing more was trained."] if idle else []
    if trainer.strategy.launcher and not torch.distributed.is_initialized():
        # Spawned workers logged through copies, and a CSVLogger cannot add to a file that it did not begin.
        trainer.loggers = []
    best = saver.best if saver and not keeps_last_epoch(trainer) else None
    if decisions:
        # `last.ckpt` holds the same weights as `best.ckpt` only if the run kept its last epoch.
        same_model = [saver.best] + [saver.last] * (best is None) if saver and trainer.is_global_zero else []
        if best:
            Checkpoint(best).load_into(cli.model)
        decide(decisions, cli.model, cli.datamodule, same_model)
        best = None  # it is loaded now
    if scored:
        held_out = _held_out_lines(trainer, cli, best)
        lines += cross_validated_lines(cli.model) + held_out
    else:
        lines += decision_lines(cli.model, cli.datamodule, "train")
    if trainer.is_global_zero:
        say(*lines, model_line(cli.model))
        if saver:
            print(printable(f"Checkpoint: {saver.best}"))  # unwrapped, to be copied


def _held_out_lines(trainer: Trainer, cli: ZooCLI, best: Path | None) -> list[str]:
    """Scores the test rows, or else the validation rows, after loading `best` if there is one."""
    data = cli.datamodule
    splits: dict[Split, str] = {"test": "test_step", "val": "validation_step"}
    for split, step in splits.items():
        has_loader = any(is_overridden(f"{split}_dataloader", each) for each in (data, cli.model))
        has_rows = not isinstance(data, TabularDataModule) or len(data.indices[split])
        if not (has_loader and has_rows and is_overridden(step, cli.model)):
            continue
        score = trainer.test if split == "test" else trainer.validate
        if results := score(cli.model, datamodule=data, ckpt_path=best, verbose=False, weights_only=True):
            return score_lines(split, results[0], data, cli.model) + decision_lines(cli.model, data, split)
    return ["No rows were held out, so there is no score.", *decision_lines(cli.model, data, "train")]
