"""Which rows a callback measures its model on."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from .probing.probe import Probe
from .probing.sampling import RowSample, Sampleable
from .protocols import HasSampleSize
from .scheduling.run_length import RunLength
from .state import ResizingState
from .trainer.internals import validation_loaders

_DEFAULT_ROWS = 8192  # a mean over so many rows has a standard error of about 1% of their sd


class Samples(dict[str, RowSample]):
    """A sample of the "train" rows for one fit, and one of the "validation" rows if the policy needs it."""

    _announced = False

    def follow(self, trainer: Trainer, callback: ResizingState) -> None:
        """Sample the Trainer's present loaders, which it may reload between epochs."""
        loaders = {"train": trainer.train_dataloader}
        if callback.policy.needs_validation:
            if not (validation := validation_loaders(trainer)):
                raise ValueError(
                    f"{type(callback).__name__} with {type(callback.policy).__name__} needs validation data. "
                    "Give it some, or use growth_policy='gain'."
                )
            loaders["validation"] = validation[0]
        for split, loader in loaders.items():
            if split not in self or (self[split].loader is not loader and not self[split].is_stream):
                rows = callback.sample_rows or _default_rows(trainer, callback)
                self[split] = RowSample(
                    trainer, loader, rows, callback.seed, exact=bool(callback.sample_rows)
                )

    def observe(self, split: str, batch: Any) -> None:
        if split in self:
            self[split].observe(batch)

    def probes(self, trainer: Trainer, callback: ResizingState) -> dict[str, Probe]:
        """A probe on each sample, or none at all while one of them is empty."""
        self.follow(trainer, callback)
        probes = {split: probe for split, sample in self.items() if (probe := sample.probe())}
        if len(probes) < len(self):
            return {}
        if callback.resizer.verbose and not self._announced:
            self._announced = True
            rank_zero_info(
                f"Measuring on {self['train']} for {callback.state_key}; sample_rows sets how many."
            )
        return probes


def _default_rows(trainer: Trainer, callback: ResizingState) -> int:
    module, loader, rows = trainer.lightning_module, trainer.train_dataloader, _DEFAULT_ROWS
    if isinstance(module, HasSampleSize):
        rows = max(rows, module.sample_rows_for(loader.n_rows if isinstance(loader, Sampleable) else 0))
    batch_size = getattr(loader, "batch_size", None) or float("inf")
    trained_rows = RunLength.of(trainer).steps * batch_size * trainer.accumulate_grad_batches
    return int(min(rows, callback.resizer.most_sampled_rows(trained_rows)))
