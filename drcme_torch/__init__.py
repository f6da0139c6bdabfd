"""Distributionally robust local estimation (Nguyen et al., NeurIPS 2020) as a PyTorch head."""

from ._bank.bank import Bank
from ._engine.solution import Solution
from ._learning.tuning import Tuning
from .functional import drcme, solve, worst_case_risk
from .layer import DRCMELayer

__version__ = "0.5.7"
__all__ = ["Bank", "DRCMELayer", "Solution", "Tuning", "drcme", "solve", "worst_case_risk"]
