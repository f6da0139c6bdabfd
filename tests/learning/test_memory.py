"""The rows of earlier steps, as peers of a small batch of real targets."""

import copy
import io
from functools import partial

import pytest
import torch

from drcme_torch import DRCMELayer


def draw(rows=16, outputs=()):
    return torch.randn(rows, 5).double().requires_grad_(), torch.randn(rows, *outputs).double()


def layer(*outputs, learn=("prototypes",), **options):
    return DRCMELayer(5, *outputs, learn=learn, dtype=torch.float64, **options)


def step(head, *batch):
    loss = head.loss(*batch, memory=True)
    head.zero_grad()
    loss.sum().backward()
    torch.optim.SGD(head.parameters(), lr=0.01).step()
    return loss.detach()


def added_by_memory(head, *batch):
    return head.loss(*batch, memory=True) - head.loss(*batch)


@pytest.mark.parametrize("outputs", [(), (3,)])
@pytest.mark.parametrize(("size", "steps"), [(16, 2), (100, 4)])
def test_a_batch_learns_as_a_part_of_the_latest_256_rows(outputs, size, steps):
    head, peers_only = layer(*outputs), layer(*outputs, learn=[])
    batches = [draw(size, outputs) for _ in range(steps + 1)]
    for batch in batches[:0:-1]:
        step(head, *batch)
    points, targets = batches[0]
    together = (torch.cat(column)[:256] for column in zip(*batches, strict=True))
    losses = peers_only.loss(*together, reduction="none")
    alone, added = peers_only.loss(points, targets), added_by_memory(head, points, targets)
    torch.testing.assert_close(added, losses[:size].mean() - alone)
    torch.testing.assert_close(
        torch.autograd.grad(added, points), torch.autograd.grad(losses.sum() / size - alone, points)
    )


def test_between_two_steps_a_batch_keeps_its_loss():
    head, batch = layer(), draw()
    step(head, *draw())
    loss = partial(head.loss, memory=True)
    first = loss(*batch)
    loss(*draw())
    loss(batch[0] * torch.inf, batch[1])
    assert loss(*batch) == first


@pytest.mark.parametrize("told_by", ["id", "rare target", "target and place"])
def test_a_row_is_not_judged_by_its_own_copy(told_by):
    (points, targets), ids = draw(28), torch.arange(28)
    if told_by == "target and place":
        targets[12:16] = 1
    batch = [points[12:], targets[12:], ids[12:] if told_by == "id" else None]
    if told_by != "target and place":
        batch[0] = draw()[0]
    if told_by == "id":
        batch[1] = draw()[1]
    added = []
    for rows in (slice(16), slice(12)):  # With the four rows that come again, and without.
        head = layer()
        step(head, points[rows], targets[rows], ids[rows] if told_by == "id" else None)
        added.append(added_by_memory(head, *batch))
    assert added[0].abs() > 1e-3
    torch.testing.assert_close(*added)


def test_a_table_that_fits_in_the_memory_is_not_judged_by_it():
    head, (points, targets) = layer(), draw(64)
    for rows in torch.arange(64).split(16):
        step(head, points[rows], targets[rows])
    for rows in torch.randperm(64).split(16):
        assert added_by_memory(head, points[rows], targets[rows]) == 0
        step(head, points[rows], targets[rows])


def test_whole_number_targets_keep_a_memory():
    head, (points, _) = layer(), draw(32)
    targets = torch.arange(16).double() % 8
    step(head, points[:16], targets)
    assert added_by_memory(head, points[16:], targets).abs() > 1e-3


def test_a_large_batch_uses_no_memory_and_leaves_none():
    head = layer()
    step(head, *draw())
    assert added_by_memory(head, *draw(256)) == 0
    assert added_by_memory(head, *draw()) == 0


def test_by_default_the_loss_keeps_no_state():
    head, batch = layer(), draw()
    step(head, *draw())
    assert head.loss(*batch) == copy.deepcopy(head).loss(*batch) != head.loss(*batch, memory=True)


@pytest.mark.parametrize(
    ("options", "reduction"), [({"learn": []}, "mean"), ({"num_classes": 2}, "mean"), ({}, "none")]
)
def test_a_memory_that_would_do_nothing_is_refused(options, reduction):
    with pytest.raises(ValueError, match="memory needs"):
        layer(**options).loss(draw()[0], torch.arange(16) % 2, reduction=reduction, memory=True)


def test_no_saved_file_holds_a_remembered_row():
    head, (points, targets), ids = layer(), draw(), torch.arange(16) + 123_456_789
    for _ in range(2):
        step(head, points, targets, ids)
    for saved in (head.state_dict(), head):
        torch.save(saved, file := io.BytesIO())
        for column in (points, targets, ids):
            assert column[:1].numpy(force=True).tobytes() not in file.getvalue()


@pytest.mark.parametrize("change", ["load", "reset"])
def test_other_weights_start_with_no_memory(change):
    head = layer()
    step(head, *draw())
    head.load_state_dict(layer().state_dict()) if change == "load" else head.reset_parameters()
    assert added_by_memory(head, *draw()) == 0


def test_frozen_prototypes_keep_no_memory():
    head = layer().requires_grad_(False)
    head.loss(*draw(), memory=True).backward()
    assert added_by_memory(head, *draw()) == 0


def test_the_memory_follows_a_change_of_precision_and_of_shape():
    head = layer()
    step(head, *draw())
    points, targets = (column.float() for column in draw(6))
    with torch.autocast("cpu"):
        loss = step(head.float(), points.bfloat16().view(2, 3, 5), targets.view(2, 3))
    assert loss.dtype == torch.float32 and loss.isfinite()
