"""A bank's index changes no answer, and follows the bank."""

import copy

import pytest
import torch
from cases import DISTANCES, LAYOUTS
from hypothesis import given, settings
from hypothesis import strategies as st

from drcme_torch import DRCMELayer
from drcme_torch._inputs.options import Options
from drcme_torch._search import FAR, index
from drcme_torch._search.cpu import codes, scan, sift
from drcme_torch._search.cpu.cells import cells_of
from drcme_torch._search.cpu.packing import METRICS
from drcme_torch._search.distances import placed


@settings(derandomize=True, deadline=None, max_examples=250)
@given(
    queries=st.sampled_from([1, 3, 9, 70, 150]),
    rows=st.sampled_from([1, 63, 130, 700, 3000]),
    first=st.sampled_from([0, 5, 200]),
    width=st.sampled_from([1, 13, 70]),
    wanted=st.integers(1, 40) | st.just(600),
    distance=st.sampled_from(["euclidean", "cosine"]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    layout=st.sampled_from(list(LAYOUTS)),
    allowed=st.sampled_from([1, 0.5, 0.01]),
)
def test_the_codes_find_what_brute_force_finds(
    queries, rows, first, width, wanted, distance, dtype, layout, allowed
):
    points, storage = LAYOUTS[layout](
        torch.randn(queries + first + rows + 9, width, dtype=dtype)
    ).tensor_split([queries])
    keys, points, wanted = storage[first:-9], points.double(), min(wanted, rows)
    mask = torch.rand(queries, rows) < allowed
    expected = DISTANCES[distance](points, keys.double()).where(mask, FAR)
    coded = codes.Codes(storage, 0, first + 1 + rows // 2, METRICS.index(distance))
    for stop in (rows // 2, len(storage)):
        coded.cover(storage, stop)
    points = torch.nn.functional.normalize(points, eps=1e-99) if distance == "cosine" else points
    exclusions = scan.NO_EXCLUSIONS if allowed == 1 else scan.Exclusions(mask.numpy())
    found = sift.sift(points.numpy(), keys.numpy(), first, wanted, exclusions, coded)
    distances, indices = map(torch.from_numpy, found[:2])
    close = {"rtol": 1e-9, "atol": 1e-15 * (distance == "cosine")}
    torch.testing.assert_close(distances, expected.topk(wanted, largest=False).values, **close)
    real = distances < FAR
    torch.testing.assert_close(distances[real], expected.gather(1, indices)[real], **close)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
@pytest.mark.parametrize("method", ["codes", "cells", "scan"])
@pytest.mark.parametrize(("queries", "wanted"), [(1, 600), (40, 90), (40, 600)])
def test_a_radius_keeps_every_nearer_row_and_no_other(layout, distance, method, queries, wanted):
    keys = LAYOUTS[layout](torch.randn(6000, 16))
    points, metric = keys[:queries].double(), METRICS.index(distance)
    every = DISTANCES[distance](points, keys.double()).sort().values
    radii = every[:, 60] * (1 + 1e-9) + 1e-15
    options, hidden = Options(distance=distance), scan.Exclusions(radii=radii.numpy())
    given = placed(points, options).numpy(), keys.numpy()
    if method == "codes":
        coded = codes.Codes(keys, 0, len(keys), metric)
        coded.cover(keys, len(keys))
        found = sift.sift(*given, 0, wanted, hidden, coded)
    else:
        balls = cells_of(keys, options, 1) if method == "cells" else None
        found = scan.scan(*given, wanted, metric, hidden, balls or scan.NO_CELLS)
    expected = every[:, :wanted].minimum(radii[:, None])
    torch.testing.assert_close(torch.from_numpy(found[0]), expected, rtol=1e-9, atol=1e-15)


def clusters(rows, width):
    centres = 6 * torch.randn(40, width, generator=torch.Generator().manual_seed(1))
    return torch.randn(rows, width) + centres[torch.randint(40, (rows,))]


def only(kind, monkeypatch):
    monkeypatch.setattr(index, "FEW_QUERIES", 10**6)
    monkeypatch.setattr(index, "MAX_WIDTH", 10**6 * (kind == "Codes"))


def counted(monkeypatch, name):
    results, function = [], getattr(index, name)
    monkeypatch.setattr(index, name, lambda *call: results.append(function(*call)) or results[-1])
    return results


def assert_exact(head, queries):
    for some in (queries, queries[:1]):
        found = head.solve(some, ids=head.bank.ids[: len(some)])
        distances = torch.cat(
            [
                DISTANCES[head.options.distance](q, head.bank.keys.double())
                for q in some.double().split(8)
            ]
        )
        expected = distances.fill_diagonal_(FAR).topk(9, largest=False).values
        torch.testing.assert_close(found.distances[:, :9], expected.float())


@pytest.mark.parametrize("kind", ["Codes", "cells_of"])
@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
@pytest.mark.parametrize("capacity", [None, 3100])
def test_the_search_is_exact_after_every_kind_of_write(kind, distance, capacity, monkeypatch):
    only(kind, monkeypatch)
    monkeypatch.setattr(index, "MIN_CELLED_ROWS", 1000)
    built, queries = counted(monkeypatch, kind), clusters(80, 16)
    head = DRCMELayer(16, k=9, rho=0, distance=distance, capacity=capacity).eval()
    bank, ids = head.bank, iter(torch.arange(10**4).split(40))

    def add(keys):
        bank.add(keys, keys[:, 0], torch.cat([next(ids) for _ in keys.split(40)]))

    other = copy.deepcopy(head)
    other.bank.add(clusters(2000, 16), torch.zeros(2000), range(2000))
    for write in (
        lambda: add(clusters(3000, 16)),
        *[lambda: add(queries[:40] + 0.3 * torch.randn(40, 16))] * 5,
        lambda: add(1e6 * clusters(40, 16)),
        lambda: bank.update(bank.ids[100:180], queries + 0.01),
        lambda: bank.update(bank.ids[:9], targets=torch.zeros(9)),
        lambda: bank.keys.neg_(),
        lambda: bank.remove(bank.ids[100:140]),
        lambda: add(queries[40:] + 0.02),
        lambda: bank.fill(
            torch.nn.Identity(), [(clusters(1500, 16), torch.zeros(1500), range(1500))]
        ),
        lambda: head.load_state_dict(other.state_dict()),
    ):
        write()
        assert_exact(head, queries)
    assert len([each for each in built if each is not None]) > 3


@pytest.mark.parametrize("kind", ["Codes", "cells_of"])
def test_the_index_follows_add_in_amortised_time(kind, monkeypatch):
    only(kind, monkeypatch)
    built, head = counted(monkeypatch, kind), DRCMELayer(16).eval()
    head.bank.add(clusters(20_000, 16), torch.zeros(20_000))
    for _ in range(100):
        head.bank.add(clusters(100, 16), torch.zeros(100))
        head(clusters(200, 16))
    assert 1 <= len(built) <= 4


@pytest.mark.parametrize("width", [16, 24])
def test_without_vnni_large_batches_come_to_use_cells(width, monkeypatch):
    for name, value in {"HAS_AVX2": True, "HAS_VNNI": False}.items():
        monkeypatch.setattr(index, name, value)
    keys, queries = clusters(20_256, width).split(20_000)
    head, by_codes = DRCMELayer(width).eval(), counted(monkeypatch, "sift")
    head.bank.add(keys, keys[:, 0])
    answers = [head(queries) for _ in range(10)]
    assert all(torch.equal(each, answers[0]) for each in answers) and 3 < len(by_codes) < 10
    by_codes.clear()
    assert torch.equal(head(queries[:3]), answers[0][:3])
    assert len(by_codes) == (width >= index.WIDTH_FOR_BOTH)


@pytest.mark.parametrize("far", [-9999, 1e30])
def test_one_far_row_leaves_the_codes_as_sharp_and_they_are_small(far, monkeypatch):
    built, searches, measured = counted(monkeypatch, "Codes"), counted(monkeypatch, "sift"), []
    keys, queries = torch.randn(5000, 16), torch.randn(60, 16)
    for first in (0.0, far):
        keys[0, 0], head = first, DRCMELayer(16).eval()
        head.bank.add(keys, torch.zeros(5000))
        head(queries)
        measured.append(searches[-1][2].sum() / len(searches[-1][0]))
    assert measured[1] < 1.1 * measured[0] < 80
    assert built[0].codes.nbytes + built[0].fields.nbytes < keys.nbytes / 2
