import os
import subprocess
import sys

import run_in_teams
import torch


def test_a_team_of_threads_gives_the_answers_of_one(tmp_path):
    command = [sys.executable, run_in_teams.__file__, tmp_path / "answers.pt"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run(command, env=environment, check=True, timeout=400)
    torch.testing.assert_close(torch.load(tmp_path / "answers.pt"), run_in_teams.answers())
