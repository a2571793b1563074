"""Points of equal mass at which to evaluate a surrogate. They come in sections, whose spread shows a sample's error."""

import numpy as np

from herdjax.integration.models.expansion import Expansion
from herdjax.integration.models.families import PolynomialFamily
from herdjax.integration.models.model import Model
from herdjax.integration.spaces import IndependentSpace, Space
from herdjax.integration.surrogate.mixture import Mixture
from herdjax.numerics.sampling import normal_net, resampled

SECTIONS = 8
_MOST_VALUES = 2**22  # of all outputs together, for each large sample but the finest
_FEWEST_NODES, _MOST_NODES, _MOST_REPEATS = 2**13, 2**16, 2**20
_NARROWEST, _WIDEST = 16, 256  # sides of a grid: a narrower one is slower than new nodes
_GRID_ROWS = 2**14
_LEFT_SHARE = 1 / 3  # of the variance: a grid's left half is the fewest inputs that hold this much
_ROUGH_ERROR, _ROUGH_SAVING = 0.03, 4  # a model whose relative error is larger gains nothing from a fine grid
_FINE_ERROR, _FEW_RUNS = 0.003, 128  # one this good errs less than its grid, and one so small affords twice the rows


def nodes(space: Space, count: int, seed: int) -> np.ndarray:
    return space.draws(count, seed) if space.support is None else space.support.points[_picks(space, count)]


def large_sample(mixture: Mixture, relative_error: float, importance: np.ndarray) -> np.ndarray:
    """The mixture's mean at as many nodes as are worth their time, in shape (outputs, nodes).

    `importance` is roughly the share of the variance that each coordinate's group has.
    """
    space, seed = mixture.space, mixture.seed + 3
    room = max(_FEWEST_NODES, 1 << (_MOST_VALUES // len(mixture.runs) | 1).bit_length() - 1)
    if space.support is not None:
        count = min(room, _MOST_REPEATS if len(space.support.masses) <= _MOST_NODES else _MOST_NODES)
        rows, copies = np.unique(_picks(space, count), return_inverse=True)
        coordinates = space.support.points[rows]
        return mixture.mean(lambda mean: mean(coordinates), len(rows))[:, copies]
    saving = _ROUGH_SAVING if relative_error > _ROUGH_ERROR else 1
    count, side = _GRID_ROWS // saving, min(_WIDEST // saving // (1 + (len(mixture.members) > 1)), room // _GRID_ROWS)
    groups = [[index] for index in range(space.dim)] if space.is_product else [g.coordinates for g in space.groups]
    groups = sorted(map(list, filter(None, groups)), key=lambda group: -importance[group].mean())
    if not (isinstance(space, IndependentSpace) and len(groups) > 1 and mixture.members and side >= _NARROWEST):
        coordinates = space.draws(min(room, _MOST_NODES // saving), seed)
        return mixture.mean(lambda mean: mean(coordinates), len(coordinates))
    count *= 2 if relative_error < _FINE_ERROR and mixture.runs.shape[1] <= _FEW_RUNS else 1
    # Averaging over either half smooths an event's edge for the other's net, so both must matter.
    shares = np.cumsum([importance[group].mean() for group in groups])
    cut = min(int(np.searchsorted(shares, _LEFT_SHARE * shares[-1])) + 1, len(groups) - 1)
    halves, normals = (np.concatenate(groups[:cut]), np.concatenate(groups[cut:])), np.empty((count, space.dim))
    for index, half in enumerate(halves):
        normals[:, half] = normal_net(count, len(half), seed + index)
    # Blocks paired in the nets' own order would err alike in every section, and so hide their error.
    blocks = np.random.default_rng(seed).permuted(np.arange(count // side).reshape(SECTIONS, -1), axis=1).ravel()
    normals[:, halves[0]] = normals[:, halves[0]].reshape(len(blocks), -1)[blocks].reshape(count, -1)
    coordinates = space.from_normal(normals)

    def on_grids(mean: Expansion) -> np.ndarray:
        factors = factors_of(space, mean.model)
        return mean.on_grids(coordinates, factors[halves[0]], factors[halves[1]], side)

    return mixture.mean(on_grids, count * side)


def factors_of(space: IndependentSpace, model: Model) -> np.ndarray:
    """Which of the kernel's factors each coordinate is."""
    return np.arange(space.dim) if isinstance(model.family, PolynomialFamily) else space.order.argsort()


def in_sections(values: np.ndarray) -> np.ndarray:
    """With the last axis split in two, and the sections first."""
    return np.moveaxis(values.reshape(*values.shape[:-1], SECTIONS, -1), -2, 0)


def sampling_error(by_section: np.ndarray) -> np.ndarray:
    """It errs on the safe side, since the sections of a net make up for each other."""
    return by_section.std(0, ddof=1) / SECTIONS**0.5


def _picks(space: Space, count: int) -> np.ndarray:
    assert space.support is not None
    return resampled(space.support.masses, count).reshape(-1, SECTIONS).T.ravel()
