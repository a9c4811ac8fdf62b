"""A study: variants of an estimator on built-in data sets, as a YAML file describes it, and a journal of its fits."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path
from time import process_time
from timeit import repeat
from typing import Any, NamedTuple, Self

import yaml
from sklearn.base import BaseEstimator

import zoo
from zoo import datamodules, estimators
from zoo.callbacks import policies
from zoo.callbacks.options import one_of
from zoo.evaluation.cross_validation import Measure, Record, Scores, Table, score_folds
from zoo.evaluation.folds import SEEDS, Fold, halvings, repeated_folds
from zoo.evaluation.measures import auroc
from zoo.evaluation.significance import Verdict, f_test_of_scores

SETS = {
    "iris": datamodules.IrisDataModule,
    "wine": datamodules.WineDataModule,
    "digits": datamodules.DigitsDataModule,
    "vehicle": datamodules.VehicleDataModule,
    "segment": datamodules.SegmentDataModule,
    "satimage": datamodules.SatimageDataModule,
    "breast_cancer": datamodules.BreastCancerDataModule,
}


def tree_nodes(estimator: Any, test: Table) -> Record:
    """Splits and leaves together."""
    return {"nodes": 2 * estimator.size_ - 1}


def hard_export(estimator: Any, test: Table) -> Record:
    """How often the hard tree agrees with the soft one on the test rows, and how much faster it predicts them."""
    hard = estimator.to_hard_tree(test.rows)
    return {
        "agreement": hard.agreement,
        "speedup": _seconds(estimator, test.rows) / _seconds(hard, test.rows),
    }


def _seconds(model: Any, rows: Any) -> float:
    return min(repeat(lambda: model.predict(rows), timer=process_time, repeat=3, number=50))


MEASURES: dict[str, Measure] = {"auroc": auroc, "tree_nodes": tree_nodes, "hard_export": hard_export}


@dataclass(frozen=True)
class Study:
    """The fields are the file's keys.

    Attributes:
        sets: Names from `SETS`.
        arms: For each arm, its own settings.
        settings: What all arms share: `estimator`, a class of `zoo.estimators`, and that class's arguments.
            `growth_policy` may be {class in `zoo.callbacks.policies`: its arguments}.
        columns: The numbers to show, as {key of a fold's record: heading}.
        measure: A name from `MEASURES`, which adds keys to the records.
        f_test: Two arms to compare on every set by the combined 5x2cv F test.
        reference: Published cells, as {set: {arm: {key: "mean ± sd" or mean}}}.
        reference_p: Published p-values of the F test, by set.
    """

    sets: list[str]
    arms: dict[str, dict[str, Any]]
    settings: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=lambda: {"score": "accuracy"})
    measure: str | None = None
    f_test: list[str] = field(default_factory=list)
    reference: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    reference_p: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            study = cls(**yaml.safe_load(path.read_text(encoding="utf-8-sig")))
            study._check()
        except (TypeError, UnicodeError, yaml.YAMLError) as error:
            raise ValueError(f"{path} is not a study: {error}") from None
        return study

    def estimator(self, arm: str) -> BaseEstimator:
        settings = self.settings | self.arms[one_of("arm", arm, self.arms)]
        name = one_of("estimator", settings.pop("estimator", ""), estimators.__all__)
        if isinstance(policy := settings.get("growth_policy"), dict):
            ((kind, options),) = policy.items()
            settings["growth_policy"] = getattr(policies, one_of("policy", kind, policies.__all__))(**options)
        return getattr(estimators, name)(**settings)

    def _check(self) -> None:
        for name in self.sets:
            one_of("set", name, SETS)
        for arm in [*self.arms, *self.f_test]:
            self.estimator(arm)
        if self.measure:
            one_of("measure", self.measure, MEASURES)
        if len(self.f_test) not in (0, 2):
            raise ValueError(f"f_test must name two arms, not {self.f_test}.")


class Journal:
    """A file of finished fits, one JSON line each, so that a stopped study goes on where it was.

    A record's key is a hash of the fit's description, of our source and of the libraries' versions. So a change to any
    of them runs the fit again.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._records: dict[str, Record] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        contents = path.read_bytes() if path.exists() else b""
        if not b'\n{"'.startswith(contents[:3]):
            raise ValueError(
                f"{path} is not a journal, and adding to it would damage it. Choose another name."
            )
        for line in contents.splitlines():
            with suppress(json.JSONDecodeError):  # a kill may have cut the line short
                self._records.update(json.loads(line))

    def get(self, description: str) -> Record | None:
        return self._records.get(_key(description))

    def add(self, description: str, record: Record) -> None:
        self._records[_key(description)] = record
        with self._path.open("a", encoding="utf-8") as file:
            # The line break comes first, to part this record from a broken one.
            file.write("\n" + json.dumps({_key(description): record}))


def _key(description: str) -> str:
    return hashlib.sha256(f"{_code_digest()} {description}".encode()).hexdigest()[:24]


@cache
def _code_digest() -> str:
    root = Path(zoo.__file__).parent
    folders = ("callbacks", "datamodules", "decisions", "estimators", "evaluation", "fitting", "models")
    digest = hashlib.sha256(" ".join(map(version, ("torch", "lightning", "scikit-learn", "numpy"))).encode())
    for path in sorted(each for name in folders for each in (root / name).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class Findings(NamedTuple):
    """A study's results on one data set."""

    scores: dict[str, Scores]
    verdict: Verdict | None


def run_study(
    study: Study,
    journal: Journal,
    *,
    seeds: Sequence[int] = SEEDS,
    n_jobs: int | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Findings]:
    """The findings by set. Only the fits that `journal` lacks are run, and each is entered as it ends."""
    jobs: dict[str, tuple[BaseEstimator, Table, Fold]] = {}

    def planned(arm: str, name: str, table: Table, folds: list[Fold]) -> list[str]:
        """Adds a job for each fold. Its description names neither study nor arm, so that studies share their fits."""
        model = study.estimator(arm)
        shared = f"{type(model).__name__} {model.get_params()} {study.measure} {name}"
        own = {f"{shared} {fold.seed} {fold.test.tolist()}": (model, table, fold) for fold in folds}
        jobs.update(own)
        return [*own]

    def scores(descriptions: list[str]) -> Scores:
        return Scores([journal.get(each) or {} for each in descriptions])

    plans = {}
    for name in study.sets:
        frame, labels = SETS[name]().raw()
        table = Table.of(frame.to_numpy(), labels)  # type: ignore[union-attr]
        arms = {arm: planned(arm, name, table, repeated_folds(labels, seeds)) for arm in study.arms}
        plans[name] = arms, [planned(arm, name, table, halvings(labels)) for arm in study.f_test]
    missing = {description: job for description, job in jobs.items() if journal.get(description) is None}
    on_progress(done := len(jobs) - len(missing), len(jobs))
    records = score_folds([*missing.values()], MEASURES.get(study.measure or ""), n_jobs)
    for description, record in zip(missing, records, strict=True):
        journal.add(description, record)
        on_progress(done := done + 1, len(jobs))
    findings = {}
    for name, (arms, pair) in plans.items():
        verdict = None
        if pair:
            first, second = map(scores, pair)
            verdict = f_test_of_scores(first["score"], second["score"], step=first.step)
        findings[name] = Findings({arm: scores(fits) for arm, fits in arms.items()}, verdict)
    return findings
