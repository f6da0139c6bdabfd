"""Distributionally robust local estimation (Nguyen et al., NeurIPS 2020) as a PyTorch head."""

from .bank import Bank
from .functional import drcme, solve, worst_case_risk
from .layer import DRCMELayer
from .solution import Solution
from .tuning import Tuning

__all__ = ["Bank", "DRCMELayer", "Solution", "Tuning", "drcme", "solve", "worst_case_risk"]
