"""`zoo reproduce`: rerun studies, and print our cells beside the reference's."""

from dataclasses import replace
from pathlib import Path

from zoo import configs
from zoo.cli.arguments import verb_parser
from zoo.cli.results import add_protocol_options, print_tables, progress, save

_FOLDER = Path(configs.__file__).parent / "studies"
_STAR = "* marks a mean that is more than one of the reference's sd from the reference's."


def run(argv: list[str]) -> None:
    studies = {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}
    parser = verb_parser("reproduce")
    parser.add_argument("study", nargs="?", help=f"A YAML file, or one of: {', '.join(studies)}.")
    parser.add_argument("--sets", nargs="+", help="Only these of the study's data sets.")
    parser.add_argument(
        "--journal",
        type=Path,
        default=Path("runs/studies.jsonl"),
        help="Where finished fits are kept, so that a stopped run continues. Default: %(default)s.",
    )
    add_protocol_options(parser)
    options = parser.parse_args(argv)
    if options.study is None:
        for name, path in studies.items():
            print(f"{name:<14} {path.read_text(encoding='utf-8').splitlines()[1].removeprefix('# ')}")
        return
    path = Path(options.study) if Path(options.study).is_file() else studies.get(options.study, Path())
    if not path.is_file():
        raise ValueError(
            f"{options.study!r} is neither a file nor a study. The studies are: {', '.join(studies)}."
        )

    from zoo.evaluation.folds import N_FOLDS, SEEDS
    from zoo.evaluation.journal import Journal
    from zoo.evaluation.report import study_tables
    from zoo.evaluation.study import Study, run_study
    from zoo.options import one_of

    study, seeds = Study.load(path), options.seeds or SEEDS
    if options.sets:
        study = replace(study, sets=[one_of("--sets", name.lower(), study.sets) for name in options.sets])
    journal = Journal(options.journal.expanduser())
    try:
        with progress(path.stem) as show:
            findings = run_study(study, journal, seeds=seeds, n_jobs=options.jobs, on_progress=show)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"The same command continues from {options.journal}.") from None
    tables = study_tables(study, findings)
    caption = f"Mean ± sd over {len(seeds) * N_FOLDS} folds." + f" {_STAR}" * bool(study.reference)
    print_tables(tables, caption)
    if options.output:
        details = {
            name: {
                "folds": {arm: scores.records for arm, scores in arms.items()},
                "p_value": verdict and verdict.p_value,
            }
            for name, (arms, verdict) in findings.items()
        }
        save(options.output, "\n".join([*(table.markdown() for table in tables), caption, ""]), details)
