"""Posterior means from MCMC draws: `bq(None, Scored(...), ...)` against quadratic control variates and the plain mean.

    python -m benchmarks.pipelines.control_variates [tuning | held_out] [draws in each chain] [chains]

The draws come from MALA, with its repeats and autocorrelation. The outputs are each parameter, its square and a smooth
probability; and apart from those an event. The truth comes from a grid in two dimensions, and otherwise from importance
sampling on 2²² mirrored Sobol' points, whose own error is reported and is allowed for in the coverage. The held-out
posteriors played no part in tuning.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special, stats

import herdjax as hj
from benchmarks.harness import report

BURN_IN = 500
REPLICATES, LOG2_POINTS, FREEDOM = 8, 18, 8  # of the importance sampler, whose proposal is Student's t


def regression(link, dim, rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, dim)) + 0.5 * rng.normal(size=(rows, 1))
    signal = x @ rng.normal(size=dim) / dim**0.5
    if link == "poisson":
        counts = rng.poisson(np.exp(signal / 2))
        return lambda b: counts @ (x @ b) - jnp.exp(x @ b).sum() - b @ b / 2
    if link == "robust":
        y = signal + rng.standard_t(4, rows)
        return lambda b: -2.5 * jnp.log1p((y - x @ b) ** 2 / 4).sum() - b @ b / 8
    signs = np.where(rng.logistic(size=rows) < signal, 1, -1)
    return lambda b: jax.nn.log_sigmoid(signs * (x @ b)).sum() - b @ b / 8


def location_and_scale():
    y = np.random.default_rng(1).normal(1, 2, 12)
    return lambda p: -len(y) * p[1] - ((y - p[0]) ** 2).sum() * jnp.exp(-2 * p[1]) / 2 - p @ p / 18


def weibull():
    times = 2 * np.random.default_rng(12).weibull(1.5, 15)

    def log_prob(p):  # the logs of the shape and the scale
        z = jnp.exp(p[0]) * (np.log(times) - p[1])
        return (p[0] + z - jnp.exp(z)).sum() - p @ p / 8

    return log_prob


POSTERIORS = {
    "tuning": {
        "normal location and scale": (location_and_scale(), 2),
        "logistic regression, d = 4": (regression("logistic", 4, 60, 0), 4),
        "logistic regression, d = 10": (regression("logistic", 10, 150, 1), 10),
    },
    "held_out": {
        "Weibull lifetimes, d = 2": (weibull(), 2),
        "robust regression, d = 5": (regression("robust", 5, 50, 12), 5),
        "Poisson regression, d = 10": (regression("poisson", 10, 80, 13), 10),
    },
}


def outputs(x, mode, root):
    """The smooth outputs, and last an event of chance about 0.3."""
    total = x.sum(1, keepdims=True)
    event = total > mode.sum() + 0.5 * np.linalg.norm(root.sum(0))
    return np.hstack([x, x**2, special.expit(2 * total / x.shape[1] ** 0.5), event])


def laplace(log_prob, dim):
    """The mode, and a root of the covariance there."""
    loss = jax.jit(jax.value_and_grad(lambda x: -log_prob(x)))
    mode = optimize.minimize(loss, np.zeros(dim), jac=True).x
    return mode, np.linalg.cholesky(np.linalg.inv(-jax.jit(jax.hessian(log_prob))(mode)))


def truth(log_prob, mode, root):
    """The outputs' means, with their standard errors."""
    heights, means = jax.jit(lambda x: jax.lax.map(log_prob, x, batch_size=1024)), []
    if len(mode) == 2:  # the trapezoid rule on a wide grid is exact to rounding, and to 1e-4 for the event
        a, b = root.sum(0) / np.linalg.norm(root.sum(0))  # the grid is turned to put the event's edge between its rows
        grid = np.stack(np.meshgrid(*2 * [np.arange(-59.95, 60, 0.1)]), -1).reshape(-1, 2)
        x = mode + grid @ [[a, b], [-b, a]] @ root.T
        return special.softmax(np.nan_to_num(heights(x), nan=-np.inf)) @ outputs(x, mode, root), np.zeros(6)
    for seed in range(REPLICATES):
        u = stats.qmc.Sobol(len(mode) + 1, seed=seed, bits=52).random_base2(LOG2_POINTS)
        radii = np.interp(special.ndtri(u[:, :1]), *_radius_table())
        z = special.ndtri(u[:, 1:]) * radii
        z = np.vstack([z, -z])
        x = mode + 1.1 * z @ root.T
        proposal = -(FREEDOM + len(mode)) / 2 * np.log1p((z**2).sum(1) / FREEDOM)
        means.append(special.softmax(np.nan_to_num(heights(x), nan=-np.inf) - proposal) @ outputs(x, mode, root))
    return np.mean(means, 0), np.std(means, 0, ddof=1) / REPLICATES**0.5


def _radius_table():
    """The factor that turns a normal vector into Student's, against a normal deviate."""
    deviates = np.linspace(-7, 7, 40_001)
    return deviates, (FREEDOM / special.chdtri(FREEDOM, special.ndtr(deviates))) ** 0.5


def mala(log_prob, mode, root, draws, chains):
    """Draws and scores, each of shape (chains, draws, d). The step accepts about two proposals in three."""
    step, evaluate = 1.3 * len(mode) ** (-1 / 6), jax.value_and_grad(log_prob)

    def move(state, key):
        x, height, score = state
        noise = jax.random.normal(key, x.shape)
        new = x + root @ (step**2 / 2 * score @ root + step * noise)
        new_height, new_score = evaluate(new)
        back = noise + step / 2 * (score + new_score) @ root
        ratio = new_height - height + (noise @ noise - back @ back) / 2
        accepted = jnp.log(jax.random.uniform(jax.random.fold_in(key, 1))) < ratio
        state = jax.tree.map(lambda a, b: jnp.where(accepted, a, b), (new, new_height, new_score), state)
        return state, state[::2]

    def chain(key):
        return jax.lax.scan(move, (mode, *evaluate(mode)), jax.random.split(key, BURN_IN + draws))[1]

    found = jax.jit(jax.vmap(chain))(jax.random.split(jax.random.key(0), chains))
    return [np.asarray(each[:, BURN_IN:]) for each in found]


def quadratic_control_variates(x, scores, values):
    """The intercept of least squares on the Stein identities of every polynomial up to degree 2."""
    x, (i, j) = x - x.mean(0), np.triu_indices(x.shape[1])
    terms = np.hstack([np.ones((len(x), 1)), scores, x[:, i] * scores[:, j] + x[:, j] * scores[:, i] + 2 * (i == j)])
    return np.linalg.lstsq(terms, values)[0][0]


def judged(log_prob, dim, draws, chains):
    with jax.enable_x64(True):
        mode, root = laplace(log_prob, dim)
        means, truth_errors = truth(log_prob, mode, root)
        sample = mala(log_prob, mode, root, draws, chains)
    runs = []
    for x, scores in zip(*sample, strict=True):
        values = outputs(x, mode, root)
        found = hj.bq(None, hj.Scored(x, scores), x, (values[:, :-1], values[:, -1:]))
        estimates = np.hstack(found.mean), quadratic_control_variates(x, scores, values), values.mean(0)
        runs.append([*(each - means for each in estimates), np.hstack(found.std)])
    *errors, stds = np.swapaxes(runs, 0, 1)
    ours, quadratic, plain = np.mean(np.square(errors), 1) ** 0.5
    held = np.abs(errors[0]) <= 1.96 * np.hypot(stds, truth_errors)
    return {
        "gain over quadratic": stats.gmean((quadratic / ours)[:-1]),
        "gain over plain": stats.gmean((plain / ours)[:-1]),
        "least gain over plain": (plain / ours)[:-1].min(),
        "coverage": held[:, :-1].mean(),
        "std / RMSE": np.median((stds / ours)[:, :-1]),
        "truth's error / RMSE": np.median((truth_errors / ours)[:-1]),
        "event: gain over quadratic": quadratic[-1] / ours[-1],
        "event: gain over plain": plain[-1] / ours[-1],
        "event: coverage": held[:, -1].mean(),
    }


def main(part="held_out", draws=1000, chains=20):
    rows = [{"posterior": name} | judged(*each, int(draws), int(chains)) for name, each in POSTERIORS[part].items()]
    rows.append({"posterior": "all", "gain over quadratic": stats.gmean([row["gain over quadratic"] for row in rows])})
    report(f"control_variates_{part}_{draws}", rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
