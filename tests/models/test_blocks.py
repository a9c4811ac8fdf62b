"""Rows are predicted in blocks, which must change nothing but the memory."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from zoo import SoftDecisionTree
from zoo.estimators import SoftTreeClassifier


class Largest(TorchDispatchMode):
    """The most cells in any tensor that is made."""

    cells = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.cells = max(
            [self.cells, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))]
        )
        return result


def test_a_tree_that_starts_large_takes_smaller_batches():
    sizes = [SoftDecisionTree(5, 3, depth=depth).recipe_for(10**6).batch_size for depth in (1, 8, 10)]
    assert sizes[0] == sizes[1] > sizes[2]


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
