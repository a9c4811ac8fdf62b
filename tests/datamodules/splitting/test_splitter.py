import numpy as np
import pandas as pd
import pytest

from tests.datamodules.support import loaded, write
from zoo.cli import main
from zoo.datamodules import ArrayDataModule
from zoo.estimators import GALClassifier, WeightedKNNClassifier

RNG = np.random.default_rng(0)
WALK = pd.DataFrame(
    {
        "day": pd.date_range("2020-01-01", periods=200).repeat(3),
        "noise": RNG.normal(size=600),
        "status": RNG.normal(size=600).cumsum(),
    }
)
PATIENT = np.arange(100).repeat(6)
VISITS = pd.DataFrame(
    RNG.normal(size=(100, 3))[PATIENT] + RNG.normal(0, 0.01, (600, 3)), columns=[*"abc"]
).assign(patient=[f"p{each}" for each in PATIENT], status=RNG.integers(0, 2, 100)[PATIENT])


def days(data):
    return [data.raw(split)[0].day for split in ("train", "val", "test")]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (WALK, {}),
        (WALK[::-1], {}),
        (WALK.sample(frac=1, random_state=0), {"time": "DAY"}),
        (pd.concat([WALK.drop(index=100), WALK[100:101]]), {}),
        (WALK.iloc[np.argsort(np.arange(600) + RNG.uniform(0, 20, 600))], {}),
        (pd.concat([WALK[300:], WALK[:300]]), {}),
        (WALK.assign(shop=np.arange(600) % 3).sort_values(["shop", "day"]), {}),
        (WALK.assign(shop=np.arange(600) % 60).sort_values(["shop", "day"], ascending=False), {}),
    ],
)
def test_a_history_is_tested_on_its_latest_rows(rows, options):
    data = loaded(write(rows.to_csv(index=False, date_format="%d/%m/%Y")), **options)
    train, val, test = days(data)
    assert train.max() < val.min() and val.max() < test.min() and len(test) == 120
    assert data.summary()[2].startswith("Split: the latest rows by 'day'")


def test_dates_held_as_text_and_years_can_be_the_time():
    data = ArrayDataModule(WALK[["day", "noise"]].astype({"day": str}), WALK.status)
    assert data.raw("train")[0].day.max() < data.raw("test")[0].day.min()
    assert loaded(WALK.assign(day=np.arange(600) % 10 + 2000), time="day").raw("test")[0].day.min() == 2008


@pytest.mark.parametrize(
    ("rows", "options"),
    [(WALK, {"time": False}), (WALK, {"time": False, "fold": 0}), (WALK.sample(frac=1, random_state=0), {})],
)
def test_otherwise_rows_are_drawn_at_random(rows, options):
    train, _, test = days(loaded(rows, **options))
    assert test.min() < train.median()


def test_a_class_that_comes_only_late_keeps_the_random_split_and_says_so():
    data = loaded(WALK.assign(status=np.repeat(["a", "b", "late"], [300, 250, 50])))
    assert "late" in data.raw("train")[1] and "at random, which may flatter" in data.summary()[2]


@pytest.mark.parametrize("time", ["day", None])
def test_each_fold_in_time_is_tested_after_its_training_rows(time):
    tested = []
    for fold in range(3):
        train, _, test = days(loaded(WALK, time=time, fold=fold, n_folds=3, val_fraction=0))
        assert train.max() < test.min() and len(train) == 150 * (fold + 1)
        tested += [*test]
    assert tested == [*WALK.day[150:]]


@pytest.mark.parametrize("options", [{}, {"fold": 1}])
def test_a_group_is_never_parted_and_is_no_feature(options):
    data = loaded(write(VISITS.to_csv(index=False)), group="patient", **options)
    train, val, test = (set(PATIENT[rows]) for rows in data.indices.values())
    assert not train & (val | test) and len(test) == 20
    assert data.feature_names == ["a", "b", "c"]


@pytest.mark.parametrize("n_groups", [2, 3, 9, 12])
def test_few_groups_stay_whole_in_fewer_folds(n_groups):
    group = np.arange(600) % n_groups
    data = ArrayDataModule(VISITS[[*"abc"]], VISITS.a, groups=group, test_fraction=0, val_fraction=0)
    folds = data.train_folds(8)
    assert len({*zip(group, folds, strict=True)}) == n_groups and {*folds} == {*range(min(8, n_groups))}
    outer = data.splitter.folds(np.arange(600), None, 5, seed=0)
    assert len(outer) == min(5, n_groups) and not any(
        {*group[train]} & {*group[test]} for train, test in outer
    )


def test_a_group_is_one_however_its_name_is_typed():
    names = np.where(np.arange(600) % 2, VISITS.patient, VISITS.patient.str.upper() + " ")
    data = loaded(VISITS.assign(patient=names), group="patient")
    assert not {*PATIENT[data.indices["train"]]} & {*PATIENT[data.indices["test"]]}


def test_the_folds_of_a_statistic_keep_groups_whole():
    # Each patient has a doctor of their own, who can say nothing of a new patient.
    rows = VISITS.assign(doctor=VISITS.patient + "'s")
    assert any("effect" in name for name in loaded(rows, ignore="patient").feature_names)
    assert not any("effect" in name for name in loaded(rows, group="patient").feature_names)


def test_compare_parts_the_rows_the_same_way(capsys):
    line = f"compare knn --data.path {write(VISITS.to_csv(index=False))} --data.target status --seeds 0"
    accuracies = []
    for option in ("--data.ignore patient", "--data.group patient"):
        assert main(f"{line} {option}".split()) == 0
        accuracies += [
            float(row.split()[1]) for row in capsys.readouterr().out.splitlines() if row.startswith("knn")
        ]
    assert accuracies[0] > 0.95 and accuracies[1] < 0.7
    write(WALK.to_csv())
    assert main(line.replace("knn", "sklearn.neighbors.KNeighborsRegressor").split()) == 0
    assert "5 folds.\nSplit: the latest rows" in capsys.readouterr().out


def test_an_estimator_takes_validation_rows_and_groups():
    X, y = VISITS[[*"abc"]], VISITS.status
    model = GALClassifier(max_epochs=2, random_state=0).fit(
        X[:480], y[:480], X_val=X[480:].iloc[:, ::-1], y_val=y[480:]
    )
    losses = -model.predict_log_proba(X[480:])[np.arange(120), y[480:]]
    assert model.module_.curve[-1]["val_loss"] == pytest.approx(losses.mean(), rel=1e-4)
    with pytest.raises(ValueError, match="groups has 3 values"):
        WeightedKNNClassifier().fit(X, y, groups=[1, 2, 3])
    data = ArrayDataModule(X, y, groups=PATIENT)
    assert not {*PATIENT[data.raw("train")[0].index]} & {*PATIENT[data.raw("val")[0].index]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "patient"}, "dates or numbers"),
        ({"group": "patent"}, "Did you mean 'patient'"),
        ({"time": "a", "group": "patient"}, "unset where group is given"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        loaded(VISITS, **options)
