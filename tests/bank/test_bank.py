import copy
import functools
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from cases import Case
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn

from drcme_torch import DRCMELayer, drcme


def saved(head):
    file = io.BytesIO()
    torch.save(head.state_dict(), file)
    return file.getvalue()


def loaded(data):
    return torch.load(io.BytesIO(data), weights_only=True)


def assert_same_state(first, second):
    torch.testing.assert_close(dict(first), dict(second), atol=0, rtol=0)


class BankAgainstAList(RuleBasedStateMachine):
    @initialize(capacity=st.sampled_from([None, 1, 7]))
    def start(self, capacity):
        self.capacity, self.rows, self.next_id = capacity, [], 0
        self.head = DRCMELayer(2, capacity=capacity).eval()

    def fresh(self, count):
        ids = list(range(self.next_id, self.next_id + count))
        self.next_id += count
        keys, targets = torch.randn(count, 2), torch.randn(count)
        return (keys, targets, torch.tensor(ids)), list(
            zip(ids, keys.tolist(), targets.tolist(), strict=True)
        )

    @rule(count=st.integers(0, 10))
    def add(self, count):
        batch, rows = self.fresh(count)
        self.head.bank.add(*batch)
        self.rows = (self.rows + rows)[-(self.capacity or 0) :]

    @rule(first=st.integers(1, 6), second=st.integers(1, 6))
    def fill(self, first, second):
        batches, rows = zip(self.fresh(first), self.fresh(second), strict=True)
        self.head.bank.fill(nn.Identity(), batches)
        self.rows = sum(rows, [])[-(self.capacity or 0) :]

    @precondition(lambda self: self.rows)
    @rule(data=st.data(), action=st.sampled_from(["remove", "replace", "relabel", "repeat"]))
    def edit(self, data, action):
        position = data.draw(st.integers(0, len(self.rows) - 1))
        id_, key, target = self.rows[position]
        assert self.head.bank.lookup([id_])["targets"].tolist() == [target]
        if action == "remove":
            self.head.bank.remove([id_])
            del self.rows[position]
        elif action == "replace":
            self.head.bank.update([id_], torch.ones(1, 2))
            self.rows[position] = (id_, [1, 1], target)
        elif action == "relabel":
            self.head.bank.update([id_], targets=torch.tensor([5]))
            self.rows[position] = (id_, key, 5)
        else:
            with pytest.raises(ValueError, match="unique"):
                self.head.bank.add(torch.ones(1, 2), torch.ones(1), [id_])

    @rule(way=st.sampled_from(["load", "pickle", "copy", "clear"]))
    def move(self, way):
        if way == "load":
            state, self.head = saved(self.head), DRCMELayer(2, capacity=self.capacity).eval()
            self.head.load_state_dict(loaded(state))
        elif way == "clear":
            self.head.bank.clear()
            self.rows = []
        else:
            self.head = (
                copy.deepcopy(self.head) if way == "copy" else pickle.loads(pickle.dumps(self.head))
            )

    @invariant()
    def same_rows_and_answers(self):
        bank = self.head.bank
        assert len(bank) == len(self.rows)
        if self.rows:
            ids, keys, targets = (torch.tensor(column) for column in zip(*self.rows, strict=True))
            assert [bank.ids.tolist(), bank.keys.tolist()] == [ids.tolist(), keys.tolist()]
            assert torch.equal(self.head(torch.eye(2)), drcme(torch.eye(2), keys.float(), targets))


TestBankAgainstAList = BankAgainstAList.TestCase
TestBankAgainstAList.settings = settings(derandomize=True, deadline=None, max_examples=60)


def test_everything_returns_from_a_checkpoint(case):
    head = case.layer(learn=["rho"], capacity=30)
    head.tune(k=[2, 5], progress=False)
    head.log_rho_spacing.data += 0.5
    restored = case.layer(filled=False, learn=["rho"], capacity=30)
    restored.load_state_dict(loaded(saved(head)))
    for layer in (head, restored):
        layer.bank.add(case.queries, case.targets[:6], ids=range(100, 106))
    assert_same_state(restored.state_dict(), head.state_dict())
    assert restored.rho == head.rho and torch.equal(restored(case.queries), head(case.queries))


def test_copies_and_casts_work_after_a_solve(case):
    head = case.layer(learn=["rho"])
    expected = head(case.queries)
    for twin in (copy.deepcopy(head), pickle.loads(pickle.dumps(head)), head.to("cpu").double()):
        case.close(twin(case.queries), expected)
    assert head.half().bank.keys.dtype == torch.float64
    assert head.float().bank.keys.dtype == torch.float32
    assert head.to("meta").bank.keys.is_meta


def test_the_state_is_the_same_on_both_back_ends():
    case = Case("scalar")
    heads = [case.layer(backend=backend) for backend in ("closed_form", "socp")]
    case.close(heads[0](case.queries), heads[1](case.queries), 2e-3)
    assert_same_state(*(head.state_dict() for head in heads))


@pytest.mark.parametrize(
    "change",
    [
        {"keys": torch.zeros(2, 4)},
        {"keys": torch.full((2, 5), torch.nan)},
        {"targets": torch.zeros(3)},
        {"targets": torch.zeros(2, 1)},
        {"ids": None},
        {"ids": [50, 50]},
        {"ids": ["a", "b"]},
        {"groups": [0, 1]},
    ],
    ids=str,
)
def test_a_failed_add_changes_nothing(change):
    head = Case("scalar").layer()
    before = loaded(saved(head))
    with pytest.raises(ValueError, match=next(iter(change))):
        head.bank.add(
            **{"keys": torch.zeros(2, 5), "targets": torch.zeros(2), "ids": [50, 51]} | change
        )
    assert_same_state(head.state_dict(), before)


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_interrupted_fill_leaves_the_bank_and_the_encoder_as_they_were(wrapped):
    head, encoder = Case("scalar").layer(), nn.Sequential(nn.BatchNorm1d(5), nn.Dropout().eval())
    before = loaded(saved(head)), loaded(saved(encoder))

    def batches():
        yield torch.randn(4, 5), torch.randn(4)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        head.bank.fill((lambda x: encoder(x) * 2) if wrapped else encoder, batches())
    assert_same_state(head.state_dict(), before[0])
    assert_same_state(encoder.state_dict(), before[1])
    assert [module.training for module in encoder.modules()] == [True, True, False]


def test_writes_between_forward_and_backward_leave_the_gradients_right(case):
    head = case.layer(filled=False, capacity=40).train()
    with torch.inference_mode():
        for part in (slice(0, 39), slice(39, 40)):
            head.bank.add(case.keys[part], case.targets[part], ids=range(40)[part])
    queries = case.queries.clone().requires_grad_()
    (expected,) = torch.autograd.grad(head(queries).square().sum(), queries)
    total = head(queries).square().sum() + head(queries).square().sum()
    head.bank.add(torch.randn(5, 5).double(), case.targets[:5], ids=range(40, 45))
    head.bank.update([20], torch.zeros(1, 5))
    head.bank.remove([21])
    case.close(torch.autograd.grad(total, queries)[0], 2 * expected)


def test_the_bank_keeps_its_own_copy():
    keys, targets, ids = torch.ones(2, 1), torch.ones(2), torch.arange(2)
    added, filled = DRCMELayer(1), DRCMELayer(1)
    added.bank.add(keys, targets, ids)
    filled.bank.fill(nn.Identity(), [(keys, targets, ids)])
    for tensor in (keys, targets, ids, *added.state_dict().values()):
        tensor.zero_()
    for bank in (added.bank, filled.bank):
        assert bank.keys.all() and bank.targets.all() and bank.ids.any()


def test_ids_and_groups_are_left_out_of_the_neighbours(case):
    head, ids = case.layer(filled=False), torch.arange(40) * 3
    head.bank.add(case.keys, case.targets, ids, groups=ids % 4)
    for name, tags in (("ids", ids), ("groups", ids % 4)):
        expected = drcme(
            case.keys[:6], case.keys, case.targets, mask=tags[:6, None] != tags, **case.options
        )
        case.close(head(case.keys[:6], **{name: tags[:6]}), expected)
    head.bank.fill(nn.Identity(), [(case.keys, case.targets)])
    with pytest.raises(ValueError, match="no ids"):
        head(case.queries, ids=ids[:6])


@pytest.mark.parametrize("leave", ["remove", "evict"])
def test_a_row_that_left_is_in_no_saved_byte(leave):
    head, secret = DRCMELayer(1, capacity=4), torch.tensor([[1234.5678]])
    for id_, key in enumerate([secret, *torch.randn(3, 1, 1)]):
        head.bank.add(key, torch.zeros(1), [id_])
    assert secret.numpy().tobytes() in saved(head)
    head.bank.remove([0]) if leave == "remove" else head.bank.add(
        torch.ones(1, 1), torch.zeros(1), [9]
    )
    assert secret.numpy().tobytes() not in saved(head) + pickle.dumps(head)


def test_adding_copies_each_row_a_constant_number_of_times():
    head, copied, storage = DRCMELayer(1), 0, None
    for _ in range(2000):
        head.bank.add(torch.ones(1, 1), torch.ones(1))
        copied += len(head.bank) * (head.bank.keys.data_ptr() != storage)
        storage = head.bank.keys.data_ptr()
    assert copied < 4 * 2000


def test_a_layer_goes_to_another_process_without_moving_its_rows(case):
    head = copy.deepcopy(case.layer())
    address = head.bank.keys.data_ptr()
    twin = pickle.loads(ForkingPickler.dumps(head))
    assert head.bank.keys.data_ptr() == address and not head.bank.targets.is_shared()
    assert torch.equal(twin(case.queries), head(case.queries))


@pytest.mark.parametrize("num_classes", [None, 3])
@pytest.mark.parametrize("learn", [[], ["prototypes"]], ids=str)
def test_a_layer_may_move_to_shared_memory_before_the_backward_pass(num_classes, learn):
    head = DRCMELayer(4, num_classes=num_classes, learn=learn)
    head.bank.add(torch.randn(3000, 4), torch.randint(3, (3000,)))
    loss = head(queries := torch.randn(9, 4, requires_grad=True)).cos().sum()
    expected = torch.autograd.grad(loss, queries, retain_graph=True)
    tensors = head.bank.keys, head.bank.targets, *head.parameters()
    sizes = [tensor.share_memory_().untyped_storage().nbytes() for tensor in tensors]
    _in_the_freed_memory = [torch.zeros(size, dtype=torch.uint8) for size in 50 * sizes]
    torch.testing.assert_close(torch.autograd.grad(loss, queries), expected)


def test_fill_puts_the_module_of_a_method_in_eval():
    class Model(nn.Module):
        def encode(self, inputs):
            return nn.functional.dropout(inputs, training=self.training)

    model, head, inputs = Model(), DRCMELayer(4), torch.randn(9, 4)
    for encoder in model.encode, functools.partial(model.encode):
        head.bank.fill(encoder, [(inputs, torch.zeros(9))])
        assert torch.equal(head.bank.keys, inputs) and model.training


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_targets_that_were_clamped_in_a_narrow_dtype_stay_within_the_bounds(dtype):
    head, keys = DRCMELayer(4, bounds=(-0.1, 0.3)), torch.randn(50, 4)
    head.bank.add(keys, torch.randn(50).to(dtype).clamp(-0.1, 0.3), ids=range(50))
    head.double().bank.update(range(50), keys + 1)
    assert torch.equal(
        DRCMELayer.from_state_dict(head.state_dict()).bank.targets, head.bank.targets
    )
    with pytest.raises(ValueError, match="within bounds"):
        head.bank.update([0], targets=torch.tensor([0.3]).bfloat16().float())
    rounded = DRCMELayer(4)
    rounded.bank.add(keys, torch.randn(50).to(dtype).clamp(-0.1, 0.3))
    head.load_state_dict(rounded.state_dict())
    assert head.bank.targets.max() == pytest.approx(0.3, abs=1e-7)


def test_numpy_sizes_are_saved():
    head = DRCMELayer(np.prod((2, 2)), np.int64(3), capacity=np.int32(7))
    twin = DRCMELayer.from_state_dict(head.state_dict())
    assert (twin.in_features, twin.out_features, twin.bank.capacity) == (4, 3, 7)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("by_update", [False, True])
def test_large_integer_targets_survive_beside_float32_ones(first, by_update):
    head, targets = DRCMELayer(1), [torch.tensor([1_700_000_001]), torch.tensor([1.5])]
    head.bank.add(torch.zeros(2, 1), targets[first].repeat(2), ids=[0, 1])
    if by_update:
        head.bank.update([1], targets=targets[1 - first])
    else:
        head.bank.add(torch.zeros(1, 1), targets[1 - first], ids=[2])
    assert set(head.bank.targets.tolist()) == {1_700_000_001, 1.5}


def test_prototypes_of_another_shape_are_refused_before_anything_is_loaded():
    head = DRCMELayer(4, num_classes=3, learn=["prototypes"])
    head.bank.add(torch.randn(6, 4), torch.arange(6) % 3)
    other = DRCMELayer(4, num_classes=5, learn=["prototypes"], distance="cosine")
    with pytest.raises(ValueError, match="prototypes of shape"):
        head.load_state_dict(other.state_dict())
    assert len(head.bank) == 6 and head.options.distance == "euclidean"
