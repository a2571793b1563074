"""Run PyVBMC once at its defaults on each named problem, and keep the result. It needs pyvbmc, but not herdjax.

python -m benchmarks.evidence.peer banana2 logit5
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from scipy import special, stats

from benchmarks.evidence.sets import PROBLEMS

FOLDER = Path(os.environ.get("HERDJAX_RESULTS", "results")) / "pyvbmc"


def run(problem):
    """PyVBMC takes two bounds or none, so any parameter without two is given to it as its normal score."""
    from pyvbmc import VBMC

    low, high = np.transpose([each.support() for each in problem.prior])
    is_box, spent = np.isfinite(high - low), []

    def log_joint(point):
        began, point = time.process_time(), point.ravel()
        x = np.where(is_box, point, problem.at_scores(point))
        densities = [
            (p if box else stats.norm).logpdf(t) for p, box, t in zip(problem.prior, is_box, point, strict=True)
        ]
        value = float(problem.log_likelihood(x) + sum(densities))
        spent.append(time.process_time() - began)
        return value

    def at(score):
        return np.where(is_box, [each.ppf(special.ndtr(score)) for each in problem.prior], score)[None]

    np.random.seed(0)  # noqa: NPY002 (PyVBMC draws from the global generator)
    bounds = np.where(is_box, low, -np.inf)[None], np.where(is_box, high, np.inf)[None]
    began = time.process_time()
    _, result = VBMC(log_joint, at(0.0), *bounds, at(-1.0), at(1.0), options={"display": "off"}).optimize()
    seconds = time.process_time() - began - sum(spent)
    return {"mean": float(result["elbo"]), "std": float(result["elbo_sd"]), "n": len(spent), "seconds": seconds}


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:]:
        if not (path := FOLDER / f"{name}.json").exists():
            path.write_text(json.dumps(run(PROBLEMS[name])))
        print(name, path.read_text(), flush=True)
