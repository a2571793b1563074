"""Where another mode may be: by a coarse model of the whole prior, and by the symmetries that models often have."""

import itertools
from typing import NamedTuple, Self

import numpy as np

from herdjax.inference.geometry import Runs
from herdjax.inference.model import DEEPEST, Model, Start, bulk_depth
from herdjax.inference.priors import Prior
from herdjax.inference.sampling import spread_out

_MOST_RUNS = 128  # it is fitted at every stage
_GAP, _WIDENING = 0.05, 1.5  # between its runs, in prior deviations; and the factor on that while they are too many
# It is tempered until this quantile of the drops is this many `bulk_depth`. Less tempering found fewer modes.
_QUANTILE, _SPAN = 0.8, 2.5
_MOST_IMAGES = 8  # each costs a run
_RAREST_IMAGE = 5.0  # nats of the prior below the original: such a mode would have under 1% of the mass


class Survey(NamedTuple):
    """A model of the tempered log-likelihood in standard coordinates, with -inf as a low value."""

    model: Model
    beta: float
    best: Runs  # the one with the highest posterior
    top: float  # the highest value

    @classmethod
    def of(cls, runs: Runs, earlier: Self | None) -> Self | None:
        """None while there are too few finite values."""
        dim = runs.points.shape[1]
        runs, gap = runs.where(runs.depths().argsort()), _GAP * dim**0.5
        while len(rows := spread_out(runs.points, gap, _MOST_RUNS + 1)) > _MOST_RUNS:
            gap *= _WIDENING
        runs = runs.where(np.array(rows))
        if (is_alive := runs.values > -np.inf).sum() < dim + 2:
            return None
        drops, span = (top := runs.values.max()) - runs.values, _SPAN * bulk_depth(dim)
        low = np.quantile(drops[is_alive], _QUANTILE)
        beta = span / max(low, span)
        drops = np.minimum(beta * np.where(is_alive, drops, low), (DEEPEST - 1) * bulk_depth(dim))
        start = earlier.model.start if earlier else Start()
        model = Model.fit(runs.points, drops, drops, beta, "fit", start, is_coarse=True)
        return cls(model, beta, runs.where(slice(1)), top)

    def depths(self, warped: np.ndarray, log_prior: np.ndarray) -> np.ndarray:
        """How far the log posterior is below the best run's, given the model's values."""
        return self.best.values - self.top - self.model.height(warped) / self.beta + self.best.log_prior - log_prior

    def warped(self, depth: float, log_prior: np.ndarray) -> np.ndarray:
        """The inverse of `depths`."""
        return self.model.warped(self.beta * (self.best.values - self.top - depth + self.best.log_prior - log_prior))

    def mirror_images(self, prior: Prior) -> np.ndarray:
        """Of the best run, the likeliest first. Labels that swap and signs that flip often give a second mode."""
        images = _mirrored(prior.to_user(self.best.points)[0])
        points = prior.from_user(images)
        log_prior = prior.log_density(points)
        is_allowed = np.isclose(prior.to_user(points), images, atol=0).all(1)
        rows = np.flatnonzero(is_allowed & (log_prior > self.best.log_prior - _RAREST_IMAGE))
        mean, deviation = self.model.process.predict(np.vstack([self.best.points, points[rows]]))
        surprise = ((mean - mean[0]) / deviation)[1:] ** 2 / 2 - log_prior[rows]
        return points[rows[surprise.argsort()[:_MOST_IMAGES]]]


def _mirrored(point: np.ndarray) -> np.ndarray:
    """With one or two pairs of its entries swapped, or with the signs of one, two or all of them flipped."""
    places = np.arange(len(point))
    pairs = list(itertools.combinations(places, 2))
    swaps = pairs + [one + other for one, other in itertools.combinations(pairs, 2) if not {*one} & {*other}]
    images = [np.where(np.isin(places, flipped), -point, point) for flipped in (*places, *pairs, places)]
    for swap in swaps:
        images.append(point.copy())
        images[-1][list(swap)] = point[np.reshape(swap, (-1, 2))[:, ::-1].ravel()]
    return np.unique(images, axis=0)
