"""Merging the histories of several callbacks."""

from zoo.callbacks.records.history import Change, in_order


def change(epoch, action, size_before, size_after):
    return Change(epoch, action, size_before, size_after, "leaves", "")


def test_the_sizes_of_a_merged_history_follow_on_from_each_other():
    pruned = [change(2, "prune", 4, 3), change(3, "prune", 3, 2)]
    grown = [
        change(1, "grow", 2, 4),
        change(2, "grow", 3, 6),
        change(3, "undo", 6, 3),
        change(4, "grow", 2, 5),
        change(4, "undo", 5, 2),
    ]
    for histories in ([pruned, grown], [grown, pruned]):
        assert [each.size_after for each in in_order(histories)] == [4, 3, 6, 3, 2, 5, 2]
