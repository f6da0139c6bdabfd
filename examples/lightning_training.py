"""Train an encoder through the head with Lightning, on scikit-learn's 8 x 8 digits."""

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from drcme_torch import DRCMELayer
from drcme_torch.lightning import RefreshBank


class Classifier(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 16))
        self.head = DRCMELayer(16, num_classes=10)  # In place of nn.Linear(16, 10).

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, labels = batch
        return self.head.loss(self.encoder(inputs), labels)  # Each row is judged by the others.

    def validation_step(self, batch: list[Tensor]) -> None:
        inputs, labels = batch
        answers = self.head(self.encoder(inputs)).argmax(1)  # Exact, against the bank.
        self.log("accuracy", (answers == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


seed_everything(0)
pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
train, validation = random_split(TensorDataset(pixels.float() / 16, labels), [0.8, 0.2])
trainer = Trainer(max_epochs=20, devices=1, callbacks=[RefreshBank()], default_root_dir="runs")
trainer.fit(Classifier(), DataLoader(train, 128, shuffle=True), DataLoader(validation, 512))
print(f"Accuracy: {trainer.callback_metrics['accuracy']:.1%}")
