"""Distances, supports, and the search against brute force."""

import numpy as np
import oracle
import pytest
import torch
from cases import DISTANCES, LAYOUTS
from hypothesis import given, settings
from hypothesis import strategies as st

from drcme_torch import _search as search
from drcme_torch import drcme, solve
from drcme_torch._engine import widening
from drcme_torch._inputs.layout import laid_out
from drcme_torch._inputs.options import Options
from drcme_torch._inputs.request import Support
from drcme_torch._search.cpu import whole
from drcme_torch._search.cpu.exclusions import Exclusions
from drcme_torch._search.cpu.packing import METRICS
from drcme_torch._search.cpu.scan import scan


@pytest.fixture
def device_path(monkeypatch):
    """Search as on a GPU, in plain torch and in several blocks."""
    monkeypatch.setattr(search, "_scannable", lambda request: False)
    monkeypatch.setattr(search.blocks, "BLOCK_NUMBERS", 100)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    queries=st.sampled_from([1, 2, 3, 17, 65, 300]),
    rows=st.sampled_from([1, 5, 49, 700, 3000]),
    width=st.sampled_from([1, 3, 16, 70]),
    count=st.integers(1, 40) | st.just(600),
    distance=st.sampled_from(list(DISTANCES)),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    layout=st.sampled_from(list(LAYOUTS)),
    masked=st.booleans(),
)
def test_both_searches_match_brute_force(
    queries, rows, width, count, distance, dtype, layout, masked
):
    points = LAYOUTS[layout](torch.randn(queries + rows, width, dtype=dtype))
    mask = (
        torch.rand(queries, rows) < 0.5 if masked else torch.ones(queries, rows, dtype=torch.bool)
    )
    mask[:, 0] = True
    support = Support(points[queries:], torch.zeros(rows), mask=mask if masked else None)
    request = laid_out(points[:queries], support, Options(distance=distance))
    exact = points.double()
    expected = DISTANCES[distance](exact[:queries], exact[queries:]).where(mask, search.FAR)
    count, slack = min(count, rows), 1e-15 * (distance == "cosine")

    found = search.nearest(request, count)
    best = expected.topk(count, largest=False).values
    torch.testing.assert_close(found.distances, best, rtol=1e-9, atol=slack)
    distances, indices, beyond = search.blocks.search(request, count)
    real = distances < search.FAR
    torch.testing.assert_close(
        distances[real], expected.gather(1, indices)[real], rtol=1e-9, atol=slack
    )
    if layout == "plain":
        torch.testing.assert_close(distances, best, rtol=1e-9, atol=slack)
    assert (expected.scatter(1, indices, search.FAR) + slack >= beyond).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("supports", "queries", "rows", "count"), [(1, 200, 97, 12), (3, 75, 50, 25), (9, 5, 17, 1)]
)
def test_a_few_wide_keys_give_their_nearest(
    layout, distance, dtype, supports, queries, rows, count
):
    width, metric = 301, METRICS.index(distance)
    assert whole.pays(rows, width, count, metric)
    both = LAYOUTS[layout](torch.randn(supports * (queries + rows), width, dtype=dtype))
    points, keys = both.view(supports, -1, width).split([queries, rows], 1)
    exact = DISTANCES[distance]
    distances = torch.stack(
        [exact(*pair) for pair in zip(points.double(), keys.double(), strict=True)]
    )
    # From every row to hardly any.
    sparse = torch.rand(distances.shape) < torch.linspace(1, 0, queries)[:, None]
    sparse[..., 0] = True
    for mask, expected in ((None, distances), (sparse, distances.where(sparse, search.FAR))):
        support = Support(keys[:, None], torch.zeros(supports, 1, rows), mask=mask)
        found = search.nearest(laid_out(points, support, Options(distance=distance)), count)
        expected, real = expected.flatten(0, 1), found.distances < search.FAR
        close = {"rtol": 1e-9, "atol": 1e-15 * (distance == "cosine")}
        torch.testing.assert_close(found.distances, expected.topk(count, largest=False)[0], **close)
        torch.testing.assert_close(
            found.distances[real], expected.gather(1, found.indices)[real], **close
        )


def test_a_few_wide_keys_are_searched_within_a_radius_and_without_their_own_tag():
    points, keys = torch.randn(40, 400).double(), torch.randn(120, 400)
    tags, own = torch.arange(120) % 3, torch.arange(40) % 4
    distances = torch.cdist(points, keys.double()).where(tags != own[:, None], search.FAR)
    radii = distances.sort().values[torch.arange(40), torch.arange(40)] * (1 + 1e-9)
    hidden = Exclusions(key_tags=tags.numpy(), query_tags=own.numpy(), radii=radii.numpy())
    assert whole.pays(120, 400, 20, 0)
    found = scan(points.numpy(), keys.numpy(), 20, 0, hidden)[0]
    expected = distances.topk(20, largest=False).values.minimum(radii[:, None])
    torch.testing.assert_close(torch.from_numpy(found), expected, rtol=1e-12, atol=0)


def test_the_device_path_gives_the_same_answers_and_gradients(case, request):
    def run():
        queries, keys = case.queries.clone().requires_grad_(), case.keys.clone().requires_grad_()
        estimate = drcme(queries, keys, case.targets, smoothing=0.05, **case.options)
        head = case.layer()
        left_out = head(case.keys[:5], ids=torch.arange(5))
        return estimate, left_out, *torch.autograd.grad(estimate.square().sum(), [queries, keys])

    expected = run()
    request.getfixturevalue("device_path")
    case.close(run(), expected)


@pytest.mark.parametrize("name", DISTANCES)
def test_named_callable_and_precomputed_distances_agree(case, name):
    expected = drcme(*case.data, distance=name, **case.options)
    case.close(drcme(*case.data, distance=DISTANCES[name], **case.options), expected)
    distances = DISTANCES[name](case.queries, case.keys)
    case.close(
        drcme(distances, None, case.targets, distance="precomputed", **case.options), expected
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("rows", "count"), [(1, 1), (65, 65), (3000, 9), (3000, 600)])
def test_given_distances_give_their_least(layout, dtype, rows, count, monkeypatch):
    monkeypatch.setattr(search.blocks, "BLOCK_NUMBERS", 7000)
    monkeypatch.setattr(search.blocks, "MOST_DIFFERENCES", 5000)
    queries, keys = LAYOUTS[layout](torch.randn(5 + rows, 3, dtype=dtype)).split([5, rows])
    distances, mask = DISTANCES["manhattan"](queries, keys), torch.rand(5, rows) < 0.7
    expected = distances.double().where(mask, search.FAR)
    for points, own, distance in (
        (distances.T.contiguous().T, None, "precomputed"),
        (queries, keys, DISTANCES["manhattan"]),
    ):
        support = Support(own, torch.zeros(rows), mask=mask)
        found = search.nearest(laid_out(points, support, Options(distance=distance)), count)
        assert torch.equal(found.distances, expected.topk(count, largest=False).values)
        real = found.distances < search.FAR
        assert torch.equal(found.distances[real], expected.gather(1, found.indices)[real])


def test_a_long_row_of_precomputed_distances_is_read_as_one_block(monkeypatch):
    blocks, read = [], search.blocks._distances
    monkeypatch.setattr(search.blocks, "_distances", lambda *a: blocks.append(a) or read(*a))
    distances = torch.randperm(200_000).float()
    assert solve(distances, None, distances, distance="precomputed", k=3.5, rho=0).estimate == 1
    assert len(blocks) == 1


def test_a_callable_distance_learns_its_own_parameters():
    scales = torch.ones(3, requires_grad=True)
    data = torch.randn(40, 3), torch.randn(50, 3), torch.randn(50)
    drcme(*data, distance=lambda a, b: torch.cdist(a * scales, b * scales)).sum().backward()
    (expected,) = torch.autograd.grad(
        drcme(data[0] * scales, data[1] * scales, data[2]).sum(), scales
    )
    torch.testing.assert_close(scales.grad, expected, atol=1e-2, rtol=1e-2)


def test_a_mask_is_the_same_as_removing_rows(case):
    mask = torch.rand(len(case.queries), len(case.keys)) < torch.linspace(0.2, 1, 6)[:, None]
    expected = [
        drcme(query, case.keys[kept], case.targets[kept], **case.options)
        for query, kept in zip(case.queries, mask, strict=True)
    ]
    case.close(drcme(*case.data, mask=mask, **case.options), torch.stack(expected))
    case.close(drcme(*case.data, weights=mask * 3.0, **case.options), torch.stack(expected))

    keys = case.keys.expand(6, -1, -1).masked_fill(~mask[..., None], torch.nan)
    targets = case.targets.expand(6, *case.targets.shape).clone()
    targets[~mask] = -1 if case.name == "classes" else torch.nan
    case.close(drcme(case.queries, keys, targets, mask=mask, **case.options), torch.stack(expected))


@pytest.mark.parametrize("distance", [*DISTANCES, torch.cdist])
@pytest.mark.parametrize("masked", [False, True])
def test_episodes_share_a_support(distance, masked):
    queries, keys = (torch.randn(5, *shape, 9).requires_grad_() for shape in ([70], [1, 60]))
    targets, masks = torch.randn(5, 1, 60), torch.rand(5, 1, 60) < 0.7
    together = drcme(queries, keys, targets, mask=masks if masked else None, distance=distance)
    apart = torch.stack(
        [
            drcme(q, k[0], y[0], mask=mask[0] if masked else None, distance=distance)
            for q, k, y, mask in zip(queries, keys, targets, masks, strict=True)
        ]
    )
    results = [
        (r, *torch.autograd.grad(r.square().sum(), [queries, keys])) for r in (together, apart)
    ]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_a_weight_of_two_is_a_repeated_row(case):
    options = case.options | {"gamma": 3.0, "rho": 0.3}
    copies = torch.randint(1, 3, (len(case.keys),))
    repeated = [column.repeat_interleave(copies, 0) for column in case.data[1:]]
    expected = solve(case.queries, *repeated, **options)
    case.close(solve(*case.data, weights=copies, **options).risk, expected.risk)


@pytest.mark.parametrize(
    "options", [{"k": 3, "rho_ratio": 2.0}, {"k": 3, "rho": 0.1, "smoothing": 0.3}]
)
def test_the_reach_is_never_cut_short(options):
    queries, keys, targets = (
        torch.randn(8, 2).double(),
        torch.randn(3000, 2).double(),
        torch.randn(3000).double(),
    )
    queries[::2] *= 3
    expected = []
    for distances in torch.cdist(queries, keys):
        problem = oracle.local_problem(distances, targets, **options)
        expected.append(oracle.risk(problem, oracle.scalar_minimiser(problem)))
    assert solve(queries, keys, targets, **options).risk.numpy() == pytest.approx(
        np.array(expected), rel=1e-8
    )


def test_chunks_change_neither_answers_nor_gradients(case, monkeypatch):
    def run():
        queries, rho = (
            case.queries.clone().requires_grad_(),
            torch.linspace(0.1, 1, 6).requires_grad_(),
        )
        solution = solve(
            queries, case.keys, case.targets, k=2, rho=rho, smoothing=0.02, **case.options
        )
        gradients = torch.autograd.grad(solution.risk.sum(), [queries, rho])
        return solution.estimate, solution.weights, solution.lower, *gradients

    expected = run()
    monkeypatch.setattr(widening, "CHUNK_NUMBERS", 1)
    case.close(run(), expected)


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_the_device_path_is_exact_however_torch_multiplies(precision, device_path):
    data = torch.randn(40, 64), torch.randn(3000, 64), torch.zeros(3000)
    expected = torch.cdist(data[0].double(), data[1].double()).topk(30, largest=False).indices
    torch.set_float32_matmul_precision(precision)
    try:
        assert torch.equal(solve(*data, k=30, rho=0).indices, expected)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("distance", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("size", [1e-35, 1e-20, 1.0, 1e20, 1e35])
@pytest.mark.parametrize("wanted", [1, 6, 7])
def test_float32_gradients_of_any_size_are_those_of_autograd(distance, size, wanted):
    points, keys = ((size * torch.randn(rows, 19)).requires_grad_() for rows in (9, 40))
    request = laid_out(points, Support(keys, torch.zeros(40)), Options(distance=distance))
    found, weights = search.nearest(request, wanted), torch.randn(9, wanted).double()
    plain = DISTANCES[distance](points.double(), keys.double()).gather(1, found.indices)
    own, expected = (
        torch.autograd.grad((weights * d).sum(), (points, keys)) for d in (found.distances, plain)
    )
    for a, b in zip(own, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=1e-5, atol=1e-6 * b.abs().max().item())
