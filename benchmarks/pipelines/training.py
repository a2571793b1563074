"""Variational training with a new rule at each step: the loss that is left, and what a step costs.

python -m benchmarks.pipelines.training [losses] [steps]

Every method gets the same optimiser, at whichever of three learning rates suits it best. The excess loss of a flow is
its KL divergence from a normalised target that it can represent. That of the regression is measured from the optimum of
its ELBO, which one-dimensional quadrature gives.
"""

import functools
import sys
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from scipy import optimize, special

import herdjax as hj
from benchmarks.cubature.rules import sobol
from benchmarks.harness import report

STEPS, SEEDS, RATES, WIDTH = 3000, 4, (0.003, 0.01, 0.03), 32


class Task(NamedTuple):
    dim: int
    n: int
    start: Any  # from a key to parameters
    loss: Any  # of the parameters and one standard normal point
    excess: Any


def flow(dim, n):
    """A RealNVP of four layers, fitted to a chain in which each odd coordinate waves about the one before."""

    def start(key):
        shapes = [(dim, WIDTH), (WIDTH,)]
        layers = [
            [jax.random.normal(k, s) for k, s in zip(pair, shapes, strict=True)]
            for pair in jax.random.split(key, (4, 2))
        ]
        return [(w / dim**0.5, b / 2, jnp.zeros((WIDTH, 2 * dim)), jnp.zeros(2 * dim)) for w, b in layers]

    def loss(layers, z):
        log_q = -z @ z / 2
        for index, (w, b, v, c) in enumerate(layers):
            moves = (np.arange(dim) + index + 1) % 2
            scale, shift = jnp.split(jnp.tanh((z * (1 - moves)) @ w + b) @ v + c, 2)
            scale = jnp.tanh(scale) * moves
            z, log_q = z * jnp.exp(scale) + shift * moves, log_q - scale.sum()
        even, odd = z[::2] / 1.2, (z[1::2] - 1.5 * jnp.sin(z[::2])) / 0.6
        return log_q + (even @ even + odd @ odd) / 2 + dim / 2 * np.log(1.2 * 0.6)

    draws = special.ndtri(sobol(dim, 2**15, 0)).astype(np.float32)

    @jax.jit
    def excess(layers):
        log_ratios = jax.vmap(loss, (None, 0))(layers, draws)
        return (log_ratios + jnp.expm1(-log_ratios)).mean()  # the second term has mean zero, and removes most noise

    return Task(dim, n, start, loss, excess)


def regression(dim, n, rows=400):
    """A Bayesian logistic regression, with a Gaussian of full covariance."""
    rng = np.random.default_rng(5)
    features = rng.normal(size=(rows, dim)) * 2 / dim**0.5
    features *= np.where(rng.random(rows) < special.expit(features @ rng.normal(size=dim)), 1, -1)[:, None]
    nodes, masses = special.roots_hermitenorm(40)

    def unpack(parameters):
        mean, log_scales, lower = parameters
        root = jnp.tril(lower, -1) / dim**0.5 + jnp.diag(jnp.exp(log_scales))
        return mean, root, (mean @ mean + (root**2).sum()) / 2 - log_scales.sum()

    def loss(parameters, z):
        mean, root, penalty = unpack(parameters)
        return jax.nn.softplus(-(features.astype(z.dtype) @ (mean + root @ z))).sum() + penalty

    def exact(parameters):
        mean, root, penalty = unpack(parameters)
        margins = (features @ mean)[:, None] + jnp.linalg.norm(features @ root, axis=1)[:, None] * nodes
        return jax.nn.softplus(-margins).sum(0) @ masses / masses.sum() + penalty

    def start(_):
        return jnp.zeros(dim), jnp.full(dim, -1.0), jnp.zeros((dim, dim))

    with jax.enable_x64(True):
        flat, unravel = ravel_pytree(start(None))
        objective = jax.jit(jax.value_and_grad(lambda flat: exact(unravel(flat))))
        least = optimize.minimize(objective, flat, jac=True, method="L-BFGS-B", options={"ftol": 1e-15}).fun

    def excess(parameters):
        with jax.enable_x64(True):
            return float(exact(jax.tree.map(lambda a: np.asarray(a, float), parameters))) - least

    return Task(dim, n, start, loss, excess)


def methods(task):
    """For each, the loss as a function of the parameters and a key."""
    normal, net = hj.Gaussian(np.zeros(task.dim), 1.0), (sobol(task.dim, task.n, 0) * 2**32).astype(np.uint32)

    def over(points):
        return lambda parameters, key: jax.vmap(task.loss, (None, 0))(parameters, points(key)).mean()

    def shifted(key, n=task.n):
        """A digital shift of one scrambled net: as accurate as a new scramble, and the cheapest way to get it."""
        digits = (net[:n] ^ jax.random.bits(key, (task.dim,), jnp.uint32)) >> 9
        return jax.scipy.special.ndtri((digits + 0.5) / 2**23)

    return {
        "random": over(lambda key: jax.random.normal(key, (task.n, task.dim))),
        "Sobol'": over(shifted),
        "mirrored Sobol'": over(lambda key: jnp.vstack([half := shifted(key, task.n // 2), -half])),
        "cubature": lambda p, key: hj.cubature(normal, task.n, key=key).integrate(functools.partial(task.loss, p)),
        "expect": lambda p, key: hj.expect(functools.partial(task.loss, p), normal, task.n, key=key).mean,
    }


def trainer(task, loss):
    @jax.jit
    def train(key, rate, steps):
        def step(index, state):
            slope = jax.grad(loss)(state[0], jax.random.fold_in(key, index))
            updates, moments = adam.update(slope, state[1])
            decay = rate * (1 + jnp.cos(np.pi * index / steps)) / 2
            return jax.tree.map(lambda p, u: p - decay * u, state[0], updates), moments

        adam, parameters = optax.scale_by_adam(), task.start(jax.random.fold_in(key, 2**31 - 1))
        return jax.lax.fori_loop(0, steps, step, (parameters, adam.init(parameters)))[0]

    return train


def timed(trainers, steps=500, repeats=7):
    """Each one's seconds to compile and seconds for a step. They take turns, so that all meet the same machine."""
    times = {name: [] for name in trainers}
    for _ in range(1 + repeats):
        for name, train in trainers.items():
            began = time.perf_counter()
            jax.block_until_ready(train(jax.random.key(0), 0.01, steps))
            times[name].append(time.perf_counter() - began)
    return {name: (each[0] - min(each), min(each) / steps) for name, each in times.items()}


def tasks():
    return {"flow, d = 2": flow(2, 16), "flow, d = 10": flow(10, 32), "regression, d = 50": regression(50, 128)}


def losses():
    for name, task in tasks().items():
        trainers = {method: trainer(task, loss) for method, loss in methods(task).items()}
        times = timed(trainers)

        def excess(method, rate, steps, task=task, trainers=trainers):
            return np.mean([task.excess(trainers[method](jax.random.key(seed), rate, steps)) for seed in range(SEEDS)])

        for method in trainers:
            loss, rate = min((np.nan_to_num(excess(method, rate, STEPS), nan=np.inf), rate) for rate in RATES)
            steps = round(STEPS * times["Sobol'"][1] / times[method][1])
            row = {"task": name, "n": task.n, "method": method, "rate": rate, "excess loss": float(loss)}
            yield row | {"in Sobol's time": float(excess(method, rate, steps)), "µs a step": 1e6 * times[method][1]}


def steps():
    """The time of a step, over that of one with `jax.random.normal`, and the seconds that the first call adds."""
    for dim, n in [(2, 16), (2, 256), (10, 32), (10, 256), (50, 32), (50, 128), (200, 16), (200, 512)]:
        task = flow(dim, n)
        times = timed({name: trainer(task, loss) for name, loss in methods(task).items() if "Sobol'" not in name}, 200)
        first, plain = times.pop("random")
        row = {"d": dim, "n": n, "random, µs": 1e6 * plain, **{name: each[1] / plain for name, each in times.items()}}
        yield row | {"first call, s": first, "cubature adds, s": times["cubature"][0] - first}


if __name__ == "__main__":
    for part in sys.argv[1:] or ["losses", "steps"]:
        report(f"training_{part}", list(globals()[part]()))
