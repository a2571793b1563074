"""Accuracy and calibration of `integrate`, beside Monte Carlo, scrambled Sobol', QMCPy and Emukit.

Every finished run is appended to results/integration-runs/METHOD.jsonl and is not repeated: delete a file to measure
that method again.
"""

import json

import numpy as np
from tqdm import tqdm

from benchmarks.harness import output_path
from benchmarks.integrands import GENZ_DIFFICULTY, OTHERS, SIMULATORS, problem
from benchmarks.integration_peers import PEERS

DIMENSIONS = (1, 2, 4, 7, 10)
CASES = [*SIMULATORS.items(), *((family, d) for d in DIMENSIONS for family in GENZ_DIFFICULTY), *OTHERS.items()]
METHODS = {**PEERS}


def runs(method, wanted):
    """Map each wanted (name, d, n, seed) to the method's error and what it claimed, in units of f's spread."""
    path = output_path("integration-runs") / f"{method.lower().replace(' ', '-').strip(chr(39))}.jsonl"
    path.parent.mkdir(exist_ok=True)
    path.touch()
    done = {tuple(run): result for run, result in map(json.loads, path.read_text().splitlines())}
    for run in tqdm([run for run in wanted if run not in done], desc=method, disable=None):
        name, d, n, seed = run
        task = problem(name, d, seed)
        mean, *claims = METHODS[method](task, n, seed)
        done[run] = list(np.array([mean - task.mean, *claims]) / task.spread())
        with path.open("a") as file:
            print(json.dumps([run, done[run]]), file=file)
    return {run: done[run] for run in wanted}
