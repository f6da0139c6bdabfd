"""The layer: it holds the bank and the parameters, and calls the estimator."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Unpack

import torch
from torch import Tensor

from ._bank.checkpoint import constructor_arguments
from ._bank.processes import Mode
from ._bank.table import Calibration, Snapshot
from ._engine import operator
from ._engine.entry import run
from ._engine.overflow import estimate_or_nan
from ._engine.readouts import CertifiedRadius, Risk, Solve
from ._engine.rule import k_of, rho_of
from ._engine.solution import Solution
from ._inputs import checks
from ._inputs.checks import Labels
from ._inputs.options import (
    NAMES,
    Backend,
    DistanceName,
    Number,
    OnEmpty,
    OptionArguments,
    Options,
    TensorFunction,
    check_count,
    named_options,
)
from ._inputs.request import Support
from ._inputs.settings import Settings, without
from ._learning import calibration
from ._learning.criterion import Criterion, Reduction
from ._learning.error_rate import with_rho_by_errors
from ._learning.grid import complete_grid
from ._learning.loss import loss_of
from ._learning.probabilities import calibrated
from ._learning.scored import Scored, scored_rows
from ._learning.tuning import ScoreName, Tuning, best_of
from ._runtime.devices import through_cpu
from ._state import TYPICAL_ROWS, LayerState

Axis = float | Sequence[float | None] | Tensor


class DRCMELayer(LayerState):
    """A distributionally robust nearest-neighbour head, in place of `nn.Linear`.

    It answers each query from the nearest rows of `head.bank`, and needs no option but
    `num_classes` for classes. Gradients reach the queries and whatever `learn` names.

    Args:
        in_features: The width of queries and keys.
        out_features: The width of vector targets. Leave it out for scalars and classes.
        learn: What to train. "prototypes" gives the layer a few learnt rows, from which it answers
            in `train()` and while the bank is empty. "rho", "gamma" and "theta" are those options.
        capacity: The most rows that the bank keeps. Without it nothing is ever dropped.
        distributed: Under `torch.distributed`, whether the bank is "replicated" on all processes,
            "sharded" over them, or "local" to this one.
        gamma: The radius of the neighbourhood, as a distance.
        k: Or as the distance to the k-th nearest row. By default it grows with the bank.
        rho: How far a row may move in the worst case, as a distance.
        rho_ratio: Or as a multiple of gamma.
        rho_spacing: Or as a multiple of the distance from rank k to rank 2k.
        theta: The cost of moving a target by one unit; `math.inf` pins the targets.
        target_radius: Or how far a target may move, in local standard deviations.
        decay: A row's weight falls as (gamma - distance) to this power; 0 is the paper's
            estimator. By default 0 if gamma, k or any rho is given, and otherwise 2.
        num_classes: The targets are class labels, and the output is log-probabilities.
        balanced: Every class has the same total weight, however few its rows.
        quantile: Estimate this quantile, or each of a list, in place of the mean.
        loss_fn: Or minimise this convex, elementwise loss `(y, beta) -> Tensor`.
        bounds: `(a, b)`, the range of scalar targets.
        norm: The ball that vector targets move in: 2 (the default) or `math.inf`.
        distance: "euclidean" by default, another name, or a function from (Q, D) and (N, D) to
            (Q, N).
        backend: "closed_form" (the default), or "socp" to solve through cvxpylayers.
        smoothing: In `train()`, blur the edges of the neighbourhood over this distance.
        on_empty: With no row within gamma + rho, "raise" (the default) or use the "nearest".
        device: Of the parameters and the bank.
        dtype: Of the parameters. The bank keeps keys in it, or in float32 if that is wider.

    An option that is left at None follows a checkpoint that the layer loads.

    Example:
        >>> keys = torch.randn(500, 8)
        >>> head = DRCMELayer(8, num_classes=2).eval()
        >>> head.bank.add(keys, (keys[:, 0] > 0).long())
        >>> head(3 * torch.eye(8)[:1]).argmax(1)
        tensor([1])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int | None = None,
        *,
        learn: Sequence[Literal["prototypes", "rho", "gamma", "theta"]] = (),
        capacity: int | None = None,
        distributed: Mode = "replicated",
        gamma: Number | None = None,
        k: Number | None = None,
        rho: Number | None = None,
        rho_ratio: Number | None = None,
        rho_spacing: Number | None = None,
        theta: Number | None = None,
        target_radius: Number | None = None,
        decay: float | None = None,
        num_classes: int | None = None,
        balanced: bool | None = None,
        quantile: float | Sequence[float] | None = None,
        loss_fn: TensorFunction | None = None,
        bounds: Sequence[float] | None = None,
        norm: float | None = None,
        distance: DistanceName | TensorFunction | None = None,
        backend: Backend | None = None,
        smoothing: Number | None = None,
        on_empty: OnEmpty | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        named = {name: v for name, v in locals().items() if name in NAMES and v is not None}
        like = torch.empty(0, device=device, dtype=dtype)
        super().__init__(in_features, out_features, named, learn, capacity, distributed, like)

    @classmethod
    def from_state_dict(
        cls,
        state: Mapping[str, Any],
        prefix: str = "",
        *,
        distributed: Mode = "replicated",
        device: torch.device | str | None = None,
        **options: Unpack[OptionArguments],
    ) -> DRCMELayer:
        """The layer that a checkpoint describes, in `eval()`.

        Args:
            state: A `state_dict`, of the layer or of a model that holds it.
            prefix: What the layer's entries start with, such as "head.".
            distributed: As for the constructor.
            device: As for the constructor.
            **options: Options that win over the stored ones. A function cannot be stored, so give
                a callable `distance` or `loss_fn` again. Format version 1 stored no options.

        Example:
            >>> head = DRCMELayer(4, num_classes=3, distance="cosine").eval()
            >>> head.bank.add(torch.randn(30, 4), torch.arange(30) % 3)
            >>> twin, queries = DRCMELayer.from_state_dict(head.state_dict()), torch.randn(5, 4)
            >>> torch.equal(twin(queries), head(queries))
            True
        """
        own = {n.removeprefix(prefix): value for n, value in state.items() if n.startswith(prefix)}
        named = named_options("DRCMELayer.from_state_dict", options)
        arguments = constructor_arguments(own, named, prefix)
        with torch.random.fork_rng(devices=[]):
            layer = cls(**arguments, distributed=distributed, device="cpu")
        layer._settings = Settings(named=named)  # What it was built with only shaped it.
        layer.load_state_dict(own)
        return layer.to(device).eval()

    @property
    def rho(self) -> Tensor:
        """The current rho, in the unit that it was given in; by default, as `rho_spacing`."""
        options = self.options
        return _reading(rho_of(options, k_of(options, len(self.bank) or TYPICAL_ROWS)))

    @property
    def gamma(self) -> Tensor | None:
        """The current gamma, or None where it is the distance at rank k."""
        return _reading(self.options.gamma)

    @property
    def theta(self) -> Tensor | None:
        """The current theta, or None where it has its default."""
        return _reading(self.options.theta)

    def forward(
        self,
        queries: Tensor,
        keys: Tensor | None = None,
        targets: Tensor | None = None,
        ids: Labels | None = None,
        groups: Labels | None = None,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        """The estimate of each query, against the bank or against the given keys and targets.

        Args:
            queries: (..., D).
            keys: (N, D) or (..., N, D), to use in place of the bank.
            targets: (N,) or (N, m), after the keys' leading dimensions.
            ids: (...). Each query leaves out the bank's row with its id.
            groups: (...). Or the bank's rows of its group.
            mask: (N,) or (..., N), True where the query may use the row.
            weights: (N,) or (..., N), the weights of the given keys.

        Returns:
            (...) or (..., m) estimates, or (..., num_classes) log-probabilities.

        Example:
            >>> head = DRCMELayer(8, 3)
            >>> head(torch.randn(2, 5, 8), torch.randn(100, 8), torch.randn(100, 3)).shape
            torch.Size([2, 5, 3])
        """
        prototypes = self.prototypes if keys is None and targets is None else None
        if prototypes is not None and (self.training or not len(self.bank)):
            checks.check_width("queries", queries, self.in_features)
            return self._with_parameters(prototypes(queries, self._fixed))
        rows = keys, targets, ids, groups, mask, weights
        if not self.training:
            return self._estimate(queries, *rows)
        if torch.compiler.is_exporting():
            raise RuntimeError(
                "a layer that answers from rows exports only in eval(): call it first"
            )
        return self._with_parameters(
            operator.untraced(self._estimate)(queries, *rows), prototypes=True
        )

    @through_cpu
    def solve(
        self,
        queries: Tensor,
        keys: Tensor | None = None,
        targets: Tensor | None = None,
        *,
        ids: Labels | None = None,
        groups: Labels | None = None,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Solution:
        """The estimate of (..., D) queries with its reasons. The arguments are those of `forward`.

        Example:
            >>> head = DRCMELayer(1, k=1, rho=0).eval()
            >>> head.bank.add(torch.tensor([[0.0], [3.0]]), torch.tensor([5.0, 7.0]), ids=[40, 41])
            >>> solution = head.solve(torch.tensor([[2.0]]))
            >>> solution.estimate, solution.ids, solution.distances
            (tensor([7.]), tensor([[41]]), tensor([[1.]]))
        """
        support = self._support(queries, keys, targets, ids, groups, mask, weights)
        solution = run(queries, support, self._answering(), Solve())
        return solution._replace(estimate=self._calibrated(solution.estimate, support))

    @through_cpu
    def risk(
        self,
        queries: Tensor,
        beta: Tensor,
        keys: Tensor | None = None,
        targets: Tensor | None = None,
        *,
        ids: Labels | None = None,
        groups: Labels | None = None,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        """(...): the worst-case loss of predicting `beta` for (..., D) queries.

        `beta` is shaped like the estimate, or holds a class for each query. The other arguments
        are those of `forward`.

        Example:
            >>> head = DRCMELayer(1, k=2, rho=0).eval()
            >>> head.bank.add(torch.tensor([[0.0], [1.0]]), torch.tensor([1.0, 3.0]))
            >>> head.risk(torch.zeros(2, 1), torch.tensor([2.0, 3.0]))
            tensor([1., 2.])
        """
        support = self._support(queries, keys, targets, ids, groups, mask, weights)
        return run(queries, support, self._answering(), Risk(beta))

    @through_cpu
    @torch.no_grad()
    def certified_radius(
        self,
        queries: Tensor,
        keys: Tensor | None = None,
        targets: Tensor | None = None,
        *,
        ids: Labels | None = None,
        groups: Labels | None = None,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        """(...): a query's class in `eval()` stays while no distance changes by more than this.

        It is 0 where nothing is proved. The arguments are those of `forward`.

        Example:
            >>> head = DRCMELayer(1, num_classes=2, gamma=1.0, rho=0)
            >>> head.bank.add(torch.tensor([[0.5], [4.0]]), torch.tensor([0, 1]))
            >>> head.certified_radius(torch.zeros(1, 1))
            tensor([0.5000])
        """
        support = self._support(queries, keys, targets, ids, groups, mask, weights)
        return run(queries, support, self.options.exact(), CertifiedRadius())

    def loss(
        self,
        embeddings: Tensor,
        targets: Tensor,
        ids: Labels | None = None,
        *,
        groups: Labels | None = None,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
        memory: bool = False,
    ) -> Tensor:
        """The loss to train an encoder by, which resists wrong labels and outliers.

        In `train()` each row is judged by the other rows, and by the prototypes if the layer has
        them. In `eval()` it is the plain loss of the layer's answers.

        Args:
            embeddings: (..., D).
            targets: (...) classes or numbers, (..., C) class probabilities, or (..., m) vectors.
            ids: (...). A row is never judged by a row with its own id.
            groups: (...). Or of its own group.
            weight: (C,), the weight of each class. This and the rest are as in `F.cross_entropy`.
            ignore_index: Rows with this class label are left out.
            label_smoothing: The share of each label that is spread over all classes.
            reduction: "mean", "sum", or "none" for the (...) losses of the rows.
            memory: For real targets, with prototypes: fill a batch of under 256 rows up with the
                rows of the last few steps. It costs as much as a batch of 256.

        Example:
            >>> encoder, head = torch.nn.Linear(20, 8), DRCMELayer(8, num_classes=3)
            >>> head.loss(encoder(torch.randn(64, 20)), torch.arange(64) % 3).backward()
            >>> encoder.weight.grad.shape
            torch.Size([8, 20])
        """
        given = weight, ignore_index, label_smoothing, reduction, memory
        criterion = Criterion(self.bank.schema, *given)
        loss = operator.untraced(loss_of)(self, embeddings, targets, ids, groups, criterion)
        return self._with_parameters(loss, prototypes=not self.training)

    @through_cpu
    def tune(
        self,
        *,
        queries: Tensor | None = None,
        targets: Tensor | None = None,
        score: ScoreName | TensorFunction | None = None,
        rows: Labels | None = None,
        max_rows: int = 2048,
        progress: bool = True,
        gamma: Axis | None = None,
        k: Axis | None = None,
        rho: Axis | None = None,
        rho_ratio: Axis | None = None,
        rho_spacing: Axis | None = None,
        theta: Axis | None = None,
        target_radius: Axis | None = None,
        decay: Axis | None = None,
    ) -> Tuning:
        """Give the layer the settings that score best, on the bank's own rows or on held-out ones.

        With no values to try, a default grid covers k, the decay and the targets' radius.
        Otherwise the settings that are not named are held.

        Args:
            queries: (Q, D) held-out embeddings. Give them if the encoder was trained on the bank's
                rows. Without them each row is judged by the others, less its whole group.
            targets: Their (Q,) or (Q, m) targets.
            score: "squared" or "absolute"; for classes "brier", "error" or "log_loss"; or a
                function from estimates and targets to each row's score. By default the layer's own
                loss, or "brier".
            rows: The positions, or a mask, of the rows to score.
            max_rows: Without `rows`, a seeded sample of at most this many is scored.
            progress: Whether to show a progress bar.
            gamma: Values to try for the option of this name, as are `k`, `rho`, `rho_ratio`,
                `rho_spacing`, `theta`, `target_radius` and `decay`.

        Example:
            >>> head, keys = DRCMELayer(2), torch.rand(300, 2)
            >>> head.bank.add(keys, keys.sum(1))
            >>> sorted(head.tune(progress=False).best)
            ['decay', 'k', 'rho_spacing', 'target_radius']
        """
        axes = {name: v for name, v in locals().items() if name in NAMES and v is not None}
        check_count("max_rows", max_rows)
        scored = self._scored("tune", self.bank.snapshot, queries, targets)
        options = self._judging(scored)
        with torch.no_grad():
            grid = complete_grid(axes, options, scored.fewest_usable(), self._learnt)
        tuning = best_of(scored, scored.chosen(rows, max_rows), options, grid, score, progress)
        tried = {*axes, *self._learnt, *(name for name in grid if len(grid[name]) > 1)}
        held = (grid.keys() & self._parameters_in_force()) - tried
        self._configure(replace(self._settings, tuned=without(tuning.best, held)))
        self._start_learnt()
        return tuning

    @through_cpu
    @torch.no_grad()
    def calibrate(
        self,
        queries: Tensor | None = None,
        targets: Tensor | None = None,
        *,
        max_rows: int = 10_000,
    ) -> None:
        """Fit class probabilities, `predict_interval`, `predict_set` and `novelty` to known rows.

        No answer changes. The checkpoint keeps the calibration, and any write to the bank or change
        of settings ends it. Calibrate again, too, after changing the encoder.

        Args:
            queries: (Q, D) held-out embeddings, which give the exact conformal guarantee. Give them
                if the encoder was trained on the bank's rows. Without them each of the bank's rows
                is judged by the others, less its whole group.
            targets: Their (Q,) or (Q, m) targets.
            max_rows: Of more rows than this, a seeded sample is used.

        Example:
            >>> head, keys = DRCMELayer(2, num_classes=2).eval(), torch.randn(400, 2)
            >>> head.bank.add(keys[:300], (keys[:300, 0] > 0).long())
            >>> head.calibrate(keys[300:], (keys[300:, 0] > 0).long())
            >>> bool(head(torch.tensor([2.0, 0.0])).exp()[1] > 0.9)
            True
        """
        check_count("max_rows", max_rows)
        bank, learnt = self.bank.snapshot, [float(p) for p in self._setting_parameters()]
        scored = self._scored("calibrate", bank, queries, targets)
        scored, options = scored.subset(scored.chosen(None, max_rows)), self._judging(scored)
        with torch.inference_mode(False), torch.no_grad():
            bank.calibration = calibration.fitted(scored, options, self._described, learnt)

    @through_cpu
    @torch.no_grad()
    def predict_interval(self, queries: Tensor, coverage: float = 0.9) -> Tensor:
        """The ends of an interval around each estimate. It needs `calibrate`.

        Args:
            queries: (..., D).
            coverage: The share of queries like the calibration rows whose target is to lie inside.
                With too few of those rows to tell, the interval is the whole range.

        Returns:
            (..., 2), or (..., m, 2) with an interval for each output. They are wider where the
            nearby targets vary more, and lie within `bounds`.

        Example:
            >>> head, keys = DRCMELayer(1), torch.rand(1000, 1)
            >>> head.bank.add(keys, torch.randn(1000) * keys[:, 0])
            >>> head.calibrate()
            >>> calm, noisy = head.predict_interval(torch.tensor([[0.1], [0.9]])).diff()
            >>> bool(calm < noisy)
            True
        """
        return calibration.interval(*self._promise("predict_interval", queries), coverage)

    @through_cpu
    @torch.no_grad()
    def predict_set(self, queries: Tensor, coverage: float = 0.9) -> Tensor:
        """The plausible classes of each query. It needs `calibrate`.

        Args:
            queries: (..., D).
            coverage: The share of queries like the calibration rows whose class is to be in the
                set. With too few of those rows to tell, every class is.

        Returns:
            (..., C) booleans. A set is empty where no class is plausible enough.

        Example:
            >>> head, labels = DRCMELayer(1, num_classes=3), torch.arange(900) % 3
            >>> head.bank.add(torch.randn(900, 1) + 2 * labels[:, None], labels)
            >>> head.calibrate()
            >>> head.predict_set(torch.tensor([[-1.0], [1.0]]), coverage=0.95).sum(1)
            tensor([1, 2])
        """
        return calibration.plausible_classes(*self._promise("predict_set", queries), coverage)

    @through_cpu
    @torch.no_grad()
    def novelty(self, queries: Tensor) -> Tensor:
        """How unlike the bank's rows each of the (..., D) queries is. It needs `calibrate`.

        Returns:
            (...) in [0, 1]: the share of the calibration rows that lie nearer to the bank. Setting
            aside the queries above 0.95 sets aside about 5 % of ordinary ones.

        Example:
            >>> head = DRCMELayer(2)
            >>> head.bank.add(torch.randn(500, 2), torch.randn(500))
            >>> head.calibrate()
            >>> head.novelty(torch.tensor([[0.0, 0.0], [9.0, 9.0]])) > 0.95
            tensor([False,  True])
        """
        return calibration.novelty(*self._promise("novelty", queries))

    @torch.no_grad()
    def audit(self) -> Tensor:
        """(N,): a score for each of the bank's rows, higher where its target is likelier wrong.

        Each row is judged by the others, less its whole group. It needs no calibration.

        Example:
            >>> head, keys = DRCMELayer(1, num_classes=2), torch.linspace(-1, 1, 200)[:, None]
            >>> labels = (keys[:, 0] > 0).long()
            >>> labels[17] = 1
            >>> head.bank.add(keys, labels)
            >>> head.audit().argmax()
            tensor(17)
        """
        scored = self._scored("audit", self.bank.snapshot, None, None)
        return calibration.suspicion(scored, self._judging(scored))

    def add_classes(self, n: int) -> None:
        """Make room for `n` more classes, numbered after the old ones, and keep all else.

        Learnt prototypes are replaced by a larger parameter, so build the optimiser anew.

        Example:
            >>> head = DRCMELayer(4, num_classes=2, balanced=True).eval()
            >>> head.bank.add(torch.randn(200, 4), torch.arange(200) % 2)
            >>> head.add_classes(1)
            >>> head.bank.add(torch.randn(3, 4) + 3, torch.full((3,), 2))
            >>> head(torch.full((4,), 3.0)).argmax()
            tensor(2)
        """
        check_count("n", n)
        if self._fixed.num_classes is None:
            raise ValueError("add_classes needs a layer with num_classes")
        named = self._settings.named | {"num_classes": self._fixed.num_classes + n}
        self._configure(replace(self._settings, named=named))
        if self.prototypes is not None:
            self.prototypes.add_classes(n)

    @through_cpu
    def _estimate(self, queries: Tensor, *rows: Any) -> Tensor:
        support, options = self._support(queries, *rows), self._answering()
        if not self.training:
            return self._calibrated(operator.estimate(queries, support, options), support)
        if options.num_classes and options.rho_unit in self._learnt:
            return with_rho_by_errors(partial(estimate_or_nan, queries, support), options)
        return estimate_or_nan(queries, support, options)

    def _calibrated(self, estimate: Tensor, support: Support) -> Tensor:
        known = support.calibration
        if known is None or self.training or not self._fixed.num_classes:
            return estimate
        holds = self._holds(known)
        if holds is False:
            return estimate
        if holds is True:
            return calibrated(estimate, known)
        return calibrated(estimate.clone(), known).where(holds, estimate)

    def _holds(self, known: Calibration) -> bool | Tensor:
        """Whether the settings are those that were calibrated. Parameters change without notice."""
        if known.settings != self._described:
            return False
        if (values := self._setting_values()) == known.learnt:
            return True
        holds = known.was_made_with(self._setting_parameters())
        return holds if values is None else bool(holds)

    def _promise(self, call: str, queries: Tensor) -> tuple[Tensor, Support, Options, Calibration]:
        """What a call that rests on the calibration needs, all from one state of the bank."""
        support = self._support(queries, None, None, None, None, None, None)
        if support.calibration is None or not self._holds(support.calibration):
            raise RuntimeError(
                f"{call} needs a calibration: call calibrate(), and again after each write to the "
                "bank or change of settings"
            )
        return queries, support, self._answering().exact(), support.calibration

    def _scored(
        self, call: str, bank: Snapshot, queries: Tensor | None, targets: Tensor | None
    ) -> Scored:
        if self.bank.is_shard:
            raise ValueError(f"{call} needs an unsharded bank: load its state_dict into one")
        return scored_rows(call, bank, self.bank.schema, self.options, queries, targets)

    def _judging(self, scored: Scored) -> Options:
        """Tuning on held-out rows may choose more rows than leave-one-out has."""
        k = self._settings.tuned.get("k")
        return self.options.changed({} if k is None else {"k": min(k, scored.fewest_usable())})

    def _support(
        self,
        queries: Tensor,
        keys: Tensor | None,
        targets: Tensor | None,
        ids: Labels | None,
        groups: Labels | None,
        mask: Tensor | None,
        weights: Tensor | None,
    ) -> Support:
        if self._fixed.distance == "precomputed":
            checks.check_tensor("queries", queries)
        else:
            checks.check_width("queries", queries, self.in_features)
        name, tags = checks.as_tags(ids, groups, queries)
        owner = self.bank
        if targets is not None:
            if tags is not None:
                raise ValueError(f"{name} leave out rows of the bank: with keys, use mask")
            owner.schema.check_widths("keys", keys, targets)
            return Support(keys, targets, weights, mask)
        if keys is not None or weights is not None:
            raise ValueError("got keys or weights without targets: give targets too, or neither")
        bank, sharded = owner._current, owner.is_shard
        if not len(bank) and not sharded:
            raise ValueError(
                "the bank is empty: call bank.fill or bank.add, or pass keys and targets. To train "
                "without a bank, build the layer with learn=['prototypes'], or use loss()"
            )
        if tags is not None and name not in bank.rows:
            raise ValueError(
                f"got {name}, but the bank's rows were given no {name}: add them with {name}"
            )
        key_tags = None if tags is None else bank.rows[name]
        return bank.support(
            self._fixed, mask=mask, key_tags=key_tags, query_tags=tags, sharded=sharded
        )


def _reading(value: Any) -> Any:
    return None if value is None else torch.as_tensor(value, dtype=torch.float64).detach().clone()
