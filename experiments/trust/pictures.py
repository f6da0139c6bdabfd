"""One job from embeddings to decisions, in three pictures."""

import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from ..datasets import INTENTS, load_banking77, load_table
from ..frozen.methods import filled
from .intents import halves

SHOWN = 8


def draw_intervals(folder: Path, path: Path) -> None:
    train, held_out, test = load_table(folder, "california", 0, (0.6, 0.2))
    known = torch.cat([train.targets, held_out.targets])
    head = filled(train, None, bounds=(float(known.min()), float(known.max())))
    head.tune(progress=False)
    head.calibrate(*held_out)
    queries, truth = test.rows(head(test.inputs[:80]).argsort())
    lower, upper = head.predict_interval(queries, 0.9).T
    inside, places = (lower <= truth) & (truth <= upper), torch.arange(len(truth))
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.vlines(places, lower, upper, color="lightsteelblue", linewidth=4, label="90 % interval")
    axes.plot(places, head(queries), color="steelblue", label="estimate")
    axes.scatter(places[inside], truth[inside], 12, "black", label="true value", zorder=3)
    axes.scatter(places[~inside], truth[~inside], 16, "red", label="outside", zorder=3)
    axes.set(xlabel="80 test districts, by estimate", ylabel="house value, standardised", xticks=[])
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=90)


def _draw_rows(figure: Figure, title: str, header: list[str], rows: list[list[str]]) -> None:
    axes = figure.subplots()
    axes.set_axis_off()
    axes.set_title(title, fontsize=10)
    cells = [[textwrap.shorten(cell, 72, placeholder="…") for cell in row] for row in rows]
    table = axes.table(cells, colLabels=header, cellLoc="left", colLoc="left", bbox=(0, 0, 1, 1))  # type: ignore[arg-type]
    table.auto_set_font_size(False)
    table.set_fontsize(8)
    table.auto_set_column_width(range(len(header)))


def draw_intents(folder: Path, decisions: Path, suspects: Path) -> None:
    train, test, off_topic = load_banking77(folder)
    texts = {
        part: pd.read_csv(folder / "banking77" / f"{part}.csv")["text"]
        for part in ("train", "test")
    }
    with np.load(folder / "banking77" / "minilm.npz") as arrays:
        names = arrays["names"]
    torch.manual_seed(0)
    head = filled(train, INTENTS)
    held_out, (queries, rows) = halves(test._replace(targets=torch.arange(len(test.targets))))
    head.calibrate(held_out.inputs, test.targets[held_out.targets])

    sets, novelty = head.predict_set(queries, 0.97), head.novelty(queries)
    refused, sizes = novelty > 0.95, sets.sum(1)
    kinds = {
        "answer": ~refused & (sizes == 1),
        "ask which": ~refused & (sizes == 2),
        "pass on": refused,
    }
    shown = [
        [
            texts["test"][int(rows[query])],
            ", ".join(names[sets[query]]),
            f"{novelty[query]:.2f}",
            decision,
        ]
        for decision, chosen in kinds.items()
        for query in chosen.nonzero()[:3, 0]
    ]
    figure = Figure(figsize=(10.5, 5), layout="constrained")
    upper, lower = np.ravel(figure.subfigures(2, height_ratios=[3, 2]))  # type: ignore[arg-type]
    _draw_rows(upper, "Test questions", ["question", "97 % set", "novelty", "decision"], shown)
    axes = lower.subplots()
    for label, scores in (
        ("banking questions", novelty),
        ("off-topic questions", head.novelty(off_topic)),
    ):
        axes.hist(
            scores,
            20,
            (0, 1),
            weights=np.full(len(scores), 100 / len(scores)),
            alpha=0.6,
            label=label,
        )
    axes.set(xlabel="novelty", ylabel="% of questions")
    axes.legend(fontsize=8)
    figure.savefig(decisions, dpi=90)

    first = head.audit().topk(SHOWN).indices
    others = torch.arange(len(train.targets)) != first[:, None]
    answers = head(train.inputs[first], mask=others).argmax(1)
    shown = [
        [texts["train"][int(row)], names[train.targets[row]], names[answer]]
        for row, answer in zip(first, answers, strict=True)
    ]
    figure = Figure(figsize=(10.5, 2.6), layout="constrained")
    header = ["question", "its label", "what its neighbours say"]
    _draw_rows(figure, "The training questions that an audit puts first", header, shown)
    figure.savefig(suspects, dpi=90)
