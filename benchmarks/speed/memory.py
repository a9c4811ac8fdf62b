"""The time and the peak memory of `prune` on a randomly initialised Llama, beside one plain step.

python -m benchmarks.speed.memory --model 135M --tokens 1024 2048
python -m benchmarks.speed.memory --model 1B --tokens 128

Both use gradient checkpointing, on one row of that many tokens. The plain step is a forward and a backward pass, with
no optimizer, whose state would raise its peak. Each runs in a process of its own, and the peak is that process's.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.common import print_table
from zoo.callbacks import prune

FIELDS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
MODELS = {"135M": ((576, 1536, 30, 9, 3), torch.float32), "1B": ((2048, 8192, 16, 32, 8), torch.bfloat16)}


def run(name: str, length: int, amount: float) -> tuple[float, float, int]:
    """The CPU seconds, the peak in GB and the parameters that are left. With no `amount`, of a plain step."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes, dtype = MODELS[name]
    config = LlamaConfig(vocab_size=49152, tie_word_embeddings=True, **dict(zip(FIELDS, sizes, strict=True)))
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).train()
    model.gradient_checkpointing_enable()
    tokens, start = torch.randint(config.vocab_size, (1, length)), time.process_time()

    def loss(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
        return model(tokens, labels=tokens, use_cache=False).loss

    if amount:
        prune(model, [tokens], loss, amount, round_to=32)
    else:
        loss(model, tokens).backward()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return time.process_time() - start, peak, model.num_parameters()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=MODELS, default="135M")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1024, 2048])
    parser.add_argument("--amount", type=float, default=0.25, help="the share of the parameters to remove")
    args = parser.parse_args()

    def apart(length: int, amount: float) -> tuple[float, float, int]:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            return process.submit(run, args.model, length, amount).result()

    def row(length: int) -> list[str]:
        plain, pruned = apart(length, 0), apart(length, args.amount)
        figures = (f"{each[0]:.0f} s, {each[1]:.2f} GB" for each in (plain, pruned))
        return [f"{plain[2]:,} -> {pruned[2]:,}", str(length), *figures, f"{pruned[1] / plain[1]:.2f}"]

    print_table(["parameters", "tokens", "plain step", "prune", "ratio of the peaks"], map(row, args.tokens))


if __name__ == "__main__":
    main()
