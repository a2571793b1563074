"""A simulator's spread, tails and total Sobol' indices, by brute force on the simulator itself."""

import numpy as np
from scipy import stats

from benchmarks.integrate.runs import kept_runs
from benchmarks.integrate.simulators import published

REPLICATES, CHUNK = 8, 2**14
CHUNKS, SWAPPED_CHUNKS = 64, 16  # so 2²³ points in all, and 2²¹ pairs for the indices


def with_errors(replicates):
    return {name: [np.mean(each, axis=0).tolist(), stats.sem(each).tolist()] for name, each in replicates.items()}


def spreads(problem, chunks=CHUNKS, swapped_chunks=SWAPPED_CHUNKS):
    """The standard deviation and the total indices, and about the 5% quantile as `threshold`."""
    d, samples, totals = len(problem.inputs), [], []
    for seed in range(REPLICATES):
        net, values, squares = stats.qmc.Sobol(2 * d, rng=1000 + seed, bits=52), [], np.zeros(d)
        for chunk in range(chunks):
            u = net.random(CHUNK)
            x = problem.from_cube(u[:, :d])
            values.append(problem.f(x))
            if chunk < swapped_chunks:  # Jansen's estimator
                for i, other in enumerate(problem.from_cube(u[:, d:])):
                    own, x[i] = x[i].copy(), other
                    squares[i] += np.mean((problem.f(x) - values[-1]) ** 2) / (2 * swapped_chunks)
                    x[i] = own
        samples.append(np.concatenate(values))
        totals.append(squares / samples[-1].var())
    moments = with_errors({"standard deviation": np.std(samples, axis=1), "total indices": totals})
    return moments | {"threshold": np.quantile(samples, 0.05)}


def tails(problem, threshold, totals):
    """The 95% quantile and the probability below the threshold. Each point takes many values of the top input."""
    d, ranking = len(problem.inputs), np.argsort(totals)[::-1]
    top, repeats, replicates = ranking[0], 128 if d <= 10 else 16, {"quantile": [], "probability": []}
    for seed in range(REPLICATES):
        u = stats.qmc.Sobol(d, rng=2000 + seed, bits=52).random(4 * CHUNK)
        x = problem.from_cube(u[:, np.roll(ranking, -1).argsort()])
        tops, values = x[top].copy().reshape(-1, repeats), []
        for shift in range(repeats):
            x[top] = np.roll(tops, shift, axis=1).ravel()
            values += map(problem.f, np.split(x, 8, axis=1))
        values = np.concatenate(values)
        replicates["quantile"].append(np.quantile(values, 0.95))
        replicates["probability"].append(np.mean(values < threshold))
    return with_errors(replicates)


def truth(name):
    """Each quantity's value and standard error, and the `threshold` of the probability."""
    (known,) = kept_runs("study-runs", "truths", [(name,)], lambda name: spreads(published(name))).values()
    arguments = known["threshold"], known["total indices"][0]
    return known | kept_runs("study-runs", "tails", [(name,)], lambda name: tails(published(name), *arguments))[name,]
