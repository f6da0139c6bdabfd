"""Two real processes, over gloo on the loopback interface."""

import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from cases import join_two_ranks
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning_parts import (
    ROWS,
    Checked,
    Model,
    Steps,
    assert_fresh,
    dataset,
    loaded,
    loader,
    saver,
    trainer,
)
from lightning_rules import check_rules, draw
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, WeightedRandomSampler

from drcme_torch.lightning import RefreshBank

DDP = {"strategy": "ddp", "devices": 2}
SEEDS = range(100, 108)


class Legacy(Steps, pytorch_lightning.LightningModule):
    pass


class Dealing:
    """A batch sampler of the user's own, which deals 41 rows to the ranks and pads them."""

    epoch = 0

    def __len__(self):
        return 3

    def __iter__(self):
        self.epoch += 1
        order = torch.randperm(41, generator=torch.Generator().manual_seed(self.epoch))
        return iter(torch.cat([order, order[:1]])[dist.get_rank() :: 2].view(3, 7).tolist())


def assert_same_on_both_ranks(model):
    states = [None, None]
    dist.all_gather_object(states, model.state_dict())
    torch.testing.assert_close(*states, atol=0, rtol=0)


def the_rules_hold(folder):
    for seed in SEEDS:
        check_rules(draw(seed), folder / str(seed), **DDP)


def each_row_is_stored_once(folder):
    own = Subset(dataset(), range(dist.get_rank(), ROWS, 2))
    for training, rows, dealt_by_lightning in (
        (loader(shuffle=True), ROWS, True),
        (loader(sampler=SubsetRandomSampler(range(31))), 31, True),
        (loader(sampler=WeightedRandomSampler(torch.arange(ROWS) < 31, 40)), 31, True),
        (loader(batch_size=1, batch_sampler=Dealing()), 41, False),
        (loader(shuffle=True), ROWS, False),
        (DataLoader(own, 8, shuffle=True), ROWS, False),
    ):
        refresh = RefreshBank(tune=True, calibrate=loader(2))
        run = trainer(refresh, use_distributed_sampler=dealt_by_lightning, **DDP)
        run.fit(model := Model(), training, loader(1))
        assert_fresh(model, slice(rows))
        assert_same_on_both_ranks(model)
        assert len(model.head.bank.snapshot.calibration.distances) == ROWS
    for given in (None, loader()):  # Without ids, nothing else would notice a repeated row.
        refresh = RefreshBank(loader=given, unpack=lambda batch: batch[:2])
        trainer(refresh, **DDP).fit(model := Model(), loader(sampler=range(41)))
        assert len(model.head.bank) == (41 if given is None else ROWS)


def the_older_package_shares_statistics_too(folder):
    training = loader(sampler=SubsetRandomSampler(range(31)))
    callbacks = RefreshBank(), saver(folder, pytorch_lightning)
    trainer(*callbacks, package=pytorch_lightning, **DDP).fit(model := Legacy(), training)
    assert_same_on_both_ranks(model)
    assert_fresh(model, slice(31))
    assert_fresh(loaded(folder / "step=4.ckpt", Model()), slice(31))


def a_sharded_bank_is_saved_whole(folder):
    trainer(RefreshBank(), saver(folder), **DDP).fit(
        model := Model(distributed="sharded"), loader()
    )
    assert len(model.head.bank) == ROWS // 2
    assert_fresh(loaded(folder / "step=6.ckpt", Model()))
    with pytest.raises(ValueError, match="tune=False"):
        trainer(RefreshBank(tune=True), **DDP).fit(model, loader())


def one_failing_rank_still_writes_its_file(folder):
    class Failing(Checked):
        def on_train_batch_end(self, *_):
            if self.global_step == 4 and self.global_rank == 0:
                raise OSError("the fault")
            if self.global_step == 4:
                dist.barrier()  # Meets the one that follows the write, and takes part in no more.
                raise SystemExit

    callbacks = [RefreshBank(), OnExceptionCheckpoint(folder)]
    run = trainer(*callbacks, **DDP)
    if dist.get_rank():
        callbacks[1].on_exception = lambda *_: None
    with pytest.raises(SystemExit if dist.get_rank() else OSError):
        run.fit(Failing(), loader(), loader(1))
    assert torch.load(folder / "on_exception.ckpt")["global_step"] == 4
    assert len(loaded(folder / "on_exception.ckpt", Model()).head.bank) == 0


def work(rank, folder):
    join_two_ranks(rank, folder)
    for check in (
        the_rules_hold,
        each_row_is_stored_once,
        the_older_package_shares_statistics_too,
        a_sharded_bank_is_saved_whole,
        one_failing_rank_still_writes_its_file,
    ):
        check(folder / check.__name__)
    refresh, model = RefreshBank(), Checked()
    trainer(refresh, saver(folder / "last"), **DDP).fit(model, loader())
    dist.destroy_process_group()
    if rank == 0:  # It goes on alone, and must not refill from its own half of the rows.
        trainer(refresh).test(model, loader(1), folder / "last" / "step=6.ckpt", verbose=False)


def test_two_ranks(tmp_path):
    torch.multiprocessing.spawn(work, (tmp_path,), nprocs=2)
    assert (tmp_path / "one_failing_rank_still_writes_its_file" / "on_exception.ckpt").exists()
