"""Maps between the user's inputs and standard coordinates, which are uniform, standard normal or a level's index."""

import abc

import numpy as np

from herdjax.measures.parametric import SINGULAR


class Block(abc.ABC):
    """Some inputs that are independent of the rest. The maps take and return (n, dim) arrays."""

    dim: int
    is_normal: bool

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        return coordinates

    def from_user(self, points: np.ndarray) -> np.ndarray:
        return points

    def project(self, coordinates: np.ndarray) -> np.ndarray:
        """Into the support."""
        return coordinates

    @abc.abstractmethod
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the covariance matrix, in the user's units."""


class Box(Block):
    is_normal = False

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        self.low, self.high, self.dim = low, high, len(low)

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        return self.low + coordinates * (self.high - self.low)

    def from_user(self, points: np.ndarray) -> np.ndarray:
        return (points - self.low) / (self.high - self.low)

    def project(self, coordinates: np.ndarray) -> np.ndarray:
        return coordinates.clip(0, 1)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return (self.low + self.high) / 2, np.diag((self.high - self.low) ** 2 / 12)


class Normal(Block):
    """A Gaussian, through the symmetric root of its correlations, which keeps each coordinate nearest to its input."""

    is_normal = True

    def __init__(self, mean: np.ndarray, cov: np.ndarray) -> None:
        self.mean, self.dim = mean, len(mean)
        cov = np.diag(cov) if cov.ndim == 1 else cov
        deviations = np.sqrt(cov.diagonal())
        units = np.where(deviations > 0, deviations, 1)
        values, vectors = np.linalg.eigh(cov / np.outer(units, units))
        vectors, roots = vectors[:, values > SINGULAR], np.sqrt(values[values > SINGULAR])
        self.symmetric_root, self.rank = (vectors * roots) @ vectors.T * deviations, len(roots)
        # A singular one has only its principal axes to move along. Its other coordinates stay at zero.
        turn = vectors if self.rank == self.dim else np.eye(self.dim, self.rank)
        self.colour = (turn * roots) @ vectors.T * deviations
        self.whiten = (vectors / roots) @ turn.T / units[:, None]

    def at_quantiles(self, coordinates: np.ndarray) -> np.ndarray:
        return self.mean + coordinates @ self.symmetric_root

    def to_user(self, coordinates: np.ndarray) -> np.ndarray:
        return self.mean + coordinates @ self.colour

    def from_user(self, points: np.ndarray) -> np.ndarray:
        return (points - self.mean) @ self.whiten

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self.mean, self.colour.T @ self.colour
