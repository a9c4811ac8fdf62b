import torch

from zoo.models.bins import Bins


def test_bins_cover_the_rare_values_of_a_mostly_zero_column_and_skip_a_flag():
    amounts = torch.cat([torch.zeros(950), torch.linspace(1, 5, 50)])
    x = torch.stack([amounts, (torch.arange(1000) % 2).float()], 1)
    bins = Bins.fit(x, 8)
    ramps = bins(x)[:, 2:]

    assert 5 <= ramps.shape[1] <= 8
    assert not bins.source.any()
    assert bins.coarse.tolist() == [0] + [1] * (1 + ramps.shape[1])
    torch.testing.assert_close(ramps.mean(0), torch.zeros(ramps.shape[1]))
    torch.testing.assert_close(ramps[-1] - ramps[0], torch.ones(ramps.shape[1]))
    assert Bins.fit(x, 0)(x) is x


def test_half_precision_leaves_the_ramps_where_they_are():
    x = (2 + torch.randn(2000, 1) / 10).bfloat16()
    bins = Bins.fit(x.float(), 24)
    expected = bins(x.float())
    torch.testing.assert_close(bins.bfloat16()(x), expected.bfloat16())
    assert bins.double()(x.double()).dtype == bins.slope.dtype == torch.float64


def test_slopes_that_were_stored_as_a_matrix_give_the_same_ramps():
    x, stored = torch.randn(50, 3), Bins(3, 2).state_dict()
    del stored["source"]
    stored["slope"], bins = torch.tensor([[0, 2.0], [0, 0], [0.5, 0]]), Bins(3, 2)
    expected = (x @ stored["slope"]).clamp(0, 1)
    bins.load_state_dict(stored)
    torch.testing.assert_close(bins.ramps(x), expected)
