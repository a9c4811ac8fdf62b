"""Large products go through oneDNN where the machine has it, and must equal torch's own."""

import pytest
import torch

from zoo.models import products
from zoo.models.products import affine, exact_product, product

LAYOUTS = {
    "rows": lambda n, m: torch.randn(n, m),
    "columns": lambda n, m: torch.randn(m, n).T,
    "strided": lambda n, m: torch.randn(n + 1, 2 * m)[1:, ::2],
    "expanded": lambda n, m: torch.randn(1, m).expand(n, m),
}


@pytest.fixture(autouse=True)
def onednn_on_any_cpu(monkeypatch):
    monkeypatch.setattr(products, "_HAS_ONEDNN", torch.backends.mkldnn.is_available())


def with_derivatives(result, operands):
    first = torch.autograd.grad(result.square().mean(), operands, create_graph=True)
    return result, first, torch.autograd.grad(sum(each.square().sum() for each in first), operands)


@pytest.mark.parametrize("right_layout", LAYOUTS)
@pytest.mark.parametrize("left_layout", LAYOUTS)
def test_a_large_product_and_its_derivatives_are_torchs(left_layout, right_layout):
    operands = LAYOUTS[left_layout](70, 50).requires_grad_(), LAYOUTS[right_layout](50, 600).requires_grad_()
    result = product(*operands)
    assert ("OneDNN" in result.grad_fn.name()) == torch.backends.mkldnn.is_available()
    expected = with_derivatives(torch.mm(*operands), operands)
    torch.testing.assert_close(with_derivatives(result, operands), expected, rtol=1e-4, atol=1e-4)


def test_only_an_exact_product_ignores_mixed_precision():
    weight, bias, x = torch.randn(70, 50), torch.randn(70, 1), torch.randn(600, 50)
    torch.testing.assert_close(affine(weight, bias, x), weight @ x.T + bias, rtol=1e-4, atol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        assert affine(weight, bias, x).dtype == torch.bfloat16
        exact = exact_product(weight, x.T)
    torch.testing.assert_close(exact, weight @ x.T, rtol=1e-4, atol=1e-4)
