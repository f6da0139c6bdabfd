"""Fine-tune a small pretrained text encoder with the head, then answer from its checkpoint.

python examples/text_classifier.py                        # Trains, and saves intents.ckpt.
python examples/text_classifier.py "My card is missing"   # Loads it, and answers.
"""

import sys
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

from drcme_torch import DRCMELayer
from drcme_torch.lightning import RefreshBank

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
CHECKPOINT = "intents.ckpt"
MESSAGES = {
    "lost card": [
        "I can't find my debit card anywhere",
        "Someone took my wallet on the train",
        "Please block my card, it was stolen",
        "I left my card in a cash machine",
        "My card fell out of my pocket yesterday",
        "How do I freeze a card that I have lost?",
    ],
    "refund": [
        "I was charged twice for one order",
        "The shop says it paid me back, but I see nothing",
        "How do I get my money back for this purchase?",
        "I returned the shoes and am still waiting to be repaid",
        "Please reverse yesterday's payment to the hotel",
        "I cancelled the subscription and was billed anyway",
    ],
    "login": [
        "I forgot my password",
        "The app keeps rejecting my passcode",
        "My account is locked after three attempts",
        "The verification code never reaches my phone",
        "I can't sign in on my new laptop",
        "Face recognition no longer opens the app",
    ],
}
INTENTS = list(MESSAGES)
ROWS = [(text, label) for label, texts in enumerate(MESSAGES.values()) for text in texts]


class Intents(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
        self.transformer = AutoModel.from_pretrained(PRETRAINED).train()
        self.head = DRCMELayer(self.transformer.config.hidden_size, num_classes=len(INTENTS))

    def tokenize(self, texts: list[str]) -> dict[str, Tensor]:
        return dict(self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt"))

    def collate(self, rows: list[tuple[str, int]]) -> dict[str, Any]:
        texts, labels = zip(*rows, strict=True)
        return {"tokens": self.tokenize(list(texts)), "label": torch.tensor(labels)}

    def embed(self, tokens: dict[str, Tensor]) -> Tensor:
        states, mask = self.transformer(**tokens).last_hidden_state, tokens["attention_mask"]
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def training_step(self, batch: dict[str, Any]) -> Tensor:
        return self.head.loss(self.embed(batch["tokens"]), batch["label"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-5)


def train() -> None:
    seed_everything(0)
    model = Intents()
    refresh = RefreshBank("embed", unpack=lambda batch: (batch["tokens"], batch["label"]))
    trainer = Trainer(
        max_epochs=3, devices=1, callbacks=[refresh], logger=False, enable_checkpointing=False
    )
    rows: Any = ROWS
    trainer.fit(model, DataLoader(rows, 9, shuffle=True, collate_fn=model.collate))
    trainer.save_checkpoint(CHECKPOINT, weights_only=True)
    print(f"Saved {CHECKPOINT}, with {len(model.head.bank)} rows in its bank")


@torch.no_grad()
def answer(texts: list[str]) -> None:
    model = Intents.load_from_checkpoint(CHECKPOINT, map_location="cpu").eval()
    chances, labels = model.head(model.embed(model.tokenize(texts))).softmax(1).max(1)
    for text, chance, label in zip(texts, chances, labels, strict=True):
        print(f"{text} -> {INTENTS[label]} ({chance:.0%})")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        answer(sys.argv[1:])
    else:
        train()
