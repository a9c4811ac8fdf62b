import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import make_classification
from sklearn.neighbors import KNeighborsClassifier
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import assert_same_weights, quiet_trainer
from zoo import GALNetwork, WeightedKNN
from zoo.callbacks import Pruning, load_resized
from zoo.datamodules import ArrayDataModule, IrisDataModule
from zoo.models.knn.condensing import Condensing


def overlapping(n=400, features=5):
    x, y = make_classification(n, features, n_informative=3, n_classes=3, flip_y=0.05, random_state=0)
    return torch.tensor(x).float(), torch.tensor(y)


def fitted(*tensors, callbacks=(), max_epochs=50, **options):
    """On the tensors as they are, with no scaling, and with the plain vote."""
    options = {"calibrate": False} | options
    model = WeightedKNN(tensors[0].shape[1], max(2, int(tensors[1].max()) + 1), **options)
    loader = DataLoader(TensorDataset(*tensors), batch_size=256)
    quiet_trainer(*callbacks, max_epochs=max_epochs).fit(model, loader)
    return model


def mistakes(model, x, y):
    return int((model(x).argmax(1) != y).sum())


def nearest_neighbour_mistakes(store, x, y):
    return int((store.labels[torch.cdist(x.double(), store.points.double()).argmin(1)] != y).sum())


@pytest.mark.parametrize("rows", [3, 300, 2603])
@pytest.mark.parametrize(
    ("k", "power", "metric"),
    [(5, 2, "euclidean"), (1, 2, "euclidean"), (4, 1, "manhattan"), (7, 0, "euclidean")],
)
def test_votes_match_scikit_learn(rows, k, power, metric):
    x, y = overlapping(2800)
    y[:3] = torch.arange(3)
    model = fitted(x[:rows], y[:rows], k=k, power=power, metric=metric)
    oracle = KNeighborsClassifier(min(k, rows), weights=lambda d: d**-power, metric=metric).fit(
        x[:rows], y[:rows]
    )
    np.testing.assert_allclose(model(x[2603:]).exp(), oracle.predict_proba(x[2603:]), atol=1e-5)


def test_a_vote_is_trusted_as_far_as_left_out_rows_bear_it_out():
    x, rare = torch.randn(3000, 4), (torch.rand(3000) < 0.1).long()

    def loss(y, **options):
        return float(fitted(x[:1500], y[:1500], **options).row_losses(x[1500:], y[1500:]).mean())

    base_rate = float(torch.nn.functional.binary_cross_entropy(torch.full((1500,), 0.1), rare[1500:].float()))
    assert loss(rare, calibrate=True) < 1.05 * base_rate < loss(rare) / 2
    assert loss((x[:, 0] > 0).long(), calibrate=True) < 0.2


def test_neighbours_are_right_where_single_precision_cannot_rank_them():
    towns = torch.randn(4, 2).repeat(200, 1)
    x, y = towns + 1e-4 * torch.randn(800, 2), torch.randint(3, (800,))
    oracle = KNeighborsClassifier(5, weights=lambda d: d**-2, algorithm="kd_tree").fit(
        x[:400].double(), y[:400]
    )
    agreeing = (
        np.abs(fitted(x[:400], y[:400])(x[400:]).exp().numpy() - oracle.predict_proba(x[400:])).max(1) < 1e-3
    )
    assert agreeing.mean() > 0.98


def test_ties_do_not_depend_on_the_batch_or_on_the_order_of_training_rows():
    x, y = torch.randint(2, (900, 14)) * 0.3, torch.randint(3, (900,))
    model = fitted(x[:800], y[:800])
    torch.testing.assert_close(model(x[800:]), torch.cat([model(row[None]) for row in x[800:]]))
    assert_same_weights(model, fitted(x[:800].flip(0), y[:800].flip(0)))


@pytest.mark.parametrize("power", [0, 2, 500])
def test_an_exact_match_takes_the_whole_vote(power):
    x, y = torch.tensor([[0.0], [0.01], [0.02], [0.03]]), torch.tensor([0, 1, 1, 1])
    outputs = fitted(x, y, power=power)(torch.tensor([[0.0], [9.0]]))
    assert outputs.isfinite().all()
    torch.testing.assert_close(outputs[0].exp(), torch.tensor([1.0, 0.0]))


def test_weights_equal_repeated_rows():
    x, y = overlapping(60)
    times = torch.randint(4, (60,))
    repeated = fitted(x.repeat_interleave(times, 0), y.repeat_interleave(times))
    assert_same_weights(fitted(x, y, times.float()), repeated)
    assert repeated.size == (times > 0).sum()
    assert not torch.allclose(repeated(x + 0.3), fitted(x[times > 0], y[times > 0])(x + 0.3))


@pytest.mark.parametrize("options", [{}, {"k": 1}, {"metric": "manhattan", "power": 0}, {"n_stores": 3}])
def test_the_condensed_store_is_consistent(options):
    x, y = overlapping()
    model = fitted(x, y, condense=True, **options)
    assert mistakes(model, x, y) == 0
    assert all(len(store) < 0.75 * len(x) for store in model.stores)
    if "metric" not in options:
        assert [nearest_neighbour_mistakes(store, x, y) for store in model.stores] == [0] * len(model.stores)


def test_one_sweep_is_not_enough_and_says_so():
    x, y = overlapping()
    with pytest.warns(UserWarning, match="cut short after 1 sweeps"):
        model = fitted(x, y, condense=True, max_epochs=1)
    assert mistakes(model, x, y) > 0


def test_each_epoch_is_a_sweep_and_the_last_adds_nothing():
    condensing = Condensing()
    model = fitted(*overlapping(), condense=True, callbacks=[condensing])
    sizes = [record["size"] for record in model.curve]
    assert 3 <= len(sizes) < 15
    assert sizes[:-1] == sorted({*sizes})
    assert [change.size_after for change in condensing.history] == sizes[1:-1]


def test_consistency_covers_more_rows_than_a_probe_sees():
    x = torch.rand(10_000, 2).numpy()
    data = ArrayDataModule(x, np.sin(9 * x[:, 0]) > 2 * x[:, 1] - 1, val_fraction=0, test_fraction=0)
    model = WeightedKNN(condense=True)
    quiet_trainer(Pruning(sample_rows=50), max_epochs=50).fit(model, data)
    assert mistakes(model, *data.train_rows[:2]) == 0
    assert model.size < 500


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=40),
    st.booleans(),
)
def test_equal_rows_with_different_labels_end_on_the_commonest(rows, prune):
    table = torch.tensor(rows)
    x, y = table[:, :2].float(), table[:, 2]
    model = fitted(x, y, condense=True, callbacks=[Pruning()] * prune)
    commonest = torch.stack([y[(x == row).all(1)].bincount().argmax() for row in x])
    assert len(model.curve) < 20
    assert mistakes(model, x, commonest) == 0


def test_rows_too_close_to_rank_do_not_make_it_loop():
    x = torch.stack([torch.full((60,), 1e4), 1e-20 * torch.arange(60)], 1)
    model = fitted(x, torch.arange(60) % 2, condense=True, k=1)
    assert len(model.curve) < 20
    assert model.size <= 60


def test_stores_differ_and_average_their_votes():
    x, y = overlapping()
    model = fitted(x[:300], y[:300], condense=True, n_stores=3)
    oracles = [
        KNeighborsClassifier(weights=lambda d: d**-2).fit(each.points, each.labels) for each in model.stores
    ]
    votes = [oracle.predict_proba(x[300:]) for oracle in oracles]
    assert not np.allclose(votes[0], votes[1])
    np.testing.assert_allclose(model(x[300:]).exp(), np.mean(votes, 0), atol=1e-5)
    torch.testing.assert_close(load_resized(WeightedKNN(), model.state_dict())(x), model(x))


@pytest.mark.parametrize("options", [{}, {"condense": True}, {"condense": True, "n_stores": 2}])
def test_pruning_shrinks_the_store_and_keeps_it_consistent(options):
    x, y = overlapping(250)
    pruning = Pruning()
    model = fitted(x, y, callbacks=[pruning], **options)
    assert pruning.finished
    assert model.size < 0.97 * pruning.history[0].size_before
    assert mistakes(model, x, y) == 0
    assert not any(nearest_neighbour_mistakes(store, x, y) for store in model.stores)


def test_prediction_makes_no_table_of_all_distances():
    class Largest(TorchDispatchMode):
        cells = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            self.cells = max(self.cells, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    data = ArrayDataModule(
        torch.randn(50_000, 3).numpy(), np.arange(50_000) % 2, val_fraction=0, test_fraction=0
    )
    quiet_trainer().fit(model := WeightedKNN(), data)
    with Largest() as largest:
        model(torch.randn(1000, 3))
    assert 50_000 < largest.cells <= 2**22


def test_a_new_fit_replaces_the_store():
    x, y = overlapping()
    model = fitted(x[:100], y[:100])
    quiet_trainer().fit(model, DataLoader(TensorDataset(x[100:], y[100:]), batch_size=64))
    assert_same_weights(model, fitted(x[100:], y[100:]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be at least 1, not 0"),
        ({"power": -1}, "power must be at least 0"),
        ({"metric": "cosine"}, "'euclidean', 'manhattan', not 'cosine'"),
        ({"n_stores": 3}, "with condense=True, not 3"),
        ({"n_stores": 10**9, "condense": True}, "up to 100"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        WeightedKNN(**options)


def test_condensing_refuses_another_model():
    with pytest.raises(ValueError, match="needs a WeightedKNN, not a GALNetwork"):
        quiet_trainer(Condensing()).fit(GALNetwork(), IrisDataModule())
