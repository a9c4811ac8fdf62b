"""The policies that plan for the run, on made-up learning curves."""

import math
import random
from types import SimpleNamespace

import pytest

from zoo.callbacks import ForecastPolicy, StagedPolicy
from zoo.callbacks.policies.learning_curve import Curve
from zoo.callbacks.scheduling.losses import Estimate


def simulate(policy, loss=lambda steps, size: 1.0, seconds=10_000, noise=0.0, final=math.inf, seed=0):
    """The size at each of 50 growth steps of a timed run, in which a step takes a second for each block."""
    run = SimpleNamespace(
        size=1, step=0, timed=True, in_rounds=False, others_growing=False, epochs_left=math.inf
    )
    run.final_cost, run.cost_unit, run.model_cost_after = final, "blocks", lambda each: run.size + each.count
    rng, seen, remembered = random.Random(seed), [], None

    def resize(size):
        run.size = run.model_cost = size
        run.gains = [1.0] * int(min(size, final - size))
        run.slowdowns = [(size + 1 + at) / size for at in range(len(run.gains))]

    resize(1)
    for run.epoch in range(1, 50):
        steps = seconds / 50 / run.size
        error = noise / math.sqrt(steps)
        run.recent_loss = Estimate(loss(run.step + steps / 2, run.size) + rng.gauss(0, error), error)
        run.step += steps
        run.progress, run.steps_left = run.epoch / 50, steps * (50 - run.epoch)
        seen.append(run.size)
        for decision in policy.decide(run):
            if decision.action == "finish":
                return seen + [run.size] * (50 - run.epoch)
            if decision.action == "remember":
                remembered = run.size
            else:
                resize(run.size + decision.count if decision.action == "grow" else remembered)
    return [*seen, run.size]


def test_under_a_time_limit_the_stages_get_the_same_shares_of_the_steps():
    seen = simulate(StagedPolicy(), final=4)
    steps = [seen.count(size) / size for size in (1, 2, 4)]
    assert [each / sum(steps) for each in steps] == pytest.approx([0.7 / 3, 1.4 / 3, 0.3], abs=0.04)


def test_stages_need_a_final_size():
    with pytest.raises(ValueError, match="needs a final size"):
        simulate(StagedPolicy())


def scaling_law(steps, size):
    return 1 + 0.2 / size + 10 / math.sqrt(steps)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("seconds", "best"), [(1_000, 1), (10_000, 2), (100_000, 4)])
def test_a_run_ends_within_two_percent_of_the_size_that_is_best_for_its_time(seconds, best, seed):
    fixed = {size: scaling_law(seconds / size, size) for size in (1, 2, 4, 8, 16)}
    assert best == min(fixed, key=fixed.get)
    seen = simulate(ForecastPolicy(), scaling_law, seconds, noise=0.01, seed=seed)
    assert scaling_law(sum(seconds / 50 / size for size in seen), seen[-1]) < 1.02 * fixed[best]
    assert best <= seen[-1] <= 2 * best


def test_a_trial_that_starts_late_still_ends_and_lets_the_other_callbacks_grow():
    policy = ForecastPolicy()
    policy.slowdown, policy.next_check = 1.0, 30
    seen = simulate(policy, scaling_law)
    assert seen.index(2) == 30 and not policy.holds_growth


def test_noise_seldom_passes_for_a_gain():
    def loss(steps, size):
        return 1 + 10 / math.sqrt(steps)

    assert sum(simulate(ForecastPolicy(), loss, noise=0.3, seed=seed)[-1] > 2 for seed in range(100)) <= 5


def test_a_model_whose_loss_is_bound_for_zero_is_left():
    assert max(simulate(ForecastPolicy(), lambda steps, size: math.exp(-steps / 500))) == 1


def test_a_growth_that_harms_is_undone_and_not_tried_again():
    seen = simulate(ForecastPolicy(), lambda steps, size: size + 10 / math.sqrt(steps), noise=0.01)
    assert max(seen) == 2 and seen[20:] == [1] * 30


def test_a_gain_is_measured_against_the_extrapolated_curve_with_its_standard_error():
    def gain(rng):
        def points(steps, floor):
            return [(each, floor + 10 / math.sqrt(each) + rng.gauss(0, 0.01), 0.01) for each in steps]

        return Curve(points([100, 200, 300, 400], 1.0)).gain(points([700, 800], 0.9))

    found = [gain(random.Random(seed)) for seed in range(400)]
    assert sum(each.mean for each in found) / 400 == pytest.approx(0.1, abs=0.003)
    spread = math.sqrt(sum((each.mean - 0.1) ** 2 for each in found) / 400)
    assert found[0].standard_error == pytest.approx(spread, rel=0.1)
