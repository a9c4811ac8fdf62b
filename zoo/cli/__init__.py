"""The `zoo` command. A verb is a module here with a `run(argv)`, imported only when it is called."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from zoo.cli.messages import complain, quiet_libraries

VERBS = {
    "fit": "Train a model from a preset or a YAML file, and score it on held-out rows.",
    "validate": "Score a checkpoint on its validation rows, or on another file.",
    "test": "Score a checkpoint on its test rows, or on another file.",
    "predict": "Write a checkpoint's predictions for a file, as CSV.",
    "show": "Print a checkpoint's rules or structure, or write its pictures and an HTML report.",
    "explain": "Say why a soft tree answers as it does for some rows, and what would flip the answer.",
    "export": "Write a checkpoint as ONNX, or its hard tree as JSON or as a Python function.",
    "configs": "List the presets, or print one to copy.",
    "compare": "Cross-validate presets, config files and scikit-learn models on shared folds.",
    "reproduce": "Rerun a study, and print its cells beside the published ones.",
}

_HELP = """\
usage: zoo VERB [options]

Tabular models that find their own size.

{verbs}

For example:
  zoo fit --config gal --data VehicleDataModule
  zoo fit --config soft_tree --data.path loans.csv --data.target status
  zoo predict --ckpt_path runs/version_0/best.ckpt --data.path new.csv --output predictions.csv

`zoo VERB --help` lists a verb's options."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a verb, and return the exit code. Bad input ends in one line on standard error."""
    verb, *options = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        with quiet_libraries():
            _run(verb, options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has all it wants, as with `| head`. Python would fail again on flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, FloatingPointError) as error:
        complain("error", error)
        return 1 if isinstance(error, FloatingPointError) else 2
    except KeyboardInterrupt as interrupt:
        complain("stopped", str(interrupt) or "Interrupted.")
        return 130
    except SystemExit as request:
        return int(request.code or 0)
    return 0


def _run(verb: str, options: list[str]) -> None:
    if verb in VERBS:
        import_module(f"zoo.cli.{verb}").run(options)
    elif verb in ("-h", "--help"):
        print(_HELP.format(verbs="\n".join(f"  {name:<10} {summary}" for name, summary in VERBS.items())))
    else:
        raise ValueError(f"{verb!r} is not a verb. Start with one of: {', '.join(VERBS)}.")
