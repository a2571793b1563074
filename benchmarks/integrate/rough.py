"""Every answer of a study on rough simulators, against brute force and against the plain sample of as many runs.

A ratio is our RMSE over that of the same statistic of 64 scrambled Sobol' points. The probability is that of passing
the true 90% quantile. The truths' own standard errors widen the intervals, and no RMSE counts as less than them.
"""

import argparse

import numpy as np
from scipy import special, stats
from tqdm import tqdm

import herdjax as hj
from benchmarks.harness import report
from benchmarks.integrate.rough_tuning import TUNING
from benchmarks.integrate.rough_untuned import UNTUNED
from benchmarks.integrate.runs import add_choices, chosen_halves

RUNS, LEVELS = 64, (0.95, 0.999)
KINDS = "mean", "variance", "probability", "95% quantile", "99.9% quantile"
Z = stats.norm.ppf(0.975)
_REPLICATES, _TRUTH_POINTS, _PLAIN_REPEATS = 8, 2**18, 400


def sobol_sample(inputs, f, count, seed, width=1.0):
    """Values of f and their weights. A `width` over 1 reaches further into the tails, by importance sampling."""
    normals = width * stats.norm.ppf(stats.qmc.Sobol(len(inputs), rng=seed).random(count) + 2.0**-31)
    cube = stats.norm.cdf(normals).clip(1e-15, 1 - 1e-15)
    values = f(np.array([each.ppf(column) for each, column in zip(inputs, cube.T, strict=True)]))
    return np.asarray(values, float), special.softmax((normals**2).sum(1) * (width**-2 - 1) / 2)


def true_answers(values, weights, threshold):
    mean, tails = weights @ values, np.quantile(values, LEVELS, weights=weights, method="inverted_cdf")
    return [mean, weights @ (values - mean) ** 2, weights @ (values > threshold), *tails]


def plain_answers(values, threshold):
    return [values.mean(), values.var(ddof=1), (values > threshold).mean(), *np.quantile(values, LEVELS)]


def reference(inputs, f):
    """The threshold, the true answers and their standard errors, and the RMSE of the plain sample's."""
    samples = [sobol_sample(inputs, f, _TRUTH_POINTS, seed, 1 + 1 / len(inputs)) for seed in range(_REPLICATES)]
    threshold = np.quantile(samples[0][0], 0.9, weights=samples[0][1], method="inverted_cdf")
    found = np.array([true_answers(*sample, threshold) for sample in samples])
    truths, doubts = found.mean(0), found.std(0, ddof=1) / _REPLICATES**0.5
    seeds = range(_REPLICATES, _REPLICATES + _PLAIN_REPEATS)
    plain = [plain_answers(sobol_sample(inputs, f, RUNS, seed)[0], threshold) for seed in seeds]
    return threshold, truths, np.hypot(doubts, 1e-9 * truths[1] ** 0.5), np.sqrt(((plain - truths) ** 2).mean(0))


def answers(inputs, f, key, threshold):
    """A row for each kind of answer: its mean, its std, and the ends of its 95% interval."""
    estimate = hj.integrate(lambda x: f(x.T), inputs, RUNS, key=key, vectorized=True)
    surrogate = estimate.integrator.surrogate()
    found = [estimate, surrogate.variance(), surrogate.probability(lambda y: y > threshold)]
    tails = surrogate.quantile(LEVELS)
    rows = [[each.mean, each.std, *each.interval()] for each in found]
    return np.vstack([rows, np.transpose([tails.mean, tails.std, *tails.interval()])])


def figures(runs, truths, doubts, plain):
    """Each has an entry for each kind of answer."""
    mean, std, low, high = np.moveaxis(runs, -1, 0)
    errors = mean - truths
    rmse = np.maximum(np.sqrt((errors**2).mean(0)), doubts)
    is_held = (errors <= np.hypot(mean - low, Z * doubts)) & (-errors <= np.hypot(high - mean, Z * doubts))
    return {
        "held": is_held.mean(0),
        "over 5 std off": (np.abs(errors) > 5 * np.hypot(std, doubts)).mean(0),
        "infinite": np.isinf(std).mean(0),
        "ratio": rmse / np.maximum(plain, doubts),
        "std / RMSE": np.median(np.maximum(std, doubts), axis=0) / rmse,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_choices(parser)
    options = parser.parse_args()
    cases, summaries = [], []
    for half, names in chosen_halves(parser, options, TUNING, UNTUNED).items():
        found = []
        for name in tqdm(names, desc=half, disable=None):
            family, inputs, f = (TUNING | UNTUNED)[name]
            threshold, *known = reference(inputs, f)
            found.append(figures([answers(inputs, f, key, threshold) for key in range(options.seeds)], *known))
            for index, kind in enumerate(KINDS):
                own = {column: float(values[index]) for column, values in found[-1].items()}
                cases.append({"half": half, "family": family, "simulator": name, "answer": kind} | own)
        for index, kind in enumerate(KINDS):
            own = {column: [each[column][index] for each in found] for column in found[0]}
            shares = {column: f"{np.mean(own[column]):.1%}" for column in ("held", "over 5 std off", "infinite")}
            ratios = {"ratio": float(stats.gmean(own["ratio"])), "worst ratio": float(max(own["ratio"]))}
            width = {"median std / RMSE": float(np.median(own["std / RMSE"]))}
            summaries.append({"half": half, "answer": kind} | shares | ratios | width)
    report("study-rough-cases", cases)
    report("study-rough", summaries)


if __name__ == "__main__":
    main()
