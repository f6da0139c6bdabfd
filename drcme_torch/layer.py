"""The layer: it holds the bank and the parameters, and calls the estimator."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

import torch
from torch import Tensor, nn

from ._bank.bank import Bank
from ._bank.checkpoint import StoredLayer, as_stored, constructor_arguments, read_layer
from ._bank.packed import EXTRA_STATE
from ._bank.processes import Mode
from ._bank.rows import Schema
from ._bank.stored import check_kind
from ._bank.table import Snapshot
from ._engine import operator
from ._engine.entry import run
from ._engine.membership import k_of, rho_of
from ._engine.overflow import estimate_or_nan
from ._engine.readouts import CertifiedRadius, Risk, Solve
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
from ._inputs.settings import Settings, as_names, learnt_unit, storable
from ._learning.grid import complete_grid
from ._learning.loss import BatchLoss
from ._learning.prototypes import Prototypes
from ._learning.scored import Scored, chosen_rows, scored_rows, support_of
from ._learning.tuning import ScoreName, Tuning, best_of
from ._runtime.devices import through_cpu, working_device

Axis = float | Sequence[float | None] | Tensor

# The exponential of a learnt logarithm stays positive and finite, in float32 too.
LOG_LIMIT = 80.0
TYPICAL_ROWS = 1000  # The default rho of an empty bank is the one that so many rows would have.


class DRCMELayer(nn.Module):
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
        arguments = locals()
        super().__init__()
        named = named_options("DRCMELayer", {name: arguments[name] for name in NAMES})
        check_count("in_features", in_features)
        if out_features is not None:
            check_count("out_features", out_features)
        self.in_features, self.out_features = in_features, out_features
        self._settings = Settings(named=named)
        self._fixed = options = self._settings.options()
        schema = Schema(in_features, out_features).under(options)
        like = torch.empty(0, device=device, dtype=dtype)
        self._awaits_values = like.is_meta

        self._given_parameters = [name for name in named if isinstance(named[name], nn.Parameter)]
        for name in self._given_parameters:
            self.register_parameter(f"given_{name}", named[name])
        names = as_names(learn)
        self._learnt = [learnt_unit(name, options) for name in names if name != "prototypes"]
        for unit in self._learnt:
            self.register_parameter(f"log_{unit}", nn.Parameter(like.new_empty(())))
        self.bank = Bank(schema, capacity, distributed, like)
        self.prototypes = Prototypes(schema, options, like) if "prototypes" in names else None
        self.batch_loss = BatchLoss()
        self._start_learnt()

    @classmethod
    def from_state_dict(
        cls,
        state: Mapping[str, Any],
        prefix: str = "",
        *,
        distributed: Mode = "replicated",
        device: torch.device | str | None = None,
        **options: Unpack[OptionArguments],
    ) -> "DRCMELayer":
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
    def options(self) -> Options:
        """The options in force, with loaded, tuned and learnt values."""
        if not (self._learnt or self._given_parameters):
            return self._fixed
        values = {
            name: self._on_host(f"given_{name}")
            for name in self._given_parameters
            if name not in self._settings.tuned and getattr(self._fixed, name) is not None
        }
        for unit in self._learnt:
            values[unit] = self._on_host(f"log_{unit}").double().clamp(-LOG_LIMIT, LOG_LIMIT).exp()
        return self._fixed.changed(values | {"decay": self._fixed.power})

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

    def reset_parameters(self) -> None:
        """Start the learnt settings and rows afresh, as after `to_empty`. The bank stays.

        Example:
            >>> head = DRCMELayer(4, rho=0.5, learn=["rho"], device="meta").to_empty(device="cpu")
            >>> head.reset_parameters()
            >>> round(float(head.rho), 3)
            0.5
        """
        self._start_learnt()
        if self.prototypes is not None:
            self.prototypes.reset_parameters()

    def forward(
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
        is_own = keys is None and targets is None
        if self.prototypes is not None and is_own and (self.training or not len(self.bank)):
            checks.check_width("queries", queries, self.in_features)
            estimate = self.prototypes(queries, self.options)
        else:
            answer = operator.untraced(self._estimate) if self.training else self._estimate
            estimate = answer(queries, keys, targets, ids, groups, mask, weights)
        return self._with_parameters(estimate) if self.training else estimate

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
        return run(queries, support, self._answering(), Solve())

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
    ) -> Tensor:
        """The mean loss of the rows: judged by each other in `train()`, by the bank in `eval()`.

        Args:
            embeddings: (..., D).
            targets: (...) classes or numbers, or (..., m) vectors.
            ids: (...). A row is never judged by a row with its own id.
            groups: (...). Or of its own group.

        Example:
            >>> encoder, head = torch.nn.Linear(20, 8), DRCMELayer(8, num_classes=3)
            >>> head.loss(encoder(torch.randn(64, 20)), torch.arange(64) % 3).backward()
            >>> encoder.weight.grad.shape
            torch.Size([8, 20])
        """
        batch_loss = operator.untraced(self.batch_loss)
        return self._with_parameters(batch_loss(self, embeddings, targets, ids, groups))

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
        bank, options = self.bank.snapshot, self.options
        scored = self._scored("tune", bank, queries, targets)
        with torch.no_grad():
            grid = complete_grid(axes, options, scored.fewest_usable(), self._learnt)
        chosen = chosen_rows(rows, len(scored.queries), max_rows, scored.queries.device)
        tuning = best_of(scored, chosen, options, grid, score, progress)
        self._configure(replace(self._settings, tuned=tuning.best))
        self._start_learnt()
        return tuning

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

    def extra_repr(self) -> str:
        options = vars(self.options).items()
        shown = [
            f"{name}={value}" for name, value in options if value is not getattr(Options, name)
        ]
        return ", ".join([f"{self.in_features}, out_features={self.out_features}", *shown])

    def get_extra_state(self) -> Tensor:
        given, tuned = storable(self._settings.given), storable(self._settings.tuned)
        return StoredLayer([self.in_features, self.out_features], given, tuned).packed()

    def set_extra_state(self, state: Any) -> None:
        self._configure(self._after_loading(as_stored(state)))

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """Refuse a checkpoint before any of it is loaded."""
        own = [name for name, _ in self.named_parameters(recurse=False)]
        stored, schema = read_layer(state, prefix, own), self.bank.schema
        if stored is not None:
            state[prefix + EXTRA_STATE] = stored
            schema = schema.under(self._after_loading(stored).options())
        self.bank._read(state, prefix + "bank.", schema)
        super()._load_from_state_dict(state, prefix, *rest)
        if stored is not None:
            self._start_learnt(
                [unit for unit in self._learnt if f"{prefix}log_{unit}" not in state]
            )

    def _after_loading(self, stored: StoredLayer) -> Settings:
        stored.check_widths(self.bank.schema)
        if stored.given is not None and (self.prototypes is not None or self._settings.names_kind):
            check_kind("num_classes" in stored.given, self._fixed.num_classes)
        return self._settings.after_loading(stored.given, stored.tuned, self._learnt)

    def _configure(self, settings: Settings) -> None:
        options = settings.options()
        self.bank.schema = self.bank.schema.under(options)
        self._settings, self._fixed = settings, options

    @property
    def _is_hf_initialized(self) -> bool:
        return not self._awaits_values

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, _: bool) -> None:
        # Transformers sets this once it has loaded what a checkpoint holds. It leaves the other
        # parameters of a module that it does not know as empty memory.
        if self._awaits_values and not any(parameter.is_meta for parameter in self.parameters()):
            self.reset_parameters()
            self._awaits_values = False

    def _start_learnt(self, units: Sequence[str] | None = None) -> None:
        options = self._fixed
        for unit in self._learnt if units is None else units:
            value = getattr(options, unit) or rho_of(
                Options(decay=options.power), k_of(options, TYPICAL_ROWS)
            )
            nn.init.constant_(
                getattr(self, f"log_{unit}"), math.log(min(value, math.exp(LOG_LIMIT)))
            )

    def _on_host(self, name: str) -> Tensor:
        parameter = getattr(self, name)
        return parameter.to(working_device(parameter.device))

    def _with_parameters(self, value: Tensor) -> Tensor:
        """DistributedDataParallel needs every parameter in every step's graph."""
        return sum((0 * parameter.sum().to(value) for parameter in self.parameters()), value)

    def _answering(self) -> Options:
        return replace(self.options, training=True) if self.training else self.options.exact()

    @through_cpu
    def _estimate(self, queries: Tensor, *rows: Any) -> Tensor:
        estimate = estimate_or_nan if self.training else operator.estimate
        return estimate(queries, self._support(queries, *rows), self._answering())

    def _scored(
        self, call: str, bank: Snapshot, queries: Tensor | None, targets: Tensor | None
    ) -> Scored:
        if self.bank.is_shard:
            raise ValueError(f"{call} needs an unsharded bank: load its state_dict into one")
        return scored_rows(call, bank, self.bank.schema, self.options, queries, targets)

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
        checks.check_tensor("queries", queries)
        if self._fixed.distance != "precomputed":
            checks.check_width("queries", queries, self.in_features)
        name, tags = checks.as_tags(ids, groups, queries)
        if targets is not None:
            if tags is not None:
                raise ValueError(f"{name} leave out rows of the bank: with keys, use mask")
            self.bank.schema.check_widths("keys", keys, targets)
            return Support(keys, targets, weights, mask)
        if keys is not None or weights is not None:
            raise ValueError("got keys or weights without targets: give targets too, or neither")
        bank, sharded = self.bank.snapshot, self.bank.is_shard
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
        return support_of(
            bank, self._fixed, mask=mask, key_tags=key_tags, query_tags=tags, sharded=sharded
        )


def _reading(value: Any) -> Any:
    return None if value is None else torch.as_tensor(value, dtype=torch.float64).detach().clone()
