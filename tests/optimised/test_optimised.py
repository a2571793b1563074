"""The other tests turn XLA's optimiser off. This one runs each job in a process that has it on, as users do."""

import os
import subprocess
import sys
from pathlib import Path


def test_each_job_with_xlas_optimiser_on():
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, "-m", "pytest", "--noconftest", Path(__file__).with_name("jobs.py")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
