"""An estimate's error, from its shifts when each point or block is left out in turn.

This is the jackknife: see Efron and Stein, "The jackknife estimate of variance" (1981).
"""

from statistics import NormalDist

import jax.numpy as jnp
from jax import Array

_Z = NormalDist().inv_cdf(0.975)


def jackknife_variance(shifts: Array) -> Array:
    """The jackknife's squared error for each column, widened so that ± 1.96 of its root is Student's 95% interval.

    It is the variance Σ shifts² plus the squared bias (Σ shifts)², which shows where the outermost points are all
    predicted too high or too low. The degrees of freedom are Satterthwaite's, with each square's variance estimated
    from the squares: about the number of rows for normal shifts, and 1 where the sum rests on one shift.
    """
    squares = shifts**2
    total = squares.sum(0)
    is_positive = total > 1e-150
    shares = jnp.where(is_positive[None], squares, 1) / jnp.where(is_positive, total, 1)[None]
    freedom = jnp.clip(3 / (shares**2).sum(0) - 2, 1, max(len(shifts) - 1, 1))
    return (total + shifts.sum(0) ** 2) * _student_factor(freedom) ** 2


def _student_factor(freedom: Array) -> Array:
    """Student's 97.5% quantile over the normal one: Fisher's expansion, to second order in 1 / freedom."""
    return 1 + (_Z**2 + 1) / (4 * freedom) + (5 * _Z**4 + 16 * _Z**2 + 3) / (96 * freedom**2)
