"""Labels and names stay text, on the command line and in a config."""

from pathlib import Path

import pytest

from zoo.cli.lightning import ZooCLI
from zoo.datamodules import positions

LABELS = [
    ("no", "yes"),
    ("Off", "On"),
    ("010", "8"),
    ("1:30", "2024-01-31"),
    ("1.10", "1.1"),
    ("0x1F", "1_000"),
    ("0", "1"),
    ("false", "true"),
]


def parsed(*argv):
    return ZooCLI("fit", ["--config", "knn", "--data.path", "t.csv", *argv])


@pytest.mark.parametrize("labels", LABELS)
def test_labels_stay_text(labels):
    first, second = labels
    by_label = f"{{{first}: 10, {second}: 1}}"
    Path("mine.yaml").write_text(
        f"positive: {first}\ncosts: {by_label}\ndata:\n  init_args:\n    target: {first}\n    ignore: [{second}]\n"
        f"    class_weight:\n      {first}: 10\n      {second}: 1\n"
    )
    typed = parsed(
        "--positive",
        first,
        f"--costs={by_label}",
        "--data.class_weight",
        by_label,
        "--data.target",
        first,
        "--data.ignore",
        second,
    )
    Path("saved.yaml").write_text(typed.config_text())
    for cli in (typed, parsed("--config", "mine.yaml"), parsed("--config", "saved.yaml")):
        assert positions([cli.config.positive], labels) == [0]
        assert positions(cli.config.costs, labels) == positions(cli.datamodule.class_weight, labels) == [0, 1]
        assert [*cli.config.costs.values()] == [*cli.datamodule.class_weight.values()] == [10, 1]
        assert (cli.datamodule.target, cli.datamodule.roles["ignore"]) == (first, [second])


def test_a_run_with_yes_and_no_is_trained_and_resumed(zoo, loans):
    loans(120).replace({"paid": "no", "007": "yes"}).to_csv("t.csv", index=False)
    options = "--positive yes --threshold 0.4 --data.class_weight '{no: 10, yes: 1}'"
    line = f"fit --config gal --data.path t.csv --data.target status --trainer.max_epochs 1 {options}"
    assert "'yes' is predicted from" in zoo(line)
    assert "'yes' is predicted from" in zoo("fit --ckpt_path runs/version_0/last.ckpt")
