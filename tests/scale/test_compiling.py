"""The models under `torch.compile`."""

import numpy as np
import pytest
import torch

from tests.helpers import quiet_trainer
from zoo import GALEnsemble, HierarchicalMixtureOfExperts, SoftDecisionTree, SoftForest
from zoo.callbacks import TreeDeepening, UnitInsertion
from zoo.callbacks.policies import ThresholdPolicy
from zoo.datamodules import ArrayDataModule


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("kind", [SoftDecisionTree, SoftForest, HierarchicalMixtureOfExperts])
def test_a_compiled_loss_is_the_eager_one_and_one_graph_after_an_eager_call(kind, warm):
    model, batch = kind(5, 3, depth=6).eval(), (torch.randn(40, 5), torch.randint(3, (40,)), None)
    runs = []

    def backend(graph, _):
        return lambda *inputs: runs.append(graph) or graph(*inputs)

    if warm:
        model.batch_loss(*batch)
    torch.compiler.reset()
    compiled = torch.compile(model.batch_loss, backend=backend, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=4, fail_on_recompile_limit_hit=True):
        loss = compiled(*batch)
    torch.compiler.reset()
    assert len(runs) == 1 if warm else runs
    learning = [each for each in model.parameters() if each.requires_grad]
    results = [(each, torch.autograd.grad(each, learning)) for each in (loss, model.batch_loss(*batch))]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (GALEnsemble(n_members=2, initial_hidden=8), UnitInsertion()),
        lambda: (SoftForest(n_trees=2, depth=1), TreeDeepening(ThresholdPolicy(max_error=0, check_every=1))),
    ],
    ids=["ensemble", "forest"],
)
def test_a_training_step_is_one_graph_which_is_compiled_again_only_after_a_growth(make):
    (model, grower), compiled_in, runs = make(), [], []

    def backend(graph, _):
        compiled_in.append(trainer.current_epoch)
        return lambda *inputs: runs.append(trainer.global_step) or graph(*inputs)

    X = np.random.default_rng(0).normal(size=(400, 2))
    data = ArrayDataModule(X, np.sin(5 * X[:, 0]) > X[:, 1], val_fraction=0, test_fraction=0, batch_size=10)
    trainer = quiet_trainer(grower, max_epochs=3)
    torch.compiler.reset()
    model.training_step = torch.compile(model.training_step, backend=backend, fullgraph=True)
    trainer.fit(model, data)
    torch.compiler.reset()
    assert compiled_in == [0, 1, 2] == [0, *(change.epoch for change in grower.history)]
    assert runs == [*range(trainer.global_step)]
