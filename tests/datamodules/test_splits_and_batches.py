import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import KFold, StratifiedKFold

from zoo import datamodules
from zoo.datamodules import ArrayDataModule, Batches, IrisDataModule, Rows, Schema


def numbered(count, weight=None):
    return Rows(torch.arange(count).float()[:, None], torch.arange(count) % 3, weight)


def seen(batches):
    return [batch[0][:, 0].long().tolist() for batch in batches]


def ready(y, **options):
    data = ArrayDataModule(np.random.default_rng(0).normal(size=(len(y), 2)), y, **options)
    data.setup()
    return data


@pytest.mark.parametrize(
    ("name", "rows", "columns", "classes"),
    [
        ("Iris", 150, 4, 3),
        ("Wine", 178, 13, 3),
        ("Digits", 1797, 64, 10),
        ("BreastCancer", 569, 30, 2),
        ("Vehicle", 846, 18, 4),
        ("Segment", 2310, 19, 7),
        ("Satimage", 6435, 36, 6),
    ],
)
def test_built_in_sets(name, rows, columns, classes):
    data = getattr(datamodules, f"{name}DataModule")()
    assert data.raw()[0].shape == (rows, columns)
    assert len(data.classes) == classes
    assert len(data.feature_names) + len(data.schema.encoder.left_out) == columns
    for split in ("train", "val", "test"):
        raw, labels = data.raw(split)
        encoded = getattr(data, f"{split}_rows")
        assert torch.equal(data.schema.encoder.transform(raw), encoded.x)
        assert data.schema.target.decode(encoded.y).tolist() == labels.tolist()


def test_the_split_is_a_stratified_partition_fixed_by_the_seed(monkeypatch):
    y = np.repeat([0, 1, 2], [700, 200, 100])
    data = ready(y, seed=4)
    assert sorted(np.concatenate([*data.indices.values()])) == list(range(1000))
    assert data.test_rows.y.bincount().tolist() == [140, 40, 20]
    assert data.val_rows.y.bincount().tolist() == [56, 16, 8]
    assert not torch.equal(ready(y).test_rows.x, data.test_rows.x)
    monkeypatch.setenv("PL_GLOBAL_SEED", "4")
    assert torch.equal(ready(y).test_rows.x, data.test_rows.x)
    assert ready(y).hparams["seed"] == 4


@pytest.mark.parametrize(("y", "folds"), [(np.arange(40) % 3, StratifiedKFold), (np.arange(40) / 7, KFold)])
def test_folds_are_scikit_learns(y, folds):
    for fold, (_, test) in enumerate(folds(4, shuffle=True, random_state=2).split(y, y)):
        assert ready(y, fold=fold, n_folds=4, seed=2).indices["test"].tolist() == test.tolist()


def test_held_out_rows_do_not_shape_the_schema():
    X, y = np.random.default_rng(0).normal(size=(100, 2)), np.arange(100) / 3
    first = ArrayDataModule(X.copy(), y.copy())
    first.setup()
    held = np.concatenate([first.indices["val"], first.indices["test"]])
    X[held], y[held] = 1e6, 1e6
    second = ArrayDataModule(X, y)
    second.setup()
    assert first.schema == second.schema


def test_a_class_of_one_row_trains_and_rows_without_a_label_are_dropped():
    data = ready(["a"] * 20 + ["b"] * 20 + ["rare", None, None], test_fraction=0.9)
    assert "rare" in data.raw("train")[1]
    assert data.summary()[-1] == "Rows left out: 2 with no label"


def test_no_held_out_rows_gives_no_loaders():
    data = ready([0, 1] * 5, val_fraction=0, test_fraction=0)
    assert data.val_dataloader() == data.test_dataloader() == []
    assert len(next(iter(data.predict_dataloader()))[0]) == 10


def test_weights():
    y = np.array(["a"] * 80 + ["b"] * 20)
    assert len(next(iter(ready(y).train_dataloader()))) == 2
    balanced = ready(y, class_weight="balanced")
    _, labels, weight = balanced.train_dataloader().sample(100)
    assert weight.mean() == pytest.approx(1)
    assert weight[labels == 0].sum() == pytest.approx(weight[labels == 1].sum())
    assert balanced.val_rows.weight is not None
    assert balanced.test_rows.weight is None

    own = np.arange(100.0)
    data = ready(y, sample_weight=own, class_weight={np.str_("b"): 3}, test_fraction=0, val_fraction=0)
    expected = (own * np.where(y == "b", 3, 1))[1:]
    np.testing.assert_allclose(data.train_rows.weight, expected / expected.mean(), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1, not 0"),
        ({"fold": 5}, "from 0 to 4"),
        ({"test_fraction": 1}, "test_fraction must"),
        ({"task": "ranking"}, "not 'ranking'"),
        ({"class_weight": "even"}, "'balanced'"),
        ({"class_weight": {2: 1}}, "names 2, but the classes are 0, 1"),
        ({"class_weight": {0: 0, 1: 0}}, "weight of zero"),
        ({"class_weight": "balanced", "task": "regression"}, "needs classes"),
        ({"sample_weight": [1]}, "there are 20 rows"),
        ({"sample_weight": [-1] * 20}, "not negative"),
        ({"sample_weight": [0] * 20}, "weight above zero"),
        ({"y": [1] * 20}, "only one class"),
        ({"y": [np.nan] * 20}, "No row has a value"),
        ({"y": [0, 1]}, "20 rows, but y has 2"),
        ({"y": np.eye(20)}, "one label a row"),
        ({"X": np.arange(20)}, "shape"),
        ({"X": np.ones((20, 2))}, "No column to learn from"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        ArrayDataModule(**{"X": np.eye(20), "y": [0, 1] * 10} | options).setup()


def test_a_given_schema_replaces_the_fitted_one():
    trained, data = IrisDataModule(seed=1), IrisDataModule(seed=2)
    trained.setup()
    data.setup()
    assert data.schema != trained.schema
    data.use_schema(trained.schema)
    assert torch.equal(data.test_rows.x, trained.schema.encoder.transform(data.raw("test")[0]))


def test_what_is_saved_is_plain_and_holds_no_rows():
    data = ready(np.arange(50_000) % 2, class_weight={np.int64(1): np.float64(2)}, batch_size=np.int64(8))
    file = io.BytesIO()
    torch.save([data.schema.to_dict(), dict(data.hparams), data.state_dict()], file)
    assert file.tell() < 8000
    file.seek(0)
    assert Schema.from_dict(torch.load(file, weights_only=True)[0]) == data.schema
    assert torch.equal(pickle.loads(pickle.dumps(data)).train_rows.x, data.train_rows.x)


def test_the_plan_repeats_whole_passes_unless_the_user_chose_a_size():
    planned, chosen = (
        ready([0, 1] * 50, val_fraction=0, test_fraction=0, batch_size=size) for size in (None, 40)
    )
    for data in (planned, chosen):
        data.plan_batches(40, min_steps=7)
    assert [len(y) for _, y in chosen.train_dataloader()] == [40, 40, 20]
    assert [len(y) for _, y in planned.train_dataloader()] == [33, 33, 34] * 3
    batches = seen(Batches(numbered(10), 5, shuffle=True, min_steps=4))
    assert sorted(batches[0] + batches[1]) == sorted(batches[2] + batches[3]) == list(range(10))
    assert batches[0] != batches[2]


def test_no_batch_is_a_single_row():
    assert list(map(len, seen(Batches(numbered(17), 8, shuffle=True)))) == [8, 7, 2]


def test_shuffling_follows_seed_and_epoch_alone_and_reads_the_epoch_late():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    batches = Batches(numbered(30), 8, shuffle=True, seed=1)
    first, early = seen(batches), iter(batches)
    assert seen(batches) == first != seen(Batches(numbered(30), 8, shuffle=True, seed=2))
    batches.sampler.set_epoch(1)
    assert seen(early) == seen(batches) != first
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (np.random.get_state()[1] == before[1]).all()


def test_a_saved_position_resumes_at_the_next_batch():
    batches, resumed = (Batches(numbered(30), 8, shuffle=True) for _ in range(2))
    whole = seen(batches)
    next(iter(batches))
    resumed.load_state_dict(batches.state_dict())
    assert seen(resumed) == whole[1:]
    assert seen(resumed) == whole


@given(st.integers(1, 60), st.integers(1, 20), st.integers(1, 5), st.sampled_from([None, 1]), st.booleans())
def test_ranks_take_equally_many_steps_and_cover_the_rows(count, size, world, min_steps, training):
    options = {"shuffle": training, "min_steps": min_steps, "world_size": world}
    loaders = [Batches(numbered(count), size, rank=rank, **options) for rank in range(world)]
    shards = [seen(loader) for loader in loaders]
    assert {len(shard) for shard in shards} == {len(loaders[0])}
    batches = [batch for shard in shards for batch in shard]
    rows = sorted(row for batch in batches for row in batch)
    assert max(map(len, batches)) <= size
    assert sorted(set(rows)) == list(range(count))
    assert all(batches) if training else len(rows) == count


def test_a_sample_is_shared_by_all_ranks_and_keeps_rare_classes():
    rows = Rows(torch.arange(1000.0)[:, None], torch.tensor([0] * 997 + [1, 2, 3]))
    first, second = (Batches(rows, 8, shuffle=True, rank=rank, world_size=2).sample(20) for rank in (0, 1))
    assert torch.equal(first[0], second[0])
    assert first[1].bincount().tolist() == [17, 1, 1, 1]
    assert len(Batches(Rows(rows.x, rows.x[:, 0]), 8).sample(20)[0].unique()) == 20


def test_rows_move_to_a_device_that_has_room():
    batches = Batches(numbered(20, torch.ones(20)), 8, shuffle=True, device=torch.device("meta"))
    assert {each.device.type for batch in [*batches, batches.sample(5)] for each in batch} == {"meta"}


def test_rows_stream_through_pinned_memory_when_the_gpu_is_full(monkeypatch):
    pinned = []
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (100, 1000))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: pinned.append(len(self)) or self)
    assert seen(Batches(numbered(20), 12, device=torch.device("cuda")))[1] == list(range(12, 20))
    assert pinned == [12, 12, 8, 8]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gets_the_same_batches():
    on_gpu = Batches(numbered(20), 8, shuffle=True, device=torch.device("cuda"))
    assert next(iter(on_gpu))[0].is_cuda
    assert seen(on_gpu) == seen(Batches(numbered(20), 8, shuffle=True))


def test_a_large_table_keeps_a_column_that_varies_only_in_a_rare_class(monkeypatch):
    monkeypatch.setattr(datamodules.training_rows, "FIT_ROWS", 100)
    y = np.arange(20_000) < 5
    data = ArrayDataModule(np.stack([np.arange(20_000), y], axis=1), y)
    data.setup()
    assert data.feature_names == ["x0", "x1"]


def test_a_cache_that_the_disk_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="set TMPDIR"):
        datamodules.source.allocate((10**12, 10**4), memory_cap_mb=1)


def test_the_order_of_rows_has_reached_the_device_before_its_memory_is_freed(monkeypatch):
    waits, move = [], torch.Tensor.to

    def to(self, *arguments, non_blocking=False):
        waits.append(not non_blocking)
        return move(self, *arguments)

    monkeypatch.setattr(torch.Tensor, "to", to)
    list(Batches(numbered(20), 8, shuffle=True, device=torch.device("meta")))
    assert waits and all(waits)


def test_short_epochs_go_on_through_whole_passes():
    batches, drawn = Batches(numbered(10), 2, shuffle=True, min_steps=1, max_steps=3), []
    for epoch in range(4):
        batches.set_epoch(epoch)
        drawn += [row for batch in seen(batches) for row in batch]
    assert len(drawn) == 24 and drawn[:10] != drawn[10:20]
    assert sorted(drawn[:10]) == sorted(drawn[10:20]) == [*range(10)]
