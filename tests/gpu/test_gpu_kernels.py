"""The GPU's kernels against brute force. Without a GPU, the CPU runs them on fewer queries."""

from functools import partial
from unittest import mock

import pytest
import torch
from cases import DISTANCES, LAYOUTS

from drcme_torch import DRCMELayer, _search, drcme
from drcme_torch._engine import entry, widening
from drcme_torch._inputs.layout import laid_out
from drcme_torch._inputs.options import Options
from drcme_torch._inputs.request import Support
from drcme_torch._runtime import cuda as runtime

# Rows, width and the rows wanted.
SIZES = [(5, 1, 5), (500, 70, 22), (1500, 3, 9)]
LARGE_SIZES = [(40_000, 70, 200), (300_000, 3, 512), (9000, 768, 43)]


def with_gradient(call, queries):
    output = call(queries.requires_grad_())
    return output, *torch.autograd.grad(output.cos().sum(), queries)


def by_tensors(call, queries):
    with mock.patch.object(runtime, "can_launch", lambda device: False):
        return with_gradient(call, queries)


def assert_nearest(queries, support, distance, wanted, expected):
    found = _search.nearest(laid_out(queries, support, Options(distance=distance)), wanted)
    close = {"rtol": 1e-9, "atol": 1e-15 * (distance == "cosine")}
    torch.testing.assert_close(found.distances, expected.topk(wanted, largest=False)[0], **close)
    real = found.distances < _search.FAR
    measured = expected.gather(1, found.indices)
    torch.testing.assert_close(found.distances[real], measured[real], **close)
    assert all(
        len(row[own].unique()) == own.sum() for row, own in zip(found.indices, real, strict=True)
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
def test_the_search_matches_brute_force(device, layout, distance):
    count, sizes = (70, SIZES + LARGE_SIZES) if device.type == "cuda" else (2, SIZES)
    for rows, width, wanted in sizes:
        queries, keys = (
            LAYOUTS[layout](torch.randn(count + rows, width)).to(device).split([count, rows])
        )
        mask = torch.rand(count, rows, device=device) < 0.6
        expected = DISTANCES[distance](queries.double(), keys.double()).where(mask, _search.FAR)
        assert_nearest(queries, Support(keys, keys[:, 0], mask=mask), distance, wanted, expected)


@pytest.mark.parametrize("width", [1, 2, 40])
def test_no_bound_is_above_its_square(device, width, monkeypatch):
    """Near a key, and far from the centre, the product's rounding is most of a square."""
    keys = (torch.rand(512, 1) + 1).repeat(1, width).to(device)
    keys[[0, 256, -1]], launches, held = 0, _search.gpu.kernels(), []
    queries, launch = keys[1:17] * (1 + 1e-4), launches._launch

    def only_bound(kernel, programs, tensors, *rest):
        if kernel is launches.bound:
            held.append(tensors[-1])
            launch(kernel, programs, tensors, *rest)

    monkeypatch.setattr(launches, "_launch", only_bound)
    launches.search(queries, keys, 1, False)
    bounds = held[0][:, :512].view(torch.float32).unflatten(1, (32, 16)).mT.flatten(1)
    gaps = DISTANCES["euclidean"](queries.double(), keys.double()).square() - bounds
    assert gaps.min() >= 0 and gaps.max() < 1e-3 * width


@pytest.mark.parametrize("dtypes", ["float32 float64", "float64 float32", "float64 float64"])
def test_tags_episodes_and_float64_in_several_parts(device, dtypes, monkeypatch):
    monkeypatch.setattr(_search.gpu.kernels(), "WORK_NUMBERS", 1000)
    first, second = (getattr(torch, name) for name in dtypes.split())
    queries = torch.randn(2, 4, 5, dtype=first, device=device)
    keys = torch.randn(2, 1, 200, 5, dtype=second, device=device)
    expected = (queries[:, :, None].double() - keys).norm(dim=3).flatten(0, 1)
    assert_nearest(queries, Support(keys, keys[..., 0]), "euclidean", 7, expected)

    queries, keys, tags = queries.flatten(0, 1), keys[0, 0], torch.arange(200, device=device) % 3
    support = Support(keys, keys[:, 0], mask=keys[:, 1] > 0, key_tags=tags, query_tags=tags[:8])
    usable = support.mask & (tags != tags[:8, None])
    expected = DISTANCES["euclidean"](queries.double(), keys).where(usable, _search.FAR)
    assert_nearest(queries, support, "euclidean", 7, expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quantile": 0.3, "distance": "cosine"},
        {"k": 5, "rho_ratio": 0.1},
        {"k": 5, "quantile": [0.7, 0.2], "bounds": (-9, 9)},
        {"num_classes": 3},
        {"num_classes": 3, "k": 4},
        {"num_classes": 3, "balanced": True},
        {"num_classes": 900, "distance": "cosine"},
    ],
    ids=str,
)
def test_the_usual_call_gives_the_answers_and_gradients_of_float64(device, options, monkeypatch):
    keys, queries = torch.randn(305, 70, device=device).split([300, 5])
    classes = options.get("num_classes")
    targets = (torch.randint(classes, (300,)) if classes else torch.randn(300)).to(device)
    keys[:30], queries[1] = 9.0, 8.5  # This query is flat, and so unusual.
    head = DRCMELayer(70, **options, device=device).eval()
    head.bank.add(keys, targets, ids=range(300))
    head.bank.remove(range(290, 300))
    expected = by_tensors(
        lambda q: drcme(q, keys[:290], targets[:290], **options), queries.double()
    )
    left, widen = [], entry.widen
    monkeypatch.setattr(entry, "widen", lambda *call: left.append(len(call[0])) or widen(*call))
    found = with_gradient(head, queries)
    torch.testing.assert_close(found[0], expected[0].float())
    usual = [0, 2, 3, 4]
    torch.testing.assert_close(found[1][usual], expected[1][usual].float(), atol=1e-4, rtol=1e-4)
    assert sum(left) <= 2


@pytest.mark.parametrize("options", [{}, {"num_classes": 3, "distance": "cosine"}], ids=str)
def test_the_kernels_serve_masks_and_weights(device, options, monkeypatch):
    keys, queries = torch.randn(104, 5, dtype=torch.float64, device=device).split([100, 4])
    given = {"mask": keys[:, 0] > -1, "weights": keys[:, 1].exp(), **options}
    call = partial(drcme, keys=keys, targets=torch.arange(100, device=device) % 3, **given)
    expected = by_tensors(call, queries)
    monkeypatch.setattr(widening, "Neighbourhood", None)
    torch.testing.assert_close(with_gradient(call, queries), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_usual_call_on_a_weighted_bank(device, dtype, monkeypatch):
    keys, queries = torch.randn(103, 5, dtype=dtype, device=device).split([100, 3])
    head = DRCMELayer(5, dtype=dtype, device=device).eval()
    head.bank.add(keys, keys[:, 0], weights=keys[:, 1].exp())
    expected = by_tensors(head, queries)
    monkeypatch.setattr(entry, "_general", None)
    torch.testing.assert_close(with_gradient(head, queries), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"num_classes": 3}], ids=str)
@pytest.mark.parametrize("rho_on_host", [False, True])
def test_the_usual_call_gives_rho_its_gradient(device, options, rho_on_host, monkeypatch):
    keys, queries = torch.randn(103, 5, device=device).split([100, 3])
    targets = torch.arange(100, device=device) % 3
    rho = torch.tensor(0.1, device="cpu" if rho_on_host else device)

    def call(rho):
        return drcme(queries, keys, targets, decay=2, rho_spacing=rho, **options)

    expected = by_tensors(call, rho)
    monkeypatch.setattr(entry, "_general", None)
    torch.testing.assert_close(with_gradient(call, rho), expected, atol=1e-5, rtol=1e-5)


def test_the_cosine_of_zero_and_extreme_vectors(device):
    sizes = torch.tensor([0, 1e-42, 1e-30, 1, 1e37]).repeat(13)[:, None]
    keys, queries = (torch.randn(65, 3) * sizes).to(device).split([60, 5])
    call = partial(drcme, keys=keys, targets=keys.new_ones(60).cumsum(0), distance="cosine")
    call = partial(call, k=30, decay=2)
    found, expected = with_gradient(call, queries), by_tensors(call, queries.double())
    torch.testing.assert_close(found, [t.float() for t in expected], atol=0, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"num_classes": 2}, {"k": 9, "rho": 0.1}], ids=str)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_the_usual_call_names_a_query_that_is_not_finite(device, options, bad):
    keys, queries = torch.randn(13, 3, device=device).split([9, 4])
    queries[2, 1] = bad
    with pytest.raises(ValueError, match="queries must be finite.*row 2"):
        drcme(queries, keys, (keys[:, 0] > 0).long(), **options)


def test_the_queries_may_change_before_the_backward_pass(device):
    keys, queries = torch.randn(43, 3, device=device).split([40, 3])
    given = queries.clone().requires_grad_() * 1
    loss = drcme(given, keys, keys[:, 0]).sum()
    expected = torch.autograd.grad(loss, given, retain_graph=True)
    given.detach().zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, given), expected, atol=0, rtol=0)
