"""Make class probabilities match how often they hold, without changing an answer.

They are raised to a power and mixed with a uniform guess. A logistic regression on the answer's
log-odds and on its lead over the runner-up then corrects the answer's own probability.
"""

import math

import numpy as np
import torch
from numba.extending import register_jitable
from numpy import ndarray
from torch import Tensor

from .._bank.table import Calibration
from .._engine.formulas import LEAD
from .._runtime.compiling import kernel
from .._runtime.elementwise import Value, at_least
from .._runtime.kernels import launch

POWERS = [2 ** (step / 4) for step in range(-12, 13)]
DOUBTS = [0.0, *(2 ** (-step / 2) for step in range(24, 1, -1))]
RIDGE = 3.0  # Few rows leave the regression near no correction.
STEPS = 100


def calibrated(logs: Tensor, calibration: Calibration) -> Tensor:
    """(..., C) log-probabilities, with the classes in the same order. It may overwrite `logs`."""
    count = logs.shape[-1]
    if count == 1:
        return logs
    power: Value = calibration.power
    fit: tuple[Value, ...] = calibration.doubt, *calibration.shift
    if torch.compiler.is_compiling():  # As numbers, each new calibration would compile again.
        one = logs.new_ones((), dtype=torch.float64)
        power, fit = one * power, tuple(one * number for number in fit)
    elif logs.is_cpu and not logs.requires_grad:
        rows = logs.numpy().reshape(-1, count, copy=False)
        launch(_calibrate_each, len(rows), rows, float(power), fit, work=4 * rows.size)
        return logs
    best, answer = logs.max(-1, keepdim=True)
    tempered = (power * (logs - best)).exp().scatter(-1, answer, 0)
    others = tempered.sum(-1, keepdim=True), tempered.amax(-1, keepdim=True)
    parts = _mixture(others[0].double(), others[1].double(), count, fit)
    top, scale, floor = (part.to(logs.dtype) for part in parts)
    return floor.addcmul(tempered, scale).scatter(-1, answer, top).log()


@register_jitable
def _mixture(
    others: Value, runner_up: Value, count: int, fit: tuple[float, ...]
) -> tuple[Value, Value, Value]:
    """The answer's probability, and the scale and floor that make one of any other tempered vote.

    The answer's tempered vote is 1. The other classes' sum to `others`.
    """
    doubt, by_odds, by_lead, constant = fit
    scale, floor = (1 - doubt) / (1 + others), doubt / count
    top, rest, second = scale + floor, others * scale + doubt - floor, runner_up * scale + floor
    top = top * (top / rest) ** by_odds * (top / second) ** by_lead * math.e**constant
    top = at_least(top, second * (1 + 4 * LEAD))
    return top / (top + rest), scale / (top + rest), floor / (top + rest)


@kernel
def _calibrate_each(
    start: int, stop: int, rows: ndarray, power: float, fit: tuple[float, ...]
) -> None:
    """Most of many classes have the least probability, which is worked out once."""
    for q in range(start, stop):
        logs, answer, least = rows[q], 0, rows[q, 0]
        for c in range(len(logs)):
            answer, least = c if logs[c] > logs[answer] else answer, min(least, logs[c])
        best, others, runner_up = np.float64(logs[answer]), 0.0, 0.0
        lowest = math.exp(power * (least - best))
        for c in range(len(logs)):
            if c != answer:
                vote = lowest if logs[c] == least else math.exp(power * (logs[c] - best))
                others, runner_up = others + vote, max(runner_up, vote)
        top, scale, floor = _mixture(others, runner_up, len(logs), fit)
        lowest = math.log(lowest * scale + floor)
        for c in range(len(logs)):
            if logs[c] == least:
                logs[c] = lowest
            else:
                logs[c] = math.log(math.exp(power * (logs[c] - best)) * scale + floor)
        logs[answer] = math.log(top)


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
