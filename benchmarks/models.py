"""The mixture of experts, the omnivariate tree and the kNN beside the peer's, on the same folds."""

import multiprocessing
import resource
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from statistics import geometric_mean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.common import SIX_SETS, argument_parser, cpu_seconds, peer, print_table, run, speedup
from zoo.estimators import MixtureOfExpertsClassifier, OmnivariateTreeClassifier, WeightedKNNClassifier


def inverse_square(distances: NDArray[np.float64]) -> NDArray[np.float64]:
    return 1 / np.maximum(distances, 1e-12) ** 2


def brute_force() -> BaseEstimator:
    return make_pipeline(StandardScaler(), KNeighborsClassifier(weights=inverse_square, algorithm="brute"))


# Ours, the model to beat, and the sets.
CONTESTS = {
    "mixture": lambda: (MixtureOfExpertsClassifier(), peer("HierarchicalMixtureOfExperts"), SIX_SETS),
    "omnivariate": lambda: (OmnivariateTreeClassifier(), peer("OmnivariateDecisionTree"), SIX_SETS),
    "condensing": lambda: (
        WeightedKNNClassifier(condense=True),
        peer("WeightedKNN", condense=True),
        ("digits", "satimage"),
    ),
    "knn": lambda: (WeightedKNNClassifier(), brute_force(), ("digits", "segment", "satimage")),
}


def contest(name: str, sets: list[str] | None, **protocol: Any) -> Iterator[list[str]]:
    ours, theirs, usual_sets = CONTESTS[name]()
    speedups = []
    run({"ours": ours, "theirs": theirs}, "iris", seeds=[0])  # a process's first fits pay for imports
    for each in sets or usual_sets:
        our, their = run({"ours": ours, "theirs": theirs}, each, **protocol).values()
        speedups.append([speedup(our, their, what) for what in ("fit_seconds", "predict_seconds")])
        scores = [f"{scores.mean('score'):.3f}" for scores in (our, their)]
        yield [each, *scores, f"{our.mean('size'):.1f}", *(f"{ratio:.1f}" for ratio in speedups[-1])]
    yield [
        "geometric mean",
        "",
        "",
        "",
        *(f"{geometric_mean(ratios):.1f}" for ratios in zip(*speedups, strict=True)),
    ]


def large_table(model: BaseEstimator) -> list[str]:
    """Stores 100,000 rows of 20 features, and predicts as many."""
    rng = np.random.default_rng(0)
    stored, asked = rng.normal(size=(2, 100_000, 20))
    model.fit(stored, stored[:, :3].argmax(1))
    seconds = cpu_seconds(lambda: model.predict(asked))
    return [f"{seconds:.1f}", f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f}"]


def in_a_fresh_process(model: BaseEstimator) -> list[str]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(large_table, model).result()


def main() -> None:
    parser = argument_parser(__doc__, sets=())
    parser.add_argument("tables", nargs="+", choices=[*CONTESTS, "memory"])
    options = vars(parser.parse_args())
    for name in options.pop("tables"):
        print(f"\n{name}")
        if name == "memory":
            models = {"ours": WeightedKNNClassifier(), "brute force": brute_force()}
            rows = ([label, *in_a_fresh_process(model)] for label, model in models.items())
            print_table(["model", "CPU seconds", "peak MiB, imports included"], rows)
        else:
            header = ["set", "accuracy", "theirs", "size", "fit, times as fast", "predict, times as fast"]
            print_table(header, contest(name, **options))


if __name__ == "__main__":
    main()
