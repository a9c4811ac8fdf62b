"""A resized Hugging Face model comes back from `from_pretrained` as it was, or the user has been told otherwise."""

import copy
from dataclasses import dataclass

import peft
import pytest
import torch
import transformers
from torch import nn

from tests.callbacks.families import (
    FAMILIES,
    ONE_BLOCK,
    Wrapped,
    classify,
    decoder,
    hugging_face,
    own_loss,
    table,
    text,
    vision,
)
from tests.callbacks.support import Record, Script, fit
from zoo.callbacks import BudgetPolicy, Pruning, UnitInsertion, load_resized

MARIAN = {"d_model": 16, "vocab_size": 36, "pad_token_id": 0, "decoder_start_token_id": 1} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
MODELS = FAMILIES | {
    "shallow llama": decoder("llama", num_key_value_heads=2, **ONE_BLOCK),
    "qwen2": decoder("qwen2", num_key_value_heads=2),
    "phi": decoder("phi", hidden_size=64, intermediate_size=128, **ONE_BLOCK),
    "olmo2": decoder("olmo2", num_key_value_heads=2, hidden_size=64, intermediate_size=128, **ONE_BLOCK),
    "gemma": decoder("gemma", num_key_value_heads=2, head_dim=4, **ONE_BLOCK),
    "marian": hugging_face("Seq2SeqLM", "marian", lambda: text(True), **MARIAN),
    "experts": decoder(
        "mixtral", num_key_value_heads=2, num_local_experts=2, experts_implementation="eager", **ONE_BLOCK
    ),
    "bottlenecks": vision("resnet", embedding_size=6, hidden_sizes=[16, 32], depths=[1, 1]),
    "swin": vision("swin", image_size=16, embed_dim=8, depths=[1], num_heads=[2], window_size=4),
}


def count(module):
    return sum(each.numel() for each in module.parameters())


def at_once(amount, **options):
    return Pruning(policy=BudgetPolicy(amount, cuts=1), start=0, sample_rows=8, **options)


def assert_comes_back(saved, live, data):
    saved.save_pretrained("saved")
    loaded, notes = type(saved).from_pretrained("saved", output_loading_info=True)
    assert not any(notes.values())
    batch = next(iter(data))
    torch.testing.assert_close(loaded(**batch).logits, live.eval()(**batch).logits)


def assert_portable(family, module, data):
    resumed = load_resized(MODELS[family]()[0], module.state_dict())
    for each in (module, resumed):
        assert_comes_back(each.model, module.model, data)


@pytest.mark.parametrize(
    ("family", "amount"),
    [
        *((each, 0.15) for each in ("gpt2", "bert", "t5", "resnet", "bottlenecks", "swin", "experts")),
        *((each, 0.35) for each in ("phi", "olmo2")),
        # More than their feed-forward layers have, so the hidden size must shrink too.
        *((each, 0.7) for each in ("llama", "qwen2", "vit")),
    ],
)
def test_a_pruned_model_saves_and_loads_as_any_other(family, amount):
    module, data = MODELS[family]()
    before = count(module)
    fit(module, at_once(amount, equal_widths=True), train=data, max_steps=1)
    assert 0.9 - amount < count(module) / before <= 1 - amount
    assert_portable(family, module, data)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_heads_are_pruned_to_a_number_that_the_config_takes(family):
    """Llama's config wants the hidden size to be a multiple of the heads. Qwen2's does not have a head's size."""
    build = decoder(family, hidden_size=32, num_attention_heads=8, num_key_value_heads=4)
    module, data = build()
    fit(module, at_once(0.05, include="*.self_attn", equal_widths=True), train=data, max_steps=1)
    config = module.model.config
    assert (config.num_attention_heads, config.num_key_value_heads) == {"llama": (4, 2), "qwen2": (6, 3)}[
        family
    ]
    for each in (module, load_resized(build()[0], module.state_dict())):
        assert_comes_back(each.model, module.model, data)


@pytest.mark.parametrize("family", ["qwen2", "swin"])
def test_a_grown_model_saves_and_loads_also_after_an_undo(family):
    module, data = MODELS[family]()
    script = Script({1: "grow remember", 2: "grow undo"}, count=3)
    grower = UnitInsertion(growth_policy=script, equal_widths=True, every_n_steps=1, sample_rows=8)
    fit(module, grower, train=data, max_epochs=1)
    assert [each.action for each in grower.history] == ["grow", "grow", "undo"]
    assert_portable(family, module, data)


@pytest.mark.parametrize(
    ("family", "reason"),
    [("t5", "answers otherwise"), ("gemma", "answers otherwise"), ("marian", "cannot describe")],
)
def test_a_hidden_size_from_which_the_model_computes_something_is_left_and_named(family, reason, caplog):
    module, data = MODELS[family]()
    with caplog.at_level("INFO", "lightning.pytorch.utilities.rank_zero"):
        fit(module, Pruning(price=1e9, start=0, equal_widths=True, sample_rows=8), train=data, max_steps=1)
    assert any(
        "skipped" in line and "embed_tokens" in line and reason in line for line in caplog.text.splitlines()
    )
    assert module.model.config.hidden_size == 16 == module.model.get_input_embeddings().embedding_dim
    assert_comes_back(module.model, module.model, data)


class TwoWidthsConfig(transformers.PretrainedConfig):
    model_type = "two-widths"
    first: int = 32
    second: int = 32


@dataclass
class Output(transformers.utils.ModelOutput):
    logits: torch.Tensor = None


class TwoWidths(transformers.PreTrainedModel):
    """Its config gives `first` any size, but the model computes something else at those from 19 to 30."""

    config_class = TwoWidthsConfig

    def __init__(self, config):
        super().__init__(config)
        self.scale = 2.0 if 19 <= config.first <= 30 else 1.0
        self.one = nn.Sequential(nn.Linear(5, config.first), nn.Tanh(), nn.Linear(config.first, 3))
        self.two = nn.Sequential(nn.Linear(5, config.second), nn.Tanh(), nn.Linear(config.second, 3))
        self.post_init()

    def forward(self, x, labels=None):
        return Output(self.scale * self.one(x) + self.two(x))


def test_each_cut_is_proved_and_one_that_fails_is_made_elsewhere(caplog):
    model, data = TwoWidths(TwoWidthsConfig()), table(5)
    with torch.no_grad():
        model.one[2].weight.mul_(0.01)
    module, before = (
        Wrapped(model, lambda model, batch: classify(lambda x: model(x).logits, batch)),
        count(model),
    )
    with caplog.at_level("INFO", "lightning.pytorch.utilities.rank_zero"):
        fit(module, at_once(0.1, equal_widths=True), train=data, max_steps=1)
    assert "cannot describe their next size: model.one" in caplog.text
    assert count(model) <= 0.9 * before and model.config.first == 32
    assert_comes_back(model, model, data)


def test_a_teacher_that_shares_the_config_keeps_its_own():
    module, data = MODELS["shallow llama"]()
    module.teacher = type(module.model)(module.model.config).requires_grad_(False)
    module.loss = lambda model, batch: (
        (model(**batch).logits - module.teacher(**batch).logits).square().mean()
    )
    fit(module, at_once(0.2, include="*.mlp", equal_widths=True), train=data, max_steps=2)
    assert module.model.config.intermediate_size < module.teacher.config.intermediate_size == 40
    for each in (module.model, module.teacher):
        assert_comes_back(each, each, data)


def test_an_averaged_copy_gets_the_config_of_its_model():
    module, data = MODELS["shallow llama"]()
    module.average = copy.deepcopy(module.model).requires_grad_(False)

    @torch.no_grad()
    def update(*_):
        torch._foreach_lerp_([*module.average.parameters()], [*module.model.parameters()], 0.1)

    fit(
        module, at_once(0.2, equal_widths=True), Record("on_train_batch_end", update), train=data, max_steps=3
    )
    assert count(module.average) == count(module.model) <= 0.8 * count(MODELS["shallow llama"]()[0])
    assert_comes_back(module.average, module.average, data)


def test_without_equal_widths_the_user_is_told_that_the_model_will_not_load():
    module, data = MODELS["llama"]()
    with pytest.warns(UserWarning, match="from_pretrained will not load .* equal_widths=True"):
        fit(module, at_once(0.3), train=data, max_steps=1)
    module.model.save_pretrained("saved")
    with pytest.raises(RuntimeError):
        type(module.model).from_pretrained("saved")


def test_loading_writes_no_config_under_which_the_model_would_answer_otherwise():
    narrow, fresh = (
        decoder("gemma", num_key_value_heads=2, head_dim=4, hidden_size=12, **ONE_BLOCK)()[0],
        MODELS["gemma"]()[0],
    )
    with pytest.warns(UserWarning, match="config of GemmaForCausalLM cannot describe"):
        load_resized(fresh, narrow.state_dict())
    assert fresh.model.config.hidden_size == 16


# Adapters


def with_lora(targets=("q_proj", "v_proj")):
    module, data = MODELS["llama"]()
    base = copy.deepcopy(module.model)
    config = peft.LoraConfig(r=8, target_modules=[*targets], init_lora_weights=False)
    return Wrapped(peft.get_peft_model(module.model, config), own_loss), data, base


def ranks(module):
    return {len(each) for name, each in module.named_parameters() if "lora_A" in name}


def test_by_default_an_adapter_and_its_frozen_base_are_left_and_it_loads():
    module, data, base = with_lora()
    with pytest.raises(ValueError, match=r"(?s)layers are frozen; `include`.*within an adapter"):
        fit(module, Pruning(amount=0.02), train=data, max_epochs=1)
    module.model.save_pretrained("adapter")
    batch = next(iter(data))
    loaded = peft.PeftModel.from_pretrained(base, "adapter").eval()
    torch.testing.assert_close(loaded(**batch).logits, module.model.eval()(**batch).logits)


@pytest.mark.parametrize("targets", [("q_proj", "v_proj"), ("q_proj", "up_proj", "down_proj")])
def test_the_base_of_an_adapter_is_pruned_when_named_and_loads_once_merged(targets):
    module, data, _ = with_lora(targets)
    before = count(module)
    with pytest.warns(
        UserWarning, match="resize the base model, so the adapter cannot be saved and loaded by itself"
    ):
        fit(module, at_once(0.2, include="*.mlp", equal_widths=True), train=data, max_steps=1)
    assert count(module) <= 0.8 * before and ranks(module) == {8}
    assert_comes_back(copy.deepcopy(module.model).merge_and_unload(), module.model, data)


def test_ranks_are_pruned_when_their_own_layers_are_named():
    module, data, _ = with_lora()
    with pytest.warns(UserWarning, match="will resize the adapter"):
        fit(module, at_once(0.02, include="*.lora_A"), train=data, max_steps=1)
    assert min(ranks(module)) < 8
