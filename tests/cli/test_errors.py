import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from zoo.cli import main

IRIS = "fit --config gal --data IrisDataModule"
TABLE = "fit --config gal --data.path"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("fit --config gall", "The presets are: "),
        ("fit --config gal", "Add --data.path FILE"),
        ("fit --data IrisDataModule", "Add --config with one of"),
        ("fit --config gal --data IrisDatamodule", "Did you mean IrisDataModule?"),
        ("fit --config gal --data Flowers", "Choose from: BreastCancerDataModule"),
        ("fit --config gal --data nowhere.Data", "No module named 'nowhere'"),
        ("fit --config gal --data rows.csv", "use --data.path rows.csv"),
        ("fit --config rows.csv", "A config must be YAML"),
        ("fit --config '{model: {class_path: GALNetwor}}'", "Did you mean GALNetwork?"),
        ("fit --config '{trainer: {max_epoch: 1}}'", "Did you mean trainer.max_epochs?"),
        ("fit --config '{model: 1'", "line 1, column 1"),
        ("fit --config loop.yaml", "loop.yaml includes itself"),
        ("fit --model.lr 1", "Choose the class first"),
        (f"{IRIS} --model.depth 3", "'depth' is not accepted. Choose from: n_features, n_outputs"),
        (f"{IRIS} --model.activation gelu", "'sigmoid', 'relu']. Got value: gelu"),
        (f"{IRIS} --model.lr fast", "model: lr: Expected a <class 'float'>. Got value: fast"),
        (f"{IRIS} --model.lr -1", "lr must be at least 0, not -1.0"),
        (f"{IRIS} --model.initial_hidden 1000000000", "at most 65,536"),
        (f"{IRIS} --model.lr 1e30", "No checkpoint was written"),
        (f"{IRIS} --model SoftDecisionTree", "A tree grows with TreeDeepening"),
        ("fit --config soft_tree --model GALNetwork --data IrisDataModule", "grows with UnitInsertion"),
        ("fit --config soft_tree --model.depth 40 --data IrisDataModule", "limit of 65,536 leaves"),
        (f"{IRIS} --max_epochs 3", "Did you mean trainer.max_epochs?"),
        (f"{IRIS} --trainer.max_epochs many", "trainer.max_epochs: Expected a <class 'int'>"),
        (f"{IRIS} --trainer.max_epochs", "expected one argument"),
        (f"{IRIS} --trainer.accelerator abacus", "cpu"),
        (f"{IRIS} --trainer.val_check_interval 1000", "val_check_interval"),
        (f"{IRIS} --trainer.default_root_dir memory://runs", "must be a local folder"),
        (f"{IRIS} --trainer.default_root_dir rows.csv/runs", "Not a directory"),
        (f"{IRIS} --trainer.callbacks.max_hidden 3", "'max_hidden' is not accepted"),
        (f"{IRIS} --trainer.callbacks+=Prunning", "Did you mean Pruning?"),
        (f"{IRIS} --trainer.callbacks+=EarlyStopping --EarlyStopping.monitor loss", "`val_loss`"),
        (f"{IRIS} --TreeDeepening.max_depth 3", "(UnitInsertion, Pruning)"),
        (f"{IRIS} --UnitInsertion.max_hiden 3", "Did you mean max_hidden?"),
        (f"{IRIS} --UnitInsertion.growth_policy best", "'validation']. Got value: best"),
        (f"{IRIS} --UnitInsertion.growth_policy validation --data.val_fraction 0", "needs validation data"),
        (f"{IRIS} --optimizer Adm", "Did you mean Adam?"),
        (f"{IRIS} --lr_scheduler StepLR --lr_scheduler.step_size 1", "--optimizer Adam"),
        (f"{TABLE} rows.csv --data IrisDataModule", "--data.path would have no effect"),
        (f"{TABLE} rows.csv", "'x', 'y'"),
        (f"{TABLE} rows.csv --data.target z", "no column 'z'"),
        (f"{TABLE} rows.csv --data.target y", "one class"),
        (f"{TABLE} none.csv --data.target y", "none.csv"),
        (f"{TABLE} empty.csv --data.target y", "empty.csv"),
        ("test", "needs a checkpoint"),
        ("test --ckpt_path none.ckpt", "none.ckpt: No such file"),
        ("predict --ckpt_path rows.csv", "not a usable checkpoint"),
        ("validate --ckpt_path .", "is a folder"),
    ],
)
def test_a_mistake_gets_one_line_that_says_what_would_work_and_leaves_nothing(zoo, line, words):
    Path("rows.csv").write_text("x,y\n1,a\n2,a\n3,a\n")
    Path("empty.csv").touch()
    Path("loop.yaml").write_text("config: loop.yaml")
    assert words in zoo.error(line)
    assert {each.name for each in Path().iterdir()} == {"rows.csv", "empty.csv", "loop.yaml"}


def test_a_traceback_is_there_on_request():
    from zoo.cli.fit import run

    with pytest.raises(ValueError, match="neither a file nor a preset"):
        main(["fit", "--config", "gall", "--traceback"])
    with pytest.raises(ValueError, match="neither a file nor a preset"):
        run(["--config", "gall"])


@contextmanager
def room_for(n_bytes):
    """The system refuses to make any file longer, as a full disk does."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("line", "n_bytes"),
    [
        *((f"{IRIS} --trainer.max_epochs 1", n_bytes) for n_bytes in (0, 4000, 9000)),
        ("predict --ckpt_path {run}/best.ckpt --output out.csv", 100),
        ("show {run}/best.ckpt --output out.png", 100),
        ("compare sklearn.dummy.DummyClassifier --data IrisDataModule --output out.md", 100),
        ("reproduce gain --sets iris", 10),
    ],
)
def test_a_full_disk_gets_one_line_and_leaves_no_part_of_a_file(zoo, trained, line, n_bytes):
    with room_for(n_bytes):
        result = zoo.run(line.format(run=trained))
    (message,) = [each for each in result.err.splitlines() if not each.endswith(" fits")]
    assert result.code == 2 and "File too large" in message
    assert [each for each in Path().rglob("*.*") if each.suffix != ".jsonl"] == []


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux")
def test_a_full_disk_behind_standard_output_gets_one_line():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([sys.executable, "-m", "zoo", "configs"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1
