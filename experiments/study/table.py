"""Every head's test error in every setting."""

from collections.abc import Sequence

from . import methods
from .methods import Method, tuned_runs
from .report import markdown, spread
from .runs import Study
from .settings import COMPARED

CLASSIFIERS = {
    "DRCME": methods.DRCME,
    "linear, CE": methods.LINEAR,
    "linear, GCE": methods.ROBUST_LINEAR,
    "Nadaraya-Watson": methods.KERNEL,
    "k-NN on CE": methods.KNN,
    "k-NN on GCE": methods.ROBUST_KNN,
}
REGRESSORS = {
    "DRCME": methods.DRCME,
    "DRCME, median": methods.DRCME_MEDIAN,
    "linear, squared": methods.LINEAR,
    "linear, absolute": methods.ROBUST_LINEAR,
    "Nadaraya-Watson": methods.KERNEL,
    "k-NN mean on squared": methods.KNN,
    "k-NN median on absolute": methods.MEDIAN_KNN,
}


def report(study: Study, names: Sequence[str]) -> str:
    classes = [name for name in names if COMPARED[name].num_classes]
    numbers = [name for name in names if name not in classes]
    tables = [
        markdown([measure, *columns], [_row(study, name, columns, decimals) for name in rows])
        for measure, rows, columns, decimals in (
            ("test error, %", classes, CLASSIFIERS, 2),
            ("mean absolute error", numbers, REGRESSORS, 3),
        )
        if rows
    ]
    return "\n\n".join(tables)


def _row(study: Study, name: str, columns: dict[str, Method], decimals: int) -> list[str]:
    errors = [
        [method.score(run)["test"] for run in tuned_runs(study, name, method.head)]
        for method in columns.values()
    ]
    least = min(map(sum, errors))
    marks = ["**" if sum(seeds) == least else "" for seeds in errors]
    cells = [f"{m}{spread(seeds, decimals)}{m}" for m, seeds in zip(marks, errors, strict=True)]
    return [COMPARED[name].title, *cells]
