"""Each method, as a function from a task to its test estimates or class probabilities."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors
from torch import Tensor

from drcme_torch import DRCMELayer

from ..datasets import Split
from .tasks import Task

NEIGHBOUR_COUNTS = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 75, 100, 150)
MAX_SCORED = 10_000


def filled(train: Split, num_classes: int | None, **options: Any) -> DRCMELayer:
    layer = DRCMELayer(train.inputs.shape[1], num_classes=num_classes, **options).eval()
    layer.bank.add(*train)
    return layer


def head(task: Task, tuned: bool = False, score: Any = None, **options: Any) -> Tensor:
    layer = filled(task.train, task.num_classes, **options)
    if tuned:
        layer.tune(score=score, progress=False)
    output = layer(task.test.inputs)
    return output.exp() if task.num_classes else output


def nearest(task: Task, k: int = 5, weights: str = "distance") -> Tensor:
    if task.num_classes is None:
        model = KNeighborsRegressor(k, weights=weights).fit(*task.train)
        return torch.tensor(model.predict(task.test.inputs))
    model = KNeighborsClassifier(k, weights=weights).fit(*task.train)
    return torch.tensor(model.predict_proba(task.test.inputs))


def _left_out(train: Split) -> tuple[Tensor, Tensor, Tensor]:
    """For the first rows: the distances and targets of their nearest others, and their own."""
    search = NearestNeighbors(n_neighbors=min(max(NEIGHBOUR_COUNTS) + 1, len(train.targets)))
    distances, rows = map(
        torch.tensor, search.fit(train.inputs).kneighbors(train.inputs[:MAX_SCORED])
    )
    own_last = (rows == torch.arange(len(rows))[:, None]).argsort(stable=True)[:, :-1]
    near = train.targets[rows.gather(1, own_last)]
    return distances.gather(1, own_last), near, train.targets[:MAX_SCORED]


def best_neighbours(train: Split, num_classes: int | None) -> tuple[int, str]:
    """The k and the weights with the least leave-one-out error."""
    distances, near, truth = _left_out(train)

    def error(choice: tuple[int, str]) -> float:
        k, kind = choice
        weights = F.normalize((distances[:, :k] + 1e-12) ** -float(kind == "distance"), 1)
        if num_classes is None:
            return float(((weights * near[:, :k]).sum(1) - truth).square().mean())
        votes = weights.new_zeros(len(near), num_classes).scatter_add(1, near[:, :k], weights)
        return float((votes.argmax(1) != truth).float().mean())

    counts = [k for k in NEIGHBOUR_COUNTS if k <= near.shape[1]]
    return min(((k, kind) for k in counts for kind in ("distance", "uniform")), key=error)


def validated_nearest(task: Task) -> Tensor:
    return nearest(task, *best_neighbours(task.train, task.num_classes))


def nearest_median(task: Task) -> Tensor | None:
    """With the k of least leave-one-out absolute error."""
    if task.num_classes is not None:
        return None
    _, near, truth = _left_out(task.train)
    k = min(NEIGHBOUR_COUNTS, key=lambda k: (near[:, :k].quantile(0.5, 1) - truth).abs().mean())
    rows = NearestNeighbors(n_neighbors=k).fit(task.train.inputs).kneighbors(task.test.inputs)[1]
    return task.train.targets[torch.tensor(rows)].quantile(0.5, 1)


def logistic_regression() -> GridSearchCV:
    grid = {"C": [0.1, 1, 10, 100]}
    return GridSearchCV(LogisticRegression(max_iter=300), grid, scoring="neg_log_loss", cv=3)


def linear(task: Task) -> Tensor:
    inputs, targets = (column.numpy() for column in task.train)
    if task.num_classes is None:
        model = RidgeCV(alphas=[0.01, 0.1, 1, 10, 100]).fit(inputs, targets)
        return torch.tensor(model.predict(task.test.inputs.numpy()))
    model = logistic_regression().fit(inputs, targets)
    return torch.tensor(model.predict_proba(task.test.inputs.numpy()))


METHODS: dict[str, Callable[[Task], Tensor | None]] = {
    "untuned": head,
    "untuned, ρ = 0": partial(head, decay=2, rho=0),
    "decay 0": partial(head, rho_spacing=0.25),
    "tuned": partial(head, tuned=True),
    "tuned, ρ = 0": partial(head, tuned=True, decay=2, rho_spacing=0, theta=math.inf),
    "tuned on MAE": lambda task: None if task.num_classes else head(task, True, "absolute"),
    "5-NN": nearest,
    "best k-NN": validated_nearest,
    "k-NN median": nearest_median,
    "linear": linear,
}
