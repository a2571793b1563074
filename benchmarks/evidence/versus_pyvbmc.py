"""`hj.evidence` at PyVBMC's own number of calls, on each problem that `peer.py` has a result for.

python -m benchmarks.evidence.versus_pyvbmc [--seeds 10] [names]

Times are CPU seconds without imports or the likelihood. Each problem has a new process, whose first run is timed apart.
"""

import argparse
import json
import time

import jax
import numpy as np
from scipy import stats

import herdjax as hj
from benchmarks.evidence.peer import FOLDER
from benchmarks.evidence.sets import PROBLEMS, SETS
from benchmarks.evidence.truths import truth_of
from benchmarks.harness import in_new_processes, report

FLOOR = 0.003  # smaller errors count as this


def compare(name, seeds):
    jax.config.update("jax_enable_compilation_cache", False)
    problem, peer = PROBLEMS[name], json.loads((FOLDER / f"{name}.json").read_text())
    truth, errors, seconds = truth_of(name, problem)["log_evidence"], [], []

    def log_likelihood(x):
        began, value = time.process_time(), problem.log_likelihood(x)
        seconds[-1] -= time.process_time() - began
        return value

    for seed in range(seeds):
        seconds.append(-time.process_time())
        result = hj.evidence(log_likelihood, problem.prior, peer["n"], key=jax.random.key(seed))
        seconds[-1] += time.process_time()
        errors.append(abs(result.log_evidence.mean - truth))
    theirs, ours = abs(peer["mean"] - truth), np.median(errors)
    row = {
        "problem": name,
        "set": next(group for group in SETS if name in SETS[group]),
        "n": peer["n"],
        "PyVBMC's error": theirs,
        "ours": ours,
        "times less": max(theirs, FLOOR) / max(ours, FLOOR),
        "PyVBMC's seconds": peer["seconds"],
        "our share, warm": np.median(seconds[1:]) / peer["seconds"],
        "first run": seconds[0] / peer["seconds"],
    }
    print(*(f"{each:.3g}" if isinstance(each, float) else each for each in row.values()), flush=True)
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    names = options.names or [name for name in PROBLEMS if (FOLDER / f"{name}.json").exists()]
    rows = in_new_processes(compare, names, [max(options.seeds, 2)] * len(names))
    for group in dict.fromkeys(row["set"] for row in rows):
        ratios = [row["times less"] for row in rows if row["set"] == group]
        rows.append({"problem": "geometric mean", "set": group, "times less": stats.gmean(ratios)})
    report("evidence-pyvbmc", rows)
