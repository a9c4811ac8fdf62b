"""A large batch is taken in blocks, which must change nothing but the memory."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from zoo import HierarchicalMixtureOfExperts, SoftDecisionTree, SoftForest
from zoo.estimators import SoftTreeClassifier

MODELS = {
    "tree": lambda n_outputs: SoftDecisionTree(5, n_outputs, depth=9, regularization=0),
    "mixture": lambda n_outputs: HierarchicalMixtureOfExperts(5, n_outputs, depth=4, regularization=0),
    "forest": lambda n_outputs: SoftForest(5, n_outputs, depth=6, dropout=0, regularization=0),
}


class Largest(TorchDispatchMode):
    """The most cells in any tensor that is made."""

    cells = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.cells = max(
            [self.cells, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))]
        )
        return result


def make(name, n_outputs, n_rows=1500):
    model = MODELS[name](n_outputs).double()
    for parameter in model.parameters():
        parameter.data.normal_()
    y = torch.randint(n_outputs, (n_rows,)) if n_outputs > 1 else torch.randn(n_rows).double()
    assert n_rows > 2 * model.block_rows
    return model, (torch.randn(n_rows, 5).double(), y, 2 * torch.rand(n_rows).double())


def loss_and_gradients(loss, model):
    return loss, torch.autograd.grad(3 * loss, [each for each in model.parameters() if each.requires_grad])


@pytest.mark.parametrize("n_outputs", [1, 3])
@pytest.mark.parametrize("name", MODELS)
def test_blocks_give_the_whole_batchs_loss_and_gradients(name, n_outputs):
    model, batch = make(name, n_outputs)
    [*model.parameters()][-1].requires_grad_(n_outputs == 1)
    whole = loss_and_gradients(model.batch_loss(*batch), model)
    torch.testing.assert_close(loss_and_gradients(model.training_step(batch, 0), model), whole)
    with torch.no_grad():
        torch.testing.assert_close(model.training_step(batch, 0), whole[0])


@pytest.mark.parametrize("name", MODELS)
def test_a_steps_tensors_do_not_grow_with_its_batch(name):
    largest = []
    for n_rows in (2048, 8192):
        model, batch = make(name, 3, n_rows)
        with Largest() as watch:
            model.training_step(batch, 0).backward()
        largest.append(watch.cells)
    assert largest[0] == largest[1]


def test_blocks_under_mixed_precision():
    model, (x, y, _) = make("tree", 3)
    model, x = model.float(), x.float()
    with torch.autocast("cpu", torch.bfloat16):
        losses = model.training_step((x, y), 0), model.batch_loss(x, y, None)
    torch.testing.assert_close(*(loss_and_gradients(each, model) for each in losses), rtol=0.02, atol=1e-3)


def test_the_balance_penalty_and_a_gradient_for_the_rows_see_the_whole_batch():
    model, (x, y, _) = make("tree", 3)
    model.balance = 1.0
    torch.testing.assert_close(model.training_step((x, y), 0), model.batch_loss(x, y, None))
    model.balance = 0.0
    model.training_step((x.requires_grad_(), y), 0).backward()
    assert x.grad.any(1).all()


@pytest.mark.parametrize("table", [np.asarray, pd.DataFrame])
def test_a_large_table_is_predicted_without_an_encoded_copy_of_it(table):
    X = np.random.default_rng(0).normal(size=(50_001, 100))
    tree = SoftTreeClassifier(max_epochs=1, random_state=0).fit(table(X[:200]), X[:200, 0] > 0)
    whole = tree.module_(tree.module_.schema.encoder.transform(X)).exp().detach().numpy()
    for model in (tree, tree.module_):
        with Largest() as watch:
            probabilities = model.predict_proba(table(X))
        assert 0 < watch.cells < X.size / 2
        np.testing.assert_allclose(probabilities, whole, atol=1e-5)
