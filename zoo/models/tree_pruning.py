"""What dropping a subtree would cost."""

from typing import TYPE_CHECKING

from zoo.callbacks import Offer, Probe

if TYPE_CHECKING:
    from zoo.models.soft_tree import SoftDecisionTree


def cheapest_cut(tree: "SoftDecisionTree", probe: Probe) -> Offer:
    edits = [tree.cut([edge]) for edge in range(2 * tree.topology.n_gates)]
    if not edits:
        return Offer()
    cost, best = min((probe.loss(edit), index) for index, edit in enumerate(edits))
    return Offer([(cost - probe.loss()) * probe.n_rows], lambda _: edits[best])
