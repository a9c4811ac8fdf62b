"""The steps of `benchmarks.interfaces --models network`: a small transformer of someone else's, grown and pruned."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, TensorDataset

import zoo.callbacks
from benchmarks.generated import SILENT
from benchmarks.growth.tasks import CONTEXT, Module, Transformer, loader

BATCH_SIZE, FULL = 16, {"blocks": 8, "hidden": 128}
PRUNINGS: dict[str, dict[str, Any]] = {
    "parameters": {"amount": 0.3},
    "FLOPs": {"amount": 0.3, "cost": "flops", "round_to": 8},
    "latency, with blocks": {"amount": 0.3, "cost": "latency", "blocks": True},
}
# Each feature's first shape, and its callback with the options.
FITS: dict[str, tuple[dict[str, int], str, dict[str, Any]]] = {
    "fit": (FULL, "", {}),
    "fit, deepening to that size": (FULL | {"blocks": 1}, "BlockInsertion", {"max_blocks": 8}),
    "fit, deepening with no size given": (FULL | {"blocks": 1}, "BlockInsertion", {}),
    "fit, widening to that size": (FULL | {"hidden": 16}, "UnitInsertion", {"max_hidden": 128}),
    **{f"fit, pruning {name}": (FULL, "Pruning", options) for name, options in PRUNINGS.items()},
}


class LanguageModel(Module):
    """Each of its `rows` counts on from a random byte."""

    def __init__(self, rows: int, blocks: int, hidden: int) -> None:
        super().__init__(Transformer(blocks, hidden), 0.005, None)
        self.tokens = (torch.randint(128, (rows, 1)) + torch.arange(CONTEXT + 1)) % 128

    def train_dataloader(self) -> DataLoader[Any]:
        return loader(TensorDataset(self.tokens[:, :-1], self.tokens[:, 1:]), BATCH_SIZE)


def through_trainer(rows: int) -> dict[str, Callable[[], Any]]:
    """`prune` is listed here too, though it needs no Trainer."""

    def fit(shape: dict[str, int], name: str, options: dict[str, Any]) -> None:
        callbacks = [getattr(zoo.callbacks, name)(**options)] if name else []
        trainer = Trainer(accelerator="cpu", max_steps=rows // BATCH_SIZE, callbacks=callbacks, **SILENT)
        trainer.fit(LanguageModel(rows, **shape))

    def prune(options: dict[str, Any]) -> None:
        model = LanguageModel(rows, **FULL)
        zoo.callbacks.prune(
            model, model.train_dataloader(), lambda model, batch: model.loss(*batch), **options
        )

    fits = {name: partial(fit, *each) for name, each in FITS.items()}
    return fits | {f"prune(), {name}": partial(prune, options) for name, options in PRUNINGS.items()}


def commands(rows: int) -> dict[str, str]:
    def command(shape: dict[str, int], name: str, options: dict[str, Any]) -> str:
        words = [f"fit --model {__name__}.LanguageModel --model.rows {rows} --trainer.accelerator cpu"]
        words += [f"--trainer.max_steps {rows // BATCH_SIZE} --trainer.callbacks {name or '[]'}"]
        words += [f"--model.{key} {value}" for key, value in shape.items()]
        return " ".join(
            [*words, *(f"--trainer.callbacks.{key} {str(value).lower()}" for key, value in options.items())]
        )

    return {name: command(*each) for name, each in FITS.items()}
