"""One mode of the posterior: its temperature, its model, and weighted draws from what that model says."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from herdjax.inference.geometry import Cell, Frame, Runs
from herdjax.inference.model import RISE, Edge, Model, NoiseSetting, Start, bulk_depth
from herdjax.inference.priors import Prior
from herdjax.inference.sampling import spread_out
from herdjax.numerics.importance import Proposal, log_sum, softened
from herdjax.numerics.sampling import effective_size

RULED_OUT = -1e15  # a log weight of nothing, which stays a number in any arithmetic
MOST_DOUBT = 3  # nats: a larger standard deviation says no more than that the model does not know
_MEMORY = 0.5  # how much of the best run's rise still counts a stage later
_LEAST_GROWTH, _MOST_GROWTH = 1.5, 4.0  # of β: in a stage, and between two sets of draws
_SLIGHT_GROWTH = 1.1  # of β: less is not worth a new set of draws
_TOLERATED = 0.5  # nats: β rises until the model's standard deviation, averaged over the posterior, is this
_OWN_UNITS_PENALTY = 3.0  # nats of marginal likelihood, so that near ties do not flip the coordinates
_BLURRED = 0.35  # nats of `Mode.blur`
_SHORTEST, _SLIGHT_BLUR = 0.5, 0.1  # a lengthscale in radii, where smooth problems have over 2; and nats that matter
_NOISE_BLUR = 1 / 3  # of the noise's standard deviation: about the blur that it leaves at the usual number of runs
_RUNS_IN_PROPOSAL, _APART = 5, 2.5  # good runs that each get a component, if this many of the mode's radii apart
_RUNS_IN_CLOUD = 0.2  # their share of it
_DRAWS, _FEW_PARAMETERS = 1024, 4  # in each set, and twice as many for more parameters than this
_LEAST_ALIVE = 1e-3  # of the mass, on the side of the edge where the likelihood is
_MOST_ADAPTATIONS = 10  # sets of draws in a stage
_EASY_TURNS = 3  # of those: at the start, where a good proposal is asked for, and at the end, where β stays
_GOOD_SHARE, _FAIR_SHARE = 0.15, 0.04  # of the draws that must be effective: in those first turns, and after them


class Seed(NamedTuple):
    """What a mode is fitted from: a guess, or the same mode with fewer runs."""

    cell: Cell
    beta: float
    cloud: tuple[np.ndarray, np.ndarray]  # weighted points that follow the tempered posterior
    starts: tuple[Start, Start] = Start(), Start()  # for the space's coordinates, and for the user's units
    in_own_units: bool = False
    age: int = 0
    peak: float = np.inf  # the log posterior of its best run
    rise: float = 0.0  # of that, lately, in tempered nats
    is_climbing: bool = False  # whether its model promised far more than any run had shown


class View(NamedTuple):
    """What a mode's model says of some points."""

    sites: np.ndarray
    mean: np.ndarray  # warped, as is the deviation
    deviation: np.ndarray
    margin: np.ndarray  # as `Edge.margin`


class Mode:
    """Fitted to the runs in its cell, of which `is_inside` is the test. It does not change afterwards."""

    def __init__(
        self,
        seed: Seed,
        prior: Prior,
        runs: Runs,
        noise: NoiseSetting,
        is_inside: Callable[[np.ndarray], np.ndarray],
        rng: np.random.Generator,
    ) -> None:
        self.prior, self.runs, self.dim = prior, runs, prior.dim
        self.top, self.fitted_beta, is_alive = runs.values.max(), seed.beta, runs.values > -np.inf
        alive = runs.where(is_alive)
        starts = self._fit(seed, alive, noise)
        self.edge = None if is_alive.all() else Edge.fit(self.frame(runs.points), is_alive)
        self.noise = self.model.process.noise_factor if noise == "fit" else noise**0.5  # a standard deviation
        peak = (runs.values + runs.log_prior).max()
        rise = _MEMORY * seed.rise + seed.beta * max(peak - seed.peak - 2 * self.noise, 0)
        # A higher β would shorten the steps of a climb.
        self.beta = seed.beta if seed.is_climbing or rise > RISE else min(1.0, _LEAST_GROWTH * seed.beta)
        self._temper(seed, alive, is_inside, rng)

        best = alive.points[alive.depths(self.beta).argsort()[: self.dim + 1]]
        weights = softened(self.log_weights + self.heights(self.view), self.dim)
        # The best runs are part of the cloud, so that a model that has strayed from them is drawn back.
        shares = np.append((1 - _RUNS_IN_CLOUD) * weights, np.full(len(best), _RUNS_IN_CLOUD / len(best)))
        cloud, is_climbing = (np.vstack([self.draws, best]), shares), self.promise > RISE
        root = Proposal.fitted(self.draws, weights, rng, most=1).roots[0]
        cell = Cell(best[0], np.linalg.inv(root) / np.sqrt(self.beta))
        self.seed = Seed(cell, self.beta, cloud, starts, self.frame.in_own_units, seed.age + 1, peak, rise, is_climbing)
        self.log_mass = self.top + log_sum(self.log_weights + self.log_likelihoods(self.view))

    def look(self, points: np.ndarray) -> View:
        sites = self.frame(points)
        margin = np.full(len(points), np.inf) if self.edge is None else self.edge.margin(sites)
        return View(sites, *self.model.process.predict(sites), margin)

    def heights(self, view: View, *, trusted: float = 1.0, distrust: float = 2.0) -> np.ndarray:
        """The tempered log-likelihood above the best run's, where it is not zero.

        It is marked down by `distrust` times what its standard deviation is over `trusted` nats.
        """
        ratio, bulk = self.beta / self.fitted_beta, bulk_depth(self.dim)
        heights = ratio * self.model.height(view.mean - distrust * np.maximum(view.deviation - trusted / ratio, 0))
        return np.minimum(heights, bulk) + np.log1p(np.maximum(heights - bulk, 0)) + RULED_OUT * (view.margin < 0)

    def raised_heights(self, view: View) -> np.ndarray:
        """The same if the model is a standard deviation too low everywhere, or a nat where that is less."""
        raised = view.mean + np.minimum(view.deviation, self.fitted_beta / self.beta)
        return self.heights(view._replace(mean=raised), trusted=MOST_DOUBT)

    def log_likelihoods(self, view: View) -> np.ndarray:
        """`heights` untempered, and never further above the best run than a Gaussian's peak is above its draws.

        That limit falls where the model does not know, or a wild guess far away could outweigh the mode.
        """
        return np.minimum(self.heights(view) / self.beta, self.headroom - np.maximum(view.deviation - MOST_DOUBT, 0))

    def slopes(self, view: View) -> np.ndarray:
        """Nats of the tempered log-likelihood for each unit of the warped one."""
        return self.beta / self.fitted_beta * self.model.slope(view.mean)

    def uncut_weights(self, view: View, log_weights: np.ndarray) -> np.ndarray:
        """Each draw's share of the mass, if there were no edge."""
        return special.softmax(log_weights + self.heights(view._replace(margin=np.abs(view.margin))))

    def edge_doubts(self, view: View, log_weights: np.ndarray) -> np.ndarray:
        """Each draw's share of the mass, times the chance that it is on the wrong side of the edge."""
        weights = self.uncut_weights(view, log_weights)
        return weights * np.maximum(1 - np.abs(view.margin), 0) / 2 / max(weights @ (view.margin >= 0), _LEAST_ALIVE)

    @property
    def best(self) -> float:
        """The highest run, as `heights` plus the log prior."""
        return (self.beta * (self.runs.values - self.top) + self.runs.log_prior).max()

    @property
    def headroom(self) -> float:
        return 1 + self.dim / 2

    @property
    def promise(self) -> float:
        """By how many nats the model puts the mass higher than any run has borne out."""
        heights = self.heights(self.view)
        return float(special.softmax(self.log_weights + heights) @ np.maximum(heights - self.headroom, 0))

    @cached_property
    def blur(self) -> float:
        """The model's standard deviation in nats, averaged over this mode."""
        weights = special.softmax(self.log_weights + self.heights(self.view))
        return float(weights @ (self.view.deviation * self.slopes(self.view))) / self.beta

    @property
    def own_blur(self) -> float:
        """What the noise does not account for."""
        return self.blur - _NOISE_BLUR * self.noise

    @property
    def is_blurred(self) -> bool:
        """Whether its peak may yet turn out to be a slope."""
        return self.own_blur > _BLURRED

    @property
    def is_rough(self) -> bool:
        """Whether its model passes over a spike, or treats exact values as noise by the shortness of its kernel."""
        is_short = np.median(self.model.process.kernel.precisions) * self.dim * _SHORTEST**2 > 1
        return self.model.has_spike or bool(is_short and self.blur - self.noise > _SLIGHT_BLUR)

    @property
    def shortfall(self) -> float:
        """How many nats `log_mass` may be too low by, while the mass has not been found."""
        return self.promise / self.beta + (self.beta < 1) * 2 * self.dim / self.beta

    def _fit(self, seed: Seed, alive: Runs, noise: NoiseSetting) -> tuple[Start, Start]:
        """At every other stage, the two kinds of site compete on marginal likelihood."""
        kinds = (False, True) if self.prior.has_own_units and seed.age % 2 else (seed.in_own_units,)
        drops, depths = seed.beta * (self.top - alive.values), alive.depths(seed.beta)
        fits, starts = [], list(seed.starts)
        for kind in kinds:
            frame = Frame.of(self.prior, kind, *seed.cloud)
            model = Model.fit(frame(alive.points), drops, depths, seed.beta, noise, starts[kind])
            fits.append((model.loss + _OWN_UNITS_PENALTY * kind, frame, model))
            starts[kind] = model.start
        _, self.frame, self.model = min(fits, key=lambda fit: fit[0])
        return starts[0], starts[1]

    def _temper(
        self, seed: Seed, alive: Runs, is_inside: Callable[[np.ndarray], np.ndarray], rng: np.random.Generator
    ) -> None:
        """Raise β as far as the model can be trusted, while the proposal follows the mass."""
        proposal, depths = Proposal.fitted(*seed.cloud, rng), alive.depths(seed.beta)
        count = _DRAWS if self.dim <= _FEW_PARAMETERS else 2 * _DRAWS
        good = alive.points[depths.argsort()[: max(2, int((depths < bulk_depth(self.dim)).sum()))]]
        good = good[spread_out(good @ np.linalg.inv(proposal.local_root).T, _APART * self.dim**0.5, _RUNS_IN_PROPOSAL)]
        for turn in range(_MOST_ADAPTATIONS):
            self.draws, logs = self.prior.draw(proposal.guarded(good), count, rng)
            self.view, self.log_weights = self.look(self.draws), logs + RULED_OUT * ~is_inside(self.draws)
            weights = special.softmax(self.log_weights + self.heights(self.view))
            wanted = _GOOD_SHARE if turn < _EASY_TURNS else _FAIR_SHARE
            is_settled = self.prior.is_listed or effective_size(weights) > count * wanted
            if is_settled and self.beta < 1 and turn < _MOST_ADAPTATIONS - _EASY_TURNS:
                bearable = _TOLERATED * self.fitted_beta / (weights @ self.view.deviation)
                if (higher := min(1.0, _MOST_GROWTH * self.beta, bearable)) >= min(1.0, _SLIGHT_GROWTH * self.beta):
                    self.beta, is_settled = higher, False
            proposal = Proposal.fitted(self.draws, softened(self.log_weights + self.heights(self.view), self.dim), rng)
            if is_settled:
                break
        self.proposal, self.local_root = proposal.guarded(good), proposal.local_root
