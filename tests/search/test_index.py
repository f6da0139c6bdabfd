"""A bank's index changes no answer, and follows the bank."""

import copy
import itertools

import numpy as np
import pytest
import torch
from cases import DISTANCES, LAYOUTS
from hypothesis import given, settings
from hypothesis import strategies as st

from drcme_torch import DRCMELayer
from drcme_torch._inputs.options import Options
from drcme_torch._runtime.compiling import kernel
from drcme_torch._search import FAR, index
from drcme_torch._search.cpu import bank_codes, codes, heap, scan, shortlists, sift
from drcme_torch._search.cpu.axes import shorter_frame
from drcme_torch._search.cpu.cells import cells_of
from drcme_torch._search.cpu.exclusions import NO_EXCLUSIONS, Exclusions
from drcme_torch._search.cpu.packing import METRICS
from drcme_torch._search.distances import placed


def coded_by(storage, rows, distance, axes=0):
    metric = METRICS.index(distance)
    frame = codes.frame_of(storage[:rows], metric)
    if axes:
        basis = torch.linalg.qr(torch.randn(storage.shape[1], axes, dtype=torch.float64)).Q
        frame = frame._replace(axes=basis.T.float().contiguous().numpy())
    return codes.Codes(storage, 0, metric, frame)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    queries=st.sampled_from([1, 3, 9, 70, 150]),
    rows=st.sampled_from([1, 63, 130, 700, 3000]),
    first=st.sampled_from([0, 5, 200]),
    width=st.sampled_from([1, 13, 70, shortlists.WIDE + 2]),
    wanted=st.integers(1, 40) | st.just(600),
    distance=st.sampled_from(["euclidean", "cosine"]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    layout=st.sampled_from(list(LAYOUTS)),
    allowed=st.sampled_from([1, 0.5, 0.01]),
    axes=st.sampled_from([0, 0, 8, 64, 68]),
)
def test_the_codes_find_what_brute_force_finds(
    queries, rows, first, width, wanted, distance, dtype, layout, allowed, axes
):
    points, storage = LAYOUTS[layout](
        torch.randn(queries + first + rows + 9, width, dtype=dtype)
    ).tensor_split([queries])
    keys, points, wanted = storage[first:-9], points.double(), min(wanted, rows)
    mask = torch.rand(queries, rows) < allowed
    expected = DISTANCES[distance](points, keys.double()).where(mask, FAR)
    coded = coded_by(storage, first + 1 + rows // 2, distance, min(axes, width // 4 * 4))
    for stop in (rows // 2, len(storage)):
        coded.cover(storage, stop)
    points = torch.nn.functional.normalize(points, eps=1e-99) if distance == "cosine" else points
    exclusions = NO_EXCLUSIONS if allowed == 1 else Exclusions(mask.numpy())
    found = sift.sift(points.numpy(), keys.numpy(), first, wanted, exclusions, coded)
    distances, indices, measured = map(torch.from_numpy, found)
    answered = measured.isfinite().all(1)
    assert answered.all() or (axes and rows > shortlists.kept_for(wanted))
    distances, indices, expected = distances[answered], indices[answered], expected[answered]
    close = {"rtol": 1e-9, "atol": 1e-15 * (distance == "cosine")}
    torch.testing.assert_close(distances, expected.topk(wanted, largest=False).values, **close)
    real = distances < FAR
    torch.testing.assert_close(distances[real], expected.gather(1, indices)[real], **close)


@kernel
def offered(values, radius, squares, rows, least, indices):
    heap.clear(squares, rows, radius)
    for row in range(len(values)):
        heap.offer(squares, rows, values[row], row)
    heap.drain(squares, rows, least, indices)


@pytest.mark.parametrize("wanted", [1, 64, 65, 71, 72, 512, 513, 1024, 1025])
@pytest.mark.parametrize("radius", [3, FAR])
def test_every_kind_of_heap_keeps_the_least_within_its_radius(wanted, radius):
    for count, digits in itertools.product([0, wanted // 2, wanted, 5 * wanted], [0, 9]):
        drawn = (12 * torch.rand(count).double()).round(decimals=digits).numpy()
        for values in drawn, np.sort(drawn), np.sort(drawn)[::-1].copy():
            squares, least = np.empty(wanted + heap.SLOTS), np.empty(wanted)
            rows, indices = (np.empty(len(each), np.int64) for each in (squares, least))
            offered(values, float(radius), squares, rows, least, indices)
            padded = np.append(values, [float(radius) ** 2] * wanted)
            assert least.tolist() == sorted(padded)[:wanted]
            real = indices[least < radius**2]
            assert len(set(real)) == len(real) and (values[real] == least[: len(real)]).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
@pytest.mark.parametrize("method", ["codes", "short codes", "cells", "scan"])
@pytest.mark.parametrize(("queries", "wanted"), [(1, 600), (40, 90), (40, 600)])
def test_a_radius_keeps_every_nearer_row_and_no_other(layout, distance, method, queries, wanted):
    keys = LAYOUTS[layout](torch.randn(6000, 16))
    points, metric = keys[:queries].double(), METRICS.index(distance)
    every = DISTANCES[distance](points, keys.double()).sort().values
    radii = every[:, 60] * (1 + 1e-9) + 1e-15
    options, hidden = Options(distance=distance), Exclusions(radii=radii.numpy())
    given = placed(points, options).numpy(), keys.numpy()
    answered = slice(None)
    if method.endswith("codes"):
        coded = coded_by(keys, len(keys), distance, 15 * (method == "short codes"))
        coded.cover(keys, len(keys))
        found = sift.sift(*given, 0, wanted, hidden, coded)
        answered = np.isfinite(found[2]).all(1)
        assert answered.all() or (method == "short codes" and wanted < 600)
    else:
        balls = cells_of(keys, options, 1, 1) if method == "cells" else None
        found = scan.scan(*given, wanted, metric, hidden, balls or scan.NO_CELLS)
    expected = every[:, :wanted].minimum(radii[:, None])[answered]
    torch.testing.assert_close(
        torch.from_numpy(found[0][answered]), expected, rtol=1e-9, atol=1e-15
    )


def clusters(rows, width):
    centres = 6 * torch.randn(40, width, generator=torch.Generator().manual_seed(1))
    return torch.randn(rows, width) + centres[torch.randint(40, (rows,))]


def only(kind, monkeypatch):
    monkeypatch.setattr(index, "FEW_QUERIES", 10**6)
    monkeypatch.setattr(index, "MAX_WIDTH", 10**6 * (kind == "Codes"))


def counted(monkeypatch, name, module=index):
    results, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *call: results.append(function(*call)) or results[-1])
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
    head, by_codes = DRCMELayer(width).eval(), counted(monkeypatch, "sift", bank_codes)
    head.bank.add(keys, keys[:, 0])
    answers = [head(queries) for _ in range(10)]
    assert all(torch.equal(each, answers[0]) for each in answers) and 3 < len(by_codes) < 10
    by_codes.clear()
    assert torch.equal(head(queries[:3]), answers[0][:3])
    assert len(by_codes) == (width >= index.WIDTH_FOR_BOTH)


def test_no_cluster_is_left_without_a_cell():
    keys = torch.randn(20_000, 32) + 5 * torch.randn(50, 32).repeat(400, 1)
    assert cells_of(keys, Options(), 50, 1).radii.max() < 10


@pytest.mark.parametrize("hidden", [0, 0.9])
def test_cells_that_are_too_small_to_fill_a_heap(hidden):
    keys, points = clusters(900, 4), clusters(70, 4).double()
    balls, mask = cells_of(keys, Options(), 1, 1), torch.rand(70, 900) >= hidden
    every = DISTANCES["euclidean"](points, keys.double()).where(mask, FAR).sort().values
    for wanted in (1, 50, 400):
        given = points.numpy(), keys.numpy(), wanted, 0, Exclusions(mask.numpy()), balls
        torch.testing.assert_close(torch.from_numpy(scan.scan(*given)[0]), every[:, :wanted])


def test_cells_give_way_to_codes_unless_they_rule_out_most_rows(monkeypatch):
    for name, value in {"HAS_AVX2": True, "HAS_VNNI": False, "BESIDE_CODES": 0.001}.items():
        monkeypatch.setattr(index, name, value)
    head, keys, built = (
        DRCMELayer(24).eval(),
        clusters(20_000, 24),
        counted(monkeypatch, "cells_of"),
    )
    head.bank.add(keys, keys[:, 0])
    head(keys[:2000])
    assert built == [None]


def spread_along_few_axes(rows, width=96):
    mixing = torch.linalg.qr(
        torch.randn(width, width, generator=torch.Generator().manual_seed(1))
    ).Q
    return (torch.randn(rows, width) / torch.arange(1, width + 1) ** 1.5) @ mixing + 1


@pytest.fixture
def widths_read(monkeypatch):
    """Short codes come at once, and each search by them notes its codes' width and its queries."""
    monkeypatch.setattr(index, "FEW_QUERIES", 10**6)
    monkeypatch.setattr(index, "MIN_CELLED_ROWS", 10**6)
    monkeypatch.setattr(bank_codes, "TRIAL_ROWS", -(10**6))
    for name, value in {"LISTING": 0, "MEASURING": 1, "PROJECTING": 0, "HAS_VNNI": False}.items():
        monkeypatch.setattr(f"drcme_torch._search.cpu.axes.{name}", value)
    read = []

    def noted(*call):
        read.append((call[-1].width, len(call[0])))
        return sift.sift(*call)

    monkeypatch.setattr(bank_codes, "sift", noted)
    return read


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
@pytest.mark.parametrize("capacity", [None, 5100])
def test_short_codes_are_exact_after_every_kind_of_write(distance, capacity, widths_read):
    head = DRCMELayer(96, k=9, rho=0, distance=distance, capacity=capacity).eval()
    bank, queries, ids = head.bank, spread_along_few_axes(40), itertools.count()
    queries[-4:] += torch.randn(4, 96)  # These are far from every row, across the axes.

    def add(keys):
        bank.add(keys, keys[:, 0], list(itertools.islice(ids, len(keys))))

    for write in (
        lambda: add(spread_along_few_axes(5000)),
        *[lambda: add(queries + 0.01 * torch.randn(40, 96))] * 3,
        lambda: add(1e6 * torch.randn(9, 96)),
        lambda: bank.update(bank.ids[100:140], queries + 0.001),
        lambda: bank.remove(bank.ids[100:120]),
        lambda: bank.keys.mul_(1.001),
        lambda: head.load_state_dict(head.state_dict()),
    ):
        write()
        widths_read.clear()
        assert_exact(head, queries)
        assert widths_read[0][0] <= 32


@pytest.mark.parametrize("hidden", ["nothing", "shared mask", "mask", "groups"])
def test_whole_codes_answer_the_queries_that_short_ones_give_up(hidden, widths_read):
    keys, queries = spread_along_few_axes(5020).split(5000)
    queries[[3, 11]] += 3 * torch.randn(2, 96)
    head, groups = DRCMELayer(96, k=9, rho=0).eval(), torch.randint(3, (5000,))
    head.bank.add(keys, keys[:, 0], groups=groups)
    mask = {
        "shared mask": torch.rand(5000) < 0.7,
        "mask": torch.rand(20, 5000) < 0.7,
        "groups": groups != groups[:20, None],
    }.get(hidden)
    found = head.solve(queries, **{"groups": groups[:20]} if hidden == "groups" else {"mask": mask})
    distances = torch.cdist(queries.double(), keys.double())
    distances = distances if mask is None else distances.where(mask, FAR)
    assert torch.equal(found.indices[:, :9], distances.topk(9, largest=False).indices)
    assert widths_read[0][0] <= 32 and widths_read[1] == (96, 2)


def test_short_codes_rest_while_they_give_up_most_queries(widths_read):
    keys, queries = spread_along_few_axes(5020).split(5000)
    head, far = DRCMELayer(96).eval(), queries + 3 * torch.randn(20, 96)
    head.bank.add(keys, keys[:, 0])
    for _ in range(30):
        head(far)
    assert sum(width < 96 for width, _ in widths_read) == 1
    for _ in range(40):
        widths_read.clear()
        head(queries)
    assert widths_read[0][0] <= 32


def test_the_first_large_batch_judges_cells_against_short_codes(widths_read, monkeypatch):
    shares, keys = [], spread_along_few_axes(5000)
    for name, value in {"HAS_VNNI": False, "MIN_CELLED_ROWS": 0}.items():
        monkeypatch.setattr(index, name, value)
    monkeypatch.setattr(index, "cells_of", lambda *call: shares.append(call[-1]))
    head = DRCMELayer(96).eval()
    head.bank.add(keys, keys[:, 0])
    head(keys[:1000])
    assert shares == [pytest.approx(index.BESIDE_CODES * widths_read[0][0] / 96)]
    assert widths_read[0][0] <= 32


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_keys_get_orthonormal_axes_and_the_same_answers(layout, widths_read, monkeypatch):
    keys, queries = LAYOUTS[layout](spread_along_few_axes(4220)).split(4200)
    whole, state = coded_by(keys, len(keys), "euclidean"), torch.get_rng_state()
    whole.cover(keys, len(keys))
    axes = torch.from_numpy(shorter_frame(keys, 0, 9, Options(), whole)[0].axes)
    torch.testing.assert_close(axes @ axes.T, torch.eye(len(axes)))
    head = DRCMELayer(96).eval()
    head.bank.add(keys, torch.arange(4200.0))
    answers = head(queries)
    monkeypatch.setattr(bank_codes.BankCodes, "_short_serve", lambda *call: False)
    torch.testing.assert_close(head(queries), answers)
    assert torch.equal(torch.get_rng_state(), state)


def test_short_codes_come_once_they_pay_and_only_where_they_rule_rows_out(monkeypatch):
    monkeypatch.setattr("drcme_torch._search.cpu.axes.HAS_VNNI", False)
    monkeypatch.setattr(index, "HAS_AVX2", True)
    for keys, are_useful in (
        (spread_along_few_axes(15_000, 256), True),
        (torch.randn(15_000, 256), False),
    ):
        head = DRCMELayer(256).eval()
        head.bank.add(keys, keys[:, 0])
        head(keys[:100])
        short = index.index_of(head.bank.keys)._codes[0]
        assert short._balance is None
        head(keys[:600])
        assert short._balance is not None and (short._short is not None) == are_useful
        held = (each for each in (short._short, short.whole) if each is not None)
        assert (
            sum(c.codes.nbytes + c.fields.nbytes + c.frame.axes.nbytes for c in held)
            < keys.nbytes / 2
        )


def test_a_guessed_limit_that_rounding_leaves_empty_is_given_up():
    keys = torch.randn(64).repeat(1000, 1)
    frame = codes.Frame(np.zeros(64), 1.0, np.eye(16, 64, dtype=np.float32))
    coded, points = codes.Codes(keys, 0, 0, frame), torch.randn(200, 64).double()
    coded.cover(keys, 1000)
    measured = sift.sift(points.numpy(), keys.numpy(), 0, 9, NO_EXCLUSIONS, coded)[2]
    assert np.isinf(measured).all()


def test_the_longest_short_codes_do_not_overflow_their_sums():
    keys = torch.randn(600, 256).sign()
    keys[:300] = keys[0] * (1 + torch.rand(300, 1))
    frame = codes.Frame(np.zeros(256), 1.0, np.eye(256, dtype=np.float32))
    coded, points = codes.Codes(keys, 0, 0, frame), torch.cat([keys[:4], -keys[:4]]).double()
    coded.cover(keys, 600)
    found = sift.sift(points.numpy(), keys.numpy(), 0, 9, NO_EXCLUSIONS, coded)[0]
    expected = DISTANCES["euclidean"](points, keys.double()).topk(9, largest=False).values
    torch.testing.assert_close(torch.from_numpy(found), expected)


@pytest.mark.parametrize("far", [-9999, 1e30])
def test_one_far_row_leaves_the_codes_as_sharp_and_they_are_small(far, monkeypatch):
    built, searches, measured = (
        counted(monkeypatch, "Codes"),
        counted(monkeypatch, "sift", bank_codes),
        [],
    )
    keys, queries = torch.randn(5000, 16), torch.randn(60, 16)
    for first in (0.0, far):
        keys[0, 0], head = first, DRCMELayer(16).eval()
        head.bank.add(keys, torch.zeros(5000))
        head(queries)
        measured.append(searches[-1][2].sum() / len(searches[-1][0]))
    assert measured[1] < 1.1 * measured[0] < 80
    assert built[0].codes.nbytes + built[0].fields.nbytes < keys.nbytes / 2
