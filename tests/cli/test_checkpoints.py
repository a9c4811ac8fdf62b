import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import zoo as growzoo
from tests.cli.saved import FOLDER, SMALL, new_rows, predictions
from tests.helpers import assert_same_weights, quiet_trainer
from zoo import SoftDecisionTree
from zoo.checkpoints import Checkpoint, load_model
from zoo.cli import presets
from zoo.datamodules import ArrayDataModule
from zoo.models.trees.topology import Topology

CANARY = {"class_path": "canary.Canary", "init_args": {}}


@pytest.fixture
def contents(trained):
    return torch.load(trained / "best.ckpt")


@pytest.fixture
def canary(monkeypatch):
    """A module that a checkpoint could name, and that must not even be imported."""
    Path("canary.py").write_text("class Canary: ...")
    monkeypatch.syspath_prepend(".")
    yield
    assert sys.modules.pop("canary", None) is None


def saved(contents):
    torch.save(contents, "edited.ckpt")
    return "edited.ckpt"


def test_loading_gives_a_model_in_eval_mode_and_leaves_the_random_state_alone(trained):
    state = torch.get_rng_state()
    model = load_model(trained / "best.ckpt")
    assert torch.equal(torch.get_rng_state(), state)
    assert not model.training and model.schema.target.classes == ["007", "paid"]
    assert_same_weights(model, type(model).load_from_checkpoint(trained / "best.ckpt"))


def test_a_checkpoint_from_a_gpu_loads_on_the_cpu(trained, contents, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        path = saved(contents)
    assert b"cuda:3" in Path(path).read_bytes()
    assert_same_weights(load_model(path), load_model(trained / "best.ckpt"))


def test_class_paths_of_another_cli_are_passed_over(zoo, trained, contents, canary):
    for key in ("hyper_parameters", "datamodule_hyper_parameters"):
        contents[key] |= {"_instantiator": "canary.Canary", "_class_path": "canary.Canary"}
    for verb in ("predict", "test"):
        assert zoo(f"{verb} --ckpt_path {saved(contents)}") == zoo(f"{verb} --ckpt_path {trained}/best.ckpt")


@pytest.mark.parametrize(
    ("where", "value"),
    [
        ("growzoo/model", "canary.Canary"),
        ("hyper_parameters/activation", CANARY),
        ("hyper_parameters/lr", [CANARY]),
        ("hyper_parameters/class_path", "canary.Canary"),
        ("datamodule_hyper_parameters/path", CANARY),
        ("datamodule_hyper_parameters/path", "{class_path: canary.Canary}"),
        ("datamodule_hyper_parameters/class_path", "canary.Canary"),
        ("datamodule_hyper_parameters/class_weight", CANARY),
        ("growzoo_config/seed_everything", CANARY),
    ],
)
@pytest.mark.parametrize("verb", ["predict", "fit"])
def test_a_class_path_in_the_file_is_refused_unimported(zoo, contents, canary, where, value, verb):
    section, name = where.split("/")
    contents[section][name] = value
    zoo.error(f"{verb} --ckpt_path {saved(contents)}")


@pytest.mark.parametrize(
    "callback",
    [
        CANARY,
        {"class_path": "zoo.callbacks.Pruning", "init_args": {"policy": CANARY}},
        {"class_path": "zoo.callbacks.Pruning", "init_args": {"policy": "canary.Canary"}},
        {"class_path": "zoo.callbacks.Pruning", "init_args": {"layers": [CANARY]}},
        {"class_path": "zoo.callbacks.Pruning", "dict_kwargs": {"policy": "canary.Canary"}},
    ],
)
def test_resuming_builds_only_our_callbacks_and_no_trainer_objects(zoo, contents, canary, callback):
    trainer = contents["growzoo_config"]["trainer"]
    trainer |= dict.fromkeys(["logger", "strategy", "profiler", "plugins", "accelerator"], CANARY)
    trainer["callbacks"][-1] = callback
    assert "--config config.yaml" in zoo.error(f"fit --ckpt_path {saved(contents)}")


def test_pickled_code_does_not_run(contents):
    class Touch:
        def __reduce__(self):
            return open, ("touched", "w")

    with pytest.raises(ValueError, match="could run code"):
        load_model(saved(contents | {"extra": Touch()}))
    assert not Path("touched").exists()


def chain(depth):
    return Topology((-1, *range(1, 2 * depth - 2, 2)), (*range(0, 2 * depth, 2), 2 * depth - 1)).to_tensor()


@pytest.mark.parametrize(
    ("where", "value", "words"),
    [
        ("growzoo/format", 99, "Upgrade growzoo"),
        ("growzoo/format", "one", "not a usable checkpoint"),
        ("growzoo/schema", {"encoder": {}}, "it lacks"),
        ("hyper_parameters/depth", 10**12, "limit of 65,536 leaves"),
        ("state_dict/router._extra_state", chain(5000), "past the limit of 256"),
        ("state_dict/leaf_values", torch.zeros(1).expand(10**9, 2), "the file does not fill"),
        ("state_dict/leaf_values", torch.zeros(2, 7), "do not fit its columns and labels"),
        ("state_dict/leaf_values", torch.zeros(5, 2), "not a usable checkpoint"),
        ("state_dict/leaf_values", torch.full((2, 2), torch.nan), "not finite"),
    ],
)
def test_absurd_contents_are_refused(where, value, words):
    trainer = quiet_trainer(max_epochs=0)
    trainer.fit(SoftDecisionTree(), ArrayDataModule(np.random.default_rng(0).random((20, 3)), [0, 1] * 10))
    trainer.save_checkpoint("tree.ckpt")
    with pytest.raises(ValueError, match="give it rows"):
        Checkpoint("tree.ckpt").datamodule()
    contents, (section, name) = torch.load("tree.ckpt"), where.split("/")
    contents[section][name] = value
    with pytest.raises(ValueError, match=words):
        load_model(saved(contents))


def test_claimed_widths_cost_no_memory(trained, contents):
    contents["hyper_parameters"] |= {"n_features": 10**12, "n_outputs": 10**12}
    assert_same_weights(load_model(saved(contents)), load_model(trained / "best.ckpt"))


def test_broken_files_get_one_clear_line(trained, contents):
    whole = (trained / "best.ckpt").read_bytes()
    weight = contents["state_dict"]["hidden.weight"].numpy().tobytes()
    for data, words in (
        (b"", "cut short"),
        (whole[: len(whole) // 2], "cut short"),
        (whole.replace(weight, weight[::-1]), "damaged"),
    ):
        Path("broken.ckpt").write_bytes(data)
        with pytest.raises(ValueError, match=words):
            load_model("broken.ckpt")
    with zipfile.ZipFile("bomb.ckpt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(10**6))
    with pytest.raises(ValueError, match="compressed"):
        load_model("bomb.ckpt")
    with pytest.raises(ValueError, match="lacks 'state_dict'"):
        load_model(saved(contents["state_dict"]))


@pytest.mark.parametrize("name", [name for name in presets.names() if name != "ddp"])
def test_a_checkpoint_holds_no_training_rows_but_for_the_neighbours(zoo, loans, name):
    frame = loans(120).assign(note=[f"secret remark number {n} of a customer" for n in range(120)])
    frame.to_csv("loans.csv", index=False)
    small = " ".join(SMALL.get(name, []))
    zoo(f"fit --config {name} {small} --data.path loans.csv --data.target status --trainer.max_epochs 3")
    checkpoint = Checkpoint("runs/version_0/last.ckpt")
    data = checkpoint.path.read_bytes()
    encoded = checkpoint.model.schema.encoder.transform(frame)[:, 0].numpy()
    forms = [
        (struct.pack(">d", raw), struct.pack("<d", raw), str(raw).encode(), feature.tobytes())
        for raw, feature in zip(frame.income, encoded, strict=True)
    ]
    found = sum(any(form in data for form in each) for each in forms)
    # A column's range and quantiles are values of some rows, but no row is there.
    assert found > 60 if name == "knn" else found < 20
    assert b"secret" not in data and b"L00" not in data


@pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("*/*.ckpt")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_a_committed_checkpoint_still_predicts_as_it_did(path):
    expected = pd.read_csv(path.with_suffix(".csv"))
    pd.testing.assert_frame_equal(predictions(load_model(path), new_rows()), expected, atol=1e-4, rtol=1e-4)


def test_every_model_has_a_committed_checkpoint():
    assert {Checkpoint(path).model_name for path in FOLDER.glob("*/*.ckpt")} == {*growzoo.__all__}


def test_the_training_file_is_known_however_it_is_saved_again(zoo, trained, loans):
    checkpoint, held_out = Checkpoint(trained / "best.ckpt"), zoo(f"test --ckpt_path {trained}/best.ckpt")
    loans().to_csv("windows.csv", index=False, lineterminator="\r\n", sep=";", decimal=",")
    loans().iloc[:, ::-1].to_excel("sheet.xlsx", index=False)
    for path in ("windows.csv", "sheet.xlsx"):
        assert zoo(f"test --ckpt_path {checkpoint.path} --data.path {path}") == held_out
    loans(seed=1).to_csv("other.csv")
    assert not checkpoint.was_trained_on("other.csv")
    pd.concat([loans().sort_values("income"), loans(seed=1)]).to_csv("grown.csv")
    assert "trained on" in zoo.error(f"test --ckpt_path {checkpoint.path} --data.path grown.csv")
