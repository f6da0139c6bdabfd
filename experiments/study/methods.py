"""Ways to answer from a trained encoder, and the choices that are made on validation rows."""

from collections.abc import Callable
from functools import partial

import lightgbm
import torch
from torch import Tensor

from ..datasets import Split
from .data import Data
from .fitting import SNAPSHOTS
from .heads import kernel_mean
from .runs import Embedded, Run, Study
from .settings import SETTINGS, count_classes

Answer = Callable[[Tensor], Tensor]

BANDWIDTHS = (0.25, 0.5, 1.0, 2.0)
LEAVES = (15, 63)


def error(answer: Answer, split: Split) -> float:
    """The percentage of wrong classes, or the root-mean-square error."""
    answers = answer(split.inputs)
    if split.targets.is_floating_point():
        return float((answers - split.targets).square().mean().sqrt())
    return 100 * float((answers.argmax(1) != split.targets).float().mean())


def own(embedded: Embedded) -> Answer:
    """A linear head's output, or that of the prototypes."""
    return embedded.model[1]


def bank(embedded: Embedded) -> Answer:
    head, (queries, targets) = embedded.layer(), embedded.validation
    head.tune(queries=queries, targets=targets, progress=False)
    return head


def kernel(embedded: Embedded, bandwidths: tuple[float, ...] = BANDWIDTHS) -> Answer:
    shared = {"train": embedded.train, "num_classes": embedded.num_classes}
    answers = [partial(kernel_mean, **shared, bandwidth=bandwidth) for bandwidth in bandwidths]
    return min(answers, key=lambda answer: len(answers) > 1 and error(answer, embedded.validation))


ANSWERS: dict[str, Callable[[Embedded], Answer]] = {
    "own": own,
    "bank": bank,
    "untuned": Embedded.layer,
    "kernel": kernel,
}


def _quick_answer(run: Run, embedded: Embedded) -> Answer:
    """The answer to choose the learning rate and the snapshot by. Only outliers need a search."""
    if run.head in ("linear", "robust"):
        return own(embedded)
    if run.head == "nca":
        return kernel(embedded, (1.0,))
    has_outliers = run.setting.corruption and run.num_classes is None
    return bank(embedded) if has_outliers else embedded.layer()


def best_snapshot(run: Run) -> tuple[float, int]:
    """Its validation error and position. Only tables stop early, as LightGBM does on them."""

    def measure(run: Run) -> tuple[float, int]:
        scores = []
        for snapshot in range(len(SNAPSHOTS)) if run.setting.kind == "table" else [-1]:
            embedded = run.embedded(snapshot)
            scores.append((error(_quick_answer(run, embedded), embedded.validation), snapshot))
        return min(scores, key=lambda score: (score[0], -score[1]))

    return run.remembered("snapshot", measure)


def chosen(run: Run) -> Embedded:
    return run.embedded(best_snapshot(run)[1] if run.setting.kind == "table" else -1)


def tuned_runs(study: Study, name: str, head: str) -> list[Run]:
    """A run for each seed, at the learning rate that gave the first its least validation error."""
    rate, *others = rates = SETTINGS[name].rates
    if others:
        rate = min(rates, key=lambda rate: best_snapshot(Run(study, name, head, rate, 0))[0])
    return [Run(study, name, head, rate, seed) for seed in range(study.seeds)]


def errors_over_seeds(study: Study, name: str, head: str, answer: str) -> list[float]:
    """The test errors of that answer, from encoders trained through that head."""
    if head == "lightgbm":
        robust = SETTINGS[name].corruption > 0
        return [
            study.remembered(name, f"lightgbm-{seed}", partial(_boosted, study, name, seed, robust))
            for seed in range(study.seeds)
        ]

    def measure(run: Run) -> float:
        embedded = chosen(run)
        return error(ANSWERS[answer](embedded), embedded.test)

    return [run.remembered(answer, measure) for run in tuned_runs(study, name, head)]


def _boosted(study: Study, name: str, seed: int, robust: bool) -> float:
    data = study.data(name, seed)
    answers = [_booster(data, leaves, robust) for leaves in LEAVES]
    return error(min(answers, key=lambda answer: error(answer, data.validation)), data.test)


def _booster(data: Data, leaves: int, robust: bool) -> Answer:
    classes = count_classes(data)
    real = {"objective": "huber", "alpha": 0.3, "metric": "l2"} if robust else {"objective": "l2"}
    objective = {"objective": "multiclass", "num_class": classes} if classes else real
    train, validation = (lightgbm.Dataset(x.numpy(), y.numpy()) for x, y in data[:2])
    model = lightgbm.train(
        {**objective, "num_leaves": leaves, "learning_rate": 0.1, "verbose": -1},
        train,
        num_boost_round=1000,
        valid_sets=[validation],
        callbacks=[lightgbm.early_stopping(30, verbose=False)],
    )
    return lambda inputs: torch.tensor(model.predict(inputs.numpy()))
