"""The threshold and validation rules, on scripted evidence."""

import math
from types import SimpleNamespace

import pytest

from zoo.callbacks.policies import ThresholdPolicy, TrialPolicy, ValidationPolicy
from zoo.callbacks.probing.probe import Score


def evidence(epoch, loss=1.0, error=0.5, gains=(0.0,), costs=(1.0,), loss_after_drop=math.inf, epochs=150):
    return SimpleNamespace(
        epoch=epoch,
        epochs_left=epochs - epoch,
        train=Score(loss, error),
        validation=Score(loss, error),
        gains=gains,
        costs=lambda ranking: costs,
        validation_after=lambda decision: Score(loss_after_drop, error),
    )


def changes(policy, *checks):
    """For each check, its decisions other than "remember", as text."""
    return [
        " ".join(
            each.action + f" {each.count}" * (each.count > 1)
            for each in policy.decide(check)
            if each.action != "remember"
        )
        for check in checks
    ]


def every_five(losses, errors, **options):
    return [
        evidence(5 * (at + 1), *score, **options) for at, score in enumerate(zip(losses, errors, strict=True))
    ]


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        (evidence(5, error=0.11), "grow"),
        (evidence(5, error=0.1), ""),
        (evidence(6, error=0.5), ""),
        (evidence(5, error=0.5, gains=()), ""),
        (evidence(5, error=0.5, costs=(0.0, 9e-5, 2e-4)), "prune 2"),
    ],
)
def test_threshold_drops_dead_units_or_else_grows_above_the_error(check, expected):
    assert changes(ThresholdPolicy(), check) == [expected]


def test_threshold_can_take_a_whole_level():
    assert changes(ThresholdPolicy(all_at_once=True), evidence(5, gains=(3, 2, 1))) == ["grow 3"]


@pytest.mark.parametrize("policy", [ThresholdPolicy, ValidationPolicy, TrialPolicy])
def test_a_run_ends_on_the_best_weights_seen(policy):
    policy = policy()
    remembered = [
        any(each.action == "remember" for each in list(policy.decide(check)))
        for check in every_five([1.0, 0.5, 0.7], [0.0] * 3)
    ]
    assert remembered == [True, True, False]
    assert [each.action for each in policy.conclude(evidence(150, 0.6))] == ["undo"]
    assert list(policy.conclude(evidence(150, 0.4))) == []


def test_validation_waits_while_the_loss_falls_and_the_error_has_lately_improved():
    checks = every_five([1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.499], [0.5, 0.4, 0.4, 0.4, 0.4, 0.3, 0.2])
    assert changes(ValidationPolicy(), evidence(4), *checks) == ["", "", "", "", "grow", "", "", "grow"]


@pytest.mark.parametrize(("loss_after_drop", "expected"), [(1.0, "prune"), (1.001, "grow")])
def test_validation_drops_a_unit_if_the_loss_does_not_rise(loss_after_drop, expected):
    checks = every_five([1.0, 1.0], [0.5, 0.5], loss_after_drop=loss_after_drop)
    assert changes(ValidationPolicy(), *checks) == ["", expected]


def test_validation_finishes_after_five_changes_without_progress():
    checks = every_five([1.0] * 4 + [0.5] * 7, [0.5] * 4 + [0.4] * 7)
    assert changes(ValidationPolicy(), *checks) == ["", *["grow"] * 3, "", *["grow"] * 5, "finish"]


def test_trial_shares_the_epochs_between_the_levels():
    checks = [evidence(epoch, 1 / epoch, gains=(0, 0)) for epoch in range(1, 150)]
    made = {at + 1: change for at, change in enumerate(changes(TrialPolicy(), *checks)) if change}
    assert made == dict.fromkeys([37, 74, 111], "grow 2")


def test_trial_undoes_the_first_growth_that_does_not_help_and_ends():
    checks = [evidence(37, 1.0, gains=(0, 0)), evidence(50, 1.1), evidence(74, 1.0)]
    assert changes(TrialPolicy(all_at_once=False), *checks) == ["grow", "", "undo finish"]


def test_trial_grows_in_a_run_with_no_limit():
    assert changes(TrialPolicy(), evidence(250, epochs=math.inf)) == ["grow"]
