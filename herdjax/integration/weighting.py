"""Weights that make any runs a sample of the measure, wherever a design or a user has put them."""

import numpy as np
from scipy.spatial.distance import cdist

from herdjax.integration.spaces import Space
from herdjax.measures.charts import EDGE
from herdjax.numerics.chunks import in_chunks
from herdjax.numerics.moments import Sample

_RAKES = 8
_BINS = np.array([1, _RAKES / 2, _RAKES - 1]) / _RAKES
_PROBE_MASS = 0.01  # of a run's share: only a probe is likely to lie in so little of an input's tail


def sample_weights(space: Space, coordinates: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """The share of the `nodes` nearest to each run, raked until a few bins of each coordinate have their own mass.

    In many dimensions the central runs are nearest to too much. Raking is Deming and Stephan's (1940) iterative
    proportional fitting.
    """
    weights = nearest_masses(space, coordinates, Sample(nodes, np.full(len(nodes), 1 / len(nodes)))) + EDGE
    count, margins = len(coordinates), []
    for column, reference in zip(coordinates.T, nodes.T, strict=True):
        edges = np.quantile(reference, [_PROBE_MASS / count, *_BINS, 1 - _PROBE_MASS / count])
        if len(levels := np.unique(reference)) <= _RAKES:
            edges = (levels[1:] + levels[:-1]) / 2
        masses = np.bincount(np.searchsorted(edges, reference), minlength=len(edges) + 1) / len(nodes) + EDGE
        margins.append((np.searchsorted(edges, column), masses))
    for bins, masses in margins * _RAKES:
        weights *= masses[bins] / np.bincount(bins, weights)[bins]
    return weights / weights.sum()


def nearest_masses(space: Space, points: np.ndarray, sample: Sample) -> np.ndarray:
    """The mass that is nearer to each point than to any other."""
    return np.bincount(nearest_points(space, points, sample.points), sample.masses, len(points))


def nearest_points(space: Space, points: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """For each node, the index of the point that is nearest to it."""
    return in_chunks(lambda some: cdist(some, points / space.spread).argmin(1), nodes / space.spread)
