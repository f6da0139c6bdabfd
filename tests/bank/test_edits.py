"""Edits leave the keys where they are. A list of rows is the oracle."""

import copy
import io
import random

import pytest
import torch
from torch import nn

from drcme_torch import DRCMELayer, _search, drcme, solve
from drcme_torch._search import index

WIDTH = 16


def storage_of(head):
    return head.bank._table.snapshot.rows["keys"].untyped_storage().data_ptr()


def is_scattered(head):
    return head.bank._table.snapshot.key_slots is not None


class Edited:
    """A layer, and its rows by id in a dictionary, under the same random writes."""

    def __init__(self, capacity=None, **options):
        self.options, self.random, self.rows, self.made = options, random.Random(0), {}, 0
        self.head = DRCMELayer(WIDTH, capacity=capacity, **options).eval()
        self.add(400)

    def fresh(self, count):
        classes = self.options.get("num_classes")
        targets = torch.randint(classes, (count,)) if classes else torch.randn(count)
        return torch.randn(count, WIDTH), targets

    def add(self, count):
        ids, (keys, targets) = range(self.made, self.made + count), self.fresh(count)
        self.head.bank.add(keys, targets, ids, groups=torch.tensor(ids) // 3)
        self.rows |= dict(zip(ids, zip(keys, targets, strict=True), strict=True))
        self.rows = dict(list(self.rows.items())[-(self.head.bank.capacity or 0) :])
        self.made += count

    def write(self):
        kind, count = self.random.randrange(4), self.random.choice([1, 1, 1, 2, 30])
        ids, (keys, targets) = self.random.sample(list(self.rows), count), self.fresh(count)
        if kind == 0:
            self.add(count)
        elif kind == 1:
            self.head.bank.remove(ids + ids[:1])
            self.rows = {id_: row for id_, row in self.rows.items() if id_ not in ids}
        elif kind == 2:
            self.head.bank.update(ids, keys)
            self.rows |= {i: (key, self.rows[i][1]) for i, key in zip(ids, keys, strict=True)}
        else:
            self.head.bank.update(ids, targets=targets)
            self.rows |= {i: (self.rows[i][0], t) for i, t in zip(ids, targets, strict=True)}
        return torch.cat([keys[:3], self.columns()[0][:3], self.first_keys])

    @property
    def first_keys(self):
        """Keys that are still stored, whether or not they are in use."""
        return self.head.bank._table.snapshot.rows["keys"][::100].clone()

    def columns(self):
        return [torch.stack(column) for column in zip(*self.rows.values(), strict=True)]


@pytest.mark.parametrize(
    ("capacity", "options", "as_on_a_gpu"),
    [
        (None, {}, False),
        (400, {"num_classes": 5}, False),
        (410, {"distance": "cosine", "num_classes": 5, "balanced": True}, False),
        (None, {"distance": "manhattan", "k": 7}, False),
        (400, {"distance": torch.cdist}, False),
        (400, {"rho_spacing": 0.25}, True),
    ],
)
def test_every_call_follows_any_run_of_writes(capacity, options, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(_search, "_scannable", lambda request: False)
    edited, scattered = Edited(capacity, **options), 0
    head = edited.head
    for step in range(60):
        queries = (edited.write() + 0.01).requires_grad_()
        (keys, targets), ids = edited.columns(), torch.tensor(list(edited.rows))
        scattered += is_scattered(head)
        groups, mask = ids[: len(queries)] // 3, torch.rand(len(queries), len(ids)) < 0.8
        given, allowed = [
            ({}, None),
            ({"mask": mask}, mask),
            ({"groups": groups}, groups[:, None] != ids // 3),
            ({"groups": groups, "mask": mask[0]}, (groups[:, None] != ids // 3) & mask[0]),
        ][step % 4]
        results = head(queries, **given), drcme(queries, keys, targets, mask=allowed, **options)
        torch.testing.assert_close(*results)
        gradients = (torch.autograd.grad(result.square().sum(), queries) for result in results)
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
        found, expected = head.solve(queries), solve(queries, keys, targets, **options)
        assert torch.equal(found.indices, expected.indices)
        assert torch.equal(found.ids, ids[expected.indices])
        if "num_classes" in options:
            radii = head.certified_radius(queries), head.certified_radius(queries, keys, targets)
            torch.testing.assert_close(*radii)
        assert torch.equal(head.bank.ids, ids) and torch.equal(head.bank.targets, targets)
        assert torch.equal(head.bank.lookup(ids.flip(0))["keys"], keys.flip(0))
    assert scattered > 30
    for twin in (copy.deepcopy(head), head):
        assert torch.equal(twin.bank.keys, keys)


@pytest.mark.parametrize("source", ["add", "fill", "load"])
def test_an_edit_and_the_calls_after_it_neither_copy_the_keys_nor_index_them_again(source):
    head, rows = DRCMELayer(WIDTH, num_classes=3).eval(), 2000
    batch = torch.randn(rows, WIDTH), torch.arange(rows) % 3, torch.arange(rows)
    head.bank.fill(nn.Identity(), [batch]) if source == "fill" else head.bank.add(*batch)
    head = DRCMELayer.from_state_dict(head.state_dict()) if source == "load" else head
    storage, own_index = storage_of(head), head.bank._table.snapshot.index
    for id_ in range(0, 20, 2):
        key = torch.randn(1, WIDTH)
        head.bank.update([id_], key)
        head.bank.remove([id_ + 1])
        head.bank.add(-key, torch.tensor([0]), [rows + id_])
        head(key), head.certified_radius(key), len(head.bank), repr(head)
        head.cpu().float()
        assert head.solve(key).ids[0, 0] == id_
    assert storage_of(head) == storage and head.bank._table.snapshot.index is own_index


def test_disused_keys_are_dropped_and_a_run_of_adds_stops_paying_for_an_edit():
    edited = Edited()
    for id_ in range(300):
        edited.head.bank.remove([id_])
        assert len(edited.head.bank._table.snapshot.rows["keys"]) <= 1.25 * (399 - id_)
    head = DRCMELayer(WIDTH)
    head.bank.add(torch.randn(4000, WIDTH), torch.zeros(4000), range(4000))
    head.bank.remove([0])
    for id_ in range(WIDTH + 1):
        assert is_scattered(head)
        head.bank.add(torch.randn(1, WIDTH), torch.zeros(1), [-1 - id_])
    assert not is_scattered(head)


def test_packing_the_keys_keeps_the_calibration_and_a_pending_gradient():
    head, queries = Edited().head, torch.randn(5, WIDTH, requires_grad=True)
    head.bank.remove([3])
    (expected,) = torch.autograd.grad(head(queries).sum(), queries)
    total = head(queries).sum()
    with torch.inference_mode():
        assert is_scattered(head) and len(head.bank.keys) == 399
    head.calibrate()
    interval = head.predict_interval(queries)
    assert torch.equal(copy.deepcopy(head).predict_interval(queries), interval)
    assert torch.equal(head.predict_interval(queries), interval)
    for result in (total, head.solve(queries).estimate.sum()):
        torch.testing.assert_close(torch.autograd.grad(result, queries)[0], expected)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("leave", ["remove", "update", "evict"])
def test_an_exported_program_holds_no_key_that_left(leave, strict):
    head = DRCMELayer(2, capacity=200, learn=["prototypes"] * (leave != "update")).eval()
    keys, file = torch.randn(200, 2), io.BytesIO()
    keys[0] = 1234.5678
    head.bank.add(keys, torch.randn(200), range(200))
    {
        "remove": lambda: head.bank.remove([0]),
        "update": lambda: head.bank.update([0], keys[1:2]),
        "evict": lambda: head.bank.add(keys[1:2], torch.zeros(1), [200]),
    }[leave]()
    queries = torch.randn(5, 2)
    expected = head(queries)
    torch.export.save(torch.export.export(head, (queries,), strict=strict), file)
    assert keys[5].numpy().tobytes() in file.getvalue()
    assert keys[0].numpy().tobytes() not in file.getvalue()
    file.seek(0)
    torch.testing.assert_close(torch.export.load(file).module()(queries), expected)


def test_a_compiled_layer_follows_edits_with_the_index_of_its_bank(monkeypatch):
    edited, made = Edited(), []
    compiled = torch.compile(edited.head, fullgraph=True, backend="aot_eager")
    for _ in range(25):
        queries = edited.write()[:4].requires_grad_()
        with monkeypatch.context() as patch:
            patch.setattr(index, "Index", made.append)
            results = compiled(queries), drcme(queries, *edited.columns())
        torch.testing.assert_close(*results)
        gradients = (torch.autograd.grad(result.sum(), queries) for result in results)
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert not made
