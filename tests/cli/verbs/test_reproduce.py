"""`zoo reproduce` and the study files."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

from zoo import SoftDecisionTree, configs
from zoo.cli.verbs.reproduce import study_tables
from zoo.evaluation import cross_validation, studies
from zoo.evaluation.studies import Study, run_study

FOLDER = Path(configs.__file__).parent / "studies"
STUDY = {
    "sets": ["iris", "wine"],
    "settings": {"estimator": "WeightedKNNClassifier"},
    "arms": {"one": {"k": 1}, "many": {"k": 15}},
    "columns": {"score": "accuracy", "min score": "worst"},
    "f_test": ["one", "many"],
    "reference": {"iris": {"one": {"score": "0.5 ± 0.1"}, "many": {"score": "0.95 ± 0.04"}}},
    "reference_p": {"iris": "< 0.25"},
}
COMMAND = "reproduce study.yaml --sets iris --seeds 0"


def write(**changes):
    Path("study.yaml").write_text(yaml.safe_dump(STUDY | changes, sort_keys=False))


@pytest.fixture
def fits(monkeypatch):
    """The fits made so far. `fits.limit` interrupts the run at that many."""

    class Fits(list):
        limit = None

    made, score_fold = Fits(), cross_validation._score_fold

    def counted(*job):
        if len(made) == made.limit:
            raise KeyboardInterrupt
        made.append(job)
        return score_fold(*job)

    monkeypatch.setattr(cross_validation, "_score_fold", counted)
    return made


def test_our_cells_stand_beside_the_references_and_a_far_one_is_starred(zoo):
    write()
    result = zoo.run(f"{COMMAND} --output out.md")
    assert result.err.endswith("30 of 30 fits\n")
    lines = [" ".join(line.split()) for line in result.out.splitlines()]
    zoo.run(f"{COMMAND} --output out.json")
    saved = json.loads(Path("out.json").read_text())["iris"]
    one, many = (cross_validation.Scores(saved["folds"][arm]) for arm in ("one", "many"))
    assert f"iris one {one.format()} * 0.5 ± 0.1 {one['score'].min():.3f}" in lines
    assert f"iris many {many.format()} 0.95 ± 0.04 {many['score'].min():.3f}" in lines
    assert any(line.endswith(f"{saved['p_value']:.3f} < 0.25") for line in lines)
    assert f"| iris | many | {many.format()} | 0.95 ± 0.04 |" in Path("out.md").read_text(encoding="utf-8")


def test_an_interrupted_run_continues_to_the_same_end(zoo, fits):
    write()
    unbroken = zoo.run(f"{COMMAND} --journal other.jsonl").out
    fits.clear()
    fits.limit = 7
    stopped = zoo.run(COMMAND)
    assert stopped.code == 130
    assert "continues from runs/studies.jsonl" in stopped.err
    with Path("runs/studies.jsonl").open("a") as file:
        file.write('\n{"cut sho')
    fits.limit = None
    assert zoo.run(COMMAND).out == zoo.run(COMMAND).out == unbroken
    assert len(fits) == 30


def test_only_fits_with_the_same_settings_and_code_are_reused(zoo, fits, monkeypatch):
    write(f_test=[])
    zoo.run(COMMAND)
    write(f_test=[], arms={"renamed": {"k": 1}, "many": {"k": 16}})
    zoo.run(COMMAND)
    assert len(fits) == 15
    monkeypatch.setattr(studies, "_code_digest", lambda: "a later release")
    zoo.run(COMMAND)
    assert len(fits) == 25


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"arm": {}}, "'arm'"),
        ({"sets": ["mnist"]}, "'mnist'"),
        ({"settings": {"estimator": "Forest"}}, "'Forest'"),
        ({"arms": {"one": {"kk": 1}}}, "'kk'"),
        ({"f_test": ["one"]}, "two arms"),
        ({"measure": "speed"}, "'speed'"),
        ({"sets": ["wine"]}, "'iris'"),
    ],
)
def test_a_wrong_study_is_refused_before_any_fit(zoo, fits, changes, message):
    write(**changes)
    assert message in zoo.error(COMMAND)
    assert not fits


def test_a_wrong_name_says_what_there_is(zoo):
    assert "jitter" in zoo.error("reproduce jiter")
    assert [line.split()[0] for line in zoo("reproduce").splitlines()] == sorted(
        p.stem for p in FOLDER.iterdir()
    )
    write(columns={"depth": "depth"}, f_test=[])
    assert "no number 'depth'" in zoo.run(COMMAND).err


@pytest.mark.parametrize("path", sorted(FOLDER.iterdir()), ids=lambda path: path.stem)
def test_each_packaged_study_runs(path):
    study = Study.load(path)
    assert all(set(cells) <= set(study.arms) for cells in study.reference.values())
    assert set(study.reference) | set(study.reference_p) <= set(study.sets)
    arms = {arm: settings | {"max_epochs": 2} for arm, settings in study.arms.items()}
    study = replace(study, sets=study.sets[:1], arms=arms, f_test=[])
    (table,) = study_tables(study, run_study(study, studies.Journal(Path("journal")), seeds=[0]))
    assert [row[1] for row in table[1:]] == list(arms)
    assert all(len(row) == len(table[0]) and "±" in row[2] for row in table[1:])


def test_without_jitter_rounding_gives_no_gradient_to_a_gate_over_many_equal_leaves():
    tree = SoftDecisionTree(n_features=5, n_outputs=3, depth=5, balance=0.001)
    with torch.no_grad():
        tree.gate_weight[1:] = 0
        tree.leaf_values[:] = torch.randn(2, 3).repeat_interleave(16, 0)
    tree.batch_loss(torch.randn(64, 5), torch.randint(3, (64,)), None).backward()
    assert tree.gate_weight.grad[0].all()
    assert not tree.gate_weight.grad[1:].any()
