"""`BlockInsertion` and `UnitInsertion` beside fixed networks, in held-out loss against CPU time on one thread.

python -m benchmarks.growth --folder DIR --data-dir DIR depth width open

"depth" and "width" grow to a given size, in runs of several lengths. "open" gives no size, and compares five fixed
depths under the same `max_time`, so run it on an idle machine. Each network's rate is tuned on the first seed's
validation rows, on a grid of doublings that is extended until its best point is inside. Only the run with no size
given is not tuned: it takes the rate of the middle depth. Results are kept in the folder, and a second call computes
only those that are missing.
"""

import argparse
import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.common import print_table
from benchmarks.growth.tasks import TASKS, Shape, train
from zoo.callbacks import BlockInsertion, UnitInsertion

Result = dict[str, float]
DEPTHS = 1, 2, 4, 8, 16
GROWERS = {
    "fixed": lambda final: [],
    "depth": lambda final: [BlockInsertion(final[0])],
    "width": lambda final: [UnitInsertion(max_hidden=final[1])],
    "open": lambda final: [BlockInsertion()],
}


@lru_cache(3)
def rows(name: str, seed: int, data_dir: Path | None) -> tuple:
    return TASKS[name].rows(seed, data_dir)


class Runs:
    """The runs of one task, each of which is trained once."""

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        self.name, self.task, self.args = name, TASKS[name], args

    def one(
        self, seed: int, shape: Shape, lr: float, growth: str = "fixed", final: Shape = (0, 0), **limit: int
    ) -> Result:
        path = self.args.folder / "-".join(
            map(str, (self.name, growth, *shape, *final, lr, *limit.values(), seed))
        )
        if not path.exists():
            data = rows(self.name, seed, self.args.data_dir)
            torch.manual_seed(seed)
            path.write_text(json.dumps(train(self.task, data, shape, lr, *GROWERS[growth](final), **limit)))
        return json.loads(path.read_text())

    def mean(self, *arguments: object, **limit: int) -> Result:
        results = [self.one(seed, *arguments, **limit) for seed in self.args.seeds]
        return {key: fmean(each[key] for each in results) for key in results[0]}

    def best_rate(self, shape: Shape, *growth: object, **limit: int) -> float:
        def loss(lr: float) -> float:
            return self.one(self.args.seeds[0], shape, lr, *growth, **limit)["validation"]

        lr = self.task.lr
        while (best := min((lr, lr / 2, lr * 2), key=loss)) != lr:
            lr = best
        return lr


def to_a_size(runs: Runs, growth: str) -> Iterator[list[str]]:
    """The grown run is lengthened or shortened by fifths, until two runs have the fixed network's loss between them."""
    (first, final), steps = runs.task.deeper if growth == "depth" else runs.task.wider, runs.task.steps
    lr, small_lr = (runs.best_rate(shape, steps=steps) for shape in (final, first))
    fixed, grown_lr = runs.mean(final, lr, steps=steps), runs.best_rate(first, growth, final, steps=steps)
    grown = [runs.mean(first, grown_lr, growth, final, steps=steps)]
    is_behind = grown[0]["validation"] > fixed["validation"]
    for fifths in (6, 7, 8) if is_behind else (4, 3):
        grown.append(runs.mean(first, grown_lr, growth, final, steps=steps * fifths // 5))
        if (grown[-1]["validation"] > fixed["validation"]) != is_behind:
            break
    # The small network gets about the time of the grown one.
    times = round(
        grown[0]["seconds"] / runs.one(runs.args.seeds[0], first, small_lr, steps=steps)["seconds"], 1
    )
    small = runs.mean(first, small_lr, steps=round(steps * times))
    arms = [
        ("fixed", lr, fixed),
        *(("grown", grown_lr, each) for each in grown),
        ("never grown", small_lr, small),
    ]
    for arm, rate, each in arms:
        time = f"{each['seconds']:.0f} s, {each['seconds'] / fixed['seconds']:.2f}"
        yield [
            runs.name,
            growth,
            arm,
            f"{rate:g}",
            f"{each['steps']:.0f}",
            f"{each['parameters']:.0f}",
            time,
            f"{each['test']:.4f}",
        ]


def with_no_size(runs: Runs, seconds: int) -> list[str]:
    shapes = [(depth, runs.task.deeper[0][1]) for depth in DEPTHS]
    rates = [runs.best_rate(shape, seconds=seconds) for shape in shapes]
    fixed = [runs.mean(shape, lr, seconds=seconds)["test"] for shape, lr in zip(shapes, rates, strict=True)]
    grown = runs.mean(shapes[0], rates[2], "open", seconds=seconds)["test"]
    many = [
        runs.one(seed, shapes[0], rates[2], "open", seconds=seconds) for seed in range(runs.args.many_seeds)
    ]
    losses, sizes = (sorted(each[key] for each in many) for key in ("test", "parameters"))
    spread = f"{losses[0]:.3f} to {losses[-1]:.3f}", f"{sizes[0]} to {sizes[-1]}"
    return [
        runs.name,
        f"{seconds} s",
        *(f"{each:.3f}" for each in (*fixed, grown, grown / min(fixed))),
        *spread,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("studies", nargs="+", choices=["depth", "width", "open"])
    parser.add_argument("--folder", type=Path, required=True, help="keeps the results")
    parser.add_argument("--data-dir", type=Path, help="holds flights")
    parser.add_argument("--tasks", nargs="+", choices=[*TASKS], default=[*TASKS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--budgets", nargs="+", type=int, default=[6, 40], help='the seconds of "open"')
    parser.add_argument(
        "--many-seeds", type=int, default=20, help='the seeds on which "open" must not collapse'
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.folder.mkdir(parents=True, exist_ok=True)
    tasks = [Runs(name, args) for name in args.tasks]
    if table := [
        row for each in args.studies if each != "open" for runs in tasks for row in to_a_size(runs, each)
    ]:
        print_table(["task", "growth", "network", "rate", "steps", "parameters", "time", "test loss"], table)
    if "open" in args.studies:
        header = [
            "task",
            "time",
            *map(str, DEPTHS),
            "grown",
            "of the best",
            "losses of many seeds",
            "their parameters",
        ]
        print_table(header, [with_no_size(runs, seconds) for runs in tasks for seconds in args.budgets])


if __name__ == "__main__":
    main()
