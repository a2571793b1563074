"""Sums of kernels, which a model's posterior mean and its sample paths both are. Needs x64 on.

Each is Σⱼ cⱼ k(·, sⱼ) + b, over sites sⱼ. For the mean, the sites are the runs and c = Py, for the values y and their
precision P. A path also has *anchors* among its sites: points where the posterior is drawn jointly.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import linalg

from herdjax.gp.conditioning import TINY
from herdjax.integration.models.families import Family
from herdjax.integration.models.interactions import Halves, in_cached_rows
from herdjax.integration.models.model import Model
from herdjax.numerics.cholesky import nugget
from herdjax.numerics.chunks import in_chunks
from herdjax.numerics.float64 import in_float64

PATHS = 64  # so many leave an error bar unsure by 9%
_GRID_CHUNK = 512  # rows, and so the side of the largest block


class Expansion(NamedTuple):
    """Functions Σⱼ coefficientsⱼ k(·, sitesⱼ) + constants of the coordinates, for one model's kernel k."""

    model: Model
    sites: np.ndarray
    coefficients: np.ndarray  # (functions, sites)
    constants: np.ndarray  # (functions, 1)

    def __call__(self, coordinates: np.ndarray) -> np.ndarray:
        """In shape (functions, points)."""
        at = partial(_kernel_matrix, self.model.family, self.model.log_params, self.sites)
        sums = in_chunks(
            lambda some: np.asarray(at(some)) @ self.coefficients.T, self.model.candidate.sites(coordinates)
        )
        return np.add(sums.T, self.constants, order="C")

    def on_grids(self, coordinates: np.ndarray, left: np.ndarray, right: np.ndarray, side: int) -> np.ndarray:
        """At each mix of one row's `left` factors with another's `right` ones, within each block of `side` rows.

        The kernel is computed for the rows alone, so each of the `side` times as many values costs one dot product.
        """
        functions, blocks = len(self.coefficients), _GRID_CHUNK // side
        sites = self.model.candidate.sites(coordinates).reshape(len(coordinates) // _GRID_CHUNK, _GRID_CHUNK, -1)
        grids = np.empty((functions, len(sites), blocks, side, side))
        for index, some in enumerate(sites):
            halves = jax.device_get(_halves(self.model.family, self.model.log_params, self.sites, some, left, right))
            for grid, coefficients in zip(grids[:, index], self.coefficients, strict=True):
                rows, columns = (each.reshape(blocks, side, -1) for each in (halves.left * coefficients, halves.right))
                np.matmul(rows, columns.mT, out=grid)
                if halves.left_alone is not None:
                    grid += (halves.left_alone @ coefficients).reshape(blocks, side, 1)
                    grid += (halves.right_alone @ coefficients).reshape(blocks, 1, side)
        values = grids.reshape(functions, -1)
        return np.add(values, self.constants, out=values)


def interpolant(model: Model, columns: Any) -> Expansion:
    """The posterior mean of some columns of its values."""
    coefficients, constants = (each[columns] for each in model.interpolant)
    return Expansion(
        model, model.sites, np.pad(coefficients, ((0, 0), (0, len(model.sites) - len(model.values)))), constants
    )


def posterior_errors(model: Model, anchors: np.ndarray, checks: np.ndarray) -> Expansion:
    """`PATHS` draws of f less the posterior mean, at amplitude 1.

    Each is drawn at the `anchors` and interpolated between them, which loses some of its variance. So all are scaled
    to the posterior's size at the `checks`. Models that share the anchors get like draws.
    """
    count, start = len(model.values), len(model.sites)
    sites = np.vstack([model.sites, model.candidate.sites(anchors)])
    prior = in_chunks(partial(_kernel_matrix, model.family, model.log_params, sites), sites[start:]).T
    cross, prior = prior[:count], prior[start:]
    variances, directions = linalg.eigh(model.conditioned.covariance(cross, prior), driver="evd")
    rounding = nugget(prior.diagonal().mean(), count) + 2 * max(-variances[0], 0)
    normals = directions.T @ np.random.default_rng(0).normal(size=(len(anchors), PATHS))
    loads = directions @ (normals / np.sqrt(variances + rounding)[:, None])
    coefficients = np.vstack([-model.conditioned.weights(cross) @ loads, np.zeros((start - count, PATHS)), loads])
    constants = (model.conditioned.level_variance - model.conditioned.level @ cross) @ loads
    draws = Expansion(model, sites, coefficients.T, constants[:, None])
    size = np.sqrt(model.predict(checks, [0])[1] / model.amplitude[0]).mean()
    factor = size / np.sqrt((draws(checks) ** 2).mean(0) + TINY).mean()
    return Expansion(model, sites, factor * draws.coefficients, factor * draws.constants)


# These run on many points, so they are worth the compiler's costlier passes.
@in_float64
def _kernel_matrix(family: Family, log_params: Any, sites: Any, others: Any) -> Any:
    return in_cached_rows(lambda some: family.kernel(log_params).pairwise(some, sites), others)


@in_float64
def _halves(family: Family, log_params: Any, sites: Any, others: Any, left: Any, right: Any) -> Halves:
    kernel: Any = family.kernel(log_params)
    return in_cached_rows(lambda some: kernel.halves(some, sites, left, right), others)
