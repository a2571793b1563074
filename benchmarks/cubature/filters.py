"""Sigma-point filters, with each rule in the prediction and the update."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import herdjax as hj
from benchmarks.cubature.rules import RULES
from benchmarks.harness import time_call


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
