"""The layer: it holds the bank and the parameters, and calls the estimator."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from . import answers, checks, operator, ranks, shards, training, tuning
from .bank import Bank, Labels
from .options import NUMBERS, SETTINGS, Options, check_count
from .request import Request, Support, prepare
from .solution import Solution
from .solvers.losses import prediction_losses

# The exponential of a learnt logarithm stays positive and finite, in float32 too.
LOG_LIMIT = 80.0
UNSET = -1.0


class DRCMELayer(nn.Module):
    """A distributionally robust nearest-neighbour head, in place of `nn.Linear`.

    In `eval()` it is the exact estimator. In `train()` membership is soft, so that gradients teach
    an encoder and the learnt settings.

    Args:
        in_features: The width of queries and keys.
        out_features: The width of vector targets. Leave it out for scalars and classes.
        learn: Which of "rho", "gamma" and "theta" are parameters.
        capacity: The most rows that the bank keeps. Without it nothing is ever dropped.
        distributed: Under `torch.distributed`, whether the bank is "replicated" on all ranks,
            "sharded" over them, or "local" to this one.
        **options: As for `drcme`. See `docs/interface.md`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int | None = None,
        *,
        learn: Sequence[str] = (),
        capacity: int | None = None,
        distributed: str = "replicated",
        **options: Any,
    ) -> None:
        super().__init__()
        self._given = given = Options(**options)
        given.check()
        check_count("in_features", in_features)
        if out_features is not None:
            check_count("out_features", out_features)
            given.check_outputs(out_features)
            if given.num_classes is not None:
                raise ValueError("got both out_features and num_classes: give only one of them")
        for name in NUMBERS:
            value = getattr(given, name)
            if isinstance(value, Tensor) and value.numel() != 1:
                raise ValueError(f"a layer's {name} must be one number, got {tuple(value.shape)}")
            if isinstance(value, nn.Parameter):
                self.register_parameter(f"given_{name}", value)
        self.in_features, self.out_features = in_features, out_features
        self._learnt = tuple(_learnt_unit(name, given) for name in _as_names(learn))
        for unit in self._learnt:
            self.register_parameter(f"log_{unit}", nn.Parameter(torch.zeros(())))
        self._set_learnt(given.changed({given.rho_unit: given.rho_value}))
        self._tuned: dict[str, Any] = {}
        self.bank = Bank(in_features, out_features, given, capacity, distributed)
        self.batch_loss = training.BatchLoss()

    @property
    def options(self) -> Options:
        """The options in force, with tuned and learnt values."""
        learnt = {
            unit: getattr(self, f"log_{unit}").double().clamp(-LOG_LIMIT, LOG_LIMIT).exp()
            for unit in self._learnt
        }
        return self._given.changed({**self._tuned, **learnt})

    @property
    def rho(self) -> Tensor:
        """The current rho, in the unit that it was given in."""
        return _reading(self.options.rho_value)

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
        **rows: Any,
    ) -> Tensor:
        """The estimate of each query, against the bank or against the given keys and targets.

        `ids=` or `groups=` leaves out the bank's rows with each query's id or group. `mask=`
        and, with a given support, `weights=` are as for `drcme`.
        """
        if self.training or self.bank.is_shard:
            return operator.untraced(self._estimate)(queries, keys, targets, **rows)
        support = self._support(queries, keys, targets, **rows)
        return operator.estimate(queries, support, replace(self.options, smoothing=None))

    def solve(
        self,
        queries: Tensor,
        keys: Tensor | None = None,
        targets: Tensor | None = None,
        **rows: Any,
    ) -> Solution:
        """The estimate with its reasons. `indices` are positions in the bank or the given keys."""
        request, origins = self._request(
            queries, self._support(queries, keys, targets, **rows), self.training
        )
        solution = answers.solution(request)
        return solution if origins is None else solution._replace(indices=origins[solution.indices])

    def risk(
        self,
        queries: Tensor,
        beta: Tensor,
        keys: Tensor | None = None,
        targets: Tensor | None = None,
        **rows: Any,
    ) -> Tensor:
        """The worst-case loss of predicting `beta`, as in `worst_case_risk`."""
        support = self._support(queries, keys, targets, **rows)
        return answers.risk(self._request(queries, support, self.training)[0], beta)

    def certified_radius(
        self,
        queries: Tensor,
        keys: Tensor | None = None,
        targets: Tensor | None = None,
        **rows: Any,
    ) -> Tensor:
        """The class in `eval()` stays while no distance to a row changes by more than this."""
        support = self._support(queries, keys, targets, **rows)
        return answers.certified_radius(self._request(queries, support, False, certifying=True)[0])

    def loss(
        self,
        embeddings: Tensor,
        targets: Tensor,
        ids: Labels | None = None,
        *,
        groups: Labels | None = None,
    ) -> Tensor:
        """The mean loss of the rows: judged by each other in `train()`, by the bank in `eval()`.

        A row is never judged by a row with its own id or group.
        """
        return operator.untraced(self._loss)(embeddings, targets, ids, groups)

    def tune(
        self,
        *,
        score: str | tuning.Score | None = None,
        rows: Tensor | Sequence[int] | None = None,
        max_rows: int = 2048,
        progress: bool = True,
        **grid: Any,
    ) -> tuning.Tuning:
        """Set gamma, rho and theta to those with the least leave-one-out score on the bank.

        Args:
            score: "squared" or "absolute"; for classes "error" or "log_loss"; or a callable from
                estimates and targets to each row's score. By default the layer's loss, or "error".
            rows: The positions, or a mask, of the rows to score. By default all, or a seeded
                sample of `max_rows`. Where the bank has groups, a row's whole group is left out.
            progress: Whether to show a progress bar.
            **grid: Values to try, as in `k=[3, 5, 8], rho_spacing=[0.1, 0.5]`. Settings that are
                not named are held. With none named, a default grid covers all three.
        """
        bank, options = self.bank, replace(self.options, smoothing=None)
        if len(bank) < 2 or bank.is_shard or options.distance == "precomputed":
            raise ValueError("tune needs an unsharded bank of keys with at least two rows")
        check_count("max_rows", max_rows)
        positions = torch.arange(len(bank), device=bank.keys.device)
        tags = positions if bank.groups is None else bank.groups
        support = Support(bank.keys, bank.targets, bank.weights, key_tags=tags, checked=True)
        with torch.no_grad():
            axes = tuning.complete_grid(grid, self.options, len(bank) - 1, self._learnt)
        scored = tuning.scored_rows(rows, len(bank), max_rows, bank.keys.device)
        result = tuning.leave_one_out(support, options, axes, scored, score, progress)
        self._tuned = dict.fromkeys(SETTINGS) | result.best
        self._set_learnt(self._given.changed(self._tuned))
        return result

    def extra_repr(self) -> str:
        options = vars(self.options).items()
        shown = [
            f"{name}={value}" for name, value in options if value is not getattr(Options, name)
        ]
        return ", ".join([f"{self.in_features}, out_features={self.out_features}", *shown])

    def get_extra_state(self) -> Tensor:
        """The tuned settings, in the order of `SETTINGS`; -1 stands for none."""
        values = [self._tuned.get(name) for name in SETTINGS]
        return torch.tensor([UNSET if v is None else v for v in values], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        values = [None if value == UNSET else value for value in state.tolist()]
        self._tuned = dict(zip(SETTINGS, values, strict=True)) if (state != UNSET).any() else {}

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        self.bank.read_state(state, prefix + "bank.")  # Refuse before any parameter is loaded.
        super()._load_from_state_dict(state, prefix, *rest)

    @torch.no_grad()
    def _set_learnt(self, options: Options) -> None:
        for unit in self._learnt:
            getattr(self, f"log_{unit}").fill_(math.log(getattr(options, unit)))

    def _support(
        self,
        queries: Tensor,
        keys: Tensor | None,
        targets: Tensor | None,
        *,
        ids: Labels | None = None,
        groups: Labels | None = None,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Support:
        bank, precomputed = self.bank, self._given.distance == "precomputed"
        checks.check_tensor("queries", queries)
        if not precomputed:
            checks.check_width("queries", queries, self.in_features)
        name, tags = _tags(ids, groups, queries)
        if targets is not None:
            if tags is not None:
                raise ValueError(f"{name} leave out rows of the bank: with keys, use mask")
            bank.check_widths("keys", keys, targets)
            return Support(keys, targets, weights, mask)
        if keys is not None or weights is not None:
            raise ValueError("got keys or weights without targets: give targets too, or neither")
        if not len(bank) and not bank.is_shard:
            raise ValueError(
                "the bank is empty: call bank.fill or bank.add, or pass keys and targets. "
                "To train without a bank, use loss(embeddings, targets)"
            )
        key_tags = None if tags is None else getattr(bank, name)
        if tags is not None and key_tags is None:
            raise ValueError(
                f"got {name}, but the bank's rows were given no {name}: add them with {name}"
            )
        if bank.is_shard and (mask is not None or precomputed):
            raise ValueError("a sharded bank takes no mask and no precomputed distances")
        keys = None if precomputed else bank.keys
        return Support(keys, bank.targets, bank.weights, mask, key_tags, tags, checked=True)

    def _request(
        self,
        queries: Tensor,
        support: Support,
        soft: bool,
        certifying: bool = False,
        **changes: Any,
    ) -> tuple[Request, Tensor | None]:
        """The request, and for a sharded bank the index in the whole bank of each of its rows."""
        options = self.options.changed(changes if soft else {"smoothing": None})
        width = training.default_width if soft and options.smoothing is None else None
        if support.checked and self.bank.is_shard:
            return shards.pooled(queries, support, options, width, certifying)
        return replace(prepare(queries, support, options), default_width=width), None

    def _estimate(self, queries: Tensor, keys: Any, targets: Any, **rows: Any) -> Tensor:
        support = self._support(queries, keys, targets, **rows)
        bad_keys = keys is not None and support.mask is None and not checks.all_finite(keys)
        if not self.training or (checks.all_finite(queries) and not bad_keys):
            return answers.estimate(self._request(queries, support, self.training)[0])
        # An overflow must reach the output and the gradients, so that a scaler can skip the step.
        poison = (queries * torch.where(queries.isfinite(), 0, math.nan)).sum(-1)
        if bad_keys:
            poison = poison + (math.nan * keys).sum()
            support = replace(support, keys=keys.nan_to_num(0, 0, 0))
        request, _ = self._request(queries.nan_to_num(0, 0, 0), support, True, on_empty="nearest")
        estimate = answers.estimate(request)
        return estimate + poison.view(poison.shape + (1,) * (estimate.ndim - poison.ndim))

    def _loss(self, embeddings: Tensor, targets: Tensor, ids: Any, groups: Any) -> Tensor:
        options = self.options
        checks.check_tensor("embeddings", embeddings)
        self.bank.check_widths("embeddings", embeddings, targets)
        checks.check_tensor("targets", targets, embeddings.device)
        checks.check_targets(targets, options.num_classes, options.bounds)
        if options.distance == "precomputed":
            raise ValueError("loss needs embeddings: with precomputed distances, score the output")
        tags = _tags(ids, groups, embeddings)[1]
        targets = targets.reshape(
            embeddings.shape[:-1].numel(), *targets.shape[embeddings.ndim - 1 :]
        )
        targets = targets.long() if options.num_classes else targets
        if not self.training:
            estimate = self(embeddings, ids=ids, groups=groups)
            estimate = estimate.reshape(len(targets), *estimate.shape[embeddings.ndim - 1 :])
            return prediction_losses(estimate, targets, options).sum() / max(len(targets), 1)

        batch = [checks.widened(embeddings).reshape(-1, self.in_features), targets]
        batch += [] if tags is None else [tags.flatten()]
        if ranks.active(self.bank.distributed):
            batch = [ranks.whole_batch(tensor) for tensor in batch]
        embeddings, targets = batch[:2]
        tags = None if tags is None else batch[2]
        if checks.all_finite(embeddings):
            with torch.autocast(embeddings.device.type, enabled=False):
                loss = self.batch_loss(embeddings, targets, tags, options)
        else:
            loss = (math.nan * embeddings).sum()
        # DistributedDataParallel needs every parameter in every step's graph.
        return sum((0 * parameter.sum() for parameter in self.parameters()), loss)


def _as_names(learn: Sequence[str]) -> list[str]:
    return [learn] if isinstance(learn, str) else list(dict.fromkeys(learn))


def _learnt_unit(name: str, options: Options) -> str:
    if name not in ("rho", "gamma", "theta"):
        raise ValueError(f"learn takes 'rho', 'gamma' and 'theta', got {name!r}")
    if name == "theta" and options.num_classes is not None:
        raise ValueError("theta cannot be learnt with num_classes, since labels do not move")
    value = options.rho_value if name == "rho" else getattr(options, name)
    if value is None or not 0 < value < math.inf:
        raise ValueError(f"to learn {name}, give it as a positive, finite number; got {value}")
    return options.rho_unit if name == "rho" else name


def _tags(ids: Any, groups: Any, queries: Tensor) -> tuple[str, Tensor | None]:
    if ids is not None and groups is not None:
        raise ValueError("got both ids and groups: give groups alone, as a row's group holds it")
    name, values = ("ids", ids) if groups is None else ("groups", groups)
    if values is None:
        return name, None
    return name, checks.as_labels(name, values, queries.shape[:-1], queries.device)


def _reading(value: Any) -> Any:
    return None if value is None else torch.as_tensor(value, dtype=torch.float64).detach().clone()
