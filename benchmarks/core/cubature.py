"""`cubature` and `kernel=None` against mirrored, whitened Sobol' points and the 2d-point rule.

    python -m benchmarks.core.cubature [--seeds 8] [--tuning] [PART ...]

Errors are root mean squares over seeds and directions, as a share of the Sobol' points' error, and then geometric means
over functions. The library's constants were set on the functions of --tuning, under N(0, I).
"""

import argparse
import functools
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special, stats

import herdjax as hj
from benchmarks.harness import report, time_call
from herdjax.rules.standard import standard_rule

TUNING = {
    "ridge": [
        lambda t: np.logaddexp(0, 1.5 * t + 0.5),
        lambda t: np.exp(0.7 * t),
        lambda t: special.expit(2 * t + 1),
        lambda t: np.cos(t + 0.3),
    ],
    "rough": [lambda t: np.maximum(t - 0.5, 0), lambda t: 1.0 * (t > 0.7)],
    "radius": [
        lambda s, d: np.sqrt(s),
        lambda s, d: np.log1p(s),
        lambda s, d: np.exp(-s / 2 / d),
        lambda s, d: 1 / (1 + s),
    ],
}
HELD_OUT = {
    "ridge": [
        lambda t: np.logaddexp(0, t - 1),
        lambda t: np.exp(t),
        lambda t: np.tanh(t + 0.5),
        lambda t: np.sqrt(1 + (t - 0.4) ** 2),
        lambda t: t * np.sin(1.3 * t),
        lambda t: special.log_ndtr(t + 1),
    ],
    "rough": [lambda t: np.abs(t + 0.8), lambda t: 1.0 * (t < -1.2)],
    "radius": [
        lambda s, d: (s / d) ** 1.5,
        lambda s, d: np.cos(2 * np.sqrt(s / d)),
        lambda s, d: np.tanh(s / d),
        lambda s, d: (2 + s) ** -0.5,
    ],
}
SCORES = np.linspace(-7.5, 7.5, 6000)
MASSES = special.softmax(-(SCORES**2) / 2)
SIZES = [
    (1, 8),
    (2, 16),
    (2, 100),
    (3, 24),
    (3, 200),
    (4, 32),
    (5, 10),
    (5, 40),
    (5, 41),
    (5, 100),
    (5, 1000),
    (5, 5000),
]
SIZES += [(10, 20), (10, 80), (10, 500), (20, 40), (20, 160), (20, 1000), (50, 100), (50, 400), (50, 2000)]


def sobol(dim, n, seed):
    with warnings.catch_warnings(action="ignore"):  # n need not be a power of two
        return stats.qmc.Sobol(dim, rng=seed).random(n) + 2.0**-31


def whitened(x):
    x = x - x.mean(0)
    values, vectors = np.linalg.eigh(x.T @ x / len(x))
    return x @ (vectors / np.sqrt(values)) @ vectors.T, np.full(len(x), 1 / len(x))


def whitened_sobol(dim, n, seed, quantiles=special.ndtri):
    half = quantiles(sobol(dim, n // 2, seed))
    return whitened(np.vstack([half, -half]))


def axis_rule(dim, n, seed):
    return dim**0.5 * np.vstack([np.eye(dim), -np.eye(dim)]), np.full(2 * dim, 0.5 / dim)


def arrays(rule):
    return np.asarray(rule.points, float), np.asarray(rule.weights, float)


def ours(dim, n, seed, method=hj.cubature):
    return arrays(method(hj.Gaussian(np.zeros(dim), 1.0), n, key=jax.random.key(seed)))


def directions(dim, seed, count=128):
    found = np.random.default_rng(seed).normal(size=(dim, count))
    return found / np.linalg.norm(found, axis=0)


def normal_errors(make, dim, n, seeds, functions):
    radii = np.where(SCORES < 0, stats.chi2.ppf(special.ndtr(SCORES), dim), stats.chi2.isf(special.ndtr(-SCORES), dim))
    found = []
    for seed in range(seeds):
        x, w = make(dim, n, seed)
        t = x @ directions(dim, seed)
        kinds = {
            "ridge": (t, "ridge"),
            "one input": (x, "ridge"),
            "rough": (t, "rough"),
            "rough, one input": (x, "rough"),
        }
        row = {
            k: [np.mean((w @ g(at) - MASSES @ g(SCORES)) ** 2) for g in functions[of]] for k, (at, of) in kinds.items()
        }
        row["radius"] = [(w @ g((x**2).sum(1), dim) - MASSES @ g(radii, dim)) ** 2 for g in functions["radius"]]
        found.append(row)
    return {kind: np.sqrt(np.mean([row[kind] for row in found], 0)) for kind in found[0]}


def against_sobol(make, dim, n, seeds, functions):
    mine, theirs = (normal_errors(each, dim, n, seeds, functions) for each in (make, whitened_sobol))
    row = {kind: float(stats.gmean(mine[kind] / theirs[kind])) for kind in mine}
    return row | {f"worst {kind}": float((mine[kind] / theirs[kind]).max()) for kind in ("ridge", "radius")}


def gaussian(seeds, functions):
    for dim, n in SIZES:
        standard_rule.cache_clear()
        began = time.process_time()
        hj.cubature(hj.Gaussian(np.zeros(dim), 1.0), n)
        built = time.process_time() - began
        yield {"d": dim, "n": n, **against_sobol(ours, dim, n, seeds, functions), "build s": built}


def default_kernel(seeds, functions):
    for dim, n in [(3, 48), (5, 128), (20, 128), (50, 128)]:
        methods = {
            "sbq(None)": functools.partial(hj.sbq, None),
            "sbq(RBF(√d))": functools.partial(hj.sbq, hj.RBF(dim**0.5)),
            "herd(None)": functools.partial(hj.herd, None),
            "refine(None, sbq)": lambda measure, n, key: hj.refine(None, measure, hj.sbq(None, measure, n, key=key)),
        }
        for name, method in methods.items():
            make = functools.cache(functools.partial(ours, method=method))
            row, (x, w) = against_sobol(make, dim, n, min(seeds, 4), functions), make(dim, n, 0)
            yield {"d": dim, "n": n, "method": name, **row, "E z²": (w @ x**2).mean(), "farthest": abs(x).max()}


def fitted_gaussian(features, expected):
    """Maximise a logistic regression's ELBO over N(m, LLᵀ). `expected` gives the mean loss and its two gradients."""
    dim = features.shape[1]
    lower = np.tril_indices(dim)

    def loss(flat, expected=expected):
        mean, root = flat[:dim], np.zeros((dim, dim))
        root[lower] = flat[dim:]
        value, by_centres, by_spreads = expected(features @ mean, features @ root)
        value += (flat**2).sum() / 2 - np.log(np.abs(root.diagonal())).sum()
        by_root = features.T @ by_spreads - np.diag(1 / root.diagonal())
        return value, np.concatenate([features.T @ by_centres, by_root[lower]]) + flat

    start = np.concatenate([np.zeros(dim), 0.3 * np.eye(dim)[lower]])
    return optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-12}).x, loss


def by_rule(x, w, centres, spreads):
    margins = centres[:, None] + spreads @ x.T
    slopes = -special.expit(-margins) * w
    return np.logaddexp(0, -margins).sum(0) @ w, slopes.sum(1), slopes @ x


def exactly(centres, spreads):
    nodes, masses = special.roots_hermitenorm(60)
    deviations = np.linalg.norm(spreads, axis=1, keepdims=True)
    value, by_centres, by_deviations = by_rule(nodes[:, None], masses / masses.sum(), centres, deviations)
    return value, by_centres, by_deviations * spreads / deviations


def elbo(seeds, _):
    """The error of the ELBO at the best q, and the nats lost by maximising the rule's ELBO in place of the true one."""
    for dim in (5, 20, 50):
        found = {}
        for seed in range(seeds):
            rng = np.random.default_rng(seed)
            features = rng.normal(size=(4 * dim + 20, dim)) * 2 / dim**0.5
            labels = rng.uniform(size=len(features)) < special.expit(features @ rng.normal(size=dim))
            features *= (2 * labels - 1)[:, None]
            best, true_loss = fitted_gaussian(features, exactly)
            rules = [(n, name, make) for n in (2 * dim, 8 * dim) for name, make in RULES.items()]
            for n, name, make in rules[:-1]:
                fitted, loss = fitted_gaussian(features, functools.partial(by_rule, *make(dim, n, seed)))
                errors = loss(best)[0] - true_loss(best)[0], true_loss(fitted)[0] - true_loss(best)[0]
                found.setdefault((n, name), []).append(errors)
        for (n, name), errors in found.items():
            value, lost = np.transpose(errors)
            yield {"d": dim, "n": n, "rule": name, "ELBO error": np.mean(value**2) ** 0.5, "nats lost": lost.mean()}


RULES = {"cubature": ours, "Sobol'": whitened_sobol, "2d points": axis_rule}


def turn(state):
    """A coordinated turn: position, velocity and the rate of turning."""
    position, (u, v), rate = state[:2], state[2:4], state[4]
    along, across = jnp.sinc(rate / jnp.pi), rate / 2 * jnp.sinc(rate / 2 / jnp.pi) ** 2
    moved = position + jnp.array([along * u - across * v, across * u + along * v])
    return jnp.hstack(
        [moved, jnp.cos(rate) * u - jnp.sin(rate) * v, jnp.sin(rate) * u + jnp.cos(rate) * v, 0.95 * rate]
    )


def lorenz(state):
    for _ in range(12):
        state += 0.01 * ((jnp.roll(state, -1) - jnp.roll(state, 2)) * jnp.roll(state, 1) - state + 8)
    return state


def beacons(state):
    return jnp.linalg.norm(state[None, :2] - jnp.array([[0.0, 0], [60, 0], [0, 60]]), axis=1)


# The step, the observation, the first mean, and the deviations of the first state, of a step and of an observation.
FILTERS = {
    "turn": (turn, beacons, np.array([30, 20, 3, 1, 0.2]), [5, 5, 1, 1, 0.2], [0.1, 0.1, 0.2, 0.2, 0.1], 2.0),
    "Lorenz 96": (
        lorenz,
        lambda x: x[::2] + 0.05 * x[::2] ** 2,
        4 * np.cos(np.arange(10.0)),
        [2] * 10,
        [0.5] * 10,
        2.0,
    ),
}


def track(model, place, key):
    """The mean squared error of a sigma-point filter over one simulated track."""
    move, observe, first, first_spread, spread, noise = model
    first_spread, spread = jnp.array(first_spread, float), jnp.array(spread)

    def step(carry, key):
        (state, mean, cov), (move_key, noise_key) = carry, jax.random.split(key)
        state = move(state) + spread * jax.random.normal(move_key, state.shape)
        seen = observe(state) + noise * jax.random.normal(noise_key, observe(state).shape)
        x, w = place(mean, cov)
        moved = jax.vmap(move)(x)
        mean = w @ moved
        x, w = place(mean, cov := (moved - mean).T * w @ (moved - mean) + jnp.diag(spread**2))
        y = jax.vmap(observe)(x)
        offsets = y - w @ y
        innovation = offsets.T * w @ offsets + noise**2 * jnp.eye(len(seen))
        gain = jnp.linalg.solve(innovation, offsets.T * w @ (x - mean)).T
        mean, cov = mean + gain @ (seen - w @ y), cov - gain @ innovation @ gain.T
        return (state, mean, (cov + cov.T) / 2), ((mean - state) ** 2).sum()

    keys = jax.random.split(key, 41)
    state = first + first_spread * jax.random.normal(keys[0], first.shape)
    return jax.lax.scan(step, (state, first, jnp.diag(first_spread**2)), keys[1:])[1].mean()


def filters(seeds, _):
    def with_cubature(model, n, key, _):
        def place(mean, cov):
            rule = hj.cubature(hj.Gaussian(mean, cov), n)
            return rule.points, rule.weights

        return track(model, place, key)

    def by_hand(model, n, key, rule):
        return track(model, lambda mean, cov: (mean + rule[0] @ jnp.linalg.cholesky(cov).T, rule[1]), key)

    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(0), 32 * seeds)
        for problem, model in FILTERS.items():
            dim = len(model[2])
            for n, name in [(n, name) for n in (2 * dim, 8 * dim) for name in RULES][:-1]:
                rules = jax.tree.map(lambda *x: np.stack(x), *(RULES[name](dim, n, s) for s in range(len(keys))))
                run = jax.jit(functools.partial(with_cubature if name == "cubature" else by_hand, model, n))
                runs = list(zip(keys, zip(*rules, strict=True), strict=True))
                errors, timing = np.sqrt([run(*each) for each in runs]), time_call(functools.partial(run, *runs[0]))
                row = {"mean RMSE": errors.mean(), "±": stats.sem(errors), "µs a step": timing.warm / 40 * 1e6}
                yield {"problem": problem, "n": n, "rule": name, **row}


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


def against_draws(name, measure, dim, sizes, seeds, functions, whitens):
    """The truth comes from 2¹⁷ Sobol' points. Where whitening would leave the support, the peer is plain Sobol'."""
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
    for n in sizes:
        began = time.process_time()
        rules = [arrays(hj.cubature(measure, n, key=jax.random.key(seed))) for seed in range(seeds)]
        row = {"measure": name, "n": n}
        spent = (time.process_time() - began) / seeds
        found = [[means(*rule) for rule in each] for each in (rules, [peer(n, seed) for seed in range(seeds)])]
        for index, kind in enumerate(kinds):
            mine, theirs = (np.mean([(m[index] - truth[index]) ** 2 for m in each], (0, 2)) ** 0.5 for each in found)
            row[kind] = float(stats.gmean((mine + 1e-6) / (theirs + 1e-6)))
        yield row | {"s a call": spent}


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


def inputs(seeds, functions):
    cases = {
        "skewed": [stats.lognorm(0.5), stats.gamma(2), stats.gumbel_r(), stats.weibull_min(1.5)],
        "heavy tails": [stats.t(3), stats.lognorm(1.2), stats.pareto(3.5), stats.norm()],
        "bounded": [stats.beta(2, 5), stats.uniform(), stats.triang(0.3), stats.truncnorm(-1, 2), stats.beta(0.5, 0.5)],
        "discrete": [stats.poisson(3), stats.bernoulli(0.3), stats.randint(1, 7), stats.binom(10, 0.4)],
        "mixed": [stats.poisson(3), stats.bernoulli(0.1), stats.lognorm(0.4), stats.uniform(), stats.norm()],
        "12 skewed": [stats.gamma(2 + k) for k in range(12)],
        "copula": hj.Copula([stats.lognorm(0.5), stats.beta(2, 5), stats.gumbel_r()], 0.6),
    }
    for name, measure in cases.items():
        dim = len(getattr(measure, "marginals", measure))
        yield from against_draws(name, measure, dim, [16, 64, 256], seeds, functions, whitens=False)


PARTS = {part.__name__: part for part in (gaussian, elbo, filters, mixtures_and_boxes, inputs, default_kernel)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"any of {list(PARTS)}")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--tuning", action="store_true")
    options = parser.parse_args()
    for part in options.parts:
        with jax.enable_x64(True):
            rows = list(PARTS[part](options.seeds, TUNING if options.tuning else HELD_OUT))
        report(f"cubature_{part}{'_tuning' * options.tuning}", rows)
