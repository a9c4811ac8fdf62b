"""When to change a model: small objects that see numbers and answer with decisions."""

from typing import Literal

from .base import Decision, Evidence, Policy
from .budget import BudgetPolicy
from .grow_or_stop import GainPolicy
from .paced import ForecastPolicy, StagedPolicy
from .prune_or_stop import CostPolicy
from .threshold_and_validation import ThresholdPolicy, TrialPolicy, ValidationPolicy

GrowthPolicyName = Literal["gain", "threshold", "validation"]

__all__ = [
    "BudgetPolicy",
    "CostPolicy",
    "Decision",
    "Evidence",
    "ForecastPolicy",
    "GainPolicy",
    "Policy",
    "StagedPolicy",
    "ThresholdPolicy",
    "TrialPolicy",
    "ValidationPolicy",
]
