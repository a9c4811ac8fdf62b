"""A user's own classes, which the tests name on the command line."""

import os
import signal

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import Checkpoint
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset


class Mishap(Callback):
    """Makes one thing go wrong in the middle of an epoch."""

    def __init__(self, kind: str = "none", epoch: int = 2):
        self.kind, self.epoch = kind, epoch

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) != (self.epoch, 1):
            return
        if self.kind == "nan":
            next(pl_module.parameters()).data.fill_(torch.nan)
        elif self.kind == "interrupt":
            raise KeyboardInterrupt
        elif self.kind == "terminate":
            os.kill(os.getpid(), signal.SIGTERM)
        elif self.kind == "bug":
            raise RuntimeError("a bug")


class OwnNetwork(LightningModule):
    """Brings its own rows, and validates on the opposite labels, so that its first epoch is its best."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))
        self.x = torch.randn(64, 2, generator=torch.Generator().manual_seed(0))

    def training_step(self, batch, batch_idx):
        return cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", cross_entropy(self.net(batch[0]), 1 - batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(TensorDataset(self.x, (self.x[:, 0] > 0).long()), batch_size=16)

    val_dataloader = train_dataloader


class Witness(Checkpoint):
    """Keeps a checkpoint from the middle of the run, and notes what each process ends with."""

    def on_train_epoch_end(self, trainer, pl_module):
        if trainer.current_epoch == 1:
            trainer.save_checkpoint("early.ckpt")

    def on_fit_end(self, trainer, pl_module):
        folder = str(trainer.checkpoint_callback.folder)
        seen = {"folder": folder, "world_size": trainer.world_size, "weights": pl_module.state_dict()}
        torch.save(seen, "witness.pt")
