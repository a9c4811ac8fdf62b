import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from zoo.datamodules.weights import effective_rows, sampled, truncated_weights


def truncated(weights, classes=None, hashes=None):
    hashes = np.arange(len(weights)) if hashes is None else hashes
    classes = np.zeros(len(weights), int) if classes is None else classes
    return truncated_weights(weights, classes, lambda: hashes.astype(np.uint64))


@pytest.mark.parametrize("unit", [1, 1e-200, 1e200])
def test_the_effective_rows_do_not_depend_on_the_unit_of_the_weights(unit):
    assert effective_rows(unit * np.array([1.0, 1, 1, 0])) == pytest.approx(3)
    assert effective_rows(unit * np.array([3.0, 1])) == pytest.approx(1.6)


@pytest.mark.parametrize("weight", [None, np.zeros(50)])
def test_a_sample_without_weights_repeats_no_row(weight):
    assert len({*sampled(50, 20, weight)}) == 20
    assert sorted(sampled(50, 80, weight)) == [*range(50)]


def test_a_sample_draws_each_row_as_often_as_its_weight_says():
    weight = np.arange(100.0) % 4
    np.testing.assert_allclose(np.bincount(sampled(100, 1500, weight), minlength=100), 10 * weight, atol=1)


def test_one_huge_weight_does_not_fill_the_sample():
    assert 0.01 < (sampled(300, 200, np.r_[1e6, np.ones(299)]) == 0).mean() < 0.1


def test_ordinary_weights_stay_and_no_row_is_hashed():
    weights = np.random.default_rng(0).uniform(0, 5, 200)
    assert truncated_weights(weights, np.zeros(200, int), pytest.fail) is weights


@given(st.lists(st.floats(10, 1e12), min_size=1, max_size=40))
def test_only_weights_over_root_n_times_the_mean_are_cut_and_to_just_that(heavy):
    weights = np.r_[heavy, np.ones(900 - len(heavy)), 0]
    result = truncated(weights)
    np.testing.assert_allclose(result, np.minimum(weights, 30 * result[:-1].mean()))


def test_weights_that_balance_the_classes_stay():
    rare = np.arange(10_000) < 5
    weights = np.where(rare, 2000.0, 1.0)
    np.testing.assert_array_equal(truncated(weights, rare.astype(int)), weights)


def test_a_table_of_counts_keeps_the_shares_of_its_classes_in_each_cell():
    cells, classes = np.divmod(np.arange(1000), 2)
    weights = np.r_[9e6, 1e6, np.ones(998)]
    result = truncated(weights, classes, cells)
    assert result[0] < 100 and result[0] / result[1] == pytest.approx(9)
    np.testing.assert_array_equal(result[2:], 1)
