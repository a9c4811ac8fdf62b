"""`zoo reproduce`: rerun studies, and print our cells beside the reference's."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zoo.cli import presets
from zoo.cli.arguments import VerbParser
from zoo.cli.comparing.results import counting_fits, format_p, markdown_table, print_table, write_results
from zoo.output import spare_inputs

if TYPE_CHECKING:
    from zoo.evaluation import Scores
    from zoo.evaluation.studies import Findings, Study

_ONE_DECIMAL = ("size", "nodes", "speedup")
_STAR = "* marks a mean that is more than one of the reference's sd from the reference's."


def run(argv: list[str]) -> None:
    studies = presets.names(presets.STUDIES)
    parser = VerbParser("reproduce")
    parser.add_argument("study", nargs="?", help=f"A YAML file, or one of: {', '.join(studies)}.")
    parser.add_argument("--sets", nargs="+", help="Only these of the study's data sets.")
    parser.add_argument(
        "--journal",
        type=Path,
        default=Path("runs/studies.jsonl"),
        help="Where finished fits are kept, so that a stopped run continues. Default: %(default)s.",
    )
    parser.add_cross_validation_options()
    options = parser.parse_args(argv)
    if options.study is None:
        print(presets.listing(presets.STUDIES))
        return
    path, journal_path = presets.find(options.study, presets.STUDIES), options.journal.expanduser()
    spare_inputs(journal_path, [path])
    spare_inputs(options.output, [path, journal_path])
    if options.output and options.output.expanduser().resolve() == journal_path.resolve():
        raise ValueError(f"--output and --journal both name {options.output}. Choose another name.")

    from zoo.callbacks.options import one_of
    from zoo.evaluation.folds import N_FOLDS, SEEDS
    from zoo.evaluation.studies import Journal, Study, run_study

    study, seeds = Study.load(path), options.seeds or SEEDS
    if options.sets:
        study = replace(study, sets=[one_of("--sets", name.lower(), study.sets) for name in options.sets])
    journal = Journal(journal_path)
    try:
        with counting_fits(path.stem) as show:
            findings = run_study(study, journal, seeds=seeds, n_jobs=options.jobs, on_progress=show)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"The same command continues from {options.journal}.") from None
    tables = study_tables(study, findings)
    caption = f"Mean ± sd over {len(seeds) * N_FOLDS} folds." + f" {_STAR}" * bool(study.reference)
    for table in tables:
        print_table(*table)
    print(caption)
    if options.output:
        details = {
            name: {
                "folds": {arm: scores.records for arm, scores in arms.items()},
                "p_value": verdict and verdict.p_value,
            }
            for name, (arms, verdict) in findings.items()
        }
        write_results(options.output, [*(markdown_table(*table) for table in tables), caption], details)


def study_tables(study: "Study", findings: dict[str, "Findings"]) -> list[list[list[str]]]:
    """Our cells beside the reference's, then the F tests. A table is a header and its rows."""
    per_column = 2 if study.reference else 1
    headings = [cell for heading in study.columns.values() for cell in (heading, "reference")[:per_column]]
    cells = [["set", "arm", *headings]]
    tests = [["set", " minus ".join(study.f_test), "5x2cv F", "p", "reference p"]]
    for name, (arms, verdict) in findings.items():
        for arm, scores in arms.items():
            published = study.reference.get(name, {}).get(arm, {})
            pairs = [_cell_pair(scores, key, published.get(key)) for key in study.columns]
            cells.append([name, arm, *(cell for pair in pairs for cell in pair[:per_column])])
        if verdict:
            numbers = [f"{verdict.difference:+.3f}", f"{verdict.statistic:.2f}", format_p(verdict.p_value)]
            tests.append([name, *numbers, str(study.reference_p.get(name, ""))])
    return [cells, tests] if tests[1:] else [cells]


def _cell_pair(scores: "Scores", key: str, published: Any) -> tuple[str, str]:
    """A key such as "min agreement" asks for the worst fold."""
    name = key.removeprefix("min ")
    if name not in scores:
        raise ValueError(f"The study has no number {name!r} to show. It has: {', '.join(scores.records[0])}.")
    digits = 1 if name in _ONE_DECIMAL else 3
    ours = scores.format(name, digits) if name == key else f"{scores[name].min():.{digits}f}"
    mean, _, sd = str(published).partition("±")
    far = bool(sd) and abs(scores.mean(name) - float(mean)) > float(sd)
    return ours + " *" * far, "" if published is None else str(published)
