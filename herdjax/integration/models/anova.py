"""The variance of a sum of kernels on independent coordinates, split among groups of them, in closed form.

This is the functional ANOVA decomposition behind Sobol' indices: f = f₀ + Σᵢ fᵢ(xᵢ) + Σᵢⱼ fᵢⱼ(xᵢ, xⱼ) + …, in which the
terms are uncorrelated, so that their variances add.

A smooth model's coefficients are huge and nearly cancel, so a quadratic form in them would be mostly rounding. The
terms in one and two coordinates are therefore summed before they are squared. Only the far smaller rest is such a form.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from scipy import linalg

from herdjax.integration.models.expansion import Expansion
from herdjax.integration.models.families import Family, PolynomialFamily
from herdjax.integration.models.interactions import Orders
from herdjax.numerics.cholesky import EPSILON
from herdjax.numerics.chunks import compiled

_RANK = 32  # of a coordinate's basis for the pairs: n points resolve about √n functions of each of two


class Variances(NamedTuple):
    """The last axis of each is that of the functions."""

    whole: np.ndarray
    first: np.ndarray  # for each group, of the terms in its coordinates alone
    total: np.ndarray  # and of all the terms that have any of them
    rounding: np.ndarray


class _Decomposition(NamedTuple):
    """For each coordinate, the parts of k(·, site) in orthonormal bases, in shape (basis, sites)."""

    singles: Sequence[np.ndarray]
    factors: Sequence[np.ndarray]  # whose products give the other terms
    level: np.ndarray  # for each site, what multiplies all of its terms
    higher: float = 1.0  # and what multiplies those in three coordinates or more


def variances(
    expansion: Expansion, nodes: np.ndarray, masses: np.ndarray, groups: Sequence[Sequence[int]]
) -> Variances:
    """`nodes` and `masses` have a rule for each coordinate in their columns. `groups` number the kernel's factors."""
    terms = _decomposed(expansion, nodes, masses)
    coefficients = (expansion.coefficients * terms.level).T
    membership = np.array([np.isin(np.arange(len(terms.factors)), group) for group in groups], float)
    first = membership @ [((each @ coefficients) ** 2).sum(0) for each in terms.singles]
    whole, total = first.sum(0), first.copy()
    for (i, left), (j, right) in itertools.combinations(enumerate(map(_compressed, terms.factors)), 2):
        pair = (((left[:, None] * right).reshape(-1, len(coefficients)) @ coefficients) ** 2).sum(0)
        whole += pair
        first += np.outer(membership[:, i] * membership[:, j], pair)
        total += np.outer(np.maximum(membership[:, i], membership[:, j]), pair)

    def form(gram: Any) -> Any:
        return terms.higher**2 * ((gram @ coefficients) * coefficients).sum(0) if np.ndim(gram) else 0.0

    owns = [
        functools.reduce(Orders.times, [Orders(terms.factors[i].T @ terms.factors[i]) for i in each]) for each in groups
    ]
    before, afters = Orders(0.0), list(itertools.accumulate(owns[:0:-1], Orders.times, initial=Orders(0.0)))
    for index, own in enumerate(owns):
        first[index] += form(own.others)
        total[index] += form(own.others_with(before.times(afters.pop())))
        before = before.times(own)
    sizes = np.diagonal(before.others) if np.ndim(before.others) else np.zeros(len(coefficients))
    return Variances(whole + form(before.others), first, total, 4 * EPSILON * terms.higher**2 * sizes @ coefficients**2)


def _decomposed(expansion: Expansion, nodes: np.ndarray, masses: np.ndarray) -> _Decomposition:
    model, sites = expansion.model, expansion.sites
    if isinstance(model.family, PolynomialFamily):  # its sites are orthonormal already
        kernel = jax.device_get(_kernel(model.family, model.log_params))
        polynomials = sites.reshape(len(sites), *kernel.alone.shape)
        # An input with k levels has only k − 1 polynomials. The rest are zero, though they share a coefficient.
        singles, factors = kernel.single_terms(sites) * polynomials.any(0), polynomials * kernel.variances
        return _Decomposition(singles.transpose(1, 2, 0), factors.transpose(1, 2, 0), 1 / kernel.unit, kernel.higher)
    factors = np.asarray(_factors(model.family, model.log_params, sites, model.candidate.sites(nodes)))
    masses = model.candidate.sites(masses).T[:, :, None]
    means = (masses * factors).sum(1, keepdims=True)
    centred = list(np.sqrt(masses) * (factors - means) / means)
    return _Decomposition(centred, centred, means.prod((0, 1)))


def _compressed(factor: np.ndarray) -> np.ndarray:
    """In the leading `_RANK` directions, by a randomised range finder."""
    if len(factor) <= _RANK:
        return factor
    sketch = np.random.default_rng(0).normal(size=(factor.shape[1], _RANK))
    for each in (factor, factor.T, factor):
        sketch = linalg.qr(each @ sketch, mode="economic")[0]
    return sketch.T @ factor


@compiled
def _kernel(family: Family, log_params: Array) -> Any:
    return family.kernel(log_params)


@compiled
def _factors(family: Family, log_params: Array, sites: Array, nodes: Array) -> Array:
    kernel: Any = family.kernel(log_params)
    return 1 - kernel.strength + kernel.strength * kernel.factors(nodes, sites)
