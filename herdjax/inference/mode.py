"""One mode of the posterior: a model of the log-likelihood in its cell, and weighted draws from what that says."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from herdjax.inference.geometry import Basis, Cell, Frame
from herdjax.inference.model import RISE, Edge, Hyperparameters, Model, NoiseSetting, bulk_depth, is_above_cliff
from herdjax.inference.priors import Prior, Sampler
from herdjax.inference.runs import Runs
from herdjax.numerics.importance import Proposal, log_sum, softened
from herdjax.numerics.sampling import effective_size

RULED_OUT = -1e15  # a log weight of nothing, which stays a number in any arithmetic
MOST_DEVIATION = 3  # nats: a larger standard deviation says no more than that the model does not know
_LOYALTY = 1.0  # nats of marginal likelihood, so that near ties do not flip the basis
_NOISE_SHARE = 1 / 3  # of the noise's standard deviation: about the uncertainty that it leaves in the model
_SPIKE = 5  # standard deviations: the largest leave-one-out error of a smooth problem is about 3.5
_RUNS_IN_CLOUD = 0.2  # the best runs' share of the next cloud
_DRAWS, _FEW_PARAMETERS = 1024, 4  # in each set, and twice as many for more parameters than this
_SETTLED, _SHARP = 0.3, 0.04  # nats of `Mode.uncertainty`. At the second, log Z is good to about 0.005.
_EDGE_WEIGHT = 4  # on the mass at risk beside an edge, which leaves that much more error in log Z
_MOST_CAPPED = 0.2  # of the mass
_LEAST_ALIVE = 1e-3  # of the mass, on the side of the edge where the likelihood is
_GOOD_SHARES = (0.15,) * 3 + (0.04,) * 7  # of each set of draws in turn: with so many effective, adapting ends


class Seed(NamedTuple):
    """What a mode is fitted from: a guess, or the same mode with fewer runs."""

    cell: Cell
    cloud: tuple[np.ndarray, np.ndarray]  # weighted points that follow the posterior
    guesses: dict[Basis, Hyperparameters] = {}  # for each that has been tried, in the order of their next turns
    basis: Basis = Basis()
    peak: float = np.inf  # the log posterior of its best run

    @classmethod
    def gaussian(cls, centre: np.ndarray, root: np.ndarray, rng: np.random.Generator) -> Self:
        points = centre + rng.normal(size=(_DRAWS, len(centre))) @ root.T
        return cls(Cell(centre, root), (points, np.full(_DRAWS, 1 / _DRAWS)))


class Prediction(NamedTuple):
    """What a mode's model says of some points."""

    sites: np.ndarray
    mean: np.ndarray  # warped, as is the deviation
    deviation: np.ndarray
    margin: np.ndarray  # as `Edge.margin`


class Mode:
    """Fitted to these rows of the runs. `is_inside` is the test for its cell. It does not change afterwards."""

    def __init__(
        self,
        seed: Seed,
        prior: Prior,
        runs: Runs,
        rows: np.ndarray,
        noise: NoiseSetting,
        is_inside: Callable[[np.ndarray], np.ndarray],
        rng: np.random.Generator,
    ) -> None:
        self.prior, self.dim, self.rows, self.is_inside = prior, prior.dim, rows, is_inside
        self._cell, self.centre = seed.cell, seed.cell.centre
        self.runs = runs = runs.where(rows)._replace(points=seed.cell.unwrapped(runs.points[rows], prior))
        self.top, self.peak = runs.values.max(), runs.log_posterior.max()
        guesses = self._fit(seed, noise)
        self.noise = self.model.process.noise_factor if noise == "fit" else noise**0.5  # a standard deviation

        best = runs.points[runs.depths().argsort()[: min(self.dim + 1, self.model.is_fitted.sum())]]
        weights = self._adapt(Proposal.fitted(*seed.cloud, rng), best, rng)
        self.log_mass = self.top + log_sum(self.log_weights + self.heights(self.prediction))
        # Its peak is still to be found if the best run has just risen, or if the model puts mass well above that.
        is_capped = self.weights @ (self.heights(self.prediction) >= self.headroom) > _MOST_CAPPED
        self.is_rising = is_capped or self.peak > seed.peak + self.headroom + 2 * self.noise
        # The best runs are part of the cloud, so that a model that has strayed from them is drawn back.
        shares = np.append((1 - _RUNS_IN_CLOUD) * weights, np.full(len(best), _RUNS_IN_CLOUD / len(best)))
        cell = Cell(best[0], Proposal.fitted(self.draws, weights, rng, most=1).roots[0])
        cloud = np.vstack([self.draws, best]), shares
        self.seed = Seed(cell, cloud, guesses, self.frame.basis, self.peak)

    def draw(self, proposal: Sampler, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Points, and the log weights that make them stand for the prior within its cell and within one turn."""
        draws, logs = self.prior.draw(proposal, count, rng)
        is_in_turn = (np.abs(self._cell.unwrapped(draws, self.prior) - draws) < 1).all(1)
        return draws, logs + RULED_OUT * ~(self.is_inside(draws) & is_in_turn)

    def predict(self, points: np.ndarray) -> Prediction:
        sites = self.frame(self._cell.unwrapped(points, self.prior))
        margin = np.full(len(points), np.inf) if self.edge is None else self.edge.margin(sites)
        return Prediction(sites, *self.model.process.predict(sites), margin)

    def predict_held_out(self, runs: Runs, rows: np.ndarray) -> Prediction:
        """At these rows of the study's runs, each as if its own value were not known."""
        prediction, process = self.predict(runs.points[rows]), self.model.process
        if len(process.values) > 1:
            _, ours, theirs = np.intersect1d(self.rows[self.model.is_fitted], rows, return_indices=True)
            prediction.mean[theirs], prediction.deviation[theirs] = (each[ours] for each in process.leave_one_out())
        if self.edge:
            _, ours, theirs = np.intersect1d(self.rows[self._is_classified], rows, return_indices=True)
            prediction.margin[theirs] = self.edge.leave_one_out()[ours]
        return prediction

    def heights(self, prediction: Prediction, *, trusted: float = 1.0, distrust: float = 2.0) -> np.ndarray:
        """The log-likelihood above the best run's.

        It is marked down by `distrust` times what its standard deviation is over `trusted`. It is also capped, and the
        cap falls where the model does not know, or a peak that the model invents far away could outweigh the mode.
        """
        heights = self.model.height(prediction.mean - distrust * np.maximum(prediction.deviation - trusted, 0))
        # The mean of a log-normal is above its median by half the variance. The model overstates that about twice.
        heights += np.minimum(prediction.deviation * self.model.slope(prediction.mean), 1) ** 2 / 4
        cap = self.headroom - np.maximum(prediction.deviation - MOST_DEVIATION, 0)
        return np.minimum(heights, cap) + RULED_OUT * (prediction.margin < 0)

    def raised_heights(self, prediction: Prediction) -> np.ndarray:
        """If the model is too low by a standard deviation, or by a nat where that is less."""
        raised = prediction.mean + np.minimum(prediction.deviation, 1)
        return self.heights(prediction._replace(mean=raised), trusted=MOST_DEVIATION)

    @cached_property
    def weights(self) -> np.ndarray:
        """Those that make its draws stand for its posterior."""
        return special.softmax(self.log_weights + self.heights(self.prediction))

    @cached_property
    def edge_risks(self) -> np.ndarray:
        """Each draw's share of the mass, times the chance that it is on the wrong side of the edge."""
        chances = np.maximum(1 - np.abs(self.prediction.margin), 0) / 2
        return self._uncut_weights * chances / max(1 - self.cut_share, _LEAST_ALIVE)

    @property
    def cut_share(self) -> float:
        """How much of the mass the edge takes away."""
        return float(self._uncut_weights @ (self.prediction.margin < 0))

    @cached_property
    def uncertainty(self) -> float:
        """The model's standard deviation over the posterior, in nats, with the edge's and less the noise's part."""
        deviations = self.prediction.deviation * self.model.slope(self.prediction.mean)
        return float(self.weights @ deviations + self.edge_risks.sum() - _NOISE_SHARE * self.noise)

    @property
    def is_settled(self) -> bool:
        """Whether its model has found the peak and its rough shape."""
        return self.uncertainty < _SETTLED and not self.is_rising

    @property
    def is_sharp(self) -> bool:
        return bool(max(self.uncertainty, _EDGE_WEIGHT * self.edge_risks.sum()) < _SHARP)

    @property
    def headroom(self) -> float:
        """How far the peak may be above the best run: about as far as a Gaussian's is above its draws."""
        return 1 + self.dim / 2

    @property
    def has_spike(self) -> bool:
        """Whether one of the best runs is far above what the others predict, as on a peak too narrow to be drawn."""
        if len((process := self.model.process).values) < 2:
            return False
        top = self.runs.depths()[self.model.is_fitted] < self.headroom
        residuals = process.values - process.leave_one_out()[0]
        return bool((residuals > np.maximum(RISE, _SPIKE * process.conditioned.loo_variances**0.5))[top].any())

    @cached_property
    def _uncut_weights(self) -> np.ndarray:
        uncut = self.prediction._replace(margin=np.abs(self.prediction.margin))
        return special.softmax(self.log_weights + self.heights(uncut))

    def _fit(self, seed: Seed, noise: NoiseSetting) -> dict[Basis, Hyperparameters]:
        """The model and the edge. Each other basis in turn competes with the last one on marginal likelihood."""
        runs, bulk = self.runs, bulk_depth(self.dim)
        is_alive = is_above_cliff(self.top - runs.values, self.dim)
        drops, depths = np.where(is_alive, [self.top - runs.values, runs.depths()], np.inf)
        bases = [Basis(units, is_principal) for is_principal in (False, True) for units in self.prior.units]
        rival = next(
            each for each in [*(b for b in bases if b not in seed.guesses), *seed.guesses] if each != seed.basis
        )
        fits, guesses = [], dict(seed.guesses)
        for basis in seed.basis, rival:
            frame, guess = Frame.of(self.prior, basis, *seed.cloud), guesses.pop(basis, Hyperparameters())
            model = Model.fit(sites := frame(runs.points), drops, depths, noise, guess)
            fits.append((model.loss + _LOYALTY * (basis == rival), frame, model, sites))
            guesses[basis] = model.hyperparameters
        _, self.frame, self.model, sites = min(fits, key=lambda fit: fit[0])

        # A run too deep to fit, where the model would put mass, is fenced off as if its likelihood were zero.
        self.edge: Edge | None = None
        believed = self.top + self.heights(self.predict(runs.points), distrust=0) + runs.log_prior
        is_dead = ~is_alive | (~self.model.is_fitted & (believed > self.peak - bulk))
        self._is_classified = is_dead | self.model.is_fitted
        if is_dead.any():
            self.edge = Edge.fit(sites[self._is_classified], ~is_dead[self._is_classified])
        return guesses

    def _adapt(self, proposal: Proposal, best: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Move the proposal to the model's mass. Returns the draws' weights, flattened until they give a shape."""
        count = _DRAWS if self.dim <= _FEW_PARAMETERS else 2 * _DRAWS
        for wanted in _GOOD_SHARES:
            self.draws, self.log_weights = self.draw(proposal.guarded(best), count, rng)
            self.prediction = self.predict(self.draws)
            logs = self.log_weights + self.heights(self.prediction)
            proposal = Proposal.fitted(self.draws, weights := softened(logs, self.dim), rng)
            if self.prior.is_listed or effective_size(special.softmax(logs)) > count * wanted:
                break
        self.proposal = proposal.guarded(best)
        return weights
