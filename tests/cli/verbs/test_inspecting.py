import json
import re
import shutil
from pathlib import Path

import pytest

from tests.helpers import quiet_trainer
from tests.inspection.tables import messy_table, new_rows
from zoo import SoftDecisionTree
from zoo.checkpoints import load_model
from zoo.cli import main
from zoo.datamodules import TableDataModule


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    messy_table().drop(columns="amount").to_parquet(folder / "kept.parquet")
    shutil.copy(folder / "kept.parquet", folder / "train.parquet")
    options = ["--data.path", str(folder / "train.parquet"), "--trainer.default_root_dir", str(folder)]
    options += ["--data.target", "status", "--trainer.max_epochs", "5"]
    assert main(["fit", "--config", "readable_tree", *options]) == 0
    return folder


@pytest.fixture
def zoo(folder, capsys):
    """Runs a verb on the checkpoint, and gives what it printed: to standard error, if it is to fail."""
    shutil.copy(folder / "kept.parquet", folder / "train.parquet")

    def run(verb, *options, fails=False):
        capsys.readouterr()
        assert main([verb, str(folder / "version_0/best.ckpt"), *map(str, options)]) == (2 if fails else 0)
        out, err = capsys.readouterr()
        assert not fails or (out, err.count("\n")) == ("", 1)
        return err if fails else out

    return run


@pytest.mark.parametrize("mishap", [Path.unlink, lambda path: messy_table(seed=5).to_parquet(path)])
def test_show_gives_the_same_rules_without_its_data(zoo, folder, mishap):
    before = zoo("show")
    assert "On 80 test rows: soft tree accuracy" in before
    mishap(folder / "train.parquet")
    after = zoo("show")
    assert "Row counts and scores are lacking" in after
    assert "test rows" not in after
    assert "Importance by column" in after
    assert re.sub("  # .*", "", after).split("\n\n")[:3] == re.sub("  # .*", "", before).split("\n\n")[:3]
    assert zoo("show", "--data.path", folder / "kept.parquet") == before
    assert "is not the file" in zoo("show", "--data.path", folder / "train.parquet", fails=True)
    assert "lacking" in zoo("show", "--output", "report.html")
    assert "made-up rows" in zoo("export", "--output", "tree.json")
    assert "has gone or changed" in zoo("explain", fails=True)


def test_show_writes_by_suffix(zoo):
    zoo("show", "--output", "rules.txt")
    assert Path("rules.txt").read_text("utf-8") == zoo("show")
    zoo("show", "--output", "history.png", "--picture", "history")
    assert Path("history.png").read_bytes().startswith(b"\x89PNG")
    assert "needs a file" in zoo("show", "--picture", "tree", fails=True)


def test_a_checkpoint_of_rows_in_memory_shows_too(capsys):
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(SoftDecisionTree(), TableDataModule(messy_table(), "status"))
    trainer.save_checkpoint("tree.ckpt")
    assert main(["show", "--ckpt_path", "tree.ckpt"]) == 0
    assert "rows in memory" in capsys.readouterr().out
    assert main(["show"]) == 2


def test_explain_numbers_the_rows_of_the_file(zoo, folder):
    rows = new_rows(30)
    rows.to_parquet("new.parquet")
    options = "--data.path", "new.parquet", "--format", "json"
    everything = json.loads(zoo("explain", *options, "--freeze", "age,joined", "--toward", "bad"))
    assert [each["prediction"] for each in everything] == load_model(folder / "version_0/best.ckpt").predict(
        rows
    ).tolist()
    flips = [
        each["counterfactual"]
        for each in everything
        if each["counterfactual"] and each["prediction"] != "bad"
    ]
    assert {flip["prediction"] for flip in flips} == {"bad"}
    assert not any({"age", "joined"} & flip["changes"].keys() for flip in flips)
    chosen = json.loads(zoo("explain", *options, "--rows", "30,2-3"))
    assert [(each["row"], each["leaf"]) for each in chosen] == [
        (at, everything[at - 1]["leaf"]) for at in (2, 3, 30)
    ]
    assert "no row 31: the data has 30" in zoo("explain", *options, "--rows", "1,31", fails=True)


def test_explain_takes_five_held_out_rows_by_default(zoo):
    assert len(re.findall(r"^Row \d+: ", zoo("explain"), re.MULTILINE)) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--rows 0", "counted from 1"),
        ("--rows 5-2", "counted from 1"),
        ("--freeze agee", "Did you mean 'age'"),
        ("--data.header maybe", "neither true nor false"),
        ("--data.header true --data.path absent.csv", "absent.csv"),
    ],
)
def test_explain_names_bad_options(zoo, options, message):
    assert message in zoo("explain", *options.split(), fails=True)


def test_export_reports_its_agreement_on_held_out_rows(zoo):
    agreement = re.search(r"agreement ([\d.]+)", zoo("show"))[1]
    assert f"On 80 rows, its agreement with the model is {agreement}," in zoo(
        "export", "--output", "out/tree.py"
    )
    assert Path("out/tree.py").read_text("utf-8").startswith("def predict(row")
