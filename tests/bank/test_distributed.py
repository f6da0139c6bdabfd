"""Two real processes, over gloo on the loopback interface."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cases import Case, join_two_ranks
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm

from drcme_torch import DRCMELayer
from drcme_torch._bank import processes


def dataset():
    inputs = torch.randn(45, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs[:, 0].sin(), torch.arange(45))


class Loss(nn.Module):
    def __init__(self, case, **options):
        super().__init__()
        torch.manual_seed(1)
        self.encoder, self.head = (
            nn.Linear(5, 5).double(),
            case.layer(False, learn=["rho"], **options).train(),
        )

    def forward(self, inputs, targets):
        return self.head.loss(self.encoder(inputs), targets)


def gradients_are_those_of_the_whole_batch(rank, folder):
    for name in ("scalar", "classes", "ball"):
        case = Case(name)
        alone, shared = (
            Loss(case, distributed="local"),
            nn.parallel.DistributedDataParallel(Loss(case)),
        )
        assert not list(shared.buffers())
        own = slice(0, 15) if rank == 0 else slice(15, None)
        for _ in range(2):
            alone(case.keys, case.targets).backward()
            shared(case.keys[own], case.targets[own]).backward()
        case.close(*([p.grad for p in model.parameters()] for model in (shared, alone)))


def every_parameter_is_used_under_a_loss_on_the_output(rank, folder):
    case = Case("classes")
    head = case.layer(smoothing=0.0, decay=0, learn=["rho"], distributed="local").train()
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(5, 5).double(), head))
    for _ in range(2):
        nn.functional.cross_entropy(model(case.keys), case.targets).backward()
    assert head.log_rho_spacing.grad == 0


def a_distributed_checkpoint_holds_the_whole_bank(rank, folder):
    case = Case("scalar")
    for mode in ("replicated", "sharded"):
        saved, fresh = (case.layer(filled, distributed=mode) for filled in (True, False))
        dcp.save({"head": saved}, checkpoint_id=folder / mode)
        dcp.load({"head": fresh}, checkpoint_id=folder / mode)
        assert torch.equal(fresh(case.queries), saved(case.queries))


def replicated_banks_stay_identical(rank, folder):
    head = DRCMELayer(1)
    head.bank.add(
        torch.full((rank + 1, 1), rank), torch.zeros(rank + 1), torch.arange(rank + 1) + rank
    )
    head.bank.add(torch.full((1, 1), 7), torch.zeros(1), [7])
    head.bank.remove([1] if rank else [])
    head.bank.update([0 if rank else 2], torch.full((1, 1), 5 + rank))
    with pytest.raises(ValueError, match="on rank 1: keys must be finite"):
        head.bank.add(torch.tensor([[torch.nan if rank else 0]]), torch.zeros(1), [8 + rank])
    assert head.bank.ids.tolist() == [0, 2, 7] and head.bank.keys[:, 0].tolist() == [6, 5, 7]

    # Ids that each rank numbered for itself are not the same rows, and none may be dropped.
    with pytest.raises(ValueError, match="ids must be unique"):
        head.bank.add(torch.zeros(1, 1), torch.tensor([float(rank)]), [20])
    change = {"targets": torch.ones(1)} if rank else {"keys": torch.full((1, 1), 9)}
    head.bank.update([7 if rank else 0], **change)
    assert head.bank.keys[:, 0].tolist() == [9, 5, 7] and head.bank.targets.tolist() == [0, 0, 1]

    for mode, rows in (("replicated", 45), ("sharded", 23 - rank)):
        head = DRCMELayer(4, distributed=mode)
        for sampler in (DistributedSampler(dataset()), None):
            head.bank.fill(nn.Identity(), DataLoader(dataset(), 8, sampler=sampler))
            assert len(head.bank) == rows
            whole = DRCMELayer.from_state_dict(head.state_dict(), distributed="local")
            assert sorted(whole.bank.ids.tolist()) == list(range(45))


def a_fill_stores_each_row_once(rank, folder):
    inputs, targets, _ = dataset().tensors
    sentences = TensorDataset(inputs.view(9, 5, 4), targets.view(9, 5))
    sampler, own = DistributedSampler(sentences), torch.Generator().manual_seed(rank)
    loaders = [DataLoader(sentences, size, sampler=sampler) for size in (None, 1, 2, 3)]
    loaders += tqdm(loaders[-1], disable=True), DataLoader(sentences, 2, True, generator=own)
    for mode, loader in itertools.product(("replicated", "sharded"), loaders):
        head = DRCMELayer(4, distributed=mode)
        head.bank.fill(
            lambda keys: keys * (1 + 1e-7 * rank),
            loader,
            unpack=lambda batch: (batch[0].view(-1, 4), batch[1].flatten()),
        )
        whole = DRCMELayer.from_state_dict(head.state_dict(), distributed="local")
        assert torch.equal(whole.bank.targets.sort().values, targets.sort().values)
    # The same keys and the same labels, but not the same pairs; then the same labels alone.
    head = DRCMELayer(4, num_classes=2)
    head.bank.add(inputs[:2], torch.tensor([rank, 1 - rank]))
    head.bank.add(inputs[rank:44:2], torch.arange(22) % 2)
    head.bank.add(
        inputs[rank:44:2].double() + 1e7 * torch.arange(22)[:, None].remainder(2),
        torch.arange(22) % 2,
    )
    assert len(head.bank) == 92


def a_sharded_bank_answers_like_a_whole_one(rank, folder):
    for name in ("scalar", "classes", "ball"):
        for options in ({}, {"k": 2, "rho_ratio": 1.5}):
            case = Case(name, rows=300)
            case.keys[:40] = case.keys[:40].round()
            whole = case.layer(distributed="local", **options)
            sharded = case.layer(False, distributed="sharded", **options)
            sharded.load_state_dict(whole.state_dict())
            assert len(sharded.bank) == 150
            whole.bank.update([1, 151], moved := case.keys[[4, 1]] + case.queries[:2] / 9)
            sharded.bank.update([1 + 150 * rank], moved[[rank]])
            ids = torch.arange(3 * rank, 3 + 5 * rank)
            queries = (case.keys[ids] + 0.1).requires_grad_()
            for training in (False, True):
                outputs = [head.train(training)(queries, ids=ids) for head in (sharded, whole)]
                case.close(*outputs)
            case.close(*(torch.autograd.grad(output.square().sum(), queries) for output in outputs))
            solutions = [head.eval().solve(queries) for head in (sharded, whole)]
            case.close(*((s.weights * s.indices).sum(1) for s in solutions), 1e-4)
            assert torch.equal(solutions[0].ids, solutions[0].indices)
            assert len(sharded(queries[:rank])) == rank
            if name == "classes":
                case.close(sharded.certified_radius(queries), whole.certified_radius(queries))
    torch.save({"state": sharded.state_dict(), "whole": whole.state_dict()}, folder / f"{rank}.pt")


def work(rank, folder):
    join_two_ranks(rank, folder)
    processes.PIECE_BYTES = 500  # So that rows travel in several pieces.
    for check in (
        gradients_are_those_of_the_whole_batch,
        every_parameter_is_used_under_a_loss_on_the_output,
        a_distributed_checkpoint_holds_the_whole_bank,
        replicated_banks_stay_identical,
        a_fill_stores_each_row_once,
        a_sharded_bank_answers_like_a_whole_one,
    ):
        torch.manual_seed(0)
        check(rank, folder)
    dist.destroy_process_group()


def test_two_ranks(tmp_path):
    torch.multiprocessing.spawn(work, (tmp_path,), nprocs=2)
    saved = torch.load(tmp_path / "1.pt", weights_only=True)
    one_rank = DRCMELayer(5, 3, distributed="sharded")
    one_rank.load_state_dict(saved["state"])
    torch.testing.assert_close(one_rank.state_dict(), saved["whole"])
