"""The pool's kernel and means, changed so that optimal weights answer to `focus`, `strata` and `keep`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from herdjax.compression.pool import Problem, Tabulated
from herdjax.kernels import Kernel
from herdjax.numerics.tiles import weighted_self_sums

# With a focus, the data as it is still counts this much. A third of it left tails no better than random rows', and
# five times as much raised a CVaR portfolio's regret by a fifth.
UNFOCUSED = 0.1
# Costs, over the kernel's mean diagonal.
MEANS = 4.0  # with a focus, of the unfocused means, which are then about as exact as without one
STRATUM_SHARES = 1e4  # leaves a stratum's share a few parts in 1e5 out, to be rescaled; more would cost digits
STRATUM_MEANS = 5e-4  # enough that a stratum's few rows are typical of it, and too little to cost the whole


class Targets(NamedTuple):
    """For the rows of the pool."""

    weights: Array
    focus: tuple[Array, Array, Array] | None  # their densities, values of unfocused mean zero, and unfocused weights
    strata: tuple[Array, Array, Array] | None  # their strata, the shares of those, and their offsets from the centres
    floors: tuple[Array, Array] | None  # some positions, and the least weight of each


class _SteeredSite(NamedTuple):
    base: Array
    density: Array
    stratum: Array
    overall: Array
    within: Array


class Steered(Kernel):
    """(g g′ + c) k(x, x′) + f·f′ + [s = s′] u·u′: of densities g, features f, strata s and features u within them."""

    base: Kernel
    cuts: tuple[int, ...] = eqx.field(static=True)
    dtype: Any = eqx.field(static=True)  # of the base's sites, which may be positions in a matrix

    def _parts(self, sites: Array) -> _SteeredSite:
        base, *others = jnp.split(sites, self.cuts, axis=1)
        return _SteeredSite(base.astype(self.dtype), *others)

    def _with(self, values: Array, a: _SteeredSite, b: _SteeredSite) -> Array:
        if a.density.size:
            values = (a.density * b.density.T + UNFOCUSED) * values + a.overall @ b.overall.T
        return values + jnp.where(a.stratum == b.stratum.T, a.within @ b.within.T, 0) if a.stratum.size else values

    def evaluate(self, x: Array, y: Array) -> Array:
        return self.pairwise(x[None], y[None])[0, 0]

    def pairwise(self, xs: Array, ys: Array) -> Array:
        a, b = self._parts(xs), self._parts(ys)
        return self._with(self.base.pairwise(a.base, b.base), a, b)

    def reduce_tile(self, xs: Array, ys: Array, reduce: Callable[[Array], Any]) -> Any:
        a, b = self._parts(xs), self._parts(ys)
        return reduce(self._with(self.base.reduce_tile(a.base, b.base, lambda values: values), a, b))

    def diagonal(self, xs: Array) -> Array:
        own = self._parts(xs)
        base = self.base.diagonal(own.base) * (own.density**2 + UNFOCUSED).prod(1)
        return base + (own.overall**2).sum(1) + (own.within**2).sum(1)


def steered(problem: Problem, targets: Targets, is_default: bool) -> Problem:
    """With floors, the weights sought are those beyond them, scaled to sum to 1."""
    kernel, sites, means = problem
    scale, none = targets.weights @ kernel.diagonal(sites) + 1e-100, jnp.zeros((len(sites), 0))
    parts = _SteeredSite(sites.astype(float), none, none, none, none)
    if targets.focus is not None:
        density, overall, unfocused = targets.focus
        as_given = (
            kernel.matrix @ unfocused if isinstance(kernel, Tabulated) else weighted_self_sums(kernel, sites, unfocused)
        )
        means = density * means + UNFOCUSED * as_given
        parts = parts._replace(density=density[:, None], overall=(MEANS * scale) ** 0.5 * overall)
    if targets.strata is not None:
        strata, shares, offsets = targets.strata
        within = jnp.hstack(
            [jnp.full((len(sites), 1), STRATUM_SHARES**0.5), STRATUM_MEANS**0.5 * offsets if is_default else none]
        )
        parts = parts._replace(stratum=strata[:, None].astype(float), within=within * (scale / shares[:, None]) ** 0.5)
        # The mean of that term is the same everywhere, STRATUM_SHARES × scale.
        means = means + STRATUM_SHARES * scale
    if targets.focus is not None or targets.strata is not None:
        widths = [part.shape[1] for part in parts]
        kernel = Steered(kernel, tuple(sum(widths[:end]) for end in range(1, len(widths))), sites.dtype)
        sites = jnp.hstack(parts)
    if targets.floors is not None:
        positions, floors = targets.floors
        means = (means - kernel.row_sums(sites, sites[positions], floors)) / jnp.maximum(1 - floors.sum(), 1e-12)
    return Problem(kernel, sites, means)
