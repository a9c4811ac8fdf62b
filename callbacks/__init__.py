"""Lightning callbacks that change a model's architecture between epochs. They need only torch and lightning."""

from .base import ArchitectureCallback
from .edits import Edit, Offer, TensorEdit, reslice
from .exact_resume import ExactResume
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
from .probing.probe import Probe, Score
from .protocols import Deepenable, Prunable, Widenable
from .pruning import Pruning
from .round_schedule import RoundSchedule
from .trainer import spawning as spawning  # wraps the spawn launcher, in the parent and in the workers
from .trainer.loading import load_resized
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
