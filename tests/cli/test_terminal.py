"""Users' text on its way to a terminal, or through another encoding."""

import csv
import io
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from zoo.cli.terminal import quiet_libraries
from zoo.output import printable


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line_that_cannot_drive_the_terminal(capsys):
    with quiet_libraries():
        warnings.warn("two\nlines \x1b[2J", stacklevel=1)
        warnings.warn("for developers", DeprecationWarning, stacklevel=1)
    assert capsys.readouterr().err == "zoo: warning: two lines \\x1b[2J\n"


@pytest.mark.parametrize("text", ["yaş", "1\u00a0000", "می\u200cخواهم", "東京\u3000都", "a\\b"])
def test_text_in_any_script_is_left_alone(text):
    assert printable(text) == text


def test_control_characters_are_escaped_on_a_terminal_and_kept_in_a_file(zoo, monkeypatch):
    x, cell = np.linspace(-1, 1, 60), "a\x1b[2J\x9b\x07\u202eb"
    columns = {f"x{cell}": x, f"id{cell}": cell, "y": np.where(x < 0, cell, "other")}
    pd.DataFrame(columns).to_csv("rows.csv", index=False)
    printed = [zoo("fit --config soft_tree --data.path rows.csv --data.target y --trainer.max_epochs 2")]
    checkpoint = "--ckpt_path runs/version_0/best.ckpt"
    predict = f"predict {checkpoint} --keep 'id{cell}'"
    header, first, *_ = csv.reader(io.StringIO(zoo(predict)))
    assert (header[1], header[-1], first[0], first[-1]) == (cell, f"id{cell}", cell, cell)

    monkeypatch.setattr(sys.stdout.buffer, "isatty", lambda: True)
    printed += map(zoo, [predict, f"show {checkpoint}", f"explain {checkpoint} --rows 1"])
    assert all(each.replace("\n", "").isprintable() for each in printed)
    assert printed[1].count(r"a\x1b[2J\x9b\x07\u202eb") >= 60


def test_a_run_and_its_rerun_work_where_the_locale_is_not_utf8():
    x = np.linspace(-1, 1, 40)
    pd.DataFrame({"yaş": x, "größe": 2 * x}).to_csv("rows.csv", index=False)
    config = "{data: {init_args: {path: rows.csv, target: größe}}, trainer: {max_epochs: 1}}"
    Path("mine.yaml").write_text(config, encoding="utf-8")
    script = (
        "from zoo.cli import main; "
        "exit(main('fit -c gal -c mine.yaml'.split()) or main('fit -c runs/version_0/config.yaml'.split()))"
    )
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | locale, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.decode().count("yaş") == done.stdout.decode().count("'größe'") == 2
