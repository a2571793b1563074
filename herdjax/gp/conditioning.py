"""A Gaussian process with an unknown constant mean, conditioned on where it was observed.

This is ordinary kriging. With the mean integrated out, observations of covariance K have the precision
P = K⁻¹ − K⁻¹11ᵀK⁻¹ / 1ᵀK⁻¹1, and the residual of value i when it is left out is (Py)ᵢ / Pᵢᵢ.

It keeps an explicit root of the precision, so that thousands of predictions, every leave-one-out residual and the
likelihood are matrix products, in NumPy too. `GramSystem` solves for one set of weights instead, under any constraint.
"""

from types import ModuleType
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from scipy.linalg import lapack

from herdjax.numerics.cholesky import inverse_factor

TINY = 1e-300  # keeps a divisor off zero


class Conditioned(NamedTuple):
    """All that follows from the covariance K of n observations. It holds JAX or NumPy arrays, and no values.

    Values have shape (n, outputs), and `cross` is the covariance of each observation with each of m new quantities.
    """

    root: Any  # R, where RRᵀ is the precision of the values once their mean is removed
    level: Any  # the weights that estimate that mean
    level_variance: Any
    log_volume: Any  # log |K| + log 1ᵀK⁻¹1: the part of the likelihood that no value enters

    @classmethod
    def on(cls, covariance: Any, *, zero_mean: bool = False) -> Self:
        """NaN unless it is positive definite. With `zero_mean` the mean is known to be zero, as for free weights."""
        if isinstance(covariance, np.ndarray):
            upper, failure = lapack.dpotrf(covariance)
            upper = upper * np.nan if failure else upper
            return cls.of_factor(lapack.dtrtri(upper)[0], upper.diagonal(), np)
        inverse, diagonal = inverse_factor(covariance)
        if zero_mean:
            return cls(inverse, jnp.zeros_like(diagonal), 0.0, 2 * jnp.log(diagonal).sum())
        return cls.of_factor(inverse, diagonal, jnp)

    @classmethod
    def of_factor(cls, inverse: Any, diagonal: Any, xp: ModuleType) -> Self:
        """From L⁻ᵀ and the diagonal of L, where LLᵀ = K. `xp` is NumPy, or JAX's."""
        ones = inverse.sum(0)
        total = ones @ ones
        level = inverse @ ones / total
        return cls(inverse - xp.outer(level, ones), level, 1 / total, 2 * xp.log(diagonal).sum() + xp.log(total))

    def whitened(self, values: Any) -> Any:
        return self.root.T @ values

    def weights(self, cross: Any) -> Any:
        """The sum-to-one weights that predict each new quantity, in shape (n, m)."""
        return self.root @ self.whitened(cross) + self.level[:, None]

    def predict(self, cross: Any, values: Any) -> Any:
        return cross.T @ (self.root @ self.whitened(values)) + (self.level @ values)[None]

    def explained(self, cross: Any) -> Any:
        """How much the observations lower each new quantity's variance."""
        return (self.whitened(cross) ** 2).sum(0) + 2 * self.level @ cross - self.level_variance

    def covariance(self, cross: Any, prior: Any) -> Any:
        """Of the new quantities, given the observations."""
        whitened, levels = self.whitened(cross), self.level @ cross
        return prior - whitened.T @ whitened - levels[:, None] - levels[None] + self.level_variance

    @property
    def loo_variances(self) -> Any:
        """The variance of each observation given all the others."""
        return 1 / (self.root**2).sum(1)

    def loo_residuals(self, values: Any) -> Any:
        """The error in predicting each value from all the others."""
        return self.root @ self.whitened(values) * self.loo_variances[:, None]
