"""Which rows reach the bank, and by which path."""

import itertools
from collections import UserDict

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from lightning_parts import ROWS, Checked, Model, Stream, assert_fresh, dataset, loader, trainer
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from drcme_torch.lightning import RefreshBank


class Skipping:
    """Draws some of the first `rows` rows in each epoch."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return 24

    def __iter__(self):
        return iter(torch.randperm(self.rows)[:24])


class Endless(IterableDataset):
    def __iter__(self):
        return ((*dataset()[row % ROWS][:2], row) for row in itertools.count())


class Scaled(Checked):
    def prepared(self, inputs):
        return 5 * inputs


class Scaling(pl.LightningDataModule):
    def train_dataloader(self):
        return loader(shuffle=True)

    def val_dataloader(self):
        return loader(1)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        noise = torch.randn_like(batch[0]) if self.trainer.training else 0
        return [5 * batch[0] + noise, *batch[1:]]


def refused(model, words, callback, *loaders, **options):
    with pytest.raises(ValueError, match=words):
        trainer(callback, **options).fit(model, *loaders)
    assert model.trained_on == []


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"shuffle": True, "drop_last": True}, ROWS),
        ({"sampler": SubsetRandomSampler(torch.arange(30))}, 30),
        ({"sampler": WeightedRandomSampler([1] * 30 + [0] * 14, 16)}, 30),
        ({"sampler": RandomSampler(range(ROWS), True, 16)}, ROWS),
        ({"sampler": [*range(30), 3, 3]}, 30),
        ({"sampler": Skipping(ROWS)}, ROWS),
        ({"batch_size": 1, "batch_sampler": [[0, 1, 2], [2, 3, 4], [4, 0]]}, 5),
        ({"batch_size": None, "sampler": BatchSampler(RandomSampler(range(30)), 8, True)}, 30),
    ],
)
def test_each_row_that_can_be_drawn_is_stored_once(options, rows):
    trainer(RefreshBank()).fit(model := Model(), loader(**options))
    assert_fresh(model, slice(rows))


def test_a_data_set_of_whole_batches():
    trainer(RefreshBank()).fit(model := Model(), DataLoader(list(loader()), None, shuffle=True))
    assert_fresh(model)


def test_a_sampler_that_hides_its_rows_is_refused():
    refused(Model(), "Skipping.*pass loader=", RefreshBank(), loader(sampler=Skipping(30)))


def test_an_iterator_is_refused():
    refused(Model(), "using it up: pass loader=", RefreshBank(), iter(loader()))
    refused(Model(), "using it up: pass loader=", RefreshBank(loader=iter(loader())), loader())


@pytest.mark.parametrize("argument", ["encoder", "head"])
def test_a_wrong_name_is_refused(argument):
    refused(Model(), f"'missing'.*{argument}=", RefreshBank(**{argument: "missing"}), loader())


@pytest.mark.parametrize("given", [None, loader(), list(loader())], ids=type)
def test_the_batch_hooks_of_a_data_module_apply_but_do_not_augment(given):
    run, model = trainer(RefreshBank(loader=given)), Scaled()
    run.fit(model, Scaling())
    assert_fresh(model)
    model.encoder[0].bias.data += 1
    run.test(model, loader(1), verbose=False)  # With no data module, yet through its hooks.
    assert_fresh(model)


def test_a_hook_that_works_in_place_leaves_a_list_of_batches_as_it_was():
    class InPlace(Scaled):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            batch[0] *= 5
            return batch

    trainer(RefreshBank(loader=list(loader()))).fit(model := InPlace(), loader(), loader(1))
    assert_fresh(model)


def test_a_strategy_that_splits_the_encoder_is_refused():
    class FSDPStrategy(pl.strategies.SingleDeviceStrategy):
        """A stand-in: the real one needs a GPU."""

    refused(Model(), "strategy='ddp'", RefreshBank(), loader(), strategy=FSDPStrategy())


def test_fill_moves_a_tokenizers_output_to_the_device():
    class Tokens(UserDict):
        def to(self, device):
            return Tokens(self, device=device)

    def encoder(tokens):
        assert tokens["device"] == head.bank.device
        return tokens["x"]

    head = Model().head
    head.bank.fill(encoder, [(Tokens(x=torch.ones(2, 3)), torch.tensor([0, 1]))])
    assert len(head.bank) == 2


def test_a_subclass_of_the_loader_keeps_its_own_step():
    class Own(DataLoader):
        def __iter__(self):
            return ([5 * inputs, *rest] for inputs, *rest in super().__iter__())

    trainer(RefreshBank()).fit(model := Scaled(), Own(dataset(), 8, shuffle=True))
    assert_fresh(model)


def test_true_half_precision_does_not_round_the_targets():
    inputs = dataset().tensors[0]
    model, rows = Model(num_classes=None), TensorDataset(inputs, 1000 + inputs[:, 0])
    trainer(RefreshBank(), precision="bf16-true").fit(model, DataLoader(rows, 8))
    assert torch.equal(model.head.bank.targets, rows.tensors[1])


@pytest.mark.parametrize("stream", [True, False])
def test_persistent_workers_keep_their_steps(stream):
    torch.multiprocessing.set_forkserver_preload(["lightning.pytorch", "drcme_torch"])  # For speed.

    def fit(refresh):
        model = Checked() if refresh else Model()
        rows = DataLoader(
            Stream() if stream else dataset(), 4, num_workers=1, persistent_workers=True
        )
        callbacks = [RefreshBank(loader=None if stream else rows)] if refresh else []
        validation = loader(1) if refresh else None
        trainer(*callbacks, max_epochs=3, val_check_interval=6).fit(model, rows, validation)
        return model

    model = fit(True)
    assert [epoch for epoch, _ in model.trained_on] == [0] * 11 + [1] * 11 + [2] * 11
    assert model.trained_on == fit(False).trained_on
    assert_fresh(model)


@pytest.mark.parametrize("frozen", [False, True])
def test_reloaded_data_leaves_the_rows_of_the_last_epoch(frozen):
    class Reloading(Model):
        def train_dataloader(self):
            return loader(self.current_epoch)

    model = Reloading(norm=False, learn=["rho"])
    model.encoder.requires_grad_(not frozen)
    run = trainer(RefreshBank(), max_epochs=3, reload_dataloaders_every_n_epochs=1)
    run.fit(model, val_dataloaders=loader(9))
    assert_fresh(model, seed=2)


FORMS = {
    "dict": (lambda x, y, i: {"x": x, "y": y, "i": i}, lambda b: (b["x"], b["y"], b["i"])),
    "extra": (lambda x, y, i: (x, y, i, y, "name"), lambda b: b[:3]),
    "weight": (lambda x, y, i: (x, y, 0.5, i), lambda b: (b[0], b[1], b[3])),
    "views": (lambda x, y, i: (x, -x, y, i), lambda b: (b[0], b[2], b[3])),
    "pair": (lambda x, y, i: ((x, -x), y, i), lambda b: (b[0][0], *b[1:])),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_batches_need_unpack_or_loader(form):
    pack, unpack = FORMS[form]
    rows = DataLoader([pack(*row) for row in dataset()], 8, shuffle=True)

    class Unpacking(Model):
        fields = staticmethod(unpack)

    for validation in (None, rows):
        refused(Unpacking(), "unpack=.*loader=", RefreshBank(), rows, validation)
    for callback in (RefreshBank(unpack=unpack), RefreshBank(loader=loader())):
        trainer(callback).fit(model := Unpacking(), rows)
        assert_fresh(model)


@pytest.mark.parametrize("combine", [dict, lambda both: CombinedLoader(both, "min_size")])
def test_several_training_loaders_need_unpack_or_loader(combine):
    def joined(batch):
        return [torch.cat(columns) for columns in zip(*batch.values(), strict=True)]

    class Joining(Model):
        fields = staticmethod(joined)

    def both():
        parts = {"few": Subset(dataset(), range(12)), "many": Subset(dataset(), range(12, ROWS))}
        return combine({name: DataLoader(rows, 4, shuffle=True) for name, rows in parts.items()})

    refused(Joining(), "unpack=.*loader=", RefreshBank(), both())
    for callback, rows in (
        (RefreshBank(unpack=joined), slice(None)),
        (RefreshBank(unpack=lambda batch: batch["few"]), slice(12)),
        (RefreshBank(loader=both(), unpack=joined), slice(None)),
        (RefreshBank(loader=loader()), slice(None)),
    ):
        trainer(callback).fit(model := Joining(), both())
        assert_fresh(model, rows)


@pytest.mark.parametrize(
    ("options", "given", "rows"),
    [
        ({"limit_train_batches": 1}, False, 8),
        ({"limit_train_batches": 0.4}, False, 16),
        ({"overfit_batches": 2}, False, 16),
        ({"fast_dev_run": True}, False, 8),
        ({"fast_dev_run": 2}, True, 16),
        ({"limit_train_batches": 1}, True, ROWS),
    ],
    ids=str,
)
def test_a_quick_run_stays_quick(options, given, rows):
    read = set()

    def collate(batch):
        read.update(int(row[2]) for row in batch)
        return default_collate(batch)

    training, model = loader(collate_fn=collate), Model()
    run = trainer(RefreshBank(loader=training if given else None), **options)
    run.fit(model, training, loader(1))
    assert_fresh(model, slice(rows))
    assert read == set(range(rows))


def test_short_shuffled_epochs_give_as_many_rows_as_training_read():
    trainer(RefreshBank(), limit_train_batches=1).fit(model := Model(), loader(shuffle=True))
    ids = model.head.bank.ids
    assert len(ids) == 16 and ids.max() > 30
    assert_fresh(model, ids)
    trainer(RefreshBank(), limit_train_batches=2, max_epochs=3).fit(model, loader(shuffle=True))
    assert_fresh(model)


def test_an_endless_stream_gives_the_rows_that_training_read():
    trainer(RefreshBank(), max_steps=7).fit(model := Model(), DataLoader(Endless(), 8))
    assert model.head.bank.ids.tolist() == list(range(56))
