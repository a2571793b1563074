"""The rules, summaries and estimates in pickles/, and the data that they came from.

The files must stay as an earlier release wrote them. To add a case, run this script with that release on the path: it
writes only the files that are missing.
"""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd

import herdjax as hj

FOLDER = Path(__file__).parent / "pickles"
N, ROWS = 24, 600
# RandomState's stream is frozen, so every NumPy gives the same rows.
X = np.random.RandomState(0).normal(size=(ROWS, 2))
WIDE_DRAWS = 0.2 + 1.2 * X  # for the scores of a standard normal
FRAME = pd.DataFrame(
    {"x": X[:, 0], "y": X[:, 1], "site": np.resize(["a", "b", "b"], ROWS), "care": np.exp(X[:, 0] / 2)}
)
KERNEL, NORMAL = hj.RBF(1.5), hj.Gaussian(np.zeros(2), 1.0)

RULES = {
    "sbq": lambda: hj.sbq(KERNEL, NORMAL, N),
    "herd_rows": lambda: hj.herd(KERNEL, hj.Empirical(X), N),
    "cubature": lambda: hj.cubature(NORMAL, N),
}
SUMMARIES = {
    "array": lambda: hj.compress(X, N),
    "frame": lambda: hj.compress(FRAME, N, strata="site", focus="care"),
    "scores": lambda: hj.compress(WIDE_DRAWS, N, scores=-WIDE_DRAWS),
    "kernel": lambda: hj.compress(X, N, kernel=KERNEL + hj.Matern(1.5, 2.0)),
    "stream": lambda: hj.compress(iter(np.split(X, 6)), N),
}
ESTIMATES = {
    "estimate": lambda: hj.Estimate({"a": np.array([1.0, 2.0])}, {"a": np.array([0.1, 0.2])}),
    "itemised": lambda: hj.Estimate.from_errors(1.0, {"model": 3.0, "misfit": 4.0}),
}

if __name__ == "__main__":
    for name, make in (RULES | SUMMARIES | ESTIMATES).items():
        if not (path := FOLDER / f"{name}.pickle").exists():
            path.write_bytes(pickle.dumps(make()))
