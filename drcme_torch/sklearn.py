"""The head as scikit-learn estimators. They need the `sklearn` extra."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy import ndarray
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
from torch import Tensor

from ._engine.entry import run
from ._engine.readouts import Nearest
from ._inputs.options import NAMES, Options, check_count
from ._inputs.request import Support
from ._learning.copies import distinct_rows
from ._learning.grid import complete_grid
from .layer import DRCMELayer

__all__ = ["DRCMEClassifier", "DRCMERegressor"]

Distance = Literal["euclidean", "cosine", "manhattan"]
CALIBRATION_ROWS = 4096
_FLOATS = [np.float64, np.float32]


class _Estimator(BaseEstimator):
    distance: Distance
    tune: bool

    def calibrate(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Calibrate on held-out rows, (n, D) and their targets, in place of `fit`'s leave-one-out.

        Example:
            >>> X = np.random.default_rng(0).normal(size=(300, 2))
            >>> model = DRCMERegressor().fit(X[:200], X[:200, 0]).calibrate(X[200:], X[200:, 0])
            >>> model.predict_interval(X[:5]).shape
            (5, 2)
        """
        check_is_fitted(self)
        keys, y = self._validated(X, y, reset=False)
        self.head_.calibrate(torch.tensor(keys, device="cpu"), self._targets(y))
        return self

    def novelty(self, X: ArrayLike) -> ndarray:
        """(n,) in [0, 1]: uniform for rows like the training rows, and near 1 far from them.

        Example:
            >>> X = np.random.default_rng(0).normal(size=(200, 2))
            >>> bool(DRCMERegressor().fit(X, X[:, 0]).novelty([[9, 9]])[0] > 0.99)
            True
        """
        queries = self._queries(X)
        return self.head_.novelty(queries).numpy()

    def audit(self) -> ndarray:
        """A score for each row given to `fit`, higher where its target is likelier wrong.

        A row of weight 0 scores 0.

        Example:
            >>> X = np.linspace(0, 1, 100)[:, None]
            >>> y = np.where(np.arange(100) == 17, 5.0, X[:, 0])
            >>> int(DRCMERegressor().fit(X, y).audit().argmax())
            17
        """
        check_is_fitted(self)
        return np.where(self._places < 0, 0, self.head_.audit().numpy()[self._places])

    def kneighbors(
        self, X: ArrayLike | None = None, n_neighbors: int = 5, return_distance: bool = True
    ) -> tuple[ndarray, ndarray] | ndarray:
        """The (n, n_neighbors) distances and positions of the nearest rows given to `fit`.

        Without `X`, those of each training row, leaving itself out. With `return_distance=False`,
        the positions alone.

        Example:
            >>> model = DRCMERegressor().fit([[0.0], [1.0], [4.0]], [0, 1, 4])
            >>> model.kneighbors([[3.0]], n_neighbors=2)
            (array([[1., 2.]]), array([[2, 1]]))
        """
        check_is_fitted(self)
        check_count("n_neighbors", n_neighbors)
        keys = self.head_.bank.keys if self._all_keys is None else self._all_keys
        queries, own = (
            (keys, torch.arange(len(keys), device="cpu")) if X is None else (self._queries(X), None)
        )
        support = Support(keys, keys[:, 0], key_tags=own, query_tags=own, checked=True)
        options = Options(k=n_neighbors, distance=self.distance)
        distances, rows = (t.numpy() for t in run(queries, support, options, Nearest(n_neighbors)))
        return (distances, rows) if return_distance else rows

    def _fit(self, keys: ndarray, targets: Tensor, sample_weight: Any, **kind: Any) -> Self:
        weights = _check_sample_weight(
            sample_weight, keys, dtype=np.float64, ensure_non_negative=True
        )
        if not weights.any():
            raise ValueError("sample_weight must have at least one weight above zero")
        rows, self._places = distinct_rows(keys, targets.numpy(), weights > 0)
        kept = self._places >= 0
        weights = np.bincount(self._places[kept], weights[kept])
        self._all_keys = None if len(rows) == len(keys) else torch.tensor(keys, device="cpu")
        named = {
            name: v for name, v in self.get_params().items() if name in NAMES and v is not None
        }
        self.head_ = head = DRCMELayer(
            keys.shape[1], distributed="local", device="cpu", **kind, **named
        ).eval()
        head.bank.add(
            torch.from_numpy(keys[rows]),
            targets[rows],
            weights=None if (weights == 1).all() else torch.from_numpy(weights),
        )
        self.best_params_ = {}
        if len(rows) > max(1, head.options.k or 0):  # Each row can then be judged by the others.
            if self.tune:
                grid = complete_grid({}, head.options, len(rows) - 1, ())
                axes: Any = {n: [named[n]] if n in named else values for n, values in grid.items()}
                self.best_params_ = head.tune(**axes, progress=False).best
            head.calibrate(max_rows=CALIBRATION_ROWS)
        return self

    def _validated(self, X: ArrayLike, y: ArrayLike, reset: bool) -> tuple[ndarray, ndarray]:
        is_real = isinstance(self, RegressorMixin)
        return validate_data(
            self,
            X,
            y,
            reset=reset,
            dtype=_FLOATS,
            order="C",
            y_numeric=is_real,
            multi_output=is_real,
        )

    def _queries(self, X: ArrayLike) -> Tensor:
        check_is_fitted(self)
        rows = validate_data(self, X, reset=False, dtype=_FLOATS, order="C")
        return torch.tensor(rows, device="cpu")

    def _targets(self, y: ndarray) -> Tensor:
        return torch.from_numpy(y.astype(np.float64, order="C"))


class DRCMEClassifier(ClassifierMixin, _Estimator):
    """A robust nearest-neighbour classifier that tunes and calibrates itself in `fit`.

    Args:
        k: The rank of the row at the edge of the neighbourhood.
        decay: The power at which a row's weight falls towards that edge. If you give `k` or
            `rho_spacing` it is 0 by default, and all rows inside count alike.
        rho_spacing: How far the worst case may move a row.
        balanced: Every class has the same total weight, however few its rows.
        distance: How rows are compared. Standardise features of unlike scales first.
        tune: Whether `fit` chooses the settings that are left at None, by leave-one-out.

    Attributes:
        classes_: (C,), the labels in the order of `predict_proba`'s columns.
        best_params_: The settings that tuning chose.
        head_: The fitted `DRCMELayer`.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(200, 2))
        >>> model = DRCMEClassifier().fit(X, np.where(X[:, 0] > 0, "right", "left"))
        >>> model.predict([[2.0, 0.0]]).tolist()
        ['right']
    """

    def __init__(
        self,
        *,
        k: float | None = None,
        decay: float | None = None,
        rho_spacing: float | None = None,
        balanced: bool = False,
        distance: Distance = "euclidean",
        tune: bool = True,
    ) -> None:
        self.k, self.decay, self.rho_spacing = k, decay, rho_spacing
        self.balanced, self.distance, self.tune = balanced, distance, tune

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Keep the (n, D) rows `X` with their labels `y`, tune, and calibrate."""
        keys, labels = self._validated(X, y, reset=True)
        check_classification_targets(labels)
        self.classes_ = np.unique(labels)
        return self._fit(keys, self._targets(labels), sample_weight, num_classes=len(self.classes_))

    def predict(self, X: ArrayLike) -> ndarray:
        """(n,): the label of each row of `X`."""
        answers = self.predict_proba(X).argmax(1)
        return self.classes_[answers]

    def predict_proba(self, X: ArrayLike) -> ndarray:
        """(n, C): calibrated probabilities, in the order of `classes_`."""
        queries = self._queries(X)
        return self.head_(queries).double().softmax(1).numpy()

    def predict_set(self, X: ArrayLike, coverage: float = 0.9) -> ndarray:
        """(n, C) booleans, which hold the true class for that share of such rows."""
        queries = self._queries(X)
        return self.head_.predict_set(queries, coverage).numpy()

    def _targets(self, y: ndarray) -> Tensor:
        if len(unknown := np.setdiff1d(y, self.classes_)):
            raise ValueError(f"y has labels that fit never saw: {unknown[:5].tolist()}")
        return torch.from_numpy(np.searchsorted(self.classes_, y))


class DRCMERegressor(RegressorMixin, _Estimator):
    """A robust nearest-neighbour regressor that tunes and calibrates itself in `fit`.

    Args:
        k: The rank of the row at the edge of the neighbourhood.
        decay: The power at which a row's weight falls towards that edge. If you give `k` or
            `rho_spacing` it is 0 by default, and all rows inside count alike.
        rho_spacing: How far the worst case may move a row.
        target_radius: How far it may move a target, in local standard deviations. A large value
            turns the mean into a median.
        quantile: Estimate this quantile in place of the mean.
        bounds: `(a, b)`, the range of the targets.
        distance: How rows are compared. Standardise features of unlike scales first.
        tune: Whether `fit` chooses the settings that are left at None, by leave-one-out.

    Attributes:
        best_params_: The settings that tuning chose.
        head_: The fitted `DRCMELayer`.

    Example:
        >>> X = np.linspace(0, 1, 101)[:, None]
        >>> DRCMERegressor().fit(X, 4 * X[:, 0]).predict([[0.5]]).round(2)
        array([2.])
    """

    def __init__(
        self,
        *,
        k: float | None = None,
        decay: float | None = None,
        rho_spacing: float | None = None,
        target_radius: float | None = None,
        quantile: float | None = None,
        bounds: Sequence[float] | None = None,
        distance: Distance = "euclidean",
        tune: bool = True,
    ) -> None:
        self.k, self.decay, self.rho_spacing = k, decay, rho_spacing
        self.target_radius, self.quantile, self.bounds = target_radius, quantile, bounds
        self.distance, self.tune = distance, tune

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Keep the (n, D) rows `X` with their (n,) or (n, m) targets `y`, tune, and calibrate."""
        keys, targets = self._validated(X, y, reset=True)
        outputs = targets.shape[1] if targets.ndim == 2 else None
        return self._fit(keys, self._targets(targets), sample_weight, out_features=outputs)

    def predict(self, X: ArrayLike) -> ndarray:
        """(n,) or (n, m): the estimate for each row of `X`."""
        queries = self._queries(X)
        return self.head_(queries).numpy()

    def predict_interval(self, X: ArrayLike, coverage: float = 0.9) -> ndarray:
        """(n, 2) or (n, m, 2): ends that hold the target for that share of such rows."""
        queries = self._queries(X)
        return self.head_.predict_interval(queries, coverage).numpy()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self.quantile is None and self.bounds is None
        return tags
