"""How a gradient model is trained: the optimizer, its learning rate, and the batches.

Each model states its own `Plan`. The user's options then decide, in `GradientModule.recipe_for`, whether
that plan is followed or a plain one for Adam. The result is the model's `recipe`, which can be printed.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from zoo.models.numerics.blocks import LEAST_BATCH, MOST_CPU_BATCH, MOST_GPU_BATCH

OptimizerName = Literal["adam", "sgd", "shampoo", "muon"]
Schedule = Literal["rounds", "constant"]

# On a large table. A larger batch learns less from each row, but a GPU takes it as quickly as a small one.
_BATCHES_PER_PASS, _GPU_BATCHES_PER_PASS = 32, 12
SMALL_BATCHES, LARGE_BATCHES = (LEAST_BATCH, 2048), (1024, MOST_CPU_BATCH)
"""The fewest and, on a CPU, the most rows of a batch. The noise of small ones makes the parts of an average differ.
A single model's step is so cheap that on fewer rows it would be mostly overhead."""
# Adam moves every weight by about the rate, and so a sum of d inputs by about the rate times √d.
_ADAM_STEP_OF_A_SUM = 0.4
_ADAM_STEPS = 60  # Adam needs many small steps
# An epoch sees at most this many times the root of the rows: all of 400,000, and a fifth of 10 million.
_EPOCH_ROWS_PER_SQRT_ROWS = 640


@dataclass(frozen=True)
class Plan:
    """How to train a model on a table.

    Args:
        lr: The peak learning rate.
        batch_size: The most rows in a batch.
        min_steps: An epoch repeats whole passes over the rows until it has taken this many steps.
        optimizer: "shampoo" and "muon" are those of `zoo.models.optimizers`, for the models that are built for them.
        schedule: "rounds" lowers the rate at the end of each round of growth. "constant" keeps it.
        max_steps: The most steps of an epoch, which may then be part of a pass.

    Example:
        >>> print(Plan(lr=0.1, batch_size=256, min_steps=20))
        Adam, rate 0.1 in rounds, batches of up to 256 rows, at least 20 steps an epoch
    """

    lr: float
    batch_size: int
    min_steps: int
    optimizer: OptimizerName = "adam"
    schedule: Schedule = "rounds"
    max_steps: int | None = None

    def __str__(self) -> str:
        name = "SGD" if self.optimizer == "sgd" else self.optimizer.title()
        rate = (
            f"rate {self.lr:.3g} in rounds" if self.schedule == "rounds" else f"constant rate {self.lr:.3g}"
        )
        epoch = f"at least {self.min_steps} steps" if self.min_steps > 1 else "one pass"
        epoch = f"{self.max_steps} steps" if self.max_steps else epoch
        return f"{name}, {rate}, batches of up to {self.batch_size:,} rows, {epoch} an epoch"

    def with_batch_size(self, batch_size: int, n_rows: int) -> "Plan":
        """For batches that the user has chosen, with which an epoch is one pass.

        Shampoo's steps are as long for a noisy gradient as for an exact one, so on smaller batches its rate is lowered.
        """
        share = min(1.0, batch_size / min(self.batch_size, n_rows)) if self.optimizer == "shampoo" else 1.0
        return replace(self, lr=self.lr * math.sqrt(share), batch_size=batch_size, min_steps=1)

    def within(self, steps: int, n_rows: int) -> "Plan":
        """With epochs of at most so many `steps`."""
        longest = self.max_steps or max(self.min_steps, math.ceil(n_rows / self.batch_size))
        return replace(self, max_steps=steps) if steps < longest else self

    def with_short_rounds(self, n_rows: int) -> "Plan":
        """Part of a large table is enough to tell whether a model should grow, so its epochs are parts of a pass."""
        steps = math.ceil(_EPOCH_ROWS_PER_SQRT_ROWS * math.sqrt(n_rows) / self.batch_size)
        return self.within(max(steps, self.min_steps), n_rows)


def batch_size_for(n_rows: int, limits: tuple[int, int], for_gpu: bool) -> int:
    """A fixed share of the rows, within the `limits`."""
    if for_gpu:
        return min(max(limits[0], n_rows // _GPU_BATCHES_PER_PASS), MOST_GPU_BATCH)
    return min(max(limits[0], n_rows // _BATCHES_PER_PASS), limits[1])


def plain_plan(n_rows: int, n_inputs: int, for_gpu: bool) -> Plan:
    """For any of our models, where the user has asked for a standard optimizer, a rate or a constant schedule."""
    lr = _ADAM_STEP_OF_A_SUM / math.sqrt(n_inputs + 1)
    return Plan(lr, batch_size_for(n_rows, SMALL_BATCHES, for_gpu), _ADAM_STEPS)
