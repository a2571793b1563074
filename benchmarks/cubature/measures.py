"""Errors under mixtures, boxes and SciPy inputs, against truths from many Sobol' points."""

import time

import jax
import numpy as np
from scipy import special, stats

import herdjax as hj
from benchmarks.cubature.functions import directions
from benchmarks.cubature.rules import arrays, sobol, whitened


def random_mixture(count, dim, apart):
    rng = np.random.default_rng(count + dim)
    roots = rng.normal(size=(count, dim, dim)) / dim**0.5
    covs = roots @ roots.transpose(0, 2, 1) + 0.1 * np.eye(dim)
    return hj.GaussianMixture(rng.dirichlet(np.full(count, 2.0)), apart * rng.normal(size=(count, dim)), covs)


@jax.jit
def from_cube(measure, u):
    return jax.vmap(measure.from_uniform)(u)


def drawn(measure):
    """The map from the unit cube to a measure, or to a list of SciPy distributions, or to their copula."""
    if isinstance(measure, hj.Copula):
        root = np.linalg.cholesky(measure.correlation)
        return lambda u: drawn(measure.marginals)(special.ndtr(special.ndtri(u) @ root.T))
    if isinstance(measure, list):
        return lambda u: np.column_stack([each.ppf(column) for each, column in zip(measure, u.T, strict=True)])
    return lambda u: np.asarray(from_cube(measure, u))


def comparison(measure, dim, functions, whitens):
    """A function from rules of n points to their errors over those of the peer, which it makes from the seeds.

    The truth comes from 2¹⁷ Sobol' points. Where whitening would leave the support, the peer is plain Sobol'.
    """
    draw = drawn(measure)
    many = draw(sobol(dim, 2**17, 99))
    mean, root = many.mean(0), np.linalg.cholesky(np.atleast_2d(np.cov(many.T)))
    smooth = [g for g in functions["ridge"] if whitens or g(30.0) < 1e3]  # exp has no mean under heavy tails
    axes, towards = np.diag(1 / many.std(0)), directions(dim, 0, 16) / many.std(0)[:, None]
    kinds = {"ridge": (towards, smooth), "one input": (axes, smooth), "rough": (towards, functions["rough"])}
    kinds["rough, one input"] = axes, functions["rough"]

    def means(x, w):
        return [
            np.array([w @ g((x - mean) @ (along / ((many[:4096] @ along).std(0)))) for g in gs])
            for along, gs in kinds.values()
        ]

    def peer(n, seed):
        if not whitens:
            return draw(sobol(dim, n, seed)), np.full(n, 1 / n)
        half = sobol(dim, n // 2, seed)
        x, w = whitened(np.linalg.solve(root, draw(np.vstack([half, 1 - half])).T).T)
        return mean + x @ root.T, w

    truth = means(many, np.full(len(many), 1 / len(many)))

    def ratios(rules, n, seeds):
        found, row = [[means(*rule) for rule in each] for each in (rules, [peer(n, seed) for seed in seeds])], {}
        for index, kind in enumerate(kinds):
            mine, theirs = (np.mean([(m[index] - truth[index]) ** 2 for m in each], (0, 2)) ** 0.5 for each in found)
            row[kind] = float(stats.gmean((mine + 1e-6) / (theirs + 1e-6)))
        return row

    return ratios


def against_draws(name, measure, dim, sizes, seeds, functions, whitens):
    ratios = comparison(measure, dim, functions, whitens)
    for n in sizes:
        began = time.process_time()
        rules = [arrays(hj.cubature(measure, n))]
        spent = time.process_time() - began
        yield {"measure": name, "n": n, **ratios(rules, n, range(seeds)), "s a call": spent}


def mixtures_and_boxes(seeds, functions):
    boxes = hj.Mixture([0.7, 0.3], [hj.Uniform(np.zeros(3), 1.0), hj.Gaussian(np.full(3, 2.0), 0.3)])
    cases = [(f"box, d = {d}", hj.Uniform(np.zeros(d), 1.0), [2 * d, 8 * d, 32 * d]) for d in (2, 5, 20)]
    shapes = [(2, 1, 3.0), (3, 2, 2.0), (20, 2, 3.0), (4, 5, 1.0), (2, 20, 1.0), (200, 3, 2.0)]
    cases += [(f"{k} Gaussians, d = {d}", random_mixture(k, d, apart), [4 * d + 8, 64, 256]) for k, d, apart in shapes]
    cases += [("a box and a Gaussian", boxes, [16, 64, 256])]
    cases += [
        (
            "a box times a mixture",
            hj.Independent(hj.Uniform(np.zeros(2), 1.0), random_mixture(3, 2, 2.0)),
            [16, 64, 256],
        )
    ]
    for name, measure, sizes in cases:
        yield from against_draws(name, measure, measure.dim, sizes, seeds, functions, whitens=True)


INPUTS = {
    "skewed": [stats.lognorm(0.5), stats.gamma(2), stats.gumbel_r(), stats.weibull_min(1.5)],
    "heavy tails": [stats.t(3), stats.lognorm(1.2), stats.pareto(3.5), stats.norm()],
    "bounded": [stats.beta(2, 5), stats.uniform(), stats.triang(0.3), stats.truncnorm(-1, 2), stats.beta(0.5, 0.5)],
    "discrete": [stats.poisson(3), stats.bernoulli(0.3), stats.randint(1, 7), stats.binom(10, 0.4)],
    "mixed": [stats.poisson(3), stats.bernoulli(0.1), stats.lognorm(0.4), stats.uniform(), stats.norm()],
    "12 skewed": [stats.gamma(2 + k) for k in range(12)],
    "copula": hj.Copula([stats.lognorm(0.5), stats.beta(2, 5), stats.gumbel_r()], 0.6),
}


def inputs(seeds, functions):
    for name, measure in INPUTS.items():
        dim = len(getattr(measure, "marginals", measure))
        yield from against_draws(name, measure, dim, [16, 64, 256], seeds, functions, whitens=False)
