"""Runs bucket_cases.py where Google's clients can reach nothing but an emulator on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def test_runs_and_data_in_a_bucket(tmp_path):
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("it needs `unshare -rn` and `ip`, to make a network namespace")
    cases = Path(__file__).with_name("bucket_cases.py")
    command = [*ISOLATED, sys.executable, "-m", "pytest", cases, f"--basetemp={tmp_path}"]
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "GOOGLE_"))}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
