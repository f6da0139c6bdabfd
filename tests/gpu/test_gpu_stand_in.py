import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.cuda.is_available(), reason="the same tests run on the GPU itself")
def test_the_gpus_tests_pass_on_a_stand_in():
    tests = Path(__file__).with_name("test_gpu_calls.py")
    command = [sys.executable, "-m", "pytest", "-q", "-n0", "--tb=short", tests, "--stand-in"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout
