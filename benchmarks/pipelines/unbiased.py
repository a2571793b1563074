"""The bias and the error of `cubature` with a key, beside scrambled Sobol' points and random draws.

python -m benchmarks.pipelines.unbiased [bias] [gaussians] [others]
"""

import sys

import jax
import numpy as np
from scipy import integrate, stats

import herdjax as hj
from benchmarks.harness import report
from benchmarks.pipelines import problems

KEYS = 200


def rules(measure, n, count, seed=0):
    keys = jax.random.split(jax.random.key(seed), count)
    rule = jax.jit(jax.vmap(lambda key: hj.cubature(measure, n, key=key)))(keys)
    return np.asarray(rule.points), np.asarray(rule.weights)


def between(values, low, high):
    return (values > low) & (values < high)


def gaussian_events(dim):
    squares, line = stats.chi2(dim), np.ones(dim) / dim**0.5
    events = {
        f"shell at {p}": (lambda x, p=p, q=q: between((x**2).sum(-1), *squares.ppf([p, q])), q - p)
        for p, q in [(0, 1e-3), (0.02, 0.025), (0.1, 0.105), (0.5, 0.505), (0.999, 1)]
    }
    return events | {
        "slab through the mean": (lambda x: between(x @ line, 0, 0.01), stats.norm.cdf(0.01) - 0.5),
        "slab of one input": (lambda x: between(x[..., 0], 1, 1.01), stats.norm.sf(1) - stats.norm.sf(1.01)),
        "tail": (lambda x: x[..., -1] < -4, stats.norm.sf(4)),
    }


def bias_cases():
    for dim, n in [(1, 4), (2, 4), (2, 16), (3, 9), (10, 8), (10, 32)]:
        yield f"Gaussian, d = {dim}", hj.Gaussian(np.zeros(dim), 1.0), n, gaussian_events(dim)
    events = {
        "shell": (lambda x: between(((x - 0.5) ** 2).sum(-1), 0.16, 0.161), 4 / 3 * np.pi * (0.161**1.5 - 0.064)),
        "slab": (lambda x: between(x[..., 0], 0.3, 0.301), 1e-3),
        "corner": (lambda x: x.sum(-1) < 0.1, 0.1**3 / 6),
    }
    yield "box", hj.Uniform(np.zeros(3), 1.0), 12, events
    shares, means = np.array([0.699, 0.3, 0.001]), np.array([[0.0, 0], [3, 0], [-9, 0]])
    events = {
        "slab": (
            lambda x: between(x[..., 0], 1, 1.01),
            shares @ np.diff(stats.norm.cdf([1, 1.01] - means[:, :1]))[:, 0],
        ),
        "shell": (
            lambda x: between((x**2).sum(-1), 2, 2.02),
            shares @ np.diff(stats.ncx2.cdf([2, 2.02], 2, means[:, :1] ** 2))[:, 0],
        ),
        "tail": (lambda x: x[..., 0] < -10, shares @ stats.norm.cdf(-10 - means[:, 0])),
    }
    for n in (8, 64):
        yield "mixture", hj.GaussianMixture(shares, means, 1.0), n, events
    first, second, counts = stats.lognorm(1), stats.weibull_min(0.7), stats.poisson(2)

    def below(total):
        return integrate.quad(lambda x: first.pdf(x) * second.cdf(total - x), 0, total)[0]

    events = {
        "slab": (lambda x: between(x[..., 0], 2, 2.002), first.cdf(2.002) - first.cdf(2)),
        "shell": (lambda x: between(x[..., 0] + x[..., 1], 2, 2.01), below(2.01) - below(2)),
        "tail": (lambda x: x[..., 1] > second.isf(5e-5), 5e-5),
        "rare level": (lambda x: x[..., 2] == 9, counts.pmf(9)),
        "two levels": (lambda x: (x[..., 2] == 0) & (x[..., 3] == 1), counts.pmf(0) * 0.002),
    }
    yield "SciPy inputs", [first, second, counts, stats.bernoulli(0.002)], 12, events
    rng = np.random.default_rng(0)
    rows, masses = rng.normal(size=(300, 2)), rng.dirichlet(np.ones(300))
    tests = {"one row": lambda x: x[..., 0] == rows[0, 0], "tail": lambda x: x[..., 1] > 2.4}
    tests |= {"shell": lambda x: between((x**2).sum(-1), 1, 1.1)}
    yield "Empirical", hj.Empirical(rows, masses), 12, {name: (f, masses @ f(rows)) for name, f in tests.items()}


def bias():
    for name, measure, n, events in bias_cases():
        x, w = rules(measure, n, 100_000)
        errors = {event: (w * f(x)).sum(1) - truth for event, (f, truth) in events.items()}
        scores = {event: abs(each.mean()) / stats.sem(each) for event, each in errors.items()}
        worst = max(scores, key=scores.get)
        yield {
            "measure": name,
            "n": n,
            "worst": worst,
            "standard errors": scores[worst],
            "most Σ|w|": abs(w).sum(1).max(),
        }


def spreads(problem, n, mirrored=False):
    """The RMSE of each function, by method and family. Every method is unbiased, so that is its spread over keys."""
    reference, equal = problems.Reference(problem), np.full((KEYS, n), 1 / n)
    methods = {"ours": rules(problem.measure, n, KEYS)}
    methods |= {
        name: (np.array([getattr(problem, name)(n, s) for s in range(KEYS)]), equal) for name in ("sobol", "random")
    }
    if mirrored:
        half = methods["sobol"][0][:, : n // 2]
        methods["mirrored"] = np.hstack([half, -half]), np.full((KEYS, n // 2 * 2), 0.5 / (n // 2))
    return {
        name: {
            family: np.array(
                [np.einsum("kn,knj->kj", w, f(reference.standardised(x))).var(0).mean() ** 0.5 for f in fs]
            )
            for family, fs in problems.families(problem.dim).items()
        }
        for name, (x, w) in methods.items()
    }


def gaussians():
    """Errors as a share of the better Sobol' method's for that function, and then of random draws'."""
    sizes = {2: (6, 16, 64), 3: (9, 32, 128), 5: (16, 64, 256), 10: (32, 128, 512), 20: (64, 256), 50: (150, 256, 512)}
    for dim, n in ((dim, n) for dim, each in sizes.items() for n in each):
        found = spreads(problems.gaussian(dim), n, mirrored=True)
        ratios = {k: e / np.minimum(found["sobol"][k], found["mirrored"][k]) for k, e in found["ours"].items()}
        plain = {k: e / found["random"][k] for k, e in found["ours"].items()}
        row = {
            "d": dim,
            "n": n,
            **{k: stats.gmean(each) for k, each in ratios.items()},
            "worst smooth": max(ratios["smooth"]),
        }
        row |= {f"{k} / random": stats.gmean(plain[k]) for k in ("steps", "one input", "steps of one input")}
        yield row | {"worst / random": max(map(max, plain.values()))}


def others():
    """Errors as a share of scrambled Sobol' points'."""
    for make in (problems.box, problems.skewed, problems.copula, problems.mixture, problems.cloud, problems.table):
        for dim, n in [(2, 16), (2, 256), (5, 64), (20, 256)]:
            found = spreads(make(dim), n)
            row = {k: stats.gmean(e / found["sobol"][k]) for k, e in found["ours"].items()}
            worst = max(max(e / found["random"][k]) for k, e in found["ours"].items())
            yield {"measure": make.__name__, "d": dim, "n": n, **row, "worst / random": worst}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for part in sys.argv[1:] or ["bias", "gaussians", "others"]:
        report(f"unbiased_{part}", list(globals()[part]()))
