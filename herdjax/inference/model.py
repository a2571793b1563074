"""A model of a log-likelihood round one peak, which spends its effort on the high values.

A *drop* is how far a value lies below the best one. The model is a warped Gaussian process (Snelson, Rasmussen and
Ghahramani, "Warped Gaussian processes", 2003) for

    −k ((1 + drop / k)^p − 1) / p,

a Box-Cox transform whose power p is learnt. At p = 1 a Gaussian likelihood stays a quadratic, and near 0 the warp is a
logarithm, which tames steep walls. Where the likelihood is zero, a classifier takes over: `Edge`.
"""

from typing import Literal, NamedTuple, Self

import numpy as np
from scipy import linalg, optimize
from scipy.spatial.distance import cdist

from herdjax.inference.quadratic import Noise, Quadratic

NoiseSetting = float | Literal["fit"]

RISE = 1.0  # nats by which one value is clearly above another
NOISE_MARGIN = 3  # standard deviations: as far as noise is taken to move a value
_KNEE = 10.0  # k, in nats: the drop at which the warp starts to bend
_POWERS = np.arange(1, 61) / 20
_POWER_PENALTY = 2.0  # on its squared distance from 1: a normal prior with a standard deviation of a half
_DEEPEST = 10  # times `bulk_depth`: runs further down say little of the mass, and distort the model
_MOST_DROP = 1e9  # nats: such a run is left out even if there are few others
_CLIFF = 100  # the ratio of one drop to the next smaller at which it is taken for a penalty
_EDGE_REACH = 20.0  # posterior deviations, to which the edge's sites are drawn in so that far ones do not set it
_BEND, _BEND_LENGTH = 4.0, 18.0  # of its bends: the variance beside a plane's, and squared length in each dimension


def bulk_depth(dim: int) -> float:
    """How far below its peak the log posterior must fall for there to be no mass to speak of."""
    return 10.0 + dim


def is_above_cliff(drops: np.ndarray, dim: int) -> np.ndarray:
    """False for -inf, and for values that a wide gap parts from all the better ones, as a penalty's are."""
    ordered = np.append(np.sort(drops[drops < np.inf]), np.inf)
    is_gap = ordered[1:] / _CLIFF > ordered[:-1] + _KNEE
    is_gap[:-1][:dim] = False  # a few good runs among poor ones are no sign of a cliff
    return drops <= ordered[is_gap.argmax()]


class Hyperparameters(NamedTuple):
    """What one fit hands to the next as its first guess."""

    kernel: np.ndarray | None = None  # as `Kernel.whitened`
    power: float = 1.0


class Model(NamedTuple):
    process: Quadratic
    power: float
    loss: float  # comparable between models of the same runs
    is_fitted: np.ndarray  # for each run that it was given, whether the process has it

    @classmethod
    def fit(
        cls,
        sites: np.ndarray,
        drops: np.ndarray,
        depths: np.ndarray,
        noise: NoiseSetting,
        guess: Hyperparameters,
    ) -> Self:
        """`depths` are the drops in the log posterior, which say how much each run matters. Any may be infinite."""
        dim, bulk = sites.shape[1], bulk_depth(sites.shape[1])
        enough = min(len(drops) - 1, (dim + 1) * (dim + 2) // 2 + 2 * dim)  # for a quadratic, and some to spare
        is_fitted = (depths <= max(_DEEPEST * bulk, np.sort(depths)[enough])) & (drops < _MOST_DROP)
        # Of the runs below the bulk, only the nearest: a crowd of them in another basin would set the kernel.
        deep = np.flatnonzero(is_fitted & (depths > bulk))
        is_fitted[deep[(sites[deep] ** 2).sum(1).argsort()[2 * enough + 1 :]]] = False
        sites, drops, depths = sites[is_fitted], drops[is_fitted], depths[is_fitted]
        looseness, smoothed = (1 - bulk / np.maximum(depths, bulk)) ** 2, drops

        def data(power: float) -> tuple[np.ndarray, np.ndarray, Noise]:
            values, slopes = -_warp(drops, power), (1 + smoothed / _KNEE) ** (power - 1)
            known, unit = (0 * slopes, slopes) if noise == "fit" else (noise**0.5 * slopes, 0 * slopes)
            return sites, values, Noise(known, looseness * values, unit)

        # The power is chosen under the earlier kernel, with its amplitude free, and then the kernel under that power.
        process = (
            Quadratic.fit(*data(guess.power), None)
            if guess.kernel is None
            else Quadratic.at(*data(guess.power), guess.kernel)
        )
        stretch = np.log1p(drops / _KNEE).sum()  # the log Jacobian, for each unit of power
        squares = (process.conditioned.whitened(_warp(drops[:, None], _POWERS)) ** 2).sum(0)
        losses = (len(drops) - 1) / 2 * np.log(squares + 1e-300) - _POWERS * stretch
        power = float(_POWERS[(losses + _POWER_PENALTY * (_POWERS - 1) ** 2).argmin()])
        if noise:
            # The warp shrinks a low value's noise, so by its own value an unlucky run would weigh more.
            reach = NOISE_MARGIN * (process.noise_factor if noise == "fit" else noise**0.5)
            moves = -_unwarp(process.predict(sites)[0], guess.power) - drops
            smoothed = np.maximum(drops + moves.clip(-reach, reach), 0)
        process = Quadratic.fit(*data(power), process.kernel.whitened)
        return cls(process, power, process.loss - power * stretch, is_fitted)

    @property
    def hyperparameters(self) -> Hyperparameters:
        return Hyperparameters(self.process.kernel.whitened, self.power)

    def height(self, warped: np.ndarray) -> np.ndarray:
        """Minus the drop that a value of the process stands for."""
        return _unwarp(warped, self.power)

    def slope(self, warped: np.ndarray) -> np.ndarray:
        """Of `height`, but held level far down, where it would only mislead."""
        drops = np.clip(-self.height(warped), 0, 2 * bulk_depth(self.process.sites.shape[1]))
        return (1 + drops / _KNEE) ** (1 - self.power)


class Edge(NamedTuple):
    """Where the likelihood is not zero: a hard-margin support vector machine (Boser, Guyon and Vapnik, 1992)."""

    sites: np.ndarray
    duals: np.ndarray  # signed, and zero but for the support vectors

    @classmethod
    def fit(cls, sites: np.ndarray, is_alive: np.ndarray) -> Self:
        signs = np.where(is_alive, 1.0, -1.0)
        upper = linalg.cholesky(_edge_kernel(sites, sites) * np.outer(signs, signs) + 1e-6 * np.eye(len(sites)))
        targets = linalg.solve_triangular(upper, np.ones(len(sites)), trans="T")
        return cls(sites, signs * optimize.nnls(upper, targets, maxiter=30 * len(sites))[0])

    def margin(self, sites: np.ndarray) -> np.ndarray:
        """Positive where the likelihood is, and between -1 and 1 where no run has settled that."""
        return _edge_kernel(sites, self.sites[self.duals != 0]) @ self.duals[self.duals != 0]

    def leave_one_out(self) -> np.ndarray:
        """The margin at each of its own sites without that site, if the other support vectors stayed the same."""
        margins, is_support = self.margin(self.sites), self.duals != 0
        gram = _edge_kernel(self.sites[is_support], self.sites[is_support])
        margins[is_support] -= self.duals[is_support] / np.linalg.inv(gram + 1e-6 * np.eye(len(gram))).diagonal()
        return margins


def _edge_kernel(xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """A plane that may bend slowly."""
    xs, ys = (each / np.sqrt(1 + (each**2).sum(1, keepdims=True) / _EDGE_REACH**2) for each in (xs, ys))
    return 1 + xs @ ys.T + _BEND / (1 + cdist(xs, ys, "sqeuclidean") / (_BEND_LENGTH * xs.shape[1]))


def _warp(drops: np.ndarray, power: float | np.ndarray) -> np.ndarray:
    return _KNEE * np.expm1(power * np.log1p(drops / _KNEE)) / power


def _unwarp(warped: np.ndarray, power: float) -> np.ndarray:
    logs = np.log1p(power * np.maximum(-warped, 0) / _KNEE) / power
    return np.maximum(warped, 0) - _KNEE * np.expm1(np.minimum(logs, 30))
