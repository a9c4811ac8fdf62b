"""The `zoo` command. Each verb is a module of `verbs/`, imported only when it is called."""

import errno
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from zoo.cli.terminal import complain, quiet_libraries, set_output_encoding

# Lets Python callers import a verb as `zoo.cli.fit`.
__path__.append(str(Path(__file__).with_name("verbs")))

VERBS = {
    "fit": "Train a model from a preset or a YAML file, and score it on held-out rows.",
    "validate": "Score a checkpoint on its validation rows, or on another file.",
    "test": "Score a checkpoint on its test rows, or on another file.",
    "predict": "Write a checkpoint's predictions for a file, as CSV.",
    "show": "Print a checkpoint's rules or structure, or write its pictures and an HTML report.",
    "explain": "Say why a model answers as it does for some rows and, of a soft tree, what would flip it.",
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

`zoo VERB --help` lists a verb's options. Add --traceback to see where an error came from."""

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a verb, and return the exit code. Bad input ends in one line on standard error."""
    words = sys.argv[1:] if argv is None else argv
    verb, *options = [word for word in words if word != "--traceback"] or ["--help"]
    set_output_encoding()
    try:
        with quiet_libraries():
            _run(verb, options)
    except BrokenPipeError:  # the reader has all it wants, as with `| head`
        return 141
    except KeyboardInterrupt as interrupt:
        complain("stopped", str(interrupt) or "Interrupted.")
        return 130
    except SystemExit as request:
        return int(request.code or 0)
    except Exception as error:
        problem = _full_disk(error) or error
        if "--traceback" in words or not isinstance(problem, ValueError | OSError | FloatingPointError):
            raise
        complain("error", problem)
        return 1 if isinstance(problem, FloatingPointError) else 2
    return 0


def _run(verb: str, options: list[str]) -> None:
    try:
        if verb in VERBS:
            import_module(f"zoo.cli.verbs.{verb}").run(options)
        elif verb in ("-h", "--help"):
            print(_HELP.format(verbs="\n".join(f"  {name:<10} {summary}" for name, summary in VERBS.items())))
        else:
            raise ValueError(f"{verb!r} is not a verb. Start with one of: {', '.join(VERBS)}.")
    finally:
        try:
            sys.stdout.flush()
        except OSError:
            # Python would try again at exit, and print a second error.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def _full_disk(error: BaseException | None) -> OSError | None:
    """Libraries, torch among them, wrap a failed write in errors of their own."""
    if error is None or (isinstance(error, OSError) and error.errno in _NO_ROOM):
        return error
    return _full_disk(error.__cause__ or error.__context__)
