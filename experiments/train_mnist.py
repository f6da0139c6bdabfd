"""Train a small encoder on MNIST with `DRCMELayer` as its head.

    python -m experiments.train_mnist [--swap] [--head digit] [--learn-rho] [--data mnist]

The checkpoint holds the encoder and the bank, so it predicts on its own:

    model = DigitModel.load_from_checkpoint("runs/train_mnist/model.ckpt").eval()
    digits = model.to_digits(model(images))
"""

import argparse
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from drcme_torch import DRCMELayer
from drcme_torch.lightning import RefreshBank

from .digits import (
    EMBEDDING_SIZE,
    NUM_DIGITS,
    SOURCES,
    Encoder,
    Source,
    add_data_options,
    augment,
    hold_out,
    load_digits,
    one_cycle_adamw,
)

HEADS: dict[str, dict[str, Any]] = {
    "classes": {"num_classes": NUM_DIGITS},
    "digit": {},  # The digit as a number, as in the paper.
    "one-hot": {"out_features": NUM_DIGITS},
}
DEFAULT_EPOCHS = {"mlxtend": 20, "mnist": 8}
BATCH_SIZE = 128
LEARNING_RATE = 6e-3


class DigitData(LightningDataModule):
    """Batches of (images, digits, ids). A twelfth of the training images is for validation."""

    def __init__(self, source: Source, data_dir: Path) -> None:
        super().__init__()
        train, validation = hold_out(load_digits(source, data_dir))
        self.train, self.validation = _with_ids(*train), _with_ids(*validation)
        self.test = _with_ids(*load_digits(source, data_dir, train=False))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, BATCH_SIZE, shuffle=True, drop_last=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation, 4 * BATCH_SIZE)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test, 4 * BATCH_SIZE)


def _with_ids(images: Tensor, digits: Tensor) -> TensorDataset:
    return TensorDataset(images, digits, torch.arange(len(digits)))


class DigitModel(LightningModule):
    """An encoder, and a head that answers from the embeddings of the training images."""

    def __init__(
        self,
        kind: str = "classes",
        backend: Literal["closed_form", "socp"] = "closed_form",
        learn_rho: bool = False,
        bfloat16: bool = False,
        swap: bool = False,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.kind, self.swap = kind, swap
        self.encoder = Encoder(bfloat16=bfloat16)
        learn: Any = ["rho"] * learn_rho + ["prototypes"] * swap
        self.head = DRCMELayer(EMBEDDING_SIZE, backend=backend, learn=learn, **HEADS[kind])

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(images))

    def to_targets(self, digits: Tensor) -> Tensor:
        return F.one_hot(digits, NUM_DIGITS).float() if self.kind == "one-hot" else digits

    def to_digits(self, outputs: Tensor) -> Tensor:
        return outputs.round().long() if self.kind == "digit" else outputs.argmax(-1)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, digits, ids = batch
        images, targets = augment(images), self.to_targets(digits)
        if not self.swap:
            loss = self.head.loss(self.encoder(images), targets, ids)
        elif self.kind == "classes":
            loss = F.cross_entropy(self(images), targets)
        else:
            loss = F.mse_loss(self(images), targets.float())
        self.log_dict({"loss": loss, "rho": self.head.rho.float()}, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self._log_accuracy("validation_accuracy", *batch[:2])

    def test_step(self, batch: list[Tensor]) -> None:
        self._log_accuracy("test_accuracy", *batch[:2])

    def configure_optimizers(self) -> Any:
        return one_cycle_adamw(self, LEARNING_RATE, int(self.trainer.estimated_stepping_batches))

    def _log_accuracy(self, name: str, images: Tensor, digits: Tensor) -> None:
        correct = self.to_digits(self(images)) == digits
        self.log(name, correct.float().mean(), prog_bar=True, batch_size=len(digits))


@torch.no_grad()
def draw_reasons(model: DigitModel, data: DigitData, path: Path, columns: int = 12) -> None:
    """Test digits, from easy to doubtful, each beside the bank images of its worst case."""
    images, digits, _ = data.test[:500]
    solution = model.eval().head.solve(model.encoder(images))
    answers, by_risk = model.to_digits(solution.estimate), solution.risk.argsort(stable=True)
    shown = by_risk[[0, len(by_risk) // 2, -12, -8, -4, -1]]
    bank_images, bank_digits, _ = data.train[model.head.bank.ids]

    figure = Figure(figsize=(0.8 * (columns + 2), 1.05 * len(shown)), layout="constrained")
    figure.suptitle("Test digits, and the nearest bank images in each worst case (label: weight)")
    grid = figure.subplots(len(shown), columns + 2, subplot_kw={"frame_on": False})
    for axes in grid.flat:
        axes.set_axis_off()
    for cells, query in zip(grid, shown, strict=True):
        verdict = "green" if answers[query] == digits[query] else "red"
        cells[0].imshow(images[query, 0], cmap="gray")
        cells[0].set_title(f"{digits[query]} → {answers[query]}", color=verdict, fontsize=10)
        cells[1].text(0.5, 0.5, f"risk\n{solution.risk[query]:.2f}", ha="center", va="center")
        rows, weights = solution.indices[query], solution.weights[query]
        # The worst case may split a row in two.
        distinct = dict.fromkeys(rows[weights > 0].tolist())
        for axes, row in zip(cells[2:], distinct, strict=False):
            axes.imshow(bank_images[row, 0], cmap="gray_r")
            axes.set_title(f"{bank_digits[row]}: {weights[rows == row].sum():.0%}", fontsize=8)
    figure.savefig(path, dpi=80)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train an MNIST encoder through DRCMELayer.")
    add = parser.add_argument
    add("--head", choices=HEADS, default="classes", help="what the head estimates")
    add("--swap", action="store_true", help="train as with nn.Linear, by a loss on the output")
    add("--backend", choices=["closed_form", "socp"], default="closed_form")
    add("--learn-rho", action="store_true", help="learn rho along with the encoder")
    add("--epochs", type=int, help=f"by default {DEFAULT_EPOCHS}")
    add("--seed", type=int, default=0)
    add("--accelerator", default="cpu", help="as for Lightning's Trainer")
    add("--out", type=Path, default=Path("runs/train_mnist"), help="for all that is saved")
    add_data_options(parser, default="mlxtend")
    options = parser.parse_args(arguments)
    if options.head == "classes" and options.backend == "socp":
        parser.error("classes have a closed form: use --backend socp with --head digit or one-hot")
    if options.swap and (options.learn_rho or options.backend == "socp"):
        parser.error("--swap trains without the solver: leave out --learn-rho and --backend socp")
    if options.epochs is None:
        options.epochs = DEFAULT_EPOCHS[options.data]
    if options.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {options.epochs}")
    return options


def main(arguments: Sequence[str] | None = None) -> float:
    """Train, save and test; returns the test accuracy."""
    options = parse(arguments)
    seed_everything(options.seed, verbose=False)
    data = DigitData(options.data, options.data_dir)
    print(
        f"Data: {SOURCES[options.data]} ({len(data.train):,} to train on, "
        f"{len(data.validation):,} for validation, {len(data.test):,} for the test)"
    )
    model = DigitModel(
        options.head, options.backend, options.learn_rho, options.bfloat16, options.swap
    )
    images, digits, ids = data.train.tensors
    bank_rows = DataLoader(TensorDataset(images, model.to_targets(digits), ids), 2 * BATCH_SIZE)
    trainer = Trainer(
        accelerator=options.accelerator,
        devices=1,
        max_epochs=options.epochs,
        callbacks=[RefreshBank(loader=bank_rows)],
        logger=CSVLogger(options.out, name="logs"),
        log_every_n_steps=10,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
    )
    trainer.fit(model, data)
    checkpoint, picture = options.out / "model.ckpt", options.out / "reasons.png"
    trainer.save_checkpoint(checkpoint, weights_only=False)

    # Testing the reloaded model shows that the checkpoint needs nothing else.
    model = DigitModel.load_from_checkpoint(checkpoint)
    accuracy = trainer.test(model, data, verbose=False)[0]["test_accuracy"]
    draw_reasons(model.cpu(), data, picture)
    print(f"Checkpoint: {checkpoint}\nThe bank images behind some answers: {picture}")
    print(f"Test accuracy: {accuracy:.2%} (exact estimator, rho_spacing = {model.head.rho:.3f})")
    return accuracy


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*does not have many workers")  # The images are in memory.
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of an old torch name.
    try:
        main()
    except FileNotFoundError as error:
        raise SystemExit(str(error)) from None
