import warnings
from pathlib import Path

import pytest

from zoo.cli.messages import quiet_libraries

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
        ("fit --model.lr 1", "Choose the class first"),
        (f"{IRIS} --model.depth 3", "no option 'depth'. Choose from: n_features, n_outputs, initial_hidden"),
        (f"{IRIS} --model.activation gelu", "tanh, sigmoid or relu, not 'gelu'"),
        (f"{IRIS} --model.lr fast", "lr must be a number, not 'fast'"),
        (f"{IRIS} --model.lr -1", "lr must be at least 0, not -1.0"),
        (f"{IRIS} --model.initial_hidden 1000000000", "at most 65,536"),
        (f"{IRIS} --model.lr 1e30", "No checkpoint was written"),
        (f"{IRIS} --model SoftDecisionTree", "a tree grows with TreeDeepening"),
        ("fit --config soft_tree --model GALNetwork --data IrisDataModule", "grows with UnitInsertion"),
        ("fit --config soft_tree --model.depth 40 --data IrisDataModule", "limit of 65,536 leaves"),
        (f"{IRIS} --max_epochs 3", "Did you mean trainer.max_epochs?"),
        (f"{IRIS} --trainer.max_epochs many", "must be a whole number, not 'many'"),
        (f"{IRIS} --trainer.max_epochs", "expected one argument"),
        (f"{IRIS} --trainer.accelerator abacus", "cpu"),
        (f"{IRIS} --trainer.val_check_interval 1000", "val_check_interval"),
        (f"{IRIS} --trainer.default_root_dir memory://runs", "must be a local folder"),
        (f"{IRIS} --trainer.default_root_dir rows.csv/runs", "Not a directory"),
        (f"{IRIS} --trainer.callbacks.max_hidden 3", "name the callback, as in --Pruning.price"),
        (f"{IRIS} --trainer.callbacks+=Prunning", "Did you mean Pruning?"),
        (f"{IRIS} --trainer.callbacks+=EarlyStopping --EarlyStopping.monitor loss", "`val_loss`"),
        (f"{IRIS} --TreeDeepening.max_depth 3", "(UnitInsertion, Pruning)"),
        (f"{IRIS} --UnitInsertion.max_hiden 3", "Did you mean max_hidden?"),
        (f"{IRIS} --UnitInsertion.growth_policy best", "gain, threshold or validation, not 'best'"),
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
    assert words in zoo.error(line)
    assert {each.name for each in Path().iterdir()} == {"rows.csv", "empty.csv"}


def test_a_warning_is_one_line_that_cannot_drive_the_terminal(capsys):
    with quiet_libraries():
        warnings.warn("two\nlines \x1b[2J", stacklevel=1)
        warnings.warn("for developers", DeprecationWarning, stacklevel=1)
    assert capsys.readouterr().err == "zoo: warning: two lines ?[2J\n"


def test_show_does_not_write_over_the_training_file(zoo, loans):
    loans().to_csv("train.txt", index=False)
    zoo("fit --config knn --data.path train.txt --data.target status")
    assert "would replace the input" in zoo.error("show runs/version_0/best.ckpt --output train.txt")
    assert Path("train.txt").read_text() == loans().to_csv(index=False)
