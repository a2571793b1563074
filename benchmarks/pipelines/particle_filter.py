"""The gradient of a particle filter's log-likelihood, with selection in place of resampling, against the exact one."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import herdjax as hj
from benchmarks.harness import report

STEPS, PARTICLES, CHILDREN = 50, 64, 8


class Model(NamedTuple):
    """x′ = move(θ₀, x, t) + exp(θ₁) ε and y = observe(x) + exp(θ₂) ε, from x ~ N(0, I)."""

    dim: int
    move: Callable
    observe: Callable
    truth: np.ndarray
    exact: Callable  # the log-likelihood


def linear(dim, noise=0.8):
    """A damped rotation, of which every other coordinate is seen."""
    turn = np.linalg.qr(np.random.default_rng(dim).normal(size=(dim, dim)))[0]
    truth = np.array([0.9, np.log(0.5), np.log(noise)])
    return Model(dim, lambda decay, x, _: decay * x @ turn.T, lambda x: x[..., ::2], truth, kalman)


def growth():
    """Kitagawa's model, whose filter has two modes that come and go."""

    def move(gain, x, t):
        return x / 2 + 25 * gain * x / (1 + x**2) + 8 * jnp.cos(1.2 * t)

    return Model(1, move, lambda x: x**2 / 20, np.array([1.0, np.log(10) / 2, 0.0]), on_a_grid)


def simulate(model, seed):
    rng, (gain, log_step, log_noise), seen = np.random.default_rng(seed), model.truth, []
    x = rng.normal(size=model.dim)
    for t in range(STEPS):
        seen.append(rng.normal(model.observe(x), np.exp(log_noise)))
        x = rng.normal(model.move(gain, x, t), np.exp(log_step))
    return np.array(seen)


def kalman(model, theta, seen):
    eye = jnp.eye(model.dim)
    move, observe = model.move(theta[0], eye, 0).T, model.observe(eye).T

    def step(state, y):
        mean, cov = state
        spread = observe @ cov @ observe.T + jnp.exp(2 * theta[2]) * jnp.eye(len(y))
        gain = jnp.linalg.solve(spread, observe @ cov).T
        term = jax.scipy.stats.multivariate_normal.logpdf(y, observe @ mean, spread)
        mean, cov = mean + gain @ (y - observe @ mean), cov - gain @ observe @ cov
        return (move @ mean, move @ cov @ move.T + jnp.exp(2 * theta[1]) * eye), term

    return jax.lax.scan(step, (jnp.zeros(model.dim), eye), seen)[1].sum()


def on_a_grid(model, theta, seen):
    x, width = jnp.linspace(-40, 40, 801, retstep=True)

    def step(masses, now):
        masses *= norm.pdf(now[0], model.observe(x), jnp.exp(theta[2]))
        moves = width * norm.pdf(x[:, None], model.move(theta[0], x, now[1]), jnp.exp(theta[1]))
        return moves @ masses / masses.sum(), jnp.log(masses.sum())

    return jax.lax.scan(step, width * norm.pdf(x), (seen, jnp.arange(len(seen))))[1].sum()


def particle_filter(model, predict, thin, theta, seen, key):
    """`predict` turns the predictive mixture into weighted points, and `thin` cuts those down once they are updated."""

    def step(mixture, now):
        y, t, (first, second) = now
        x, weights = predict(*mixture, first)
        logs = jnp.where(weights > 0, norm.logpdf(y[None], model.observe(x), jnp.exp(theta[2])).sum(1), -jnp.inf)
        top = jax.lax.stop_gradient(logs.max())
        weights *= jnp.exp(logs - top)
        x, thinned = thin(x, weights / weights.sum(), second)
        return (thinned, model.move(theta[0], x, t), jnp.exp(2 * theta[1])), top + jnp.log(weights.sum())

    prior = jnp.full(PARTICLES, 1 / PARTICLES), jnp.zeros((PARTICLES, model.dim)), jnp.ones(())
    return jax.lax.scan(step, prior, (seen, jnp.arange(len(seen)), jax.random.split(key, (len(seen), 2))))[1].sum()


def unthinned(x, weights, _):
    return x, weights


def children(weights, means, variance, key, count=CHILDREN):
    means = jnp.repeat(means, count, axis=0)
    return means + variance**0.5 * jax.random.normal(key, means.shape), jnp.repeat(weights, count) / count


def scored_child(weights, means, variance, key):
    """One draw from each component. It stays still, and its weight takes the derivative of its density."""
    x = jax.lax.stop_gradient(children(weights, means, variance, key, count=1)[0])
    logs = norm.logpdf(x, means, variance**0.5).sum(1)
    return x, weights * jnp.exp(logs - jax.lax.stop_gradient(logs))


def systematic(corrected, x, weights, key):
    """If `corrected`, the weights keep their derivatives, as in Ścibior and Wood's stop-gradient resampling."""
    ends = jnp.cumsum(weights)
    rows = jnp.searchsorted(ends, ends[-1] * (jnp.arange(PARTICLES) + jax.random.uniform(key)) / PARTICLES)
    ratios = weights[rows] / jax.lax.stop_gradient(weights[rows]) if corrected else jnp.ones(PARTICLES)
    return x[rows], ratios / PARTICLES


def from_mixture(select, **options):
    def predict(weights, means, variance, key):
        rule = select(hj.GaussianMixture(weights, means, variance, **options), key)
        return rule.points, rule.weights

    return predict, unthinned


def from_rows(select, **options):
    def thin(x, weights, _):
        rule = select(hj.Empirical(x, weights, **options))
        return rule.points, rule.weights

    return children, thin


def methods(model, **options):
    """Each method's `predict` and `thin`. The lengthscale is the deviation of a step, times √d."""
    kernel, pool = hj.RBF(np.exp(model.truth[1]) * model.dim**0.5), hj.Pool(1000)
    herd = functools.partial(hj.herd, kernel, n=PARTICLES)
    sbq = functools.partial(hj.sbq, kernel, n=PARTICLES, weighting="simplex")
    narrow = functools.partial(hj.sbq, hj.RBF(np.exp(model.truth[2])), n=PARTICLES, weighting="simplex", noise=1e-4)
    plain, corrected = (functools.partial(systematic, each) for each in (False, True))
    return {
        "systematic": (functools.partial(children, count=1), plain),
        "systematic, corrected": (functools.partial(children, count=1), corrected),
        "systematic, score function": (scored_child, corrected),
        "herd": from_mixture(lambda mixture, key: herd(mixture, key=key, search=pool), **options),
        "sbq": from_mixture(lambda mixture, key: sbq(mixture, key=key, search=pool, noise=1e-4), **options),
        "sbq, the observation's lengthscale": from_mixture(
            lambda mixture, key: narrow(mixture, key=key, search=pool), **options
        ),
        "cubature": from_mixture(lambda mixture, _: hj.cubature(mixture, PARTICLES), **options),
        "rows: systematic": (children, plain),
        "rows: systematic, corrected": (children, corrected),
        "rows: herd": from_rows(herd, **options),
        "rows: sbq": from_rows(functools.partial(sbq, noise=0.05), **options),
    }


def errors(model, method, seeds):
    """For each data set, the distance from the exact gradient, and the length of that."""
    gradient = jax.jit(jax.grad(functools.partial(particle_filter, model, *method)))
    exact = jax.jit(jax.grad(functools.partial(model.exact, model)))
    runs = [(model.truth, simulate(model, seed), jax.random.key(seed)) for seed in seeds]
    truths = np.array([exact(*run[:2]) for run in runs])
    found = np.array([gradient(*run) for run in runs])
    return *np.linalg.norm([found - truths, truths], axis=2), functools.partial(gradient, *runs[0])


def rows(name, model, labels, seeds):
    for label in labels:
        distances, lengths, gradient = errors(model, methods(model, importance=True)[label], seeds)
        row = {"model": name, "method": label, "not finite": int((~np.isfinite(distances)).sum())}
        row |= {"RMSE": float(np.sqrt(np.mean(distances**2))), "median": float(np.median(distances))}
        row["RMS of the gradient"] = float(np.sqrt(np.mean(lengths**2)))
        start = time.process_time()
        gradient().block_until_ready()
        yield row | {"CPU ms": 1e3 * (time.process_time() - start)}


def main():
    cases = {"informative": linear(1, noise=0.1), "linear-2": linear(2), "linear-5": linear(5), "growth": growth()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=cases, default=list(cases))
    quick = ["systematic", "systematic, score function", "herd", "sbq", "rows: systematic, corrected", "rows: herd"]
    parser.add_argument("--methods", nargs="+", choices=list(methods(linear(1))), default=quick)
    parser.add_argument("--data-sets", type=int, default=10)
    arguments = parser.parse_args()
    seeds = range(200, 200 + arguments.data_sets)
    for name in arguments.models:
        report(f"particle_filter_{name}", list(rows(name, cases[name], arguments.methods, seeds)))


if __name__ == "__main__":
    main()
