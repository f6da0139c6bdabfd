"""Probabilities, sets, novelty and audits on banking77, beside logistic regression."""

import time
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import cross_val_predict
from torch import Tensor

from ..datasets import INTENTS, Split, load_banking77, of_each_class, with_wrong_targets
from ..frozen.methods import filled, logistic_regression
from ..study.report import markdown, spread
from .intervals import conformal_limit

COVERAGE = 0.95
HELD_OUT_INTENTS = 15
FLIPPED = 0.05
BINS = 10


def calibration_error(probabilities: Tensor, labels: Tensor) -> float:
    """In percent: the gap between the answer's probability and its accuracy, over equal bins."""
    confidence, answers = probabilities.double().max(1)
    gaps = confidence - (answers == labels).double()
    bins = (BINS * confidence).long().clamp_max(BINS - 1)
    return 100 * float(gaps.new_zeros(BINS).index_add(0, bins, gaps).abs().sum()) / len(labels)


def halves(test: Split) -> tuple[Split, Split]:
    """Test questions to calibrate on, and the others. They are more even than the training ones."""
    first, second = torch.randperm(len(test.targets)).chunk(2)
    return test.rows(first), test.rows(second)


def _table(
    title: str, results: dict[str, list[list[float]]], header: list[str], decimals: int
) -> str:
    rows = [[name, *(spread(c, decimals) for c in np.transpose(r))] for name, r in results.items()]
    return markdown([title, *header], rows)


def sets(folder: Path, seeds: int) -> str:
    train, test, _ = load_banking77(folder)
    results: dict[str, list[list[float]]] = {}
    for name, count in (("all rows", len(train.targets)), ("5 a class", 5)):
        for seed in range(seeds):
            torch.manual_seed(seed)
            rows, (held_out, (queries, labels)) = of_each_class(train, count), halves(test)
            head, model = filled(rows, INTENTS), logistic_regression().fit(*map(np.asarray, rows))
            known, fitted = (
                torch.tensor(model.predict_proba(x.numpy())) for x in (held_out.inputs, queries)
            )
            limit = conformal_limit(-known.gather(1, held_out.targets[:, None])[:, 0], COVERAGE)
            outputs = {}
            for route, given in (("held out", held_out), ("leave-one-out", ())):
                head.calibrate(*given)
                outputs[route] = head(queries).exp(), head.predict_set(queries, COVERAGE)
            outputs["logistic regression"] = fitted, -fitted <= limit
            for method, (probabilities, chosen) in outputs.items():
                results.setdefault(f"{name}, {method}", []).append(
                    [
                        100 * float((probabilities.argmax(1) == labels).double().mean()),
                        calibration_error(probabilities, labels),
                        100 * float(chosen.gather(1, labels[:, None]).double().mean()),
                        float(chosen.sum(1).double().mean()),
                    ]
                )
    header = ["accuracy %", "calibration error %", "coverage %", "classes in a set"]
    return _table("95 % sets", results, header, 2)


def novelty(folder: Path, seeds: int) -> str:
    train, test, off_topic = load_banking77(folder)
    results: dict[str, list[list[float]]] = {}
    for seed in range(seeds):
        torch.manual_seed(seed)
        unseen = torch.randperm(INTENTS)[:HELD_OUT_INTENTS]
        is_new = torch.isin(test.targets, unseen)
        for name, rows, usual, novel in (
            ("off topic", train, test, off_topic),
            (
                "unseen intents",
                train.rows(~torch.isin(train.targets, unseen)),
                test.rows(~is_new),
                test.inputs[is_new],
            ),
        ):
            head, (held_out, ordinary) = filled(rows, INTENTS), halves(usual)
            queries = torch.cat([ordinary.inputs, novel])
            truth = torch.arange(len(queries)) >= len(ordinary.targets)
            for route, given in (("held out", held_out), ("leave-one-out", ())):
                head.calibrate(*given)
                scores = head.novelty(queries)
                alarms = [
                    float((scores[rows] > COVERAGE).double().mean()) for rows in (~truth, truth)
                ]
                results.setdefault(f"{name}, {route}", []).append(
                    [roc_auc_score(truth, scores), *alarms]
                )
    return _table("novelty", results, ["AUROC", "false alarms at 0.95", "caught at 0.95"], 3)


def audit(folder: Path, seeds: int) -> str:
    train = load_banking77(folder)[0]

    def by_head(rows: Split) -> Tensor:
        return filled(rows, INTENTS).audit()

    def by_regression(rows: Split) -> Tensor:
        model = LogisticRegression(C=10, max_iter=300)
        fitted = cross_val_predict(model, *map(np.asarray, rows), cv=5, method="predict_proba")
        return -torch.tensor(fitted).gather(1, rows.targets[:, None])[:, 0]

    by_head(of_each_class(train, 5))  # Loads the kernels.
    results: dict[str, list[list[float]]] = {}
    for seed in range(seeds):
        torch.manual_seed(seed)
        rows = with_wrong_targets(train, FLIPPED, INTENTS)
        for name, method in (("`audit`", by_head), ("5-fold logistic regression", by_regression)):
            start, scores, end = time.perf_counter(), method(rows), time.perf_counter()
            precision = average_precision_score(rows.targets != train.targets, scores)
            results.setdefault(name, []).append([precision, end - start])
    return _table("5 % of labels flipped", results, ["average precision", "seconds"], 3)
