"""Tiny models of public families, built from their configs, each with a batch and the widths that it must show."""

import torch
import transformers
from lightning.pytorch import LightningModule
from rtdl_revisiting_models import FTTransformer, ResNet
from tabm import TabM
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

ROWS = 32


class Wrapped(LightningModule):
    """`loss(model, batch)` is the step."""

    def __init__(self, model, loss, lr=0.003):
        super().__init__()
        self.model, self.loss, self.lr = model.train(), loss, lr

    def training_step(self, batch, batch_idx):
        return self.loss(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


def own_loss(model, batch):
    return model(**batch).loss


def classify(model, batch):
    return functional.cross_entropy(model(batch["x"]), batch["labels"])


def batches(batch_size=8, **columns):
    return DataLoader(
        [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)], batch_size
    )


def draw(*shape, below=None):
    generator = torch.Generator().manual_seed(0)
    return (
        torch.randint(below, shape, generator=generator) if below else torch.randn(shape, generator=generator)
    )


def text(per_token):
    tokens = draw(ROWS, 7, below=30) + 3
    mask = torch.ones_like(tokens)
    mask[::3, -2:] = 0
    return batches(input_ids=tokens, attention_mask=mask, labels=tokens if per_token else tokens[:, 0] % 2)


def images():
    return batches(pixel_values=draw(ROWS, 3, 16, 16), labels=draw(ROWS, below=2))


def table(*shape):
    return batches(x=draw(ROWS, *shape), labels=draw(ROWS, below=3))


def hugging_face(task, kind, data, **options):
    def build():
        config = transformers.AutoConfig.for_model(kind, **options)
        return Wrapped(getattr(transformers, f"AutoModelFor{task}").from_config(config), own_loss), data()

    return build


SIZES = {"hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
# Every pass takes time for each block, so only some families have a second one.
ONE_BLOCK = {"num_hidden_layers": 1}
TOKENS = {
    "vocab_size": 36,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "max_position_embeddings": 12,
}


def decoder(kind, **options):
    return hugging_face("CausalLM", kind, lambda: text(True), **SIZES | TOKENS | options)


def encoder(kind, **options):
    return hugging_face("SequenceClassification", kind, lambda: text(False), **SIZES | TOKENS | options)


def t5(num_layers=2, **options):
    options |= {"d_model": 16, "d_ff": 40, "d_kv": 4, "num_heads": 3, "num_layers": num_layers}
    return hugging_face(
        "Seq2SeqLM", "t5", lambda: text(True), vocab_size=36, decoder_start_token_id=0, **options
    )


def vision(kind, **options):
    return hugging_face("ImageClassification", kind, images, **options)


def tabm(arch_type):
    def loss(model, batch):
        logits = model(batch["x"])
        return functional.cross_entropy(logits.flatten(0, 1), batch["labels"].repeat_interleave(model.k))

    options = {"n_num_features": 5, "d_out": 3, "n_blocks": 2, "d_block": 12, "k": 4, "arch_type": arch_type}
    return lambda: (Wrapped(TabM.make(**options), loss), table(5))


def ft_transformer():
    options = FTTransformer.get_default_kwargs(2) | {"d_block": 16, "attention_n_heads": 2}
    model = FTTransformer(n_cont_features=5, cat_cardinalities=[], d_out=3, **options)
    return Wrapped(model, lambda m, b: functional.cross_entropy(m(b["x"], None), b["labels"])), table(5)


def tabular_resnet():
    model = ResNet(d_in=5, d_out=3, n_blocks=2, d_block=8, d_hidden_multiplier=2, dropout1=0.1, dropout2=0)
    return Wrapped(model, classify), table(5)


def sequential(make, *shape):
    return lambda: (Wrapped(nn.Sequential(*make()), classify), table(*shape))


def convolutions():
    yield from (nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2))
    yield from (nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Conv2d(8, 12, 1), nn.PReLU(12))
    yield from (nn.Conv2d(12, 16, 3, padding=1, groups=2), nn.GroupNorm(4, 16), nn.SiLU())
    yield from (
        nn.ConvTranspose2d(16, 6, 3, 2, 1, 1),
        nn.Tanh(),
        nn.AvgPool2d(3),
        nn.Flatten(),
        nn.Linear(24, 3),
    )


def signals():
    yield from (
        nn.Conv1d(2, 12, 3, dilation=2),
        nn.GLU(1),
        nn.Conv1d(6, 8, 3, 2),
        nn.InstanceNorm1d(8, affine=True),
    )
    yield from (nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 3))


def normalised():
    yield from (
        nn.Linear(5, 10),
        nn.LayerNorm(10),
        nn.GELU(),
        nn.Linear(10, 9),
        nn.RMSNorm(9),
        nn.Linear(9, 3),
    )


FAMILIES = {
    "llama": decoder("llama", num_key_value_heads=2),
    "gpt2": hugging_face("CausalLM", "gpt2", lambda: text(True), n_embd=16, n_layer=2, n_head=4, **TOKENS),
    "phi3": decoder("phi3", **ONE_BLOCK),
    "gpt_neox": decoder("gpt_neox", **ONE_BLOCK),
    "bert": encoder("bert"),
    "t5": t5(feed_forward_proj="gated-gelu", num_decoder_layers=1),
    "vit": vision("vit", image_size=16, patch_size=8, **SIZES | ONE_BLOCK),
    "resnet": vision("resnet", embedding_size=8, hidden_sizes=[8, 12], depths=[1, 1], layer_type="basic"),
    "convnext": vision("convnext", num_stages=2, hidden_sizes=[6, 8], depths=[1, 1]),
    "regnet": vision("regnet", embedding_size=8, hidden_sizes=[16], depths=[1], groups_width=8),
    "tabm": tabm("tabm"),
    "tabm-packed": tabm("tabm-packed"),
    "ft-transformer": ft_transformer,
    "tabular resnet": tabular_resnet,
    "convolutions": sequential(convolutions, 2, 8, 8),
    "signals": sequential(signals, 2, 16),
    "normalised": sequential(normalised, 5),
}
