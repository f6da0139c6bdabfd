"""Every head's test error in every setting, and whether the embedding or the answer decides it."""

from collections.abc import Sequence

import numpy as np

from .methods import errors_over_seeds
from .report import markdown, spread
from .runs import Study
from .settings import CLEAN, OUTLIERS, SETTINGS, SMALL_BATCHES, TABLES, WRONG, Setting

# A column is a head to train through and a way to answer.
Columns = dict[str, tuple[str, str]]

LOSS = {"`head.loss`": ("loss", "bank")}
OURS = LOSS | {"swap": ("swap", "bank")}
PEERS = {"no prototypes": ("peers", "bank")}
RIVALS = {"linear": ("linear", "own"), "NCA": ("nca", "kernel")}
BOOSTED = {"LightGBM": ("lightgbm", "own")}
UNTUNED = {"`head.loss`, untuned": ("loss", "untuned")}
PROTOTYPES = {"`head.loss`, prototypes": ("loss", "own")}
ON_LINEAR = {"linear, bank": ("linear", "bank")}

# For each group of settings: the heads, and then their embeddings under other answers.
GROUPS: dict[str, tuple[dict[str, Setting], Columns, Columns]] = {
    "clean": (
        CLEAN,
        OURS | PEERS | RIVALS,
        UNTUNED | PROTOTYPES | {"swap, prototypes": ("swap", "own")} | ON_LINEAR,
    ),
    "wrong": (
        WRONG,
        OURS | PEERS | RIVALS | {"linear, GCE": ("robust", "own")},
        UNTUNED | PROTOTYPES | {"GCE, bank": ("robust", "bank")},
    ),
    "tables": (
        TABLES,
        OURS | RIVALS | BOOSTED,
        UNTUNED | PROTOTYPES | ON_LINEAR | {"NCA, bank": ("nca", "bank")},
    ),
    "outliers": (
        OUTLIERS,
        LOSS | {"linear, absolute": ("robust", "own")} | BOOSTED,
        UNTUNED | PROTOTYPES | {"linear, bank": ("robust", "bank")},
    ),
    "batches": (
        SMALL_BATCHES,
        LOSS | {"with memory": ("memory", "bank"), "linear": ("linear", "own")} | ON_LINEAR,
        {},
    ),
}


def report(group: str, study: Study, names: Sequence[str] | None = None) -> str:
    settings, heads, causes = GROUPS[group]
    rows = [name for name in settings if names is None or name in names]
    rows.sort(key=lambda name: settings[name].held_out)
    with_ratios = group in ("tables", "outliers", "batches")
    tables = [heads, LOSS | causes] if causes else [heads]
    return "\n\n".join(_table(study, rows, columns, with_ratios) for columns in tables)


def _table(study: Study, names: list[str], columns: Columns, with_ratios: bool) -> str:
    rows, means = [], []
    for name in names:
        setting = SETTINGS[name]
        errors = [
            errors_over_seeds(study, name, *column)
            if column[0] in (*setting.heads, "lightgbm")
            else []
            for column in columns.values()
        ]
        means.append([float(np.mean(seeds)) if seeds else np.inf for seeds in errors])
        decimals = 3 if study.data(name, 0).train.targets.is_floating_point() else 2
        cells = [spread(seeds, decimals) if seeds else "" for seeds in errors]
        best = int(np.argmin(means[-1]))
        cells[best] = f"**{cells[best]}**"
        rows.append([setting.title + " †" * setting.held_out, *cells])
    if with_ratios and names:
        logs = np.log(np.array(means)[:, :1] / means)
        held_out = np.array([SETTINGS[name].held_out for name in names])
        for title, part in {"all": logs, "† alone": logs[held_out]}.items():
            if len(part):
                ratios = [f"{ratio:.3f}" for ratio in np.exp(part.mean(0))]
                rows.append([f"`head.loss` ÷ column, {title}", *ratios])
    return markdown(["", *columns], rows)
