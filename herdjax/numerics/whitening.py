"""Whitening by the symmetric root of a covariance matrix, in NumPy or JAX.

A covariance C = V Λ Vᵀ has its principal axes in the columns of V, and their variances on the diagonal of Λ. Standard
rows z get that covariance as z V Λ^½ Vᵀ, and centred rows x lose it as x V Λ^−½ Vᵀ. Of all whitenings, this one leaves
each coordinate nearest to its own (Kessy, Lewin and Strimmer, "Optimal whitening and decorrelation", 2018).

Where columns differ in their units, take the axes of their `correlations`:

    matrix, units = correlations(covariance)
    axes = PrincipalAxes.of(matrix)
    x = z @ axes.root() * units
    z = x / units @ axes.inverse_root()
"""

from typing import Any, NamedTuple, Self

from herdjax.numerics.arrays import linear_algebra, namespace

SINGULAR = 1e-12  # an axis of a correlation matrix with less variance than this is only rounding


class PrincipalAxes(NamedTuple):
    """Eigenvectors have no derivative where two variances are equal, so differentiate a Cholesky factor instead."""

    variances: Any  # `of` gives them in rising order. Rounding may leave the least slightly negative.
    directions: Any  # one in each column

    @classmethod
    def of(cls, covariance: Any) -> Self:
        return cls(*linear_algebra(covariance).eigh(covariance))

    def stretch(self, factors: Any) -> Any:
        """The symmetric matrix that scales each axis by its factor."""
        return (self.directions * factors[None]) @ self.directions.T

    def root(self) -> Any:
        return self.stretch(self.variances * self.inverse_deviations())

    def inverse_root(self, least: float = SINGULAR) -> Any:
        """The pseudo-inverse of `root`: it drops every axis whose variance is not over `least`."""
        return self.stretch(self.inverse_deviations(least))

    def inverse_deviations(self, least: float = SINGULAR) -> Any:
        """1 / √variance for each axis, or 0 where the variance is not over `least`."""
        return namespace(self).where(self.variances > least, self.variances, float("inf")) ** -0.5


def correlations(covariance: Any) -> tuple[Any, Any]:
    """The covariance in standard units, and those units. A constant column keeps its zeros, and has the unit 1."""
    xp, variances = namespace(covariance), covariance.diagonal()
    units = xp.sqrt(xp.where(variances > 0, variances, 1))
    return covariance / xp.outer(units, units), units
