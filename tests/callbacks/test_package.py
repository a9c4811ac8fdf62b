"""The folder stands alone, and keeps its use of private attributes in one file."""

import ast
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import checkpoint

import zoo.callbacks
from tests.callbacks.support import Foreign, Record, fit, loader
from tests.helpers import quiet_trainer
from zoo.callbacks.trainer import internals

FOLDER = Path(zoo.callbacks.__file__).resolve().parent
SOURCES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in FOLDER.rglob("*.py")}
INTERNALS = FOLDER / "trainer" / "internals.py"

ELSEWHERE = """
import abc, sys
import lightning.pytorch, torch

heavy = lambda: {name for name in ("pandas", "sklearn", "matplotlib") if name in sys.modules}
lightnings = heavy()
def definitions():
    modules = [each for name, each in [*sys.modules.items()] if name.split(".")[0] in ("torch", "lightning")]
    owners = modules + [each for module in modules for each in vars(module).values() if type(each) in KINDS]
    return {(id(owner), name): each for owner in owners for name, each in vars(owner).items() if callable(each)}

KINDS = type, abc.ABCMeta
before = definitions()
import zoo.callbacks
after = definitions()
assert not [key for key in before if after.get(key) is not before[key]]
assert heavy() == lightnings, heavy()
assert not [name for name in sys.modules if name.startswith("zoo.") and not name.startswith("zoo.callbacks")]

sys.modules.update({name: None for name in sys.modules if name.split(".")[0] == "zoo"})
from theirs.growth import Pruning, UnitInsertion

class Model(lightning.pytorch.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Tanh(), torch.nn.Linear(1, 1))

    def training_step(self, x):
        return (self.net(x)[:, 0] - x.prod(1)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)

torch.manual_seed(0)
model, layers = Model(), ("net.0", "net.2")
callbacks = [UnitInsertion(layers), Pruning(layers)]
trainer = lightning.pytorch.Trainer(max_epochs=3, barebones=True, accelerator="cpu", callbacks=callbacks)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(256, 2), 32))
assert model.net[0].out_features > 1
"""


def test_a_copy_works_in_another_package_and_the_import_patches_nothing_and_adds_nothing_heavy():
    shutil.copytree(FOLDER, "theirs/growth", ignore=shutil.ignore_patterns("__pycache__"))
    result = subprocess.run([sys.executable, "-c", ELSEWHERE], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_it_imports_only_torch_lightning_and_itself():
    for path, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                assert node.level <= len(path.relative_to(FOLDER).parts), path
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for name in (
                    [node.module] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
                ):
                    allowed = {*sys.stdlib_module_names, "torch", "lightning"}
                    assert name.split(".")[0] in allowed, path


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(tree):
    """The private attributes that `tree` uses, and the private names that it imports from other packages."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from filter(is_private, [*node.module.split("."), *(each.name for each in node.names)])


def own_names():
    for node in (node for tree in SOURCES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr if ast.unparse(node.value) == "self" else None


def test_private_attributes_of_other_packages_are_used_in_one_file():
    own = set(own_names())
    for path in SOURCES.keys() - {INTERNALS}:
        assert set(private_names(SOURCES[path])) <= own, path


def test_every_private_attribute_is_still_there():
    """Setting one that has moved would fail silently. What they do is tested through the features."""
    swa, module = StochasticWeightAveraging(0.01, 1), Foreign()
    trainer = fit(module, swa, val=loader(), max_epochs=1)
    loop = trainer.fit_loop
    owners = [
        checkpoint,
        CombinedLoader,
        trainer,
        module,
        loop,
        loop.epoch_loop,
        swa,
        WeightAveraging(),
        torch.Tensor,
        torch,
        torch._C,
        torch.utils,
        torch.utils._python_dispatch,
        torch.ops.aten.mm.default,
    ]
    owners.append(torch.optim.LBFGS(module.parameters()))
    known = {name for owner in owners for name in dir(owner)}
    assert set(private_names(SOURCES[INTERNALS])) <= known
    assert {"_max_epochs", "_init_n_averaged"} <= vars(swa).keys()
    assert {"_params", "_numel_cache"} <= vars(owners[-1]).keys()
    assert {"_restart_stage", "_resuming_from_checkpoint"} <= vars(loop).keys()
    assert "_skip_next_val" in vars(loop.epoch_loop)


def test_signals_can_be_left_alone():
    def handler_in_fit(prepare):
        record = Record("on_train_start", lambda *_: signal.getsignal(signal.SIGTERM))
        trainer = quiet_trainer(record, max_epochs=1)
        prepare(trainer)
        trainer.fit(Foreign(), loader())
        return record.seen[0]

    assert handler_in_fit(internals.leave_signals_alone) is signal.getsignal(signal.SIGTERM)
    assert handler_in_fit(lambda _: None) is not signal.getsignal(signal.SIGTERM)
