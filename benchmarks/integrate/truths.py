"""A simulator's spread, tails and total Sobol' indices, by brute force on the simulator itself."""

import numpy as np
from scipy import stats

from benchmarks.integrate.runs import kept_runs
from benchmarks.integrate.simulators import published

REPLICATES, CHUNK = 8, 2**14
CHUNKS, SWAPPED_CHUNKS = 64, 16  # so 2²³ points in all, and 2²¹ pairs for the indices


def brute_force(problem):
    """Each quantity's value and standard error, and the 5% quantile as `threshold`."""
    d, samples, totals = len(problem.inputs), [], []
    for seed in range(REPLICATES):
        net, values, squares = stats.qmc.Sobol(2 * d, rng=1000 + seed, bits=52), [], np.zeros(d)
        for chunk in range(CHUNKS):
            u = net.random(CHUNK)
            x = problem.from_cube(u[:, :d])
            values.append(problem.f(x))
            if chunk < SWAPPED_CHUNKS:  # Jansen's estimator
                for i, other in enumerate(problem.from_cube(u[:, d:])):
                    own, x[i] = x[i].copy(), other
                    squares[i] += np.mean((problem.f(x) - values[-1]) ** 2) / (2 * SWAPPED_CHUNKS)
                    x[i] = own
        samples.append(np.concatenate(values))
        totals.append(squares / samples[-1].var())
    threshold = np.quantile(samples, 0.05)
    replicates = {
        "standard deviation": np.std(samples, axis=1),
        "quantile": np.quantile(samples, 0.95, axis=1),
        "probability": np.mean(np.array(samples) < threshold, axis=1),
        "total indices": np.array(totals),
    }
    moments = {name: [each.mean(0).tolist(), stats.sem(each).tolist()] for name, each in replicates.items()}
    return moments | {"threshold": threshold}


def truth(name):
    return kept_runs("study-runs", "truths", [(name,)], lambda name: brute_force(published(name)))[name,]
