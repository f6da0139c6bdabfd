"""Make class probabilities match how often they hold, without changing an answer.

They are raised to a power and mixed with a uniform guess. A logistic regression on the answer's
log-odds and on its lead over the runner-up then corrects the answer's own probability.
"""

import math

import torch
from torch import Tensor

from .._bank.table import Calibration
from .._engine.formulas import LEAD

POWERS = [2 ** (step / 4) for step in range(-12, 13)]
DOUBTS = [0.0, *(2 ** (-step / 2) for step in range(24, 1, -1))]
RIDGE = 3.0  # Few rows leave the regression near no correction.
STEPS = 100


def calibrated(logs: Tensor, calibration: Calibration) -> Tensor:
    """(..., C) log-probabilities, with the classes in the same order."""
    if logs.shape[-1] == 1:
        return logs
    answer = logs.argmax(-1, keepdim=True)
    tempered = (calibration.power * logs).log_softmax(-1)
    mixed = _with_doubt(tempered, calibration.doubt, logs.shape[-1])
    top, others = mixed.gather(-1, answer), mixed.scatter(-1, answer, -math.inf)
    odds, lead = top - others.logsumexp(-1, keepdim=True), top - others.amax(-1, keepdim=True)
    by_odds, by_lead, constant = calibration.shift
    shift = (by_odds * odds + by_lead * lead + constant).maximum(4 * LEAD - lead)
    return mixed.scatter_add(-1, answer, shift).log_softmax(-1)


def best_correction(count: int, own: Tensor, ranked: Tensor) -> tuple[float, float, list[float]]:
    """The power, doubt and shift with the least log loss.

    `own` is the (Q,) probability of the true class. Of the `count` classes, those after the (Q, T)
    likeliest are taken to share what is left evenly.
    """
    if count == 1:
        return 1.0, 0.0, []
    correct, unranked = own >= ranked[:, 0], count - ranked.shape[1]
    rest = (1 - ranked.sum(1, keepdim=True)).clamp_min(1e-300) / max(unranked, 1)
    logs = torch.cat([own[:, None], ranked, rest], 1).log() - ranked[:, :1].log()
    counts = logs.new_tensor([0] + [1] * ranked.shape[1] + [unranked])

    def tempered(power: float) -> Tensor:
        return power * logs - ((power * logs).exp() @ counts).log()[:, None]

    # n rows cannot show that an error is rarer than about 1 in n.
    doubts = logs.new_tensor(DOUBTS).clamp_min(1 / (len(own) + 2))[:, None]
    shares = (tempered(power)[:, 0].exp() * (1 - doubts) + doubts / count for power in POWERS)
    best = int(torch.stack([share.float().log().mean(1) for share in shares]).argmax())
    power, doubt = POWERS[best // len(DOUBTS)], float(doubts[best % len(DOUBTS)])

    mixed = _with_doubt(tempered(power), doubt, count)
    odds = mixed[:, 1] - (mixed[:, 2:].exp() @ counts[2:]).log()
    features = torch.stack([odds, mixed[:, 1] - mixed[:, 2], torch.ones_like(odds)], 1)
    return power, doubt, _logistic_shift(features, correct.double()).tolist()


def _with_doubt(logs: Tensor, doubt: float, count: int) -> Tensor:
    return (logs + math.log1p(-doubt)).logaddexp(logs.new_full((), math.log(doubt / count)))


def _logistic_shift(features: Tensor, outcomes: Tensor) -> Tensor:
    """Newton's method with the largest curvature that the loss can have, which cannot overshoot."""
    shift = features.new_zeros(features.shape[1])
    inverse = (features.T @ features / 4 + torch.diag(RIDGE + shift)).inverse()
    for _ in range(STEPS):
        errors = outcomes - (features[:, 0] + features @ shift).sigmoid()
        shift = shift + inverse @ (errors @ features - RIDGE * shift)
    return shift
