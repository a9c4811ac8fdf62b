"""When to change a model: small objects that see numbers and answer with decisions."""

from .base import Decision, Evidence, Policy
from .gain import CostPolicy, GainPolicy
from .sparse import SparsePolicy
from .threshold import ThresholdPolicy
from .validation import TrialPolicy, ValidationPolicy

__all__ = [
    "CostPolicy",
    "Decision",
    "Evidence",
    "GainPolicy",
    "Policy",
    "SparsePolicy",
    "ThresholdPolicy",
    "TrialPolicy",
    "ValidationPolicy",
]
