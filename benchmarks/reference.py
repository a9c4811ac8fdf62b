"""With the reference's settings: our accuracy, beside the peer's on the same folds and the published cell."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.common import argument_parser, peer, print_table, run
from zoo import configs
from zoo.evaluation.studies import Journal, Study, run_study

# For each model: the study, its arm, and the peer's class with the same settings.
MODELS = {
    "gal": ("policy", "threshold residual", "GALNetwork", {}),
    "tree": ("jitter", "jitter 0.2", "SoftDecisionTree", {"depth": 4, "growth": "incremental"}),
}


def rows(options: Any) -> Iterator[list[str]]:
    journal = Journal(options.journal)
    for model in options.models:
        study_name, arm, peer_class, peer_options = MODELS[model]
        study = Study.load(Path(configs.__file__).parent / "studies" / f"{study_name}.yaml")
        theirs = {"peer": peer(peer_class, max_epochs=study.settings["max_epochs"], **peer_options)}
        for name in (name for name in study.sets if name in options.sets):
            one_cell = replace(study, sets=[name], arms={arm: study.arms[arm]}, f_test=[])
            ours = run_study(one_cell, journal, seeds=options.seeds, n_jobs=options.jobs)[name].scores[arm]
            measured = run(theirs, name, options.seeds, jobs=options.jobs)["peer"]
            published = study.reference[name][arm]["score"]
            mean, sd = map(float, published.split("±"))
            yield [
                model,
                name,
                ours.format(),
                measured.format(),
                published,
                f"{(ours.mean() - mean) / sd:+.2f}",
            ]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument(
        "--journal", type=Path, default=Path("runs/studies.jsonl"), help="as in zoo reproduce"
    )
    print_table(
        ["model", "set", "ours", "peer", "reference", "ours - reference, in its sd"],
        rows(parser.parse_args()),
    )


if __name__ == "__main__":
    main()
