from benchmarks.ablation import constants_set
from benchmarks.plain_values import PLAIN_VALUES
from zoo.models import relevance


def test_each_plain_value_names_a_constant_and_is_undone():
    before = dict(vars(relevance))
    with constants_set(";".join(setting for settings in PLAIN_VALUES.values() for setting in settings)):
        assert vars(relevance) != before
    assert vars(relevance) == before
