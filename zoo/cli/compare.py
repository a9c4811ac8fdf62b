"""`zoo compare`: several models on the same folds of one table."""

from typing import TYPE_CHECKING

from zoo.cli.arguments import verb_parser
from zoo.cli.messages import printable
from zoo.cli.results import add_protocol_options, print_tables, progress, save

if TYPE_CHECKING:
    from argparse import Namespace

_EPILOG = """Name the models first. Other options are those of `zoo fit`: --data CLASS, or --data.path FILE with
--data.target COLUMN, choose the data, and one such as --trainer.max_epochs 20 applies to every preset and config."""


def run(argv: list[str]) -> None:
    parser = verb_parser("compare")
    parser.epilog = _EPILOG
    parser.add_argument("models", nargs="+", help="Presets, YAML files, or classes such as sklearn.svm.SVC.")
    parser.add_argument("--folds", type=int, help="Folds in each round. Default: 5.")
    add_protocol_options(parser)
    options, fit_options = parser.parse_known_args(argv)
    if argv[0] != options.models[0]:
        parser.error("name the models first, as in: zoo compare gal soft_tree --data WineDataModule")
    _compare(options, fit_options)


def _compare(options: "Namespace", fit_options: list[str]) -> None:
    import torch

    from zoo.cli.entrants import prepare
    from zoo.cli.report import uneven
    from zoo.evaluation import cross_validate, repeated_folds
    from zoo.evaluation.folds import N_FOLDS, SEEDS
    from zoo.evaluation.measures import auroc, kilobytes
    from zoo.evaluation.ranking import rank, ranking_table

    models, data, table = prepare(options.models, fit_options)
    n_folds, has_classes = N_FOLDS if options.folds is None else options.folds, data.classes is not None
    folds = repeated_folds(table.targets, options.seeds or SEEDS, n_folds, stratify=has_classes)
    balanced = has_classes and uneven(torch.from_numpy(table.targets))
    target = data.schema.target
    what = f"{target.n_outputs} classes" if has_classes else "regression"
    title = printable(f"{len(table.targets):,} rows, target {target.name!r} ({what}), {len(folds)} folds.")
    print(title, flush=True)
    with progress("compare") as show:
        scores = cross_validate(
            models,
            table.rows,
            table.targets,
            folds=folds,
            sample_weight=table.weights,
            measure=lambda model, test: kilobytes(model) | (auroc(model, test) if balanced else {}),
            n_jobs=options.jobs,
            on_progress=show,
        )
    ranking = rank(scores, models, n_folds)
    shown = ranking_table(ranking, balanced=balanced)
    caption = "Mean ± sd over the folds. p is that of the corrected paired t test against the best."
    print_tables([shown], caption)
    if options.output:
        details = {"target": target.name, "task": target.task, "models": [each.to_dict() for each in ranking]}
        save(options.output, f"{title}\n\n{shown.markdown()}\n{caption}\n", details)
