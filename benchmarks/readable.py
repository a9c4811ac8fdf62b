"""The readable tree against CART, and the speed of hard trees and explanations beside the peer's."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import accuracy_score, r2_score
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from benchmarks.common import REGRESSION_SETS, argument_parser, cpu_seconds, load, print_table
from zoo.estimators import SoftTreeClassifier, SoftTreeRegressor
from zoo.evaluation import repeated_folds
from zoo.evaluation.cross_validation import one_thread
from zoo.inspection import explain

MAX_LEAVES = 16


def accuracy(name: str, options: Any) -> list[Any]:
    """The hard tree is what `zoo show` prints. CART gets the same folds, and categories as indicators."""
    X, y = load(name, options.data_dir)
    regression = name in REGRESSION_SETS
    ours, cart, score = (
        (SoftTreeRegressor, DecisionTreeRegressor, r2_score)
        if regression
        else (SoftTreeClassifier, DecisionTreeClassifier, accuracy_score)
    )
    take = X.__getitem__ if isinstance(X, np.ndarray) else X.take
    numbers = X if isinstance(X, np.ndarray) else pd.get_dummies(X).to_numpy(float)
    results = []
    for fold in repeated_folds(y, options.seeds, stratify=not regression):
        model = ours(max_features=options.max_features, max_leaves=MAX_LEAVES, random_state=fold.seed)
        tree = model.fit(take(fold.train), y[fold.train]).to_hard_tree(take(fold.test))
        rivals = [
            cart(max_leaf_nodes=leaves, random_state=fold.seed).fit(numbers[fold.train], y[fold.train])
            for leaves in (max(2, tree.n_leaves), MAX_LEAVES)
        ]
        answers = [tree.predict(take(fold.test)), *(each.predict(numbers[fold.test]) for each in rivals)]
        results.append([tree.n_leaves, tree.agreement, *(score(y[fold.test], each) for each in answers)])
    (leaves, agreement, printed, alike, largest), spread = np.mean(results, 0), np.std(results, 0, ddof=1)
    return [
        f"{leaves:.1f}",
        f"{agreement:.3f}",
        f"{printed:.3f} ± {spread[2]:.3f}",
        *(f"{each:.3f} ({100 * (printed - each):+.1f})" for each in (alike, largest)),
    ]


def prediction_speed(name: str, options: Any) -> list[Any]:
    """CPU milliseconds for 200,000 rows at depth 6. Only the peer is given its rows already standardised."""
    from neural_trees import SoftDecisionTree as Peer

    X, y = load(name, options.data_dir)
    rows = X[np.random.default_rng(0).integers(len(X), size=200_000)]
    soft = (
        SoftTreeClassifier(depth=6, grow=False, prune=False, max_epochs=4, random_state=0).fit(X, y).module_
    )
    scaler = StandardScaler().fit(X)
    peer = Peer(depth=6, max_epochs=2, random_state=0).fit(scaler.transform(X), y).to_hard_tree()
    calls = (soft.to_hard_tree().predict, rows), (soft.predict, rows), (peer.predict, scaler.transform(rows))
    return [f"{1000 * cpu_seconds(partial(*call), 3):.0f}" for call in calls]


def explanation_speed(name: str, options: Any) -> list[Any]:
    """CPU seconds for 1,000 rows with their counterfactuals, each library's tree at its defaults."""
    from neural_trees import SoftDecisionTree as Peer

    X, y = load(name, options.data_dir)
    chosen, scaled = (
        np.resize(np.random.default_rng(0).permutation(len(X)), 1000),
        StandardScaler().fit_transform(X),
    )
    tree, peer = SoftTreeClassifier(random_state=0).fit(X, y).module_, Peer(random_state=0).fit(scaled, y)
    ours, theirs = (
        cpu_seconds(lambda: explain(tree, X[chosen]), 3),
        cpu_seconds(lambda: peer.explain(scaled[chosen])),
    )
    sizes = [len(each.counterfactual.changes) for each in explain(tree, X[chosen]) if each.counterfactual]
    return [
        f"{ours:.2f}",
        f"{theirs:.1f}",
        f"{theirs / ours:.0f}",
        f"{len(sizes) / 10:.1f}%",
        f"{np.mean(sizes):.2f}",
    ]


STUDIES = {
    "accuracy": (accuracy, ["leaves", "agreement", "as printed", "CART, as many leaves", "CART, 16 leaves"]),
    "predict": (prediction_speed, ["hard tree", "soft tree", "peer's hard tree"]),
    "explain": (explanation_speed, ["ours", "peer", "ratio", "flipped", "columns changed"]),
}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--max-features", type=int, default=3)
    options = parser.parse_args()
    measure, header = STUDIES[options.study]
    with one_thread(), warnings.catch_warnings(action="ignore"):
        print_table(["set", *header], ([name, *measure(name, options)] for name in options.sets))


if __name__ == "__main__":
    main()
