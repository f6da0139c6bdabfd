"""The examples run as they are, and do what they say."""

import re
import runpy
from pathlib import Path

import pytest
import timm
from huggingface_hub import constants as hub

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys):
    def run(name, pattern):
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return [float(number) for number in re.findall(pattern, capsys.readouterr().out)]

    return run


def test_frozen_encoder(printed, monkeypatch):
    # The hub's client overflows on a timeout of years, which is how some set "no limit".
    monkeypatch.setattr(hub, "HF_HUB_ETAG_TIMEOUT", min(hub.HF_HUB_ETAG_TIMEOUT, 24 * 3600))
    try:
        timm.create_model("resnet18.a1_in1k", pretrained=True)
    except OSError as error:
        pytest.skip(f"the pretrained weights cannot be downloaded: {error}")
    everywhere, where_sure = printed("frozen_encoder.py", r": ([\d.]+)%")
    assert 75 < everywhere < where_sure


def test_lightning_training(printed):
    (accuracy,) = printed("lightning_training.py", r"Accuracy: ([\d.]+)%")
    assert accuracy > 95


def test_fine_tune_rho(printed):
    numbers = printed("fine_tune_rho.py", r"\d+\.\d+")
    (_, from_below, *first), (_, from_above, *second) = numbers[:4], numbers[4:]
    assert from_below == pytest.approx(from_above, rel=0.3)
    assert all(after < 0.85 * before for before, after in (first, second))
