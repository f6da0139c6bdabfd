import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from drcme_torch import DRCMELayer
from drcme_torch.lightning import RefreshBank

ROWS = 45


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.encoder = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
        self.head = DRCMELayer(3, learn=["rho"])

    def training_step(self, batch):
        return self.head.loss(self.encoder(batch[0]), *batch[1:])

    def validation_step(self, batch):
        self.log("loss", self.head.loss(self.encoder(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def dataset(seed=0):
    inputs = torch.randn(ROWS, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, 0].sin(), torch.arange(ROWS) + 1000 * seed)


def trainer(folder, **options):
    return pl.Trainer(
        accelerator="cpu",
        callbacks=[
            RefreshBank(),
            ModelCheckpoint(folder, filename="model", enable_version_counter=False),
        ],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def assert_bank_is_the_encoded_training_set(model, rows=slice(None), tolerance=1e-5):
    inputs, targets, ids = dataset()[rows]
    assert sorted(model.head.bank.ids.tolist()) == ids.tolist()
    stored = model.head.bank.lookup(ids)
    torch.testing.assert_close(
        stored["keys"], model.encoder.eval()(inputs), atol=tolerance, rtol=tolerance
    )
    assert torch.equal(stored["targets"], targets)


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"max_epochs": 2}, {"max_steps": 7}, {"max_epochs": 1, "precision": "bf16-mixed"}],
    ids=str,
)
def test_the_checkpoint_predicts_on_its_own_from_training_rows_alone(tmp_path, validate, options):
    model, loader = Model(), DataLoader(dataset(), 8, shuffle=True, drop_last=True)
    trainer(tmp_path, **options).fit(model, loader, DataLoader(dataset(1), 8) if validate else None)
    for trained in (model, Model.load_from_checkpoint(tmp_path / "model.ckpt")):
        assert_bank_is_the_encoded_training_set(
            trained, tolerance=0.05 if "precision" in options else 1e-5
        )


@pytest.mark.parametrize(
    "sampler", [SubsetRandomSampler(range(30)), WeightedRandomSampler([1] * 30 + [0] * 15, 60)]
)
def test_rows_that_the_sampler_holds_back_stay_out_of_the_bank(tmp_path, sampler):
    model = Model()
    trainer(tmp_path, max_epochs=1).fit(model, DataLoader(dataset(), 10, sampler=sampler))
    assert_bank_is_the_encoded_training_set(model, slice(30))


def test_a_checkpoint_from_the_middle_of_an_epoch_has_a_fresh_bank(tmp_path):
    steps = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    fit = pl.Trainer(
        accelerator="cpu", callbacks=[RefreshBank(), steps], logger=False, max_epochs=1
    )
    fit.fit(
        Model(),
        DataLoader(dataset(), batch_sampler=torch.arange(ROWS).repeat(2).view(9, 10).tolist()),
    )
    assert_bank_is_the_encoded_training_set(Model.load_from_checkpoint(tmp_path / "step=4.ckpt"))


def test_a_resumed_run_ends_like_an_uninterrupted_one(tmp_path):
    whole, resumed, loaders = (
        Model(),
        Model(),
        (DataLoader(dataset(), 9), DataLoader(dataset(1), 9)),
    )
    trainer(tmp_path / "whole", max_epochs=4).fit(whole, *loaders)
    trainer(tmp_path, max_epochs=2).fit(Model(), *loaders)
    trainer(tmp_path, max_epochs=4).fit(resumed, *loaders, ckpt_path=tmp_path / "model.ckpt")
    assert whole.head.rho != pytest.approx(0.25)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
