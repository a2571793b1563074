"""A climb from one run to a local peak of the posterior, without derivatives.

It is a trust-region method (Conn, Scheinberg and Vicente, "Introduction to derivative-free optimization", 2009) whose
local model is a Gaussian process of the nearest runs. Each step runs the model's best points within one and two radii,
and a few round them that keep the model informed in every direction. The region is an ellipsoid. It grows after a
gain, shrinks otherwise, and slowly takes the shape of the model's curvature.
"""

import functools
from typing import NamedTuple, Self

import numpy as np

from herdjax.inference.geometry import Cell, are_among
from herdjax.inference.mode import Seed
from herdjax.inference.model import RISE, Hyperparameters, Model, bulk_depth, is_above_cliff
from herdjax.inference.priors import Prior
from herdjax.inference.runs import Noted, Purpose, Runs, noted
from herdjax.inference.setting import Setting
from herdjax.numerics.sampling import normal_net
from herdjax.numerics.whitening import PrincipalAxes

_WIDEST = 0.6  # the first radius, as a share of the prior's
_SHRINK, _GROW = 0.7, 1.5  # the bounds on a step's factor on the radius
_RESHAPE = 0.15  # the power of the curvature that one step takes out of the region's shape; 1/2 would take all
_FLATTEST = 0.05  # of the mean curvature: a flatter direction does not stretch the region further
_SCATTER = 0.4  # radii: of the points round a step, and of those that measure the model's curvature
_WIDENINGS = 2.0 ** np.arange(6)[:, None, None]  # of that scatter, in turn
_SHORTFALL = 0.5  # nats for each parameter by which the highest climb may stop short of its peak
_MOVES = 4  # of half a radius each, on the model
_DAMPINGS = np.geomspace(1e-4, 1.5, 80)  # of a Newton step, in units of the gradient over the step's length


def step_size(dim: int) -> int:
    """The runs in one step."""
    return dim // 2 + 2


class Climb(NamedTuple):
    """It does not change: `advanced` gives the next state."""

    start: int  # the index of the run at which it began, which is also its name
    best: int  # the index of its highest run, which is the centre of its region
    root: np.ndarray  # the region is the centre plus this times the unit ball
    reshaping: np.ndarray  # the next step's factor on `root`
    step: int = 0  # how many of its steps have results
    calls: int = -1  # how many runs of its own it has seen
    guess: Hyperparameters = Hyperparameters()
    targets: np.ndarray = np.empty(0)  # the model's best points, in units of the region
    width: float = 1.0  # about the posterior's standard deviation near the centre, in radii
    has_arrived: bool = False
    is_lead: bool = False  # whether it began because its start was high and unexplained

    @classmethod
    def starting_at(cls, run: int, radius: float, dim: int) -> Self:
        return cls(run, run, min(radius, _WIDEST * dim**0.5) * np.eye(dim), np.eye(dim))

    def advanced(self, runs: Runs, setting: Setting) -> Self:
        """Given the runs so far. It looks only at its own, and at lower ones that no climb or mode has chosen."""
        prior, noise, dim, is_own = setting.prior, setting.noise, setting.prior.dim, runs.climbs == self.start
        if (calls := int(is_own.sum())) == self.calls:
            return self
        has_stepped = bool((runs.notes[is_own, 2] >= self.step).any())
        is_own[self.best] = True
        heights = runs.values - runs.values[is_own].max() + runs.log_prior
        best = int(np.where(is_own, heights, -np.inf).argmax())
        gain, root = heights[best] - heights[self.best], self.root
        offsets = prior.unwrapped(runs.points, runs.points[best]) - runs.points[best]
        if has_stepped:
            length = np.linalg.norm(np.linalg.solve(root, offsets[self.best]))
            root = root @ self.reshaping * np.clip(length, _SHRINK, _GROW)

        sites, drops = offsets @ np.linalg.inv(root).T, heights[best] - heights
        radii = np.linalg.norm(sites, axis=1)
        rows = np.flatnonzero((is_own | (runs.purposes <= Purpose.COVER)) & (drops >= 0))
        rows = rows[radii[rows].argsort()[: (dim + 1) * (dim + 3) * 3 // 4 + 1]]
        sites, drops, radii = sites[rows], drops[rows], radii[rows]
        # A point of zero likelihood counts as the lowest of the others, so that the model turns away from it.
        is_alive = is_above_cliff(drops, dim)
        drops = np.where(is_alive, drops, max(drops[is_alive].max(), bulk_depth(dim)))

        # Scaled so, the sites and the drops are of the sizes that the model expects, however far the peak is.
        zoom, shrink = dim**0.5 / max(np.median(radii), _SCATTER), 1 / max(np.median(drops) / bulk_depth(dim), 1)
        variance = noise if noise == "fit" else noise * shrink**2
        model = Model.fit(zoom * sites, shrink * drops, shrink * drops, variance, self.guess)
        path, curvature = _ascent(model, zoom)
        here, there = model.height(model.process.predict(zoom * path[[0, -1]])[0]) / shrink
        # A mode's design climbs the last few nats faster. But a low climb must finish, or it could seem negligible.
        slack = RISE + _SHORTFALL * dim * (heights[best] > heights.max() - dim)
        slack += 0 if noise == "fit" else noise**0.5
        is_flat = (drops < dim + 1 + slack).sum() > dim + 1
        is_done = gain < slack and (there < here + slack or (has_stepped and not gain))
        # In a discrete prior, the region can shrink until it holds no point that has not been run.
        neighbours = prior.nearest(runs.points[best] + _SCATTER / 2 * np.vstack([root.T, -root.T]))
        return self._replace(
            best=best,
            root=root,
            step=self.step + has_stepped,
            calls=calls,
            guess=model.hyperparameters,
            targets=path[[_MOVES // 2, _MOVES]],
            reshaping=_reshaping(curvature),
            width=max(float(np.median(radii / np.sqrt(2 * drops + 1))), _FLATTEST),
            has_arrived=bool(is_flat and is_done or are_among(neighbours, runs.points).all()),
        )

    def has_met(self, runs: Runs, followed: np.ndarray, prior: Prior) -> bool:
        """Whether a run from which the way up has been `followed` is higher, and within a step."""
        higher = runs.points[followed & (runs.log_posterior > runs.log_posterior[self.best])]
        return bool((Cell(runs.points[self.best], self.root).distances(higher, prior) < _SCATTER**2).any())

    def next_points(self, runs: Runs, prior: Prior, count: int, rng: np.random.Generator) -> list[Noted]:
        """Its next step. In a discrete prior the near points may all have been run, so farther ones stand by."""
        near, far = self.targets
        leads = [near, far] if np.linalg.norm(far - near) > _SCATTER / 4 else [near]
        directions = np.vstack([np.linalg.qr(rng.normal(size=self.root.shape))[0] for _ in range(count)])
        around = near + _SCATTER * max(float(np.linalg.norm(near)), 0.5) * _WIDENINGS * directions
        points = prior.nearest(runs.points[self.best] + np.vstack([leads, *around]) @ self.root.T)
        is_open = (prior.log_density(points) > -np.inf) & ~are_among(points, runs.points)
        return noted(points[is_open][:count], Purpose.CLIMB, self.start, self.step)

    def seed(self, runs: Runs, rng: np.random.Generator) -> Seed:
        """For a mode at its best run, in the shape of its region, and no wider than the prior."""
        axes, widths, _ = np.linalg.svd(self.width * self.root)
        seed = Seed.gaussian(runs.points[self.best], axes * np.minimum(widths, 1), rng)
        return seed._replace(peak=runs.log_posterior[self.best])


def _ascent(model: Model, zoom: float) -> tuple[np.ndarray, np.ndarray]:
    """A path up the model from the centre by damped Newton steps, and minus the model's Hessian at the centre."""
    dim = model.process.sites.shape[1]
    stencil, to_coefficients = _stencil(dim)
    path, curvatures = [np.zeros(dim)], []
    for _ in range(_MOVES):
        coefficients = to_coefficients @ model.process.predict(zoom * (path[-1] + stencil))[0]
        curvatures.append(-2 * coefficients[dim + 1 :].reshape(dim, dim))
        bends, axes = np.linalg.eigh(curvatures[-1])
        gradient = coefficients[1 : dim + 1] @ axes
        dampings = max(-bends[0], 0) + _DAMPINGS * 2 * np.linalg.norm(gradient) + 1e-9
        moves = gradient / (bends + dampings[:, None])
        path.append(path[-1] + axes @ moves[(np.linalg.norm(moves, axis=1) <= 0.5).argmax()])
    return np.array(path), curvatures[0]


def _reshaping(curvature: np.ndarray) -> np.ndarray:
    """It keeps the region's volume."""
    axes = PrincipalAxes.of(curvature)
    logs = np.log(np.abs(axes.variances).clip(_FLATTEST * np.abs(axes.variances).mean() + 1e-9))
    return axes.stretch(np.exp(-_RESHAPE * (logs - logs.mean())))


@functools.cache
def _stencil(dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Points round the origin, and the matrix that fits a quadratic to values at them by least squares."""
    points = _SCATTER / dim**0.5 * normal_net((dim + 1) * (dim + 2), dim, 0)
    products = (points[:, :, None] * points[:, None]).reshape(len(points), -1)
    return points, np.linalg.pinv(np.column_stack([np.ones(len(points)), points, products]), rtol=1e-10)
