"""The experiments of Huszár and Duvenaud (2012), as four figures and a table in results/."""

import argparse
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import scipy.io
from jax.scipy.stats import multivariate_normal

import herdjax as hj
import herdjax.plot
from benchmarks.harness import RESULTS, fitted_exponent, output_path, report, time_call

KERNEL = hj.RBF(0.5, variance=1 / (2 * np.pi * 0.25))
LARGEST = 400
SIZES = np.array([1, 2, 3, 5, 8, 12, 20, 32, 50, 70, 100, 140, 200, 280, 400])
TIMED_SIZES = np.array([100, 200, 400])
REPEATS = 8  # of the two random methods, whose errors are averaged
COLOURS = {
    "MCMC": "tab:gray",
    "i.i.d.": "tab:brown",
    "herding": "tab:red",
    "herding + BQ weights": "tab:purple",
    "SBQ": "tab:blue",
    "herding, refined": "tab:orange",
    "SBQ, refined": "tab:green",
}


class Method(NamedTuple):
    sizes: np.ndarray
    runs: list  # per run and size, a rule padded to LARGEST points with zero weights, so that nothing compiles twice
    seconds: list  # warm, at TIMED_SIZES


def own_mixture():
    rng = np.random.default_rng(2012)
    roots = rng.normal(size=(20, 2, 2)) * 0.4
    return hj.GaussianMixture(
        rng.dirichlet(np.full(20, 4.0)), rng.uniform(-4, 4, (20, 2)), roots @ roots.mT + 0.03 * np.eye(2)
    )


def authors_mixture(path):
    data = scipy.io.loadmat(path)
    return hj.GaussianMixture(data["p"][0], data["MU"], data["SIG"].transpose(2, 0, 1))


def log_density(mixture, x):
    logs = jax.vmap(multivariate_normal.logpdf, (None, 0, 0))(x, mixture.means, mixture.covs)
    return jax.nn.logsumexp(logs, b=mixture.weights / mixture.weights.sum())


@jax.jit
def metropolis(mixture, key, start, n):
    """A random-walk chain of n states, padded to LARGEST. It starts from an exact draw, so it needs no burn-in."""
    sampler = blackjax.normal_random_walk(lambda x: log_density(mixture, x), 1.2 * mixture.means.std(0))

    def step(i, loop):
        state, _ = sampler.step(jax.random.fold_in(key, i), loop[0])
        return state, loop[1].at[i].set(state.position)

    return jax.lax.fori_loop(0, n, step, (sampler.init(start), jnp.zeros((LARGEST, 2))))[1]


def equal_prefixes(points):
    return [hj.Rule(points, (np.arange(LARGEST) < n) / n) for n in SIZES]


def weighted_prefixes(mixture, points):
    # Enormous noise takes a point out of the solve without changing any shape.
    noises = [np.where(np.arange(LARGEST) < n, 0, 1e30) for n in SIZES]
    return [hj.Rule(points, hj.bq_weights(KERNEL, mixture, points, weighting="free", noise=noise)) for noise in noises]


def padded(rule):
    extra = LARGEST - len(rule.weights)
    return hj.Rule(np.pad(rule.points, [(0, extra), (0, 0)]), np.pad(rule.weights, (0, extra)))


def timed(call):
    timings = {n: time_call(lambda n=n: call(n), repeats=3, patience=0.3) for n in TIMED_SIZES}
    return {n: timing.result for n, timing in timings.items()}, np.array([timing.warm for timing in timings.values()])


def run_methods(mixture):
    keys = list(jax.random.split(jax.random.key(0), REPEATS))
    draws = [mixture.sample(LARGEST, key) for key in keys]
    chains = [metropolis(mixture, key, points[0], LARGEST) for key, points in zip(keys, draws, strict=True)]
    herded, herd_seconds = timed(lambda n: hj.herd(KERNEL, mixture, n))
    greedy, sbq_seconds = timed(lambda n: hj.sbq(KERNEL, mixture, n, weighting="free"))
    _, solve_seconds = timed(lambda n: hj.bq_weights(KERNEL, mixture, herded[n], weighting="free"))
    methods = {
        "MCMC": Method(
            SIZES, list(map(equal_prefixes, chains)), timed(lambda n: metropolis(mixture, keys[0], draws[0][0], n))[1]
        ),
        "i.i.d.": Method(SIZES, list(map(equal_prefixes, draws)), timed(mixture.sample)[1]),
        "herding": Method(SIZES, [equal_prefixes(herded[LARGEST].points)], herd_seconds),
        "herding + BQ weights": Method(
            SIZES, [weighted_prefixes(mixture, herded[LARGEST].points)], herd_seconds + solve_seconds
        ),
        "SBQ": Method(SIZES, [weighted_prefixes(mixture, greedy[LARGEST].points)], sbq_seconds),
    }
    for name, rules in (("herding", herded), ("SBQ", greedy)):
        refined, seconds = timed(lambda n, rules=rules: hj.refine(KERNEL, mixture, rules[n]))
        methods[f"{name}, refined"] = Method(
            TIMED_SIZES, [list(map(padded, refined.values()))], methods[name].seconds + seconds
        )
    return methods


def curves(methods, score):
    return {
        name: np.mean([[float(score(rule)) for rule in run] for run in m.runs], axis=0) for name, m in methods.items()
    }


def bump_errors(mixture, kernel):
    """The mean error on 250 random sums of ten of this kernel's bumps, each of norm 1 in its RKHS."""
    rng = np.random.default_rng(1)
    centres = np.asarray(mixture.sample(LARGEST, jax.random.key(1)))
    heights = np.zeros((250, LARGEST))
    np.put_along_axis(heights, rng.integers(LARGEST, size=(250, 10)), rng.normal(size=(250, 10)), 1)
    heights /= np.sqrt(((heights @ np.asarray(kernel.gram(centres))) * heights).sum(1, keepdims=True))
    truth = np.asarray(hj.kernel_mean(kernel, mixture, centres))
    return lambda rule: np.abs(
        heights @ (np.asarray(kernel.gram(centres, rule)) @ np.asarray(rule.weights) - truth)
    ).mean()


def draw_curves(axes, methods, values, **labels):
    for name, curve in values.items():
        axes.loglog(
            methods[name].sizes, curve, "o-" if "refined" in name else "-", ms=4, color=COLOURS[name], label=name
        )
    axes.set(xlabel="points", **labels)
    axes.grid(alpha=0.3)


def rule_of(method, n):
    rule = method.runs[0][list(method.sizes).index(n)]
    return np.asarray(rule.points)[:n], np.asarray(rule.weights)[:n]


def draw_points(mixture, methods):
    figure, panels = plt.subplots(1, 3, figsize=(12, 4.2), layout="constrained", sharex=True, sharey=True)
    for axes, (name, n) in zip(panels, [("herding", 20), ("SBQ", 8), ("SBQ, refined", 100)], strict=True):
        rule = hj.Rule(*rule_of(methods[name], n))
        hj.plot.points(rule, mixture, ax=axes)
        axes.set_title(f"{name}: {n} points, MMD {hj.mmd(KERNEL, mixture, padded(rule)):.2g}")
    return figure


def draw_mmd(methods, mmds):
    figure, axes = plt.subplots(figsize=(7, 5), layout="constrained")
    draw_curves(axes, methods, mmds, ylabel="MMD")
    axes.loglog(SIZES, 2 * mmds["herding"][-1] * LARGEST / SIZES, "k:", label="1/n")
    axes.legend()
    return figure


def draw_errors(mixture, methods, mmds):
    figure, (inside, outside) = plt.subplots(1, 2, figsize=(12, 4.8), layout="constrained")
    errors = curves(methods, bump_errors(mixture, KERNEL))
    draw_curves(inside, methods, errors, ylabel="mean absolute error", title="Functions of norm 1 in the RKHS")
    for name in ("herding", "SBQ"):
        inside.loglog(SIZES, mmds[name], "--", color=COLOURS[name], label=f"bound for {name}: its MMD")
    inside.legend(fontsize=8)
    # A Gaussian bump narrower than the lengthscale over √2 has infinite norm.
    draw_curves(
        outside, methods, curves(methods, bump_errors(mixture, hj.RBF(0.3))), title="Narrower bumps, outside the RKHS"
    )
    return figure


def draw_weights(methods):
    figure, (spread, total) = plt.subplots(1, 2, figsize=(12, 4.2), layout="constrained")
    for name in ("herding + BQ weights", "SBQ"):
        spread.hist(
            rule_of(methods[name], 100)[1], np.linspace(-0.02, 0.05, 36), color=COLOURS[name], alpha=0.5, label=name
        )
        total.semilogx(SIZES, [rule_of(methods[name], n)[1].sum() for n in SIZES], color=COLOURS[name], label=name)
    spread.axvline(0.01, color=COLOURS["herding"], label="herding")
    total.axhline(1, color=COLOURS["herding"])
    spread.set(xlabel="weight, with 100 points", ylabel="count")
    total.set(xlabel="points", ylabel="sum of the weights")
    spread.legend()
    return figure


def table_row(name, method, mmds):
    at = dict(zip(method.sizes, mmds, strict=True))
    weights = rule_of(method, 100)[1]
    return {
        "method": name,
        **{f"MMD at {n}": at.get(n, "") for n in (1, 8, 20, 50, 100, 200, 400)},
        "rate from 100": fitted_exponent(method.sizes[method.sizes >= 100], mmds[method.sizes >= 100]),
        "seconds at 400": method.seconds[-1],
        "cost exponent": fitted_exponent(TIMED_SIZES, method.seconds),
        "weights' sum at 100": float(weights.sum()),
        "negative at 100": int((weights < 0).sum()),
    }


def mixture_from_command_line(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--mixture", metavar="FILE", help="the authors' yutian_mixture.mat; by default, a seeded one")
    path = parser.parse_args().mixture
    return own_mixture() if path is None else authors_mixture(path)


def main():
    mixture = mixture_from_command_line(__doc__)
    methods = run_methods(mixture)
    mmds = curves(methods, lambda rule: hj.mmd(KERNEL, mixture, rule))
    figures = {
        "points": draw_points(mixture, methods),
        "mmd": draw_mmd(methods, mmds),
        "errors": draw_errors(mixture, methods, mmds),
        "weights": draw_weights(methods),
    }
    for name, figure in figures.items():
        figure.savefig(output_path(f"paper_{name}.png"), dpi=90)
    report("paper", [table_row(name, method, mmds[name]) for name, method in methods.items()])
    print(f"The figures are in {RESULTS.resolve()}, as paper_*.png.")


if __name__ == "__main__":
    main()
