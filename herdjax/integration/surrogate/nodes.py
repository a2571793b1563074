"""Points at which to evaluate a surrogate. Those of equal mass come in sections, whose spread shows their error."""

from typing import Any

import numpy as np
from scipy import special

from herdjax.integration.models.expansion import Expansion
from herdjax.integration.models.families import PolynomialFamily
from herdjax.integration.models.model import Model
from herdjax.integration.spaces import IndependentSpace, Space
from herdjax.integration.surrogate.paths import Functions
from herdjax.integration.warped import SECTIONS
from herdjax.numerics.moments import Sample
from herdjax.numerics.sampling import normal_net, resampled

MOST_VALUES = 2**23  # of all outputs together
ROWS = 2**15  # at which kernels are evaluated
_NARROWEST = 16  # a grid with a shorter side is slower than new nodes
_LEFT_SHARE = 1 / 3  # of the variance: a grid's left half is the fewest inputs that hold this much
_TAIL_DEVIATES = 3.5, 7.0  # from where `nodes` give out, to where a probability of 1 − p loses its digits
_ROUGH_ERROR = 0.03  # a model whose relative error is larger gains nothing from a grid


def nodes(space: Space, count: int, seed: int) -> np.ndarray:
    return space.draws(count, seed) if space.support is None else space.support.points[_picks(space, count)]


def tail_nodes(space: Space, count: int, seed: int) -> Sample:
    """An importance sample of the far tails, one coordinate at a time. Those of rows have no mass: `nodes` has them."""
    if space.support is not None:
        return Sample(nodes(space, count, seed), np.zeros(count))
    net = normal_net(count, space.dim + 1, seed + 3)
    normals, (near, far) = net[:, 1:].copy(), _TAIL_DEVIATES
    places = special.ndtr(net[:, 0]) * 2 * space.dim  # the whole part picks a tail, and the rest a place in it
    tails, deviates = places.astype(int), near + (far - near) * (places % 1)
    normals[np.arange(count), tails // 2] = deviates * (-1) ** tails
    densities = np.exp(-(deviates**2) / 2) / np.sqrt(2 * np.pi)
    return Sample(space.from_normal(normals), densities * (far - near) * 2 * space.dim / count)


def large_sample(functions: Functions, relative_error: float, importance: np.ndarray) -> np.ndarray:
    """The ensemble's mean at as many nodes as are worth their time, in shape (outputs, nodes).

    `importance` is roughly the share of the variance that each coordinate's group has.
    """
    ensemble, space = functions.ensemble, functions.ensemble.space
    seed, room = ensemble.seed + 2, max(ROWS // 4, 1 << (MOST_VALUES // len(ensemble.runs) | 1).bit_length() - 1)
    if space.support is not None:  # few rows cost little, however often they are repeated
        count = min(room, ROWS * (2 if len(space.support.masses) > 2 * ROWS else 2 * _NARROWEST))
        rows, copies = np.unique(_picks(space, count), return_inverse=True)
        points = space.support.points[rows]
        return functions.mean(lambda mean: mean(points), len(rows))[:, copies]
    groups = [[index] for index in range(space.dim)] if space.is_product else [g.coordinates for g in space.groups]
    groups = sorted(map(list, filter(None, groups)), key=lambda group: -importance[group].mean())
    side, is_split = room // ROWS, isinstance(space, IndependentSpace) and len(groups) > 1
    if not (is_split and side >= _NARROWEST and relative_error < _ROUGH_ERROR):
        coordinates = space.draws(min(room, 2 * ROWS), seed)
        return functions.mean(lambda mean: mean(coordinates), len(coordinates))
    # Averaging over either half smooths an event's edge for the other's net, so both must matter.
    shares = np.cumsum([importance[group].mean() for group in groups])
    cut = min(int(np.searchsorted(shares, _LEFT_SHARE * shares[-1])) + 1, len(groups) - 1)
    halves, normals = (np.concatenate(groups[:cut]), np.concatenate(groups[cut:])), np.empty((ROWS, space.dim))
    for index, half in enumerate(halves):
        normals[:, half] = normal_net(ROWS, len(half), seed + index)
    # Blocks paired in the nets' own order would err alike in every section, and so hide their error.
    blocks = np.random.default_rng(seed).permuted(np.arange(ROWS // side).reshape(SECTIONS, -1), axis=1).ravel()
    normals[:, halves[0]] = normals[:, halves[0]].reshape(len(blocks), -1)[blocks].reshape(ROWS, -1)
    coordinates = space.from_normal(normals)

    def on_grids(mean: Expansion) -> np.ndarray:
        factors = factors_of(space, mean.model)
        return mean.on_grids(coordinates, factors[halves[0]], factors[halves[1]], side)

    return functions.mean(on_grids, room)


def factors_of(space: Any, model: Model) -> np.ndarray:
    """Which of the kernel's factors each coordinate is."""
    return np.arange(space.dim) if isinstance(model.family, PolynomialFamily) else space.order.argsort()


def _picks(space: Space, count: int) -> np.ndarray:
    assert space.support is not None
    return resampled(space.support.masses, count).reshape(-1, SECTIONS).T.ravel()
