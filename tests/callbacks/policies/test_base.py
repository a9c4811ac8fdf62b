"""What a checkpoint keeps of a policy."""

from dataclasses import dataclass

from tests.callbacks.support import Script
from zoo.callbacks import GainPolicy


def test_our_policies_take_their_progress_from_a_checkpoint_and_their_options_from_the_caller():
    progress = {"best_loss": 1.0, "loss_before_growth": 3.0, "strikes": 1, "next_check": 4}
    policy = GainPolicy(price=9)
    policy.load_state_dict(progress | {"price": 2.0, "patience": 2})  # as 0.1.0 stored it
    assert (policy.state_dict(), policy.price) == (progress, 9)


def test_a_users_policy_keeps_all_its_attributes_also_as_a_subclass_of_ours():
    @dataclass
    class Counting(GainPolicy):
        calls: int = 0

    for used, fresh in [(Script({1: "grow"}, "undo"), Script()), (Counting(calls=3), Counting())]:
        fresh.load_state_dict(used.state_dict())
        assert fresh == used
