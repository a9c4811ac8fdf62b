"""`prune` beside four other rules at the same measured latency, at once and after the same fine-tuning.

python -m benchmarks.speed --folder DIR --models cnn minilm smollm2

The text is Python's own documentation, and the text of another kind is licences. The images are Fashion-MNIST. Every
rule measures on the same training rows. Of the rivals, block dropping and the rule for widths that is best on those
rows are fine-tuned. "distilled" is ours, fine-tuned to match the unpruned model's outputs too. Results are kept in
the folder, and a second call computes only those that are missing.
"""

import argparse
import copy
import json
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import zoo.callbacks
from benchmarks.common import print_table
from benchmarks.networks import mean
from benchmarks.speed.cases import Case, cnn, minilm, smollm2
from benchmarks.speed.rivals import WIDTH_RULES, Rivals

Record = dict[str, Any]


def record(case: Case, net: nn.Module, seed: int, tune: bool = True) -> Record:
    tuned = case.tested(case.tuned(net, seed)) if tune else None
    return {"latency": case.latency(net), "at once": case.tested(net), "tuned": tuned}


def ours(case: Case, latency: float, seed: int, distil: bool) -> Iterator[tuple[str, Record]]:
    net, start = copy.deepcopy(case.net), time.process_time()
    torch.manual_seed(seed)
    report = zoo.callbacks.prune(
        net,
        case.sample,
        lambda net, batch: case.loss(net, *batch),
        amount=1 - latency,
        cost="latency",
        round_to=case.round_to,
        blocks=True,
    )
    seconds = time.process_time() - start
    print(report, flush=True)
    yield "ours", (found := record(case, net, seed) | {"seconds": seconds})
    if distil:
        yield "distilled", found | {"tuned": case.tested(case.tuned(net, seed, distil=True))}


def theirs(rivals: Rivals, latency: float, seed: int) -> Iterator[tuple[str, Record]]:
    case = rivals.case
    nets = {rule: rivals.pruned(rule, latency) for rule in (*WIDTH_RULES, "blocks")}
    best = min(WIDTH_RULES, key=lambda rule: case.mean_loss(nets[rule], case.sample[:3]))
    for rule, net in nets.items():
        yield rule, (found := record(case, net, seed, tune=rule in (best, "blocks")))
        if rule == best:
            yield "best for widths", found


def run(name: str, args: argparse.Namespace) -> dict[str, Record]:
    path = args.folder / f"{name}.json"
    results: dict[str, Record] = json.loads(path.read_text()) if path.exists() else {}
    make = {"cnn": partial(cnn, folder=args.folder), "minilm": minilm, "smollm2": smollm2}[name]
    shares: dict[object, float] = {}
    case = cache(make)
    for seed in args.seeds:
        rivals = None
        if f"{seed} unpruned" not in results:
            results[f"{seed} unpruned"] = record(case(seed), case(seed).net, seed)
        for latency in args.latencies:
            found: list[tuple[str, Record]] = []
            if "rivals" in args.arms and f"{seed} {latency} blocks" not in results:
                found += theirs(rivals := rivals or Rivals(case(seed), shares), latency, seed)
            if "ours" in args.arms and f"{seed} {latency} ours" not in results:
                found += ours(case(seed), latency, seed, "distilled" in args.arms)
            for rule, each in found:
                results[f"{seed} {latency} {rule}"] = each
                print(name, seed, latency, rule, each, flush=True)
            path.write_text(json.dumps(results))
    return results


def rows(name: str, results: dict[str, Record], args: argparse.Namespace) -> Iterator[list[str]]:
    """The rise in loss over the unpruned model's, on the test rows and then on the other text."""

    def rises(key: str, seeds: list[int], when: str) -> str:
        pairs = [(results[f"{seed} {key}"][when], results[f"{seed} unpruned"]["at once"]) for seed in seeds]
        if not all(new for new, _ in pairs):
            return ""
        return "; ".join(mean([new[at] - old[at] for new, old in pairs]) for at in range(len(pairs[0][0])))

    rules = "ours", "distilled", *WIDTH_RULES, "best for widths", "blocks"
    for key in ["unpruned", *(f"{latency} {rule}" for latency in args.latencies for rule in rules)]:
        if seeds := [seed for seed in args.seeds if f"{seed} {key}" in results]:
            latency = mean([results[f"{seed} {key}"]["latency"] for seed in seeds], 2)
            yield [
                name,
                key,
                str(len(seeds)),
                latency,
                rises(key, seeds, "at once"),
                rises(key, seeds, "tuned"),
            ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    models, arms = ["cnn", "minilm", "smollm2"], ["rivals", "ours", "distilled"]
    parser.add_argument("--folder", type=Path, required=True, help="keeps the trained CNNs and the results")
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--arms", nargs="*", choices=arms, default=arms)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--latencies", nargs="+", type=float, default=[0.7, 0.5], help="shares of the original's"
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.folder.mkdir(parents=True, exist_ok=True)
    table = [row for name in args.models for row in rows(name, run(name, args), args)]
    print_table(["model", "rule", "seeds", "latency", "rise at once", "after fine-tuning"], table)


if __name__ == "__main__":
    main()
