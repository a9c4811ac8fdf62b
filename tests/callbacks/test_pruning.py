from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.callbacks.support import LAYERS, Foreign, Script, fit, loader
from zoo.callbacks import Pruning, UnitInsertion


class Worsening(Foreign):
    def validation_step(self, batch, batch_idx):
        self.log_dict({"min": float(self.current_epoch), "max": -float(self.current_epoch)})


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("kept", [1, 3])
def test_the_best_checkpoint_is_the_best_of_the_pruned_model(mode, kept):
    module, saver = Worsening(), ModelCheckpoint("saved", "{epoch}", monitor=mode, mode=mode, save_top_k=kept)
    pruning = Pruning(LAYERS, policy=Script({1: "prune", 3: "prune"}))
    trainer = fit(module, pruning, saver, val=loader(), enable_checkpointing=True)
    trainer.test(module, loader(), ckpt_path="best", verbose=False)
    assert module.net[0].out_features == 2
    assert Path(saver.best_model_path).name == "epoch=3.ckpt"
    assert len([*Path("saved").iterdir()]) == kept


@pytest.mark.parametrize("callback", [Pruning, UnitInsertion])
@pytest.mark.parametrize("layers", ["net.0", "ab", [LAYERS], [LAYERS, LAYERS], ("a", "b", "c"), (0, 2), ()])
def test_layers_that_are_not_one_pair_of_names(callback, layers):
    with pytest.raises(ValueError, match=r"layers=\('net.0', 'net.2'\).*use include"):
        callback(layers)


def test_a_checkpoint_tells_the_plain_options():
    options = Pruning(price=7.0, max_features=2).state_dict()["options"]
    assert options.items() >= {"price": 7.0, "max_features": 2, "sample_rows": None}.items()
    assert "policy" not in options
