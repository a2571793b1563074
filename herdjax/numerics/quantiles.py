"""Quantiles of the gamma, beta and Student's t distributions in JAX, at normal deviates z. They need x64 on.

The log of a gamma variable and the logit of a beta one have log-concave densities, so Newton's method on the log of a
tail's probability converges from any start at which that does not underflow, and bisection finds one. Derivatives
follow from differentiating the equation, as in Figurnov, Mohamed and Mnih (2018),
"Implicit Reparameterization Gradients".
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special, stats

# Of t, whether the upper tail is meant, and the parameters: the tail's probability, and the log density.
Tail = Callable[..., tuple[Array, Array]]

_LARGEST_LOG = 700.0  # its exponential is still a float
_MOST_STEPS, _TOLERANCE = 60, 1e-11
_DIFFERENCE = 1e-5  # of a parameter: JAX cannot differentiate the incomplete beta function in them


def gamma_quantile(z: Array, shape: Array) -> Array:
    start = special.digamma(shape) + z * jnp.sqrt(special.polygamma(1, shape))
    return jnp.exp(_solve(_log_gamma_tail, z, (shape,), start))


def beta_quantile(z: Array, a: Array, b: Array) -> Array:
    return jax.nn.sigmoid(beta_logit(z, a, b))


def student_quantile(z: Array, df: Array) -> Array:
    """df / (df + t²) is a beta variable, whose lower tail is both tails of t."""
    both_tails = jnp.minimum(2 * special.ndtr(-jnp.abs(z)), 1 - 1e-15)
    return jnp.sign(z) * jnp.sqrt(df) * jnp.exp(-beta_logit(special.ndtri(both_tails), df / 2, jnp.array(0.5)) / 2)


def beta_logit(z: Array, a: Array, b: Array) -> Array:
    start = special.digamma(a) - special.digamma(b) + z * jnp.sqrt(special.polygamma(1, a) + special.polygamma(1, b))
    return _solve(_logit_beta_tail, z, (a, b), start)


def _log_gamma_tail(t: Array, is_upper: Array, shape: Array) -> tuple[Array, Array]:
    x = jnp.exp(t)
    mass = jnp.where(is_upper, special.gammaincc(shape, x), special.gammainc(shape, x))
    return mass, shape * t - x - special.gammaln(shape)


def _logit_beta_tail(t: Array, is_upper: Array, a: Array, b: Array) -> tuple[Array, Array]:
    t, a, b = jnp.where(is_upper, -t, t), jnp.where(is_upper, b, a), jnp.where(is_upper, a, b)
    # Where sigmoid(t) is near 1, it has lost the digits that its complement keeps.
    is_high = t > jnp.maximum(jnp.log(a / b), 0)
    near = special.betainc(
        jnp.where(is_high, b, a), jnp.where(is_high, a, b), jax.nn.sigmoid(jnp.where(is_high, -t, t))
    )
    log_beta = special.gammaln(a) + special.gammaln(b) - special.gammaln(a + b)
    return jnp.where(is_high, 1 - near, near), a * jax.nn.log_sigmoid(t) + b * jax.nn.log_sigmoid(-t) - log_beta


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve(tail: Tail, z: Array, parameters: tuple[Array, ...], start: Array) -> Array:
    """The t beyond which lies as much probability as beyond z."""
    wanted, sign = special.log_ndtr(-jnp.abs(z)), jnp.where(z > 0, -1.0, 1.0)

    def step(state: tuple) -> tuple:
        t, _, low, high, count = state
        mass, log_density = tail(t, z > 0, *parameters)
        shortfall = sign * (wanted - jnp.log(mass))
        low, high = jnp.where(shortfall > 0, t, low), jnp.where(shortfall > 0, high, t)
        newton = t + shortfall * jnp.exp(jnp.log(mass) - log_density)
        return jnp.where((low <= newton) & (newton <= high), newton, (low + high) / 2), t, low, high, count + 1

    def is_moving(state: tuple) -> Array:
        return (jnp.abs(state[0] - state[1]) > _TOLERANCE).any() & (state[-1] < _MOST_STEPS)

    start, largest = jnp.clip(start, -_LARGEST_LOG, _LARGEST_LOG), jnp.full(start.shape, _LARGEST_LOG)
    return jax.lax.while_loop(is_moving, step, (start, start + 1, -largest, largest, 0))[0]


@_solve.defjvp
def _(tail: Tail, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (z, parameters, *_), (z_dot, parameters_dot, *_) = primals, tangents
    t, sign = _solve(tail, *primals), jnp.where(z > 0, -1.0, 1.0)
    log_density = tail(t, z > 0, *parameters)[1]
    t_dot = jnp.exp(stats.norm.logpdf(z) - log_density) * z_dot
    for index, (value, dot) in enumerate(zip(parameters, parameters_dot, strict=True)):
        step = _DIFFERENCE * jnp.minimum(value, jnp.sqrt(value))
        above, below = (
            tail(t, z > 0, *parameters[:index], value + shift, *parameters[index + 1 :])[0] for shift in (step, -step)
        )
        t_dot -= sign * (above - below) / (2 * step) * jnp.exp(-jnp.maximum(log_density, -_LARGEST_LOG)) * dot
    return t, t_dot
