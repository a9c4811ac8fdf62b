"""The priced policies, on made-up numbers."""

import math
from types import SimpleNamespace

import pytest

from zoo.callbacks import CostPolicy, GainPolicy


def ask(policy, **numbers):
    """The policy's answer as words, such as "remember grow2"."""
    costs = numbers.pop("costs", ())
    usual = {
        "epoch": 1,
        "epochs_left": math.inf,
        "step": 0,
        "in_rounds": True,
        "out_of_time": False,
        "learns_between_checks": True,
        "others_growing": False,
        "standard_error": 15.0,
        "total_loss": 1000.0,
        "size": 50,
        "gains": (),
        "history": [],
    }
    decisions = policy.decide(SimpleNamespace(costs=lambda: costs, **usual | numbers))
    return " ".join(each.action + str(each.count) * (each.action in ("grow", "prune")) for each in decisions)


def rounds(policy, losses, gains=(9,), **numbers):
    return [
        ask(policy, epoch=epoch, total_loss=loss, gains=gains, history=[None] * (epoch - 1), **numbers)
        for epoch, loss in enumerate(losses, 1)
    ]


@pytest.mark.parametrize(
    ("price", "answer"), [(0, "remember grow4"), (2, "remember grow2"), (5, "remember grow1"), (50, "")]
)
def test_growth_takes_the_leading_gains_above_the_price(price, answer):
    assert ask(GainPolicy(price), gains=[30, 5, 1, 40]) == answer


def test_growth_ends_when_the_loss_stops_bearing_the_gains_out():
    assert rounds(GainPolicy(), [1000, 800, 799, 700, 699, 698]) == ["remember grow1"] * 5 + ["finish"]


def test_a_smaller_standard_error_makes_smaller_progress_count():
    losses = [1000, 990, 980]
    assert rounds(GainPolicy(), losses, standard_error=50)[-1] == "finish"
    assert rounds(GainPolicy(), losses, standard_error=5)[-1] == "remember grow1"


@pytest.mark.parametrize("constant", [-1000, 1e6])
@pytest.mark.parametrize("in_rounds", [True, False])
def test_a_constant_in_the_loss_changes_nothing(constant, in_rounds):
    losses = [1000, 800, 799, 700, 699, 698, 697, 696]
    shifted = [loss + constant for loss in losses]
    assert rounds(GainPolicy(), shifted, in_rounds=in_rounds) == rounds(
        GainPolicy(), losses, in_rounds=in_rounds
    )


def test_a_last_growth_that_raised_the_loss_is_undone():
    assert rounds(GainPolicy(), [1000, 999, 1005])[-1] == "undo finish"


def test_with_nothing_on_offer_training_goes_on_while_it_makes_progress():
    policy = GainPolicy()
    assert ask(policy, gains=[9]) == "remember grow1"
    assert rounds(policy, [500, 300, 290], gains=[1]) == ["", "", "finish"]


def test_without_rounds_idle_checks_grow_rarer_and_then_end():
    policy, looked = GainPolicy(), []
    for epoch in range(1, 50):
        due = policy.next_check
        answer = ask(policy, epoch=epoch, total_loss=1000 / epoch, in_rounds=False)
        looked += [epoch] * (answer == "finish" or policy.next_check != due)
        if answer:
            break
    assert (answer, looked) == ("finish", [1, 3, 7])


def test_without_rounds_slow_progress_is_waited_for_and_never_undone():
    answers = dict(enumerate(rounds(GainPolicy(), range(1000, 1032), in_rounds=False), 1))
    acted = {epoch: answer for epoch, answer in answers.items() if answer}
    assert acted == {1: "grow1", 4: "grow1", 8: "grow1", 16: "grow1", 32: "grow1 finish"}


def test_a_model_that_only_edits_change_is_judged_at_once():
    assert rounds(GainPolicy(), [5, 5, 5, 5], learns_between_checks=False) == ["grow1"] * 4
    assert ask(GainPolicy(), learns_between_checks=False) == "finish"
    assert ask(CostPolicy(), learns_between_checks=False, costs=[0]) == "prune1"


def test_pruning_waits_for_growth_and_keeps_a_margin_below_the_price():
    policy, costs = CostPolicy(price=4), [-3, 1.9, 2.1, 3.9]
    assert ask(policy, others_growing=True, step=10_000, costs=costs) == ""
    assert ask(policy, step=10_000, costs=costs) == "prune2 finish"


def test_pruning_alone_lets_the_model_learn_first_and_between_removals():
    policy = CostPolicy()
    answers = [ask(policy, step=step, costs=[0], in_rounds=False) for step in (100, 500, 550, 600)]
    assert answers == ["", "prune1", "", "prune1"]
    assert ask(policy, step=700, costs=[9], in_rounds=False) == "finish"


def test_a_short_run_is_pruned_in_its_second_half():
    assert ask(CostPolicy(), epoch=4, epochs_left=6, costs=[0]) == ""
    assert ask(CostPolicy(), epoch=5, epochs_left=5, costs=[0]) == "prune1"
