"""`zoo test`"""

from lightning.fabric.utilities.exceptions import MisconfigurationException

from zoo.cli.decisions import decision_lines
from zoo.cli.lightning import SPLIT_OPTIONS, TABLE, ZooCLI
from zoo.cli.terminal import say
from zoo.cli.training_log import Split, model_line, score_lines
from zoo.datamodules import TabularDataModule

_EXAMPLES = """
zoo {verb} --ckpt_path runs/version_0/best.ckpt
zoo {verb} --ckpt_path runs/version_0/best.ckpt --data.path labelled.csv
"""


class _ScoringCLI(ZooCLI):
    def __init__(self, verb: str, split: Split, argv: list[str]) -> None:
        self._split_path = f"{split}_path"
        super().__init__(verb, argv, _EXAMPLES.format(verb=verb))

    def before_instantiate_classes(self) -> None:
        """A file other than the training file is scored whole; of that one, only the held-out rows are."""
        super().before_instantiate_classes()
        data = self.config.data
        if data is None or data.class_path != TABLE:
            return
        options = data.init_args
        if options.path and not options[self._split_path] and not self.is_training_file(options.path):
            options[self._split_path], options.path = options.path, None
        if options[self._split_path] and not options.path:
            self.refuse(SPLIT_OPTIONS, f"all rows of {options[self._split_path].name} are scored")


def run(argv: list[str]) -> None:
    score("test", "test", argv)


def score(verb: str, split: Split, argv: list[str]) -> None:
    cli = _ScoringCLI(verb, split, argv)
    data = cli.datamodule
    trainer = cli.make_trainer(logger=cli.config_init.trainer.logger or False)
    if isinstance(data, TabularDataModule):
        data.setup()
        if not len(data.indices[split]):
            raise ValueError(
                f"No rows were held out to {verb} on. Name a file of labelled rows with --data.path."
            )
    try:
        results = getattr(trainer, verb)(
            cli.model, datamodule=data, ckpt_path=cli.ckpt_path, verbose=False, weights_only=True
        )
    except MisconfigurationException as error:
        raise ValueError(error) from error
    if trainer.is_global_zero:
        say(*(data.report.lines() if isinstance(data, TabularDataModule) else ()))
        say(*score_lines(split, results[0] if results else {}, data, cli.model))
        say(*decision_lines(cli.model, data, split), model_line(cli.model))
