"""Lightning callbacks that change a model's architecture between epochs. They need only torch and lightning.

A policy (`policies`) decides when to change the model. Its target (`protocols`) proposes what to change, as an edit of
tensors; `layers` makes such proposals for any network. `trainer` applies an edit to a live Trainer. Start at `base`.
"""

from .base import ArchitectureCallback, architecture_callbacks
from .block_insertion import BlockInsertion
from .checkpointing.exact_resume import ExactResume
from .checkpointing.loading import load_resized, resize_on_load
from .edits import Edit, Offer, StackEdit, TensorEdit, reslice
from .one_shot import prune
from .policies import (
    BudgetPolicy,
    CostPolicy,
    Decision,
    Evidence,
    ForecastPolicy,
    GainPolicy,
    Policy,
    StagedPolicy,
    ThresholdPolicy,
    TrialPolicy,
    ValidationPolicy,
)
from .probing.probe import Probe, Score
from .protocols import Deepenable, Prunable, Widenable
from .pruning import Pruning
from .records.history import Change
from .records.summary import PruningReport, Summary
from .scheduling.round_schedule import RoundSchedule
from .tree_deepening import TreeDeepening
from .unit_insertion import UnitInsertion

__all__ = [
    "ArchitectureCallback",
    "BlockInsertion",
    "BudgetPolicy",
    "Change",
    "CostPolicy",
    "Decision",
    "Deepenable",
    "Edit",
    "Evidence",
    "ExactResume",
    "ForecastPolicy",
    "GainPolicy",
    "Offer",
    "Policy",
    "Probe",
    "Prunable",
    "Pruning",
    "PruningReport",
    "RoundSchedule",
    "Score",
    "StackEdit",
    "StagedPolicy",
    "Summary",
    "TensorEdit",
    "ThresholdPolicy",
    "TreeDeepening",
    "TrialPolicy",
    "UnitInsertion",
    "ValidationPolicy",
    "Widenable",
    "architecture_callbacks",
    "load_resized",
    "prune",
    "resize_on_load",
    "reslice",
]
