"""A small model and its data, and the check that a bank is what the weights give."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

from drcme_torch import DRCMELayer

ROWS = 44
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def dataset(seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(ROWS, 4, generator=generator, dtype=torch.float32)
    return TensorDataset(inputs, (inputs[:, 0] > 0).long(), torch.arange(ROWS) + 1000 * seed)


def loader(seed=0, **options):
    return DataLoader(dataset(seed), **{"batch_size": 8} | options)


class Stream(IterableDataset):
    """The training rows, in an order that depends on how often they have been read."""

    def __init__(self):
        self.rows, self.passes = list(dataset()), 0

    def __iter__(self):
        self.passes += 1
        order = torch.randperm(ROWS, generator=torch.Generator().manual_seed(self.passes))
        worker = get_worker_info()
        own = order if worker is None else order[order % worker.num_workers == worker.id]
        return (self.rows[row] for row in own)


class Steps:
    """A mixin, so that the same model can be built on either Lightning package."""

    def __init__(self, norm=True, **options):
        super().__init__()
        torch.manual_seed(1)
        layers = nn.Linear(4, 3), nn.BatchNorm1d(3) if norm else nn.Tanh(), nn.Dropout(0.1)
        self.encoder = nn.Sequential(*layers)
        self.head = DRCMELayer(3, **{"num_classes": 2} | options)
        self.trained_on, self.passes = [], 0

    def fields(self, batch):
        return batch

    def prepared(self, inputs):
        """What the batch hooks do to the inputs."""
        return inputs

    def training_step(self, batch):
        inputs, targets, *ids = self.fields(batch)
        self.trained_on.append((self.current_epoch, inputs.tolist()))
        return self.head.loss(self.encoder(inputs), targets, *ids[:1])

    def validation_step(self, batch):
        inputs, targets, *_ = self.fields(batch)
        self.log("loss", self.head.loss(self.encoder(inputs), targets), batch_size=len(targets))

    test_step = validation_step

    def predict_step(self, batch):
        return self.head(self.encoder(batch[0]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class Model(Steps, pl.LightningModule):
    pass


class Checked(Model):
    """Checks its bank at every validation or test batch."""

    checks = 0

    def validation_step(self, batch):
        assert_fresh(self)
        self.checks += 1
        super().validation_step(batch)

    test_step = validation_step


def trainer(*callbacks, package=pl, **options):
    saving = any(isinstance(callback, package.callbacks.Checkpoint) for callback in callbacks)
    defaults = QUIET | {"max_epochs": 2, "enable_checkpointing": saving}
    return package.Trainer(callbacks=list(callbacks), **defaults | options)


def saver(folder, package=pl, **options):
    return package.callbacks.ModelCheckpoint(folder, **{"filename": "{step}"} | options)


def loaded(path, model):
    model.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    return model.eval()


@torch.no_grad()
def assert_fresh(model, rows=slice(None), seed=0, tolerance=1e-5):
    """The bank holds these rows, each once, as the model's present weights encode them."""
    inputs, targets, ids = dataset(seed)[rows]
    bank, training = model.head.bank, model.encoder.training
    assert len(bank) == len(ids)
    stored = bank.lookup(ids)
    dtype = model.encoder[0].weight.dtype
    keys = model.encoder.eval()(model.prepared(inputs.to(dtype)))
    model.encoder.train(training)
    torch.testing.assert_close(
        stored["keys"], keys, atol=tolerance, rtol=tolerance, check_dtype=False
    )
    assert torch.equal(stored["targets"], targets)
