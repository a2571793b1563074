"""A model of the log-likelihood round one mode, which spends its effort on the high values."""

from typing import Literal, NamedTuple, Self

import numpy as np
from scipy import linalg, optimize
from scipy.spatial.distance import cdist

from herdjax.inference.quadratic import Noise, Quadratic

NoiseSetting = float | Literal["fit"]

_KNEE = 10.0  # nats below the best value, at which the warp starts to bend
_POWERS = np.arange(1, 61) / 20  # of the warp: near 0 it is a logarithm, and at 1 a Gaussian stays a quadratic
_POWER_PENALTY = 2.0  # on its squared distance from 1: a normal prior with a standard deviation of a half
DEEPEST = 10  # times `bulk_depth`: runs further down say little of the mass, and distort the model
_MOST_DROP = 1e9  # nats: such a run is left out even if there are few others
RISE = 1.0  # nats by which one value is clearly above another
_SPIKE = 5  # standard deviations: the largest leave-one-out error of a smooth problem is about 3.5
NOISE_MARGIN = 3  # standard deviations: as far as noise is taken to move a value
_HARMLESS = 0.05  # nats: a leave-one-out error this small is no failure, however sure the model was
_EDGE_REACH = 20.0  # posterior deviations, to which the edge's sites are drawn in so that far ones do not set it
_BEND, _BEND_LENGTH = 4.0, 18.0  # of its bends: the variance beside a plane's, and squared length in each dimension


def bulk_depth(dim: int) -> float:
    """How far below its peak the log posterior must fall for there to be no mass to speak of."""
    return 10.0 + dim


class Start(NamedTuple):
    """What one fit hands to the next."""

    scores: np.ndarray | None = None  # of the kernel
    power: float = 1.0


class Model(NamedTuple):
    """A Gaussian process for -warp(drop), where the drop is how far the tempered log-likelihood is below its best."""

    process: Quadratic
    power: float
    loss: float  # comparable between models of the same runs
    loo_error: float  # the root mean square of the leave-one-out errors near the top, in standard deviations
    has_spike: bool  # whether one of those runs is far above what the others predict

    @classmethod
    def fit(
        cls,
        sites: np.ndarray,
        drops: np.ndarray,
        depths: np.ndarray,
        beta: float,
        noise: NoiseSetting,
        start: Start,
        *,
        is_coarse: bool = False,
    ) -> Self:
        """`depths` are the drops in the tempered posterior, and `beta` is the power that tempers the likelihood.

        A coarse model's noise is its own misfit.
        """
        dim, bulk = sites.shape[1], bulk_depth(sites.shape[1])
        enough = min(len(drops) - 1, (dim + 1) * (dim + 2) // 2 + 2 * dim)  # for a quadratic, and some to spare
        is_kept = (depths <= max(DEEPEST * bulk, np.sort(depths)[enough])) & (drops < _MOST_DROP)
        looseness, smoothed = (1 - bulk / np.maximum(depths, bulk)) ** 2, drops.copy()

        def data(power: float) -> tuple[np.ndarray, np.ndarray, Noise]:
            values, slopes = -_warp(drops[is_kept], power), beta * (1 + smoothed[is_kept] / _KNEE) ** (power - 1)
            known, unit = (0 * slopes, slopes) if noise == "fit" else (noise**0.5 * slopes, 0 * slopes)
            return sites[is_kept], values, Noise(known, looseness[is_kept] * values, unit)

        stretch = np.log1p(drops[is_kept] / _KNEE).sum()  # the log Jacobian, for each unit of power
        process = (
            Quadratic.fit(*data(start.power), None)
            if start.scores is None
            else Quadratic.at(*data(start.power), start.scores)
        )
        squares = (process.conditioned.whitened(_warp(drops[is_kept, None], _POWERS)) ** 2).sum(0)
        freedom = is_kept.sum() - 1
        losses = freedom / 2 * np.log(squares + 1e-300) - _POWERS * stretch + _POWER_PENALTY * (_POWERS - 1) ** 2
        power = float(_POWERS[losses.argmin()])
        if noise and not is_coarse:
            # The warp shrinks a low value's noise, so by its own value an unlucky run would weigh more.
            reach = NOISE_MARGIN * beta * (process.noise_factor if noise == "fit" else noise**0.5)
            moves = -_unwarp(process.predict(process.sites)[0], start.power) - drops[is_kept]
            smoothed[is_kept] = np.maximum(drops[is_kept] + moves.clip(-reach, reach), 0)
        process = Quadratic.fit(*data(power), process.kernel.scores)
        loss, checks = process.loss - power * stretch, _leave_one_out(process, depths[is_kept])

        # A deep run that the model takes for high comes back, as a loose value just deep enough to keep mass away.
        if len(deep := np.flatnonzero(depths > 2 * bulk)):
            believed = _unwarp(process.predict(sites[deep])[0], power)
            if len(wrong := deep[believed + drops[deep] - depths[deep] > -bulk]):
                drops = drops.copy()
                drops[wrong] = smoothed[wrong] = np.maximum(2 * bulk + drops[wrong] - depths[wrong], bulk)
                is_kept[wrong], looseness[wrong] = True, 1
                process = Quadratic.at(*data(power), process.kernel.scores)
        return cls(process, power, loss, *checks)

    @property
    def start(self) -> Start:
        return Start(self.process.kernel.scores, self.power)

    def height(self, warped: np.ndarray) -> np.ndarray:
        """The tempered log-likelihood above the best value."""
        return _unwarp(warped, self.power)

    def warped(self, heights: np.ndarray) -> np.ndarray:
        """The inverse of `height`."""
        return np.maximum(heights, 0) - _warp(np.maximum(-heights, 0), self.power)

    def slope(self, warped: np.ndarray) -> np.ndarray:
        """Of `height`, but held level far down, where it would only mislead."""
        drops = np.clip(-self.height(warped), 0, 2 * bulk_depth(self.process.sites.shape[1]))
        return (1 + drops / _KNEE) ** (1 - self.power)


class Edge(NamedTuple):
    """Where the likelihood is not zero, by the surface with the widest margin between the two kinds of run."""

    sites: np.ndarray
    duals: np.ndarray

    @classmethod
    def fit(cls, sites: np.ndarray, is_alive: np.ndarray) -> Self:
        signs = np.where(is_alive, 1.0, -1.0)
        upper = linalg.cholesky(_edge_kernel(sites, sites) * np.outer(signs, signs) + 1e-6 * np.eye(len(sites)))
        targets = linalg.solve_triangular(upper, np.ones(len(sites)), trans="T")
        duals = optimize.nnls(upper, targets, maxiter=30 * len(sites))[0]
        return cls(sites[duals > 0], (signs * duals)[duals > 0])

    def margin(self, sites: np.ndarray) -> np.ndarray:
        """Positive where the likelihood is, and between -1 and 1 where no run has settled that."""
        return _edge_kernel(sites, self.sites) @ self.duals


def _edge_kernel(xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """A plane that may bend slowly."""
    xs, ys = (each / np.sqrt(1 + (each**2).sum(1, keepdims=True) / _EDGE_REACH**2) for each in (xs, ys))
    return 1 + xs @ ys.T + _BEND / (1 + cdist(xs, ys, "sqeuclidean") / (_BEND_LENGTH * xs.shape[1]))


def _leave_one_out(process: Quadratic, depths: np.ndarray) -> tuple[float, bool]:
    dim, conditioned = process.sites.shape[1], process.conditioned
    if len(depths) < 2:
        return np.inf, False
    top = depths.argsort()[: max(2 * dim + 4, int((depths < (bulk_depth(dim) + dim) / 2).sum()))]
    residuals = conditioned.loo_residuals(process.values[:, None])[top, 0]
    scores = residuals / np.sqrt(conditioned.loo_variances[top] + _HARMLESS**2)
    return float(np.sqrt(np.mean(scores**2))), bool(((residuals > RISE) & (scores > _SPIKE)).any())


def _warp(drops: np.ndarray, power: float | np.ndarray) -> np.ndarray:
    return _KNEE * np.expm1(power * np.log1p(drops / _KNEE)) / power


def _unwarp(warped: np.ndarray, power: float) -> np.ndarray:
    logs = np.log1p(power * np.maximum(-warped, 0) / _KNEE) / power
    return np.maximum(warped, 0) - _KNEE * np.expm1(np.minimum(logs, 30))
