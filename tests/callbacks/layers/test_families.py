"""Whole networks of public families: what is found, and that it shrinks, grows, saves and loads."""

import copy
import re

import pytest
import torch

from tests.callbacks.families import FAMILIES, batches, draw
from tests.callbacks.support import Record, Script, fit
from zoo.callbacks import Pruning, UnitInsertion, load_resized

# For each family, some of the layers whose width must be found, with its kind.
EXPECTED = {
    "llama": {"gate_proj": "units", "q_proj": "heads", "embed_tokens": "residual channels"},
    "gpt2": {"c_fc": "units", "wte": "residual channels"},
    "phi3": {"gate_up_proj": "units"},
    "gpt_neox": {"dense_h_to_4h": "units", "query_key_value": "heads"},
    "bert": {"intermediate.dense": "units", "query": "heads", "word_embeddings": "residual channels"},
    "t5": {"wi_0": "units", "SelfAttention.q": "heads"},
    "vit": {"patch_embeddings.projection": "residual channels"},
    "resnet": {"layer.0.convolution": "units", "embedder.convolution": "residual channels"},
    "convnext": {"pwconv1": "units", "patch_embeddings": "residual channels"},
    "regnet": {"layer.0.convolution": "units", "attention.0": "units"},
    "tabm": {"blocks.0.0": "units", "blocks.1.0": "units"},
    "tabm-packed": {"blocks.0.0": "units", "blocks.1.0": "units"},
    "ft-transformer": {"ffn.linear1": "units"},
    "tabular resnet": {"linear1": "units", "input_projection": "residual channels"},
    "convolutions": dict.fromkeys(["model.0", "model.5", "model.7", "model.10"], "units"),
    "signals": {"model.0": "units", "model.2": "units"},
    "normalised": {"model.0": "units", "model.3": "units"},
}
NORMALISED_UNITS = {"convolutions", "normalised"}


def count(module):
    return sum(each.numel() for each in module.parameters())


@torch.no_grad()
def loss(module, data):
    return float(copy.deepcopy(module).eval().training_step(next(iter(data)), 0))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_pruned_to_a_budget_and_loads(family):
    module, data = FAMILIES[family]()
    before, pruning = count(module), Pruning(amount=0.3, start=1, every_n_steps=1, sample_rows=16)
    found = Record(
        "on_train_batch_start", lambda *_: [(each.writers, each.kind) for each in pruning.target.widths]
    )
    fit(module, pruning, found, train=data, max_epochs=1)
    for ending, kind in EXPECTED[family].items():
        assert any(
            kind == its and any(each.endswith(ending) for each in writers) for writers, its in found.seen[0]
        )
    assert len(pruning.history) > 1
    assert 0.65 * before < count(module) <= 0.7 * before
    fresh = load_resized(FAMILIES[family]()[0], module.state_dict())
    assert count(fresh) == count(module)
    assert loss(fresh, data) == loss(module, data)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_grows_and_computes_what_it_did(family):
    module, data = FAMILIES[family]()
    grower = UnitInsertion(growth_policy=Script({1: "grow"}, count=10**6), every_n_steps=1, sample_rows=8)
    hooks = "on_train_batch_end", "on_train_batch_start"
    before, after = (Record(hook, lambda *_: (count(module), loss(module, data))) for hook in hooks)
    fit(module, grower, before, after, train=data, max_steps=2)
    (small, old), (large, new) = before.seen[0], after.seen[1]
    assert large > small
    if family not in NORMALISED_UNITS:
        assert new == pytest.approx(old, rel=1e-5)
    assert loss(load_resized(FAMILIES[family]()[0], module.state_dict()), data) == loss(module, data)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_llama_with_gradient_checkpointing_is_pruned_on_long_rows(reentrant):
    module, tokens = FAMILIES["llama"]()[0], draw(1, 1024, below=30)
    module.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    module.model.config.use_cache = False
    before, pruning = count(module), Pruning(amount=0.2, include="*.mlp", start=1)
    fit(module, pruning, train=batches(input_ids=tokens, labels=tokens), max_steps=1)
    assert count(module) <= 0.8 * before


def test_it_says_once_what_it_found_and_what_it_skipped(caplog):
    module, data = FAMILIES["gpt2"]()
    with caplog.at_level("INFO", "lightning.pytorch.utilities.rank_zero"):
        fit(module, Pruning(amount=0.2, exclude="*.wte", sample_rows=8), train=data, max_epochs=1)
    (said,) = {each for each in caplog.messages if each.startswith("Pruning")}
    assert "found 2 widths:\n  model.transformer.h.*.mlp.c_fc (2 layers): 64 units" in said
    assert re.search(r"skipped .*c_attn \(2 layers\): something else depends on their number", said)
