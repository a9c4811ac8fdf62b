"""Residual blocks: which are found, and that all stays right when they are removed or copied."""

import copy
from collections import OrderedDict

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import nn

from tests.callbacks.families import FAMILIES, decoder, hugging_face, t5, text, vision
from tests.callbacks.support import (
    Foreign,
    Record,
    Residual,
    Script,
    assert_same,
    idle_blocks,
    loader,
    rows,
    weights,
)
from tests.helpers import quiet_trainer
from zoo.callbacks import BudgetPolicy, Pruning, StackEdit, UnitInsertion, load_resized, prune
from zoo.callbacks.trainer.applying import apply_edit


def classify(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def branch():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 5))


class Looping(nn.Module):
    def __init__(self, make, step):
        super().__init__()
        self.blocks, self.norms = (
            nn.ModuleList(make() for _ in range(3)),
            nn.ModuleList(nn.LayerNorm(5) for _ in range(3)),
        )
        self.head, self.n_layers, self.step = nn.Linear(5, 3), 3, step

    def forward(self, x):
        for at in range(self.n_layers):
            x = self.step(self, at, x)
        return self.head(x)


def pair(net, at, x):
    first, second = net.blocks[at]
    x = x + first(x)
    return x + second(x)


@pytest.mark.parametrize(
    ("make", "step", "said"),
    [
        (Residual, lambda net, at, x: net.blocks[at](x), "blocks.* (3 layers): residual block"),
        (branch, lambda net, at, x: x + net.blocks[at](x), "blocks.* (3 layers): residual block"),
        (lambda: nn.ModuleList([branch(), branch()]), pair, "blocks.* (3 layers): residual block"),
        (branch, lambda net, at, x: net.blocks[at](x), "no blocks"),
        (
            Residual,
            lambda net, at, x: net.blocks[at](net.norms[at](x)),
            "skipped block blocks.* (3 layers): the other",
        ),
        (
            Residual,
            lambda net, at, x: net.blocks[at](x) if at else net.blocks[2](x),
            "skipped block blocks.* (2 layers): something",
        ),
    ],
)
def test_blocks_are_found_by_what_the_code_does(make, step, said, caplog):
    with caplog.at_level("INFO", "lightning.pytorch.utilities.rank_zero"):
        prune(Looping(make, step), loader(16), classify, 0.0, blocks=True)
    assert said in caplog.text


@pytest.mark.parametrize("options", [{"amount": 0.237}, {"amount": 0.237, "cost": "flops"}, {"price": 1e-3}])
def test_a_block_that_does_nothing_goes_before_units_that_matter(options):
    model, x = idle_blocks(1), rows()[0]
    with torch.no_grad():
        batches = [(x, y := model(x))]
    report = prune(
        model,
        batches,
        lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
        blocks=True,
        **options,
    )
    assert report.after.blocks == {"": ["0", "2", "3", "4"]} and report.widths["1.body.0"] == (8, 0)
    if "amount" in options:
        torch.testing.assert_close(model(x), y)
    torch.testing.assert_close(load_resized(idle_blocks(), model.state_dict())(x), model(x))


def test_blocks_that_matter_stay_while_idle_units_can_go():
    model, x = idle_blocks(), rows()[0]
    with torch.no_grad():
        for block in model[:4]:
            block.body[2].weight[:, 4:] = 0
        batches = [(x, model(x))]
    prune(model, batches, lambda model, batch: (model(batch[0]) - batch[1]).square().mean(), 0.3, blocks=True)
    assert len(model) == 5


def test_options_go_on_naming_the_layers_that_they_did():
    model = idle_blocks(0)
    spared = model[2]
    report = prune(model, loader(), classify, 0.6, blocks=True, exclude="2")
    assert len(model) < 5 and spared in model and spared.body[0].out_features == 8
    assert "2.body.0" not in report.widths


SLIDING = {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 2, "num_key_value_heads": 2}
DEEP = {
    "qwen2": decoder("qwen2", num_hidden_layers=4, **SLIDING),
    "gpt2": hugging_face(
        "CausalLM", "gpt2", lambda: text(True), n_embd=16, n_layer=3, n_head=4, vocab_size=36
    ),
    "t5": t5(num_layers=3),
    "bert": FAMILIES["bert"],
    "resnet": vision("resnet", embedding_size=8, hidden_sizes=[8, 12], depths=[2, 3], layer_type="basic"),
}
STACKS = {
    "qwen2": "model.layers",
    "gpt2": "transformer.h",
    "t5": "decoder.block",
    "bert": "bert.encoder.layer",
    "resnet": "resnet.encoder.stages.1.layers",
}


def assert_whole(family, model, data):
    """It comes back from its config and from a fresh model, and generates with a cache what it does without."""
    batch = next(iter(data))
    model.eval().save_pretrained("saved")
    loaded, notes = type(model).from_pretrained("saved", output_loading_info=True)
    assert not any(notes.values())
    for each in (loaded, load_resized(DEEP[family]()[0].model, dict(model.state_dict())).eval()):
        torch.testing.assert_close(each(**batch).logits, model(**batch).logits)
    if model.can_generate():
        options = {
            "max_new_tokens": 3,
            "min_new_tokens": 3,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        cached, plain = (
            model.generate(batch["input_ids"][1:2], use_cache=each, **options) for each in (True, False)
        )
        torch.testing.assert_close(cached.logits, plain.logits)


@pytest.mark.parametrize("family", DEEP)
def test_a_hugging_face_model_loses_its_idle_blocks_and_stays_whole(family):
    module, data = DEEP[family]()
    model = module.model.eval()
    stack = model.get_submodule(STACKS[family])
    idle, count = stack[1], len(stack)
    with torch.no_grad():
        for name, each in idle.named_parameters():
            if "layernorm" not in name.lower():
                each.zero_()
        batches = [(batch, model(**batch).logits) for batch in [*data][:1]]
    budget = sum(each.numel() for each in model.parameters()) - sum(
        each.numel() for each in idle.parameters()
    )
    policy = BudgetPolicy(max_params=budget, cuts=1)
    prune(
        model,
        batches,
        lambda model, each: (model(**each[0]).logits - each[1]).square().mean(),
        policy=policy,
        blocks=True,
        equal_widths=True,
    )
    assert idle not in stack and len(stack) == count - 1
    if family == "qwen2":
        assert model.config.layer_types == ["full_attention", "sliding_attention", "sliding_attention"]
    assert_whole(family, model, data)


def edited(container, sources):
    """Applies an edit before the second epoch."""
    return Record(
        "on_train_epoch_start",
        lambda trainer, module: (
            trainer.current_epoch == 1 and apply_edit(trainer, [StackEdit(container(module), sources)])
        ),
    )


@pytest.mark.parametrize(("family", "path"), [("qwen2", "model.layers"), ("t5", "encoder.block")])
def test_a_hugging_face_model_stays_whole_when_blocks_are_copied(family, path):
    module, data = DEEP[family]()
    editor = edited(lambda module: module.model.get_submodule(path), (0, 1, 2, 1, 2))
    quiet_trainer(editor, max_epochs=2, limit_train_batches=1).fit(module, data)
    assert len(module.model.get_submodule(path)) == 5
    assert_whole(family, module.model, data)


def test_a_copy_gets_its_source_s_optimizer_state_and_the_place_that_a_fresh_optimizer_gives_it():
    def grouped(module):
        return torch.optim.Adam(
            [{"params": [each for each in module.parameters() if each.ndim == n]} for n in (1, 2)]
        )

    def check(trainer, module):
        live, state = trainer.optimizers[0].param_groups, trainer.optimizers[0].state
        assert [[*map(id, each["params"])] for each in live] == [
            [*map(id, each["params"])] for each in grouped(module).param_groups
        ]
        return [
            torch.equal(state[own]["exp_avg"], state[its]["exp_avg"]) and own is not its
            for own, its in zip(module.net.a.parameters(), module.net.a_copy1.parameters(), strict=True)
        ]

    def net():
        return nn.Sequential(OrderedDict(a=Residual(), b=Residual(2.0), c=Residual(), head=nn.Linear(5, 3)))

    module, checked = (
        Foreign(net(), grouped),
        Record(
            "on_train_epoch_start", lambda trainer, module: trainer.current_epoch and check(trainer, module)
        ),
    )
    quiet_trainer(
        edited(lambda module: module.net, (0, 1, 0, 3)), checked, WeightAveraging(), max_epochs=2
    ).fit(module, loader())
    assert checked.seen[1] == [True] * 4
    assert_same(weights(load_resized(net(), module.net.state_dict())), weights(module.net))


def by_layer(module):
    optimizer = torch.optim.Adam([{"params": each.parameters()} for each in module.net], 1e-4)
    return [optimizer], [
        {"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20), "interval": "step"}
    ]


def test_a_run_that_removes_blocks_resumes_exactly_with_its_average_and_its_twin():
    def run(*callbacks, ckpt_path=None):
        torch.manual_seed(0)
        module = Foreign(idle_blocks(0, 2), by_layer)
        module.twin = copy.deepcopy(module.net).requires_grad_(False)
        follow = Record(
            "on_train_batch_end",
            lambda *_: torch._foreach_lerp_(
                [*module.twin.parameters()], [each.detach() for each in module.net.parameters()], 0.1
            ),
        )
        pruning = Pruning(amount=0.6, blocks=True, cost="flops", exclude="net.3", every_n_steps=3)
        trainer = quiet_trainer(
            pruning,
            follow,
            WeightAveraging(use_buffers=True),
            *callbacks,
            max_epochs=8,
            enable_checkpointing=bool(callbacks),
        )
        trainer.fit(module, loader(), ckpt_path=ckpt_path)
        assert len(module.twin) == len(module.net) == len(trainer.optimizers[0].param_groups) < 5
        return weights(module), pruning.report

    unbroken, report = run(ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    resumed, its_report = run(ckpt_path="saved/epoch=1.ckpt")
    assert_same(resumed, unbroken)
    assert its_report == report


def test_an_undo_brings_a_removed_block_back():
    module, pruning = (
        Foreign(idle_blocks(1, scales=[1.0] * 4)),
        Pruning(policy=BudgetPolicy(0.237, cuts=1), blocks=True, start=6),
    )
    module.make_optimizers = lambda module: torch.optim.SGD(module.parameters(), 0.0)
    original = copy.deepcopy(module.net)
    module.loss = lambda batch: (module(batch[0]) - original(batch[0])).square().mean()
    before, depths = weights(module), Record("on_train_epoch_start", lambda *_: len(module.net))
    grower = UnitInsertion(growth_policy=Script({1: "remember finish"}, ending="undo"))
    quiet_trainer(pruning, grower, depths, max_epochs=3, limit_train_batches=3).fit(module, loader())
    assert depths.seen == [5, 5, 4]
    assert_same(weights(module), before)


def test_loading_refuses_what_it_cannot_rebuild_and_leaves_the_module():
    model = idle_blocks(1)
    earlier = weights(model)
    with torch.no_grad():
        batches = [(rows()[0], model(rows()[0]))]
    prune(
        model, batches, lambda model, batch: (model(batch[0]) - batch[1]).square().mean(), 0.237, blocks=True
    )
    with pytest.raises(ValueError, match="need a block that has been removed"):
        load_resized(model, earlier)
    other = nn.Sequential(*(Residual() for _ in range(4)), nn.LayerNorm(5, bias=False))
    with pytest.raises(ValueError, match="not those of a Sequential"):
        load_resized(other, model.state_dict())
    assert len(other) == 5
