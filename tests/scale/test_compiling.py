"""The models under `torch.compile`."""

import pytest
import torch

from zoo import HierarchicalMixtureOfExperts, SoftDecisionTree, SoftForest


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
