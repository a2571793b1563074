"""Families whose parameters may be traced. Concrete ones are SciPy's, and traced ones transform normals."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr, ndtr, ndtri
from jax.tree_util import Partial
from jaxtyping import ArrayLike

from herdjax.measures.base import Map, Measure, Save, as_measure, reads
from herdjax.measures.coordinates import Coordinates
from herdjax.measures.parametric import Gaussian
from herdjax.measures.transformed import Transformed
from herdjax.numerics.checks import as_floats, is_traced
from herdjax.numerics.float64 import in_float64, strictly_inside
from herdjax.numerics.moments import Moments
from herdjax.numerics.quantiles import beta_logit, beta_quantile, gamma_quantile, student_quantile


class Family(NamedTuple):
    scipy_name: str
    scipy_arguments: Callable[..., tuple[Any, ...]] = lambda *parameters: parameters
    quantile: Callable[..., Array] | None = None  # of the parameters and then normal deviates; None if it is discrete

    def measure(self, name: str, shape: tuple[int, ...], *parameters: Any) -> Measure:
        """Independent variables, with the parameters broadcast to this shape and flattened."""
        from scipy import stats  # slow to import

        if is_traced(parameters):
            if self.quantile is None:
                raise TypeError(
                    f"{name} is discrete, so its parameters cannot be traced. Use hj.Empirical on its levels."
                )
            flat = [jnp.broadcast_to(as_floats(each, name), shape).ravel() for each in parameters]
            return Transformed(Gaussian(np.zeros(len(flat[0]))), Partial(self.quantile, *flat))
        rows = np.column_stack([np.broadcast_to(np.asarray(each, float), shape).ravel() for each in parameters])
        distributions = [getattr(stats, self.scipy_name)(*self.scipy_arguments(*row)) for row in rows]
        return as_measure(distributions if shape else distributions[0], name)


def _located(standard: Callable[[Array], Array]) -> Callable[..., Array]:
    return in_float64(lambda loc, scale, z: loc + scale * standard(z))


def _open_ended(high: float, quantile: Callable[..., Array]) -> Callable[..., Array]:
    """The quantile function, compiled and kept inside (0, high): much of the mass may lie within rounding of an end."""
    compiled = in_float64(quantile)
    return lambda *arguments: strictly_inside(compiled(*arguments), 0, high)


BETA = Family("beta", quantile=_open_ended(1, lambda a, b, z: beta_quantile(z, a, b)))
FAMILIES = {
    "Bernoulli": Family("bernoulli"),
    "Beta": BETA,
    "Binomial": Family("binom"),
    "Cauchy": Family("cauchy", quantile=_located(lambda z: jnp.sign(z) / jnp.tan(np.pi * ndtr(-abs(z))))),
    "Exponential": Family("expon", lambda rate: (0, 1 / rate), lambda rate, z: -log_ndtr(-z) / rate),
    "Gamma": Family(
        "gamma", lambda a, rate: (a, 0, 1 / rate), _open_ended(np.inf, lambda a, rate, z: gamma_quantile(z, a) / rate)
    ),
    "Gumbel": Family("gumbel_r", quantile=_located(lambda z: -jnp.log(-log_ndtr(z)))),
    "HalfCauchy": Family("halfcauchy", lambda s: (0, s), in_float64(lambda s, z: s / jnp.tan(np.pi / 2 * ndtr(-z)))),
    "HalfNormal": Family("halfnorm", lambda s: (0, s), in_float64(lambda s, z: -s * ndtri(ndtr(-z) / 2))),
    "Laplace": Family("laplace", quantile=_located(lambda z: -jnp.sign(z) * (log_ndtr(-abs(z)) + np.log(2)))),
    "Logistic": Family("logistic", quantile=_located(lambda z: log_ndtr(z) - log_ndtr(-z))),
    "LogNormal": Family("lognorm", lambda mu, s: (s, 0, np.exp(mu)), lambda mu, s, z: jnp.exp(mu + s * z)),
    "Normal": Family("norm"),
    "Poisson": Family("poisson"),
    "StudentT": Family("t", quantile=in_float64(lambda df, loc, scale, z: loc + scale * student_quantile(z, df))),
    "Uniform": Family("uniform", lambda low, high: (low, high - low)),
}


class Dirichlet(Transformed):
    """Fractions that sum to 1. Each takes an independent beta share of what the earlier ones left."""

    has_exact_moments = True
    concentration: Any

    def __init__(self, concentration: ArrayLike) -> None:
        self.concentration = a = as_floats(concentration, "concentration")
        if a.ndim != 1 or len(a) < 2:
            raise ValueError(f"A Dirichlet distribution takes one vector of two or more concentrations, not {a.shape}.")
        later = a[::-1].cumsum()[::-1]
        super().__init__(BETA.measure("The Dirichlet distribution", (len(a) - 1,), a[:-1], later[1:]), _fractions)

    def moments(self, *, full: bool = False, xp: Any = jnp) -> Moments:
        total = (a := xp.asarray(self.concentration, float)).sum()
        return Moments.of(a / total, (xp.diag(a) * total - xp.outer(a, a)) / (total**2 * (total + 1)), full, xp)

    def split(self) -> tuple[Measure, Map]:
        """From normal deviates in one step, since a share that has been rounded to 1 would leave nothing."""
        return Gaussian(np.zeros(self.dim - 1)), Partial(_fractions_at, self.concentration)

    def inverse(self, base: Coordinates) -> Map:
        return _shares

    def description(self, save: Save) -> Any:
        return {"herdjax": "Dirichlet", "fields": {"concentration": save(self.concentration)}}


def _fractions(shares: Array) -> Array:
    return jnp.append(shares, 1) * jnp.append(1, jnp.cumprod(1 - shares))


@partial(_open_ended, 1)
def _fractions_at(a: Array, z: Array) -> Array:
    logits = beta_logit(z, a[:-1], a[::-1].cumsum()[::-1][1:])
    return jnp.exp(jnp.append(jax.nn.log_sigmoid(logits), 0) + jnp.append(0, jax.nn.log_sigmoid(-logits).cumsum()))


def _shares(fractions: Array) -> Array:
    return (fractions / jnp.maximum(fractions[::-1].cumsum()[::-1], 1e-300))[:-1]


@reads
def _from_scipy(given: Any, name: str) -> Measure | None:
    return Dirichlet(given.alpha) if type(given).__name__ == "dirichlet_frozen" else None
