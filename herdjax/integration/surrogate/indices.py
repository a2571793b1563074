"""Sobol' indices of independent groups of inputs. Needs x64 on.

A plain model's have formulas. What a warp adds, and the paths, are sampled by pick and freeze, with
the estimators of Saltelli and others, "Variance based sensitivity analysis of model output" (2010).
"""

from collections.abc import Callable, Sequence

import numpy as np

from herdjax.gp.conditioning import TINY
from herdjax.integration.budget import ROUNDING, Answer
from herdjax.integration.surrogate.controls import Control, controls_for
from herdjax.integration.surrogate.distribution import Distribution
from herdjax.integration.surrogate.nodes import MOST_VALUES
from herdjax.integration.surrogate.paths import Paths
from herdjax.integration.warped import OUT_OF_REACH, in_sections, sampling_error
from herdjax.numerics.sampling import normal_net

_FEWEST_ROWS, _PATH_ROWS, _MOST_ROWS = 256, 1024, 2**14
_WORK = 2**26  # kernel factors: about 100 ms
_UNKNOWN = 0.5  # the standard deviation of an index of which nothing is known: its interval holds all of [0, 1]


def sobol_indices(
    distribution: Distribution, groups: Sequence[Sequence[int]], joined: Callable[[np.ndarray], np.ndarray]
) -> Answer:
    """In shape (2, groups, outputs): the first-order indices, and then the total ones.

    The `groups` hold each coordinate once. `joined` adds up the variances, along the last axis, of the columns that
    make up each output.
    """
    ensemble, plain, space = distribution.ensemble, distribution.plain, distribution.space
    (outputs, count), blocks = ensemble.runs.shape, len(groups) + 2
    units = (ensemble.sizes / ensemble.sizes.max()) ** 2 if len(joined(ensemble.sizes)) < outputs else 1.0

    def nodes(work: int, most: int) -> np.ndarray:
        cost = blocks * space.dim * count * max(len(ensemble.members), 1)
        rows = max(min(most, work // cost, MOST_VALUES // (blocks * outputs)), _FEWEST_ROWS)
        normals = normal_net(1 << rows.bit_length() - 1, 2 * space.dim, ensemble.seed + 1)
        kept, fresh = map(space.from_normal, np.split(normals, 2, axis=1))
        mixed = (np.where(np.isin(np.arange(space.dim), each), fresh, kept) for each in groups)
        return np.vstack([kept, fresh, *mixed])

    def shares(variances: np.ndarray) -> np.ndarray:
        variances = joined(variances * units)
        return variances[1:] / (variances[0] + TINY)

    coordinates = nodes(_WORK, _MOST_ROWS)
    values = ensemble.standard(distribution.functions.mean(lambda mean: mean(coordinates), len(coordinates)))
    controls = distribution.controls if groups == distribution.groups else list(controls_for(ensemble, groups))
    variances, error = _controlled(controls, coordinates, _terms(values, blocks))
    paths = Paths(distribution.functions, nodes(_WORK // 2, _PATH_ROWS))
    effect = paths.effect(lambda path: shares(_terms(ensemble.standard(path), blocks).mean(2)))
    mean = (shares(variances) + effect.shift).clip(0, 1)
    # What the model cannot predict may be any input's doing.
    unexplained = plain.unexplained * (not plain.is_exact)
    unexplained = shares(np.array([variances[0], unexplained * variances[0]]))
    # The paths have few rows, and miss the tails. An error in the variance that arises there may be any one input's.
    doubt = shares(np.array([distribution.variance.mean, distribution.variance.std])).clip(max=1)
    answer = Answer.of(
        mean,
        model=2**0.5 * effect.std,
        misfit=_UNKNOWN * np.hypot(unexplained, doubt * np.sqrt(mean * (1 - mean))),
        unseen=np.where(joined(variances[0]) > 0, distribution.unseen.doubtful_mass * (not plain.is_exact), _UNKNOWN),
        sampling=np.hypot(shares(np.vstack([variances[:1], error])), np.hypot(ROUNDING, space.measure_error)),
    )
    first, total = np.split(mean, 2)
    errors = answer.errors / np.maximum(answer.std / _UNKNOWN, 1)
    return Answer(np.array([np.minimum(first, total), total]), np.stack(np.split(errors, 2, axis=1), axis=1))


def _terms(values: np.ndarray, blocks: int) -> np.ndarray:
    """Whose means are the variance, each group's first-order part (Saltelli's) and each one's total (Jansen's)."""
    values = values.reshape(len(values), blocks, -1).swapaxes(0, 1)
    kept, fresh = values[:2] - values[:2].mean((0, 2), keepdims=True)
    changes = values[2:] - values[0]
    return np.concatenate([[(kept**2 + fresh**2) / 2], fresh * changes, changes**2 / 2])


def _controlled(controls: list[Control], coordinates: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The means of the terms, helped by each output's control where that is surer, and the errors in their shares."""

    def errors(sections: np.ndarray, means: np.ndarray) -> np.ndarray:
        return sampling_error(sections[:, 1:] - sections[:, :1] * means[1:] / (means[0] + TINY))

    sections = in_sections(terms).mean(-1)
    means = sections.mean(0)
    error = errors(sections, means)
    for outputs, values, exact in controls:
        own = in_sections(_terms(values(coordinates), len(exact.first) + 2)).mean(-1)
        rest, formulas = sections[..., outputs] - own, np.vstack([exact.whole, exact.first, exact.total])
        is_reached = np.abs(own[:, 0].mean(0) - exact.whole) <= OUT_OF_REACH * sampling_error(own[:, 0])
        own_error = np.hypot(errors(rest, formulas + rest.mean(0)), exact.rounding)
        is_better = is_reached & ((own_error**2).sum(0) < (error[:, outputs] ** 2).sum(0))
        means[:, outputs[is_better]] = (formulas + rest.mean(0))[:, is_better]
        error[:, outputs[is_better]] = own_error[:, is_better]
    return means, error
