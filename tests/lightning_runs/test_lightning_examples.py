"""The text example and the docstring run as they are."""

import doctest
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from drcme_torch import lightning

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "text_classifier.py"


def test_the_docstring(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, tried = doctest.testmod(lightning)
    assert tried and not failed


def test_a_new_process_answers_from_the_text_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(EXAMPLE))
    try:
        example["Intents"]()
    except OSError as error:
        pytest.skip(f"the pretrained weights cannot be downloaded: {error}")
    example["train"]()
    questions = {
        "A thief ran off with my purse": "lost card",
        "You billed me two times": "refund",
        "I can't remember my PIN for the website": "login",
    }
    printed = subprocess.check_output(
        [sys.executable, EXAMPLE, *questions], env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True
    )
    assert dict(re.findall(r"(.+) -> (.+) \(\d+%\)", printed)) == questions
