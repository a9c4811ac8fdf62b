"""`zoo compare`: several models on the same folds of one table."""

import sys
import warnings
from argparse import Namespace
from contextlib import redirect_stdout

from zoo.cli.arguments import VerbParser
from zoo.cli.comparing.results import counting_fits
from zoo.cli.terminal import say
from zoo.output import spare_inputs

_EPILOG = """Name the models first. Other options are those of `zoo fit`: --data CLASS, or --data.path FILE with
--data.target COLUMN, choose the data, and one such as --trainer.max_epochs 20 applies to every preset and config."""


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

    from zoo.cli.comparing.comparison import Comparison
    from zoo.cli.comparing.ranking import Ranking
    from zoo.datamodules import DataWarning
    from zoo.evaluation.cross_validation import cross_validate, last_step
    from zoo.evaluation.folds import N_FOLDS

    comparison = Comparison(options.models, fit_options)
    spare_inputs(options.output, comparison.inputs)
    models, data, table = comparison.models, comparison.data, comparison.table
    folds = comparison.folds(options.seeds, N_FOLDS if options.folds is None else options.folds)
    bare = [name for name, model in models.items() if not hasattr(model, "predict_proba")]
    if options.metric == "log_loss" and bare:
        raise ValueError(f"{bare[0]} gives no probabilities, so it has no log loss. Choose another --metric.")
    ranking = Ranking(data.schema.target, table, folds, options.metric or comparison.metric_of_loss())
    say(ranking.title, *data.splitter.describe(), *data.report.lines(), *comparison.devices)
    if (texts := data.schema.encoder.texts) and any(last_step(each) is not each for each in models.values()):
        say(f"Other libraries' models do not get the words of {', '.join(texts)}.")
    # Some libraries print as they fit, and every fold has test cells that its training rows lack.
    with (
        counting_fits("compare") as show,
        redirect_stdout(sys.stderr),
        parallel_config("loky", initializer=_quiet_worker, initargs=(DataWarning,)),
    ):
        scores = cross_validate(
            models,
            table.rows,
            table.targets,
            folds=folds,
            sample_weight=table.weights,
            measure=ranking.measure,
            n_jobs=options.jobs,
            on_progress=show,
        )
    ranking.report(models, scores, options.output)


def _quiet_worker(ignored: type[Warning]) -> None:
    sys.stdout = sys.stderr
    warnings.simplefilter("ignore", ignored)
