"""Lightning callbacks that change a model's architecture between epochs. They need only torch and lightning."""

from . import spawning as spawning  # wraps the spawn launcher, in the parent and in the workers
from .base import ArchitectureCallback
from .edits import Edit, Offer, TensorEdit, reslice
from .history import Change
from .policies import (
    CostPolicy,
    Decision,
    Evidence,
    GainPolicy,
    Policy,
    ThresholdPolicy,
    TrialPolicy,
    ValidationPolicy,
)
from .probe import Probe, Score
from .protocols import Deepenable, Prunable, Widenable
from .pruning import Pruning
from .resizing import load_resized
from .resuming import ExactResume
from .schedule import RoundSchedule
from .tree_deepening import TreeDeepening
from .unit_insertion import UnitInsertion

__all__ = [
    "ArchitectureCallback",
    "Change",
    "CostPolicy",
    "Decision",
    "Deepenable",
    "Edit",
    "Evidence",
    "ExactResume",
    "GainPolicy",
    "Offer",
    "Policy",
    "Probe",
    "Prunable",
    "Pruning",
    "RoundSchedule",
    "Score",
    "TensorEdit",
    "ThresholdPolicy",
    "TreeDeepening",
    "TrialPolicy",
    "UnitInsertion",
    "ValidationPolicy",
    "Widenable",
    "load_resized",
    "reslice",
]
