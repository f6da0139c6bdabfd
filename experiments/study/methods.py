"""The table's columns: a head to train through, and a way to answer from the embeddings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .runs import Run, Study
from .settings import SETTINGS

NEIGHBOUR_COUNTS = (1, 3, 5, 10, 20, 40, 80)
BANDWIDTHS = (0.01, 0.03, 0.1, 0.3, 1.0, 2.0)


@dataclass(frozen=True)
class Method:
    """`answer(run, queries, choice)`, with the choice that is best on validation data."""

    name: str
    head: str
    answer: Callable[[Run, Tensor, Any], Tensor]
    choices: tuple[Any, ...] = (None,)

    def score(self, run: Run) -> dict[str, Any]:
        """The choice, and its error on validation and on test data."""
        return run.remembered(self.name, self._score)

    def _score(self, run: Run) -> dict[str, Any]:
        _, validation, test = run.embedded
        errors = {
            choice: error(self.answer(run, validation.inputs, choice), validation.targets)
            for choice in self.choices
        }
        best = min(errors, key=errors.__getitem__)
        test_error = error(self.answer(run, test.inputs, best), test.targets)
        return {"choice": best, "validation": errors[best], "test": test_error}


def error(answers: Tensor, targets: Tensor) -> float:
    """The percentage of wrong classes, or the mean absolute error."""
    if targets.is_floating_point():
        return float((answers - targets).abs().mean())
    return 100 * float((answers.argmax(1) != targets).float().mean())


def _drcme(run: Run, queries: Tensor, _: None, **options: Any) -> Tensor:
    return run.layer(**options)(queries)


def _linear(run: Run, queries: Tensor, _: None) -> Tensor:
    return run.model.head(queries)


def _nearest(run: Run, queries: Tensor, k: int, **options: Any) -> Tensor:
    """At rho = 0 the estimator is k-NN."""
    return run.layer(k=k, rho=0, **options)(queries)


def _kernel(run: Run, queries: Tensor, bandwidth: float) -> Tensor:
    keys, targets = run.embedded.train

    def answer(chunk: Tensor) -> Tensor:
        logits = -torch.cdist(chunk, keys) / bandwidth
        # Weights below e^-60 change nothing, and denormal numbers are very slow.
        weights = (logits - logits.amax(1, keepdim=True)).clamp_min(-60).softmax(1)
        if run.setting.num_classes is None:
            return weights @ targets
        return weights.new_zeros(len(chunk), run.setting.num_classes).scatter_add(
            1, targets.expand_as(weights), weights
        )

    return torch.cat([answer(chunk) for chunk in queries.split(32)])


DRCME = Method("drcme", "drcme", _drcme)
DRCME_MEDIAN = Method("drcme-median", "drcme", partial(_drcme, quantile=0.5))
LINEAR = Method("linear", "linear", _linear)
ROBUST_LINEAR = Method("robust-linear", "robust-linear", _linear)
KERNEL = Method("kernel", "kernel", _kernel, BANDWIDTHS)
KNN = Method("knn", "linear", _nearest, NEIGHBOUR_COUNTS)
ROBUST_KNN = Method("robust-knn", "robust-linear", _nearest, NEIGHBOUR_COUNTS)
MEDIAN_KNN = Method(
    "median-knn", "robust-linear", partial(_nearest, quantile=0.5), NEIGHBOUR_COUNTS
)
_OWN_METHOD = {method.head: method for method in (DRCME, LINEAR, ROBUST_LINEAR, KERNEL)}


def tuned_runs(study: Study, name: str, head: str) -> list[Run]:
    """A run for each seed, at the learning rate that gave the first its least validation error."""
    rates = SETTINGS[name].rates
    rate = min(
        rates,
        key=lambda rate: _OWN_METHOD[head].score(Run(study, name, head, rate, 0))["validation"],
    )
    return [Run(study, name, head, rate, seed) for seed in study.seeds_of(name)]
