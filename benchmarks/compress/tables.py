"""`compress` with no options on scikit-learn's bundled tables: how many times smaller its errors are than random rows'.

python -m benchmarks.compress.tables

Errors are root mean squares over standardised columns. Random rows are drawn without replacement, 300 times.
"""

import numpy as np
from sklearn import datasets

import herdjax as hj
from benchmarks.harness import report

TABLES = ("iris", "wine", "diabetes", "breast_cancer", "digits")
DRAWS = 300


def averaged_quantities(x):
    """For each kind of average, a matrix with a row for each row of x and a column for each quantity."""
    x = x[:, x.std(axis=0) > 0]
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    first, second = np.triu_indices(x.shape[1], 1)
    below = x[:, None] <= np.quantile(x, [0.25, 0.5, 0.75], axis=0)
    return {
        "means": z,
        "second moments": z**2,
        "quartile shares": below.reshape(len(x), -1).astype(float),
        "cross moments": z[:, first] * z[:, second],
    }


def gains(x, indices, weights):
    rng, n = np.random.default_rng(0), len(indices)
    random_weights = rng.permuted(np.tile(np.arange(len(x)) < n, (DRAWS, 1)), axis=1) / n
    found = {}
    for kind, values in averaged_quantities(x).items():
        centred = values - values.mean(axis=0)
        found[kind] = np.sqrt(np.mean((random_weights @ centred) ** 2) / np.mean((weights @ centred[indices]) ** 2))
    return found


def main():
    table = []
    for name in TABLES:
        frame = getattr(datasets, f"load_{name}")(as_frame=True).data
        for n in (round(len(frame) / 10), round(len(frame) / 7), round(len(frame) / 5)):
            summary = hj.compress(frame, n)
            found = gains(frame.to_numpy(), summary.indices, summary.weights)
            table.append({"table": name, "rows": len(frame), "columns": frame.shape[1], "n": n} | found)
    report("compress-tables", table)


if __name__ == "__main__":
    main()
