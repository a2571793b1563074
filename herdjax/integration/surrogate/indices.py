"""Sobol' indices of independent groups of inputs. Needs x64 on.

A plain model's have formulas. What a warp or a second model adds, and the paths, are sampled by pick and freeze.
"""

from collections.abc import Callable

import numpy as np

from herdjax.integration.surrogate.distribution import OUT_OF_REACH, ROUNDING, Distribution
from herdjax.integration.surrogate.nodes import in_sections, sampling_error
from herdjax.integration.surrogate.paths import Paths
from herdjax.integration.surrogate.plain import Answer
from herdjax.numerics.sampling import normal_net

_FEWEST_ROWS, _PATH_ROWS, _MOST_ROWS = 256, 1024, 2**14
_PATH_WORK, _MEAN_WORK = 2**25, 2**26  # kernel factors: about 50 and 100 ms
_MOST_VALUES = 2**22  # of all outputs together
_UNKNOWN = 0.5  # the standard deviation of an index of which nothing is known: its interval holds all of [0, 1]


def sobol_indices(distribution: Distribution, joined: Callable[[np.ndarray], np.ndarray]) -> Answer:
    """In shape (2, groups, outputs): the first-order indices, and then the total ones.

    `joined` adds up the variances, along the last axis, of the columns that make up each output.
    """
    mixture, groups, space = distribution.mixture, distribution.groups, distribution.space
    (outputs, count), blocks = mixture.runs.shape, len(groups) + 2
    is_joint = len(joined(mixture.sizes)) < outputs
    squared_sizes = (mixture.sizes / mixture.sizes.max()) ** 2 if is_joint else 1.0

    def nodes(work: int, most: int) -> np.ndarray:
        rows = min(
            most,
            work // (blocks * space.dim * max(count, 64) * max(len(mixture.members), 1)),
            _MOST_VALUES // (blocks * outputs),
        )
        normals = normal_net(1 << max(rows, _FEWEST_ROWS).bit_length() - 1, 2 * space.dim, mixture.seed + 5)
        kept, fresh = map(space.from_normal, np.split(normals, 2, axis=1))
        return np.vstack(
            [kept, fresh, *(np.where(np.isin(np.arange(space.dim), each), fresh, kept) for each in groups)]
        )

    def shares(variances: np.ndarray) -> np.ndarray:
        variances = joined(variances * squared_sizes)
        return variances[..., 1:, :] / (variances[..., :1, :] + 1e-300)

    coordinates = nodes(_MEAN_WORK, _MOST_ROWS)
    values = distribution.standard(mixture.mean(lambda mean: mean(coordinates), len(coordinates)))
    variances, error = _controlled(distribution, coordinates, _terms(values, blocks))
    paths = Paths(distribution.errors, nodes(_PATH_WORK, _PATH_ROWS))
    effect = paths.effect(lambda path: shares(_terms(distribution.standard(path), blocks).mean(2)), is_joint=is_joint)
    mean = (shares(variances) + effect.shift).clip(0, 1)
    whole = joined(variances[0] * squared_sizes)
    # What the model cannot predict may be any input's doing, and so may what it has not seen.
    unexplained = (distribution.plain.unexplained**2 - mixture.noise_shares).clip(0) * variances[0] * squared_sizes
    unexplained *= not distribution.plain.is_exact
    unseen = np.hypot(_UNKNOWN * joined(unexplained) / (whole + 1e-300), distribution.doubtful_mass)
    # The paths have few rows, and miss the tails. An error in the variance that arises there may be any one input's.
    value, doubt = (joined(each * squared_sizes) for each in distribution.variance)
    unseen = np.hypot(unseen, _UNKNOWN * (doubt / (value + 1e-300)).clip(max=1) * np.sqrt(mean * (1 - mean)))
    std = np.sqrt(effect.std**2 + shares(np.vstack([variances[:1], error])) ** 2 + unseen**2 + ROUNDING**2)
    std = np.where(whole > 0, np.hypot(std, distribution.measure_error).clip(max=_UNKNOWN), _UNKNOWN)
    first, total = np.split(mean, 2)
    return Answer(np.array([np.minimum(first, total), total]), std.reshape(2, len(groups), -1))


def _terms(values: np.ndarray, blocks: int) -> np.ndarray:
    """Whose means are the variance, each group's first-order part (Saltelli's) and each one's total (Jansen's)."""
    values = values.reshape(len(values), blocks, -1).swapaxes(0, 1)
    kept, fresh = values[:2] - values[:2].mean((0, 2), keepdims=True)
    changes = values[2:] - values[0]
    return np.concatenate([[(kept**2 + fresh**2) / 2], (fresh - kept) * changes / 2, changes**2 / 2])


def _controlled(
    distribution: Distribution, coordinates: np.ndarray, terms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The means of the terms, by the control that helps each output most, and the errors in their shares."""

    def errors(sections: np.ndarray, means: np.ndarray) -> np.ndarray:
        return sampling_error(sections[:, 1:] - sections[:, :1] * means[1:] / (means[0] + 1e-300))

    sections = in_sections(terms).mean(3)
    means = sections.mean(0)
    error = errors(sections, means)
    for outputs, values, exact in distribution.controls:
        own = in_sections(_terms(values(coordinates), len(distribution.groups) + 2)).mean(3)
        rest, formulas = sections[..., outputs] - own, np.vstack([exact.whole, exact.first, exact.total])
        is_reached = np.abs(own[:, 0].mean(0) - exact.whole) <= OUT_OF_REACH * sampling_error(own[:, 0])
        own_error = np.hypot(errors(rest, formulas + rest.mean(0)), exact.rounding)
        is_better = is_reached & ((own_error**2).sum(0) < (error[:, outputs] ** 2).sum(0))
        means[:, outputs[is_better]] = (formulas + rest.mean(0))[:, is_better]
        error[:, outputs[is_better]] = own_error[:, is_better]
    return means, error
