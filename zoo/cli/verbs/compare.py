"""`zoo compare`: several models on the same folds of one table."""

import pickle
import sys
import warnings
from argparse import Namespace
from contextlib import redirect_stdout
from functools import partial
from typing import Any

from zoo.cli.arguments import VerbParser
from zoo.cli.results import counting_fits, format_p, markdown_table, print_table, write_results
from zoo.cli.terminal import say
from zoo.output import spare_inputs

_EPILOG = """Name the models first. Other options are those of `zoo fit`: --data CLASS, or --data.path FILE with
--data.target COLUMN, choose the data, and one such as --trainer.max_epochs 20 applies to every preset and config."""
_CAPTION = """Mean ± sd over the folds, ranked by {}. p is that of the corrected paired t test against the best, \
allowing for the choice of the best among {} models."""


def run(argv: list[str]) -> None:
    parser = VerbParser("compare", _EPILOG)
    parser.add_argument("models", nargs="+", help="Presets, YAML files, or classes such as sklearn.svm.SVC.")
    parser.add_argument("--folds", type=int, help="Folds in each round. Default: 5.")
    parser.add_argument(
        "--metric",
        help="What to rank by: accuracy, balanced_accuracy, auroc, average_precision or log_loss; r2, rmse, mae, "
        "pinball=QUANTILE or deviance=POWER. By default the models' own loss, if they share one.",
    )
    parser.add_cross_validation_options()
    options, fit_options = parser.parse_known_args(argv)
    if argv[0] != options.models[0]:
        parser.error("name the models first, as in: zoo compare gal soft_tree --data WineDataModule")
    _compare(options, fit_options)


def _compare(options: Namespace, fit_options: list[str]) -> None:
    from joblib import parallel_config
    from sklearn.dummy import DummyClassifier, DummyRegressor

    from zoo.cli.comparison import Comparison
    from zoo.datamodules import DataWarning
    from zoo.evaluation.cross_validation import cross_validate, last_step
    from zoo.evaluation.folds import N_FOLDS
    from zoo.evaluation.measures import measure, named_metric, record_key, usual_metrics
    from zoo.evaluation.significance import rank

    comparison = Comparison(options.models, fit_options)
    spare_inputs(options.output, comparison.inputs)
    models, data, table = comparison.models, comparison.data, comparison.table
    target, has_classes = data.schema.target, data.classes is not None
    folds = comparison.folds(options.seeds, N_FOLDS if options.folds is None else options.folds)
    n_folds = len(folds) // len({fold.seed for fold in folds})  # few groups give fewer than were asked for
    wanted = options.metric or comparison.metric_of_loss()
    asked = named_metric(wanted, target, table) if wanted else None
    listed = [*usual_metrics(target, table), *filter(None, [asked])]
    metrics = {record_key(each): each for each in listed}
    # The baseline predicts the constant that is best under the metric: this quantile or, with None, the mean.
    quantile = {"mae": 0.5, "pinball": asked.level}.get(asked.name) if asked else None
    bare = [name for name, model in models.items() if not hasattr(model, "predict_proba")]
    if options.metric == "log_loss" and bare:
        raise ValueError(f"{bare[0]} gives no probabilities, so it has no log loss. Choose another --metric.")
    what = f"{target.n_outputs} classes" if has_classes else "regression"
    title = f"{len(table.targets):,} rows, target {target.name!r} ({what}), {len(folds)} folds."
    say(title, *data.splitter.describe(), *data.report.lines(), *comparison.devices)
    if (texts := data.schema.encoder.texts) and any(last_step(each) is not each for each in models.values()):
        say(f"Other libraries' models do not get the words of {', '.join(texts)}.")

    def size_and_scores(model: Any, test: Any) -> dict[str, float]:
        last = last_step(model)
        record = {} if hasattr(last, "size_") else {"size": len(pickle.dumps(last)) / 1000}
        return record | measure(listed, model, test, target.positive_class)

    # Some libraries print as they fit, and every fold has test cells that its training rows lack.
    with (
        counting_fits("compare") as show,
        redirect_stdout(sys.stderr),
        parallel_config("loky", initializer=_quiet_worker, initargs=(DataWarning,)),
    ):
        on_folds = partial(
            cross_validate, y=table.targets, folds=folds, sample_weight=table.weights, measure=size_and_scores
        )
        constant = DummyRegressor(strategy="quantile" if quantile else "mean", quantile=quantile)
        dummy = DummyClassifier() if has_classes else constant
        base_rate = on_folds({"": dummy}, table.targets[:, None])[""]
        if asked and record_key(asked) not in base_rate:
            raise ValueError(f"A fold has only one class, so it has no {asked.label}. Try fewer --folds.")
        scores = on_folds(models, table.rows, n_jobs=options.jobs, on_progress=show)

    columns = {key: each.label for key, each in metrics.items() if key in base_rate}
    by = record_key(asked) if asked else [*columns][-1 if has_classes else 0]

    def mean_text(own: Any, key: str) -> str:
        return format(own.mean(key), ",.5g" if metrics[key].in_units else ".3f")

    rows, details = [["model", *columns.values(), "size", "fit (s)", "p"]], []
    for name, p_value in rank(scores, n_folds, by, metrics[by].is_loss).items():
        own, unit = scores[name], getattr(models[name], "size_unit", "kB")
        costs = [f"{own.mean('size'):,.1f} {unit}", f"{own.mean('fit_seconds'):.3f}"]
        verdict = "best" if p_value is None else format_p(p_value)
        cells = [own.format(key) if key == by else mean_text(own, key) for key in columns]
        rows.append([name, *cells, *costs, verdict])
        summary = {"name": name, "mean": own.mean(), "sd": own.sd(), "size_unit": unit, "p_value": p_value}
        details.append(summary | {"folds": own.records})
    caption = _CAPTION.format(columns[by], len(models))
    of_base_rate = ", ".join(f"{label} {mean_text(base_rate, key)}" for key, label in columns.items())
    alone = "base rate" if has_classes else f"{quantile:g} quantile" if quantile else "mean"
    baseline = f"The {alone} alone scores: {of_base_rate}."
    print_table(*rows)
    say(baseline, caption)
    if options.output:
        means = {key: base_rate.mean(key) for key in columns}
        saved = {"target": target.name, "task": target.task, "ranked_by": by, "models": details}
        blocks = [title, "", markdown_table(*rows), baseline, "", caption]
        write_results(options.output, blocks, saved | {"base_rate": means})


def _quiet_worker(ignored: type[Warning]) -> None:
    sys.stdout = sys.stderr
    warnings.simplefilter("ignore", ignored)
