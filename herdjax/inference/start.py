"""The user's posterior draws as first guesses at the modes."""

import numpy as np

from herdjax.inference.mode import Mode, Seed
from herdjax.inference.model import bulk_depth
from herdjax.inference.priors import Prior
from herdjax.numerics.importance import moments

_GAP = 2  # times the summed standard deviations of its two sides: a gap this wide in one coordinate parts two modes
_WIDER = 1.4  # than the draws, so that a bent mode's far draws are not taken for another mode
_FEWEST = 3  # draws on each side of it


def clusters_of(draws: np.ndarray, prior: Prior) -> list[np.ndarray]:
    """The rows of each group of draws, where wide gaps part the groups."""
    draws = prior.unwrapped(draws, draws[0])
    for column in draws.T[prior.grain == 0] if len(draws) >= 2 * _FEWEST else ():
        ordered = np.sort(column)
        place = _FEWEST + np.diff(ordered)[_FEWEST - 1 : len(ordered) - _FEWEST].argmax()
        if ordered[place] - ordered[place - 1] > _GAP * (ordered[:place].std() + ordered[place:].std()):
            sides = np.flatnonzero(column < ordered[place]), np.flatnonzero(column >= ordered[place])
            return [side[rows] for side in sides for rows in clusters_of(draws[side], prior)]
    return [np.arange(len(draws))]


def stray(draws: np.ndarray, modes: list[Mode]) -> np.ndarray:
    """The row that the models put lowest, if they give it no mass, or none. It may be all there is of another mode."""
    bulk = bulk_depth(draws.shape[1])
    heights = np.max([mode.top + mode.heights(mode.predict(draws), distrust=bulk) for mode in modes], axis=0)
    depths = max(mode.peak for mode in modes) - heights - modes[0].prior.log_density(draws)
    return np.flatnonzero((depths == depths.max()) & (depths > bulk))[:1]


def seed_from(draws: np.ndarray, prior: Prior, rng: np.random.Generator) -> Seed:
    """The Gaussian with their moments. Its correlations are shrunk, since the draws may be few."""
    mean, covariance = moments(prior.unwrapped(draws, draws[0]), np.full(len(draws), 1 / len(draws)))
    covariance += np.diag(covariance.diagonal() / len(draws) + prior.grain**2 + 1e-18)
    return Seed.gaussian(mean, _WIDER * np.linalg.cholesky(covariance), rng)
