"""Draw a combination of Lightning's features, and check the two rules of `RefreshBank` on it.

1. Whenever the model is validated, tested, saved or handed back, the bank fits its weights.
2. Training is the same with the callback as without it.
"""

import pickle
import random

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from lightning_parts import ROWS, Model, Stream, assert_fresh, dataset, loader, saver, trainer
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, WeightedRandomSampler

from drcme_torch.lightning import RefreshBank

KEPT = 31  # Of the rows, where a sampler holds the others back.
FEATURES = {
    "averaging": [None, "ema", "ema", "swa"],
    "last": [False, True],
    "norm": [False, True],
    "hook": [None, "before", "after"],
    "sampler": ["plain", "shuffle", "generator", "subset", "weighted", "counting", "stream"],
    "accumulate": [1, 2, 4],
    "validate": [None, {}, {"val_check_interval": 2}, {"check_val_every_n_epoch": 2}],
    "sanity": [0, 2],
    "precision": ["32-true", "bf16-mixed", "64-true"],
    "save": [{}, {"every_n_train_steps": 2}],
    "weights_only": [False, False, True],
    "reload": [0, 1],
    "resume": [False, True],
    "tune": [False, False, True],
}


def draw(seed):
    choose = random.Random(seed).choice
    features = {name: choose(values) for name, values in FEATURES.items()}
    # Lightning itself refuses these.
    features["resume"] &= not features["weights_only"]
    features["norm"] &= (features["averaging"], features["sampler"]) != ("swa", "stream")
    return features


class Counting:
    """A sampler of the user's own, which counts its epochs and shuffles in place."""

    def __init__(self):
        self.epoch, self.rows = 0, np.arange(KEPT)

    def __len__(self):
        return KEPT

    def __iter__(self):
        self.epoch += 1
        np.random.default_rng(self.epoch).shuffle(self.rows)
        return iter(self.rows)


class Drawing(Dataset):
    """Draws from every generator, as augmentation does, and hands the draws on as groups."""

    def __init__(self):
        self.rows, self.generator = dataset(), np.random.default_rng(0)

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        draws = random.random(), np.random.rand(), torch.rand(()).item(), self.generator.random()
        return *self.rows[row], int(1e6 * sum(draws))


class Watched(Model):
    def __init__(self, features, refreshed):
        super().__init__(features["norm"], learn=["rho"])
        self.features, self.refreshed, self.seen, self.loaders = features, refreshed, [], []

    def train_dataloader(self):
        self.loaders.append((self.current_epoch, torch.rand(()).item()))
        kind = self.features["sampler"]
        if kind == "stream":
            return DataLoader(Stream(), 8, drop_last=True)
        options = {
            "plain": {},
            "shuffle": {"shuffle": True, "drop_last": True},
            "generator": {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
            "subset": {"sampler": SubsetRandomSampler(range(KEPT))},
            "weighted": {"sampler": WeightedRandomSampler(torch.arange(ROWS) < KEPT, 40)},
            "counting": {"sampler": Counting()},
        }
        return DataLoader(Drawing(), 8, **options[kind])

    def prepared(self, inputs):
        return 3 * inputs - 1 if self.features["hook"] else inputs

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return self._hooked(batch, "before")

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return self._hooked(batch, "after")

    def _hooked(self, batch, hook):
        return [self.prepared(batch[0]), *batch[1:]] if self.features["hook"] == hook else batch

    def on_train_start(self):
        self._note()

    def training_step(self, batch):
        self._note([column.tolist() for column in batch])
        return self.head.loss(self.encoder(batch[0]), batch[1])

    def validation_step(self, batch):
        self._note()
        if self.refreshed:
            self.check()

    test_step = validation_step

    def check(self):
        held_back = self.features["sampler"] in ("subset", "weighted", "counting")
        tolerance = 0.05 if self.features["precision"] == "bf16-mixed" else 1e-5
        assert_fresh(self, slice(KEPT if held_back else None), tolerance=tolerance)

    def _note(self, batch=None):
        states = torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()
        modes = [part.training for part in self.modules()]
        self.seen.append((self.global_step, batch, hash(pickle.dumps(states)), modes))


def _fit(features, refreshed, folder, epochs, resume, **options):
    model = Watched(features, refreshed)
    pl.seed_everything(5, verbose=False)
    callbacks = {
        None: [],
        "ema": [EMAWeightAveraging(decay=0.7)],
        "swa": [StochasticWeightAveraging(0.02, swa_epoch_start=1, annealing_epochs=1)],
    }[features["averaging"]]
    if refreshed:
        finish = {"tune": True, "calibrate": loader(2)}
        callbacks.insert(features["last"], RefreshBank(**finish if features["tune"] else {}))
    saving = {"save_top_k": -1, "save_weights_only": features["weights_only"]} | features["save"]
    run = trainer(
        *callbacks,
        saver(folder, **saving),
        max_epochs=epochs,
        accumulate_grad_batches=features["accumulate"],
        num_sanity_val_steps=features["sanity"],
        precision=features["precision"],
        reload_dataloaders_every_n_epochs=features["reload"],
        limit_val_batches=1,
        **(features["validate"] or {}) | options,
    )
    validation = None if features["validate"] is None else loader(1)
    run.fit(model, val_dataloaders=validation, ckpt_path=resume)
    model._note()
    run.save_checkpoint(folder / f"{epochs} epochs.ckpt")
    return run, model


def _train(features, refreshed, folder, **options):
    run, model = _fit(features, refreshed, folder, 2, None, **options)
    if features["resume"] and (saved := sorted(folder.glob("step=*"))):
        seen = model.seen
        run.strategy.barrier()
        run, model = _fit(features, refreshed, folder, 3, saved[0], **options)
        model.seen = seen + model.seen
    return run, model


def _trained(state, features):
    """The weights that training decides. Tuning sets the head's afterwards."""
    skipped = "head." if features["tune"] else "head.bank."
    return {name: value for name, value in state.items() if not name.startswith(skipped)}


def check_rules(features, folder, **options):
    _, plain = _train(features, False, folder / "plain", **options)
    run, model = _train(features, True, folder / "refreshed", **options)
    model.check()
    assert (model.seen, model.loaders) == (plain.seen, plain.loaders)
    pairs = [(dict(model.named_parameters()), dict(plain.named_parameters()))]
    if run.is_global_zero:  # The other ranks end with its buffers.
        pairs.append((model.state_dict(), plain.state_dict()))

    names = sorted(path.name for path in (folder / "refreshed").iterdir())
    assert names == sorted(path.name for path in (folder / "plain").iterdir())
    for name in names:
        states = [torch.load(folder / side / name)["state_dict"] for side in ("refreshed", "plain")]
        pairs.append(states)
        saved = Watched(features, True)
        saved.load_state_dict(states[0])
        saved.check()
    for pair in pairs:
        torch.testing.assert_close(
            *(_trained(state, features) for state in pair), atol=0, rtol=0, check_dtype=False
        )

    run.test(model, loader(1), folder / "refreshed" / names[-1], verbose=False)
    model.check()
