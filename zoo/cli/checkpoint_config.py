"""The settings that a command takes from its checkpoint, and the check that the command line agrees with them."""

from pathlib import Path
from typing import Any

import zoo
from zoo import callbacks
from zoo.checkpoints.reading import FILE_OPTIONS, Checkpoint, class_name, configured_callbacks
from zoo.decisions.steps import THRESHOLD_OPTIONS

Config = dict[str, Any]

# The Trainer's options that change what is learnt. A resumed run and `zoo compare` keep these. The others, such as
# devices, loggers and folders, belong to the machine.
TRAINING_OPTIONS = (
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "limit_train_batches"),
    *("limit_val_batches", "val_check_interval", "check_val_every_n_epoch"),
    *("precision", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"),
)
_SCHEMA_OPTIONS = ("task", "ignore", "categorical", "numeric", "text")


def recorded_config(checkpoint: Checkpoint, resuming: bool) -> Config:
    """The checkpoint's own settings, in the form of a config file that names none but our classes."""
    config: Config = {}
    if checkpoint.model_name in zoo.__all__:
        options = dict(checkpoint.model.hparams) | checkpoint.model_options
        config["model"] = {"class_path": f"zoo.{checkpoint.model_name}", "init_args": options}
    if name := checkpoint.data_name:
        options = {
            key: Path(str(value)) if value and key in FILE_OPTIONS else value
            for key, value in checkpoint.data_options.items()
        }
        config["data"] = {"class_path": f"zoo.datamodules.{name}", "init_args": options}
    with checkpoint.blamed():
        if run := checkpoint.run_config:
            config["seed_everything"] = run["seed_everything"]
        if run and resuming:
            config |= {name: run[name] for name in THRESHOLD_OPTIONS if run.get(name) is not None}
            trainer = run["trainer"]
            config["trainer"] = {name: trainer[name] for name in TRAINING_OPTIONS if name in trainer}
            config["trainer"]["callbacks"] = [
                each for each in configured_callbacks(run) if _names_only_ours(each)
            ]
    return config


def require_agreement(config: Config, checkpoint: Checkpoint, resuming: bool) -> None:
    """Raises ValueError for an option that differs from the checkpoint's, which would silently replace it."""
    if resuming and "optimizer_states" not in checkpoint.contents:
        raise ValueError(f"{checkpoint.path} holds only weights. Resume from a run's last.ckpt.")
    recorded = recorded_config(checkpoint, resuming)
    pairs: dict[str, tuple[Any, Any]] = {
        key: (config[key], recorded[key]) for key in ("model", "seed_everything") if key in recorded
    }
    data, trained = (_options(each.get("data")) for each in (config, recorded))
    fixed = data.keys() - FILE_OPTIONS if resuming else _SCHEMA_OPTIONS
    for name in fixed:
        if data.get(name) is not None and name in trained:
            pairs[f"data.{name}"] = _as_words(data[name]), _as_words(trained[name])
    if resuming:
        with checkpoint.blamed():
            pairs |= _training_pairs(config, checkpoint)
    for key, (given, saved) in pairs.items():
        if difference := _first_difference(key, given, saved):
            advice = (
                "Resume with the run's own --config config.yaml, or start a new run without --ckpt_path."
                if resuming
                else "Leave that option out."
            )
            raise ValueError(f"{checkpoint.path} was trained with {difference}. {advice}")


def _training_pairs(config: Config, checkpoint: Checkpoint) -> dict[str, tuple[Any, Any]]:
    """The (given, saved) values of the optimizer, the scheduler and each of the run's callbacks, by name."""
    given = {class_name(each): each for each in configured_callbacks(config)}
    if not (run := checkpoint.run_config):
        names = (key.partition("[")[0] for key in checkpoint.resizers)
        missing = [name for name in names if name not in given]
        return {"the callback": (None, missing[0])} if missing else {}
    pairs = {key: (config.get(key), run.get(key)) for key in ("optimizer", "lr_scheduler")}
    for saved in configured_callbacks(run):
        if (name := class_name(saved)) not in given:
            pairs["the callback"] = None, name
        elif name in callbacks.__all__ and saved not in configured_callbacks(config):
            pairs[name] = given[name], saved
    return pairs


def _first_difference(key: str, given: Any, saved: Any) -> str | None:
    if _is_class(given) and _is_class(saved) and class_name(given) == class_name(saved):
        options = _options(given)
        differences = (
            _first_difference(f"{key}.{name}", options.get(name, value), value)
            for name, value in _options(saved).items()
        )
        return next(filter(None, differences), None)
    given, saved = (class_name(each) if _is_class(each) else each for each in (given, saved))
    if given == (list(saved) if isinstance(saved, tuple) else saved):
        return None
    return f"{key} {saved}" + ("" if given is None else f", not {given}")


def _names_only_ours(value: Any) -> bool:
    """Whether parsing `value` as a callback's options can import nothing but `zoo.callbacks`."""
    if isinstance(value, dict):
        options = _options(value)
        return (
            value.keys() <= {"class_path", "init_args"}
            and value.get("class_path") in [f"zoo.callbacks.{name}" for name in callbacks.__all__]
            and all(name.isidentifier() and _names_only_ours(each) for name, each in options.items())
        )
    if isinstance(value, list):
        return all(map(_names_only_ours, value))
    # Where an option takes an object, the parser would take a dotted word for a class to import.
    return value.isidentifier() if isinstance(value, str) else isinstance(value, int | float | None)


def _is_class(value: Any) -> bool:
    return isinstance(value, dict) and "class_path" in value


def _options(spec: Config | None) -> Config:
    return (spec or {}).get("init_args") or {}


def _as_words(value: Any) -> Any:
    """A DataModule saves "age,3" as ["age", "3"]."""
    return ",".join(map(str, value)) if isinstance(value, list) else value
