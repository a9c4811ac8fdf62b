import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path
from pydoc import locate

import pytest
import yaml
from lightning.pytorch import Trainer, seed_everything

from tests.helpers import assert_same_weights
from zoo import GALNetwork, SoftDecisionTree
from zoo.callbacks import Pruning, TreeDeepening, UnitInsertion
from zoo.checkpoints import load_model
from zoo.cli import VERBS, presets
from zoo.cli.lightning import ZooCLI
from zoo.datamodules import IrisDataModule
from zoo.estimators import GALClassifier, SoftTreeClassifier

IRIS_ON_CPU = "--data IrisDataModule --trainer.accelerator cpu"
ONE_PROCESS = [name for name in presets.names() if name != "ddp"]  # test_distributed.py runs that one


@pytest.mark.parametrize("name", ONE_PROCESS)
def test_every_preset_learns_and_its_checkpoint_gives_the_same_score(zoo, name):
    out = zoo(f"fit --config {name} --data WineDataModule")
    score, model, checkpoint = out.splitlines()[-3:]
    assert float(re.match(r"Test accuracy (\S+) on \d+ rows", score)[1]) > 0.8
    assert checkpoint == "Checkpoint: runs/version_0/best.ckpt"
    assert zoo("test --ckpt_path runs/version_0/best.ckpt").splitlines() == [score, model]


@pytest.mark.parametrize("name", presets.names())
def test_a_preset_opens_with_its_command_and_restates_no_default(name):
    text = presets.find(name).read_text()
    command = shlex.split(text.splitlines()[0].removeprefix("# "))
    assert command[:2] == ["zoo", "fit"] and name in command
    ZooCLI("fit", command[2:])
    config = yaml.safe_load(text)
    assert "max_epochs" not in config.get("trainer", {})
    for spec in filter(None, [config.get("model"), *config.get("trainer", {}).get("callbacks", [])]):
        parameters = inspect.signature(locate(spec["class_path"])).parameters
        for option, value in spec.get("init_args", {}).items():
            assert option not in parameters or parameters[option].default != value


@pytest.mark.parametrize(
    ("name", "model", "grower", "estimator"),
    [
        ("soft_tree", SoftDecisionTree, TreeDeepening, SoftTreeClassifier),
        ("gal", GALNetwork, UnitInsertion, GALClassifier),
    ],
)
@pytest.mark.parametrize("seed", [None, 3])
def test_preset_trainer_and_estimator_give_the_same_weights(zoo, name, model, grower, estimator, seed):
    seeding = "" if seed is None else f"--seed_everything {seed}"
    zoo(f"fit --config {name} {IRIS_ON_CPU} --data.val_fraction 0 --data.test_fraction 0 {seeding}")
    from_preset = load_model("runs/version_0/best.ckpt")

    seed_everything(seed or 0)
    by_hand, data = model(), IrisDataModule(val_fraction=0, test_fraction=0)
    Trainer(max_epochs=150, callbacks=[grower(), Pruning()], accelerator="cpu").fit(by_hand, data)

    assert_same_weights(from_preset, by_hand)
    assert_same_weights(from_preset, estimator(random_state=seed or 0).fit(*data.raw("train")).module_)


def test_holding_rows_out_changes_nothing_between_preset_and_trainer(zoo):
    zoo(f"fit --config soft_tree {IRIS_ON_CPU} --seed_everything 5")
    seed_everything(5)
    model = SoftDecisionTree()
    Trainer(max_epochs=150, callbacks=[TreeDeepening(), Pruning()], accelerator="cpu").fit(
        model, IrisDataModule()
    )
    assert_same_weights(load_model("runs/version_0/best.ckpt"), model)


def test_configs_lists_the_presets_and_prints_one_that_runs(zoo):
    assert [line.split()[0] for line in zoo("configs").splitlines()] == presets.names()
    Path("mine.yaml").write_text(zoo("configs gal"))
    assert zoo("fit --config mine.yaml --print_config") == zoo("fit -c gal --print_config")
    assert "soft_tree" in zoo.error("configs tree")
    assert "Usage: zoo configs" in zoo.error("configs gal hme")


def test_a_file_wins_over_a_preset_of_its_name_but_a_folder_does_not(zoo):
    Path("gal").mkdir()
    assert "GALNetwork" in zoo("fit --config gal --print_config")
    Path("soft_tree").write_text("model: GALNetwork")
    assert "GALNetwork" in zoo("fit --config soft_tree --print_config")


def test_help_names_every_verb(zoo):
    assert all(f"\n  {verb} " in zoo("--help") for verb in VERBS)
    assert zoo("") == zoo("-h")
    assert "fit, validate, test" in zoo.error("train")
    assert "zoo fit --config gal" in zoo("fit --help")
    assert "--data.separator" in zoo("fit --data.help TableDataModule")


def test_help_and_configs_import_nothing_heavy():
    script = (
        "import sys; from zoo.cli import main; main(['--help']); main(['configs']); main(['configs', 'gal']); "
        "sys.exit(sorted({'torch', 'lightning', 'numpy', 'pandas', 'jsonargparse', 'rich'} & sys.modules.keys()) or 0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_a_reader_that_leaves_early_gets_no_traceback():
    process = subprocess.Popen(
        [sys.executable, "-m", "zoo", "configs"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    process.stdout.close()
    assert process.stderr.read() == b""
    assert process.wait() in (0, 141)
