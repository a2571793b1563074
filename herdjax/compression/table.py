"""The user's data, weights and scores, laid out as numbers."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.compression.plan import is_padded, padded_rows
from herdjax.measures import Empirical, Scored
from herdjax.measures.base import normalised
from herdjax.numerics.checks import Checked, Fault, is_traced, weight_faults
from herdjax.numerics.device import on_cpu
from herdjax.numerics.sharding import row_mesh
from herdjax.numerics.unstable import eager_float64
from herdjax.tables import Container, Tree

AXES_ADVICE = (
    "Rows are the first axis. Pass chains=True if the first two are (chain, draw); otherwise put the axis of rows "
    "first, as np.transpose or np.column_stack does"
)
SMALL_TABLE = 2**20  # values. Up to here float32 saves little, and NumPy's passes are faster than compiling them.
_LARGEST_SENT = 2**27  # values. A host table with more is read where it lies, if that can be done.
_SAMPLING_FLOATS = 13  # for each row: its distances from a round of anchors, its mass and its rates
_SQUARE_MATRICES = 3  # the means of the columns' products: a tile's, the total, and that scaled


class Marks(NamedTuple):
    """What `strata`, `keep` and `focus` say of each row."""

    strata: Any  # its label's number
    kept: Any
    focus: Any

    def padded(self, padding: tuple[int, int]) -> "Marks":
        modes: Any = "edge", "constant", "edge"
        return Marks(*(None if x is None else np.pad(x, padding, mode) for x, mode in zip(self, modes, strict=True)))


class Table(Checked):
    """Blocks of columns. Those on devices are joined only in compiled code, where integers lose no digits."""

    called: ClassVar[str] = "data"

    blocks: list[Any]
    importance: Any
    weights: Any
    score_blocks: list[Any] | None
    marks: Marks | None = None

    def faults(self) -> Iterator[Fault]:
        if self.weights is not None:
            yield from weight_faults(self.weights)
        if self.marks is not None and self.marks.focus is not None:
            yield self.marks.focus <= 0, "focus must be positive"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.blocks[0]), len(self.importance)

    @property
    def is_short(self) -> bool:
        """Whether a concrete table is on one device, and costs little to copy."""
        spread = any(isinstance(leaf, Array) and len(leaf.devices()) > 1 for leaf in jax.tree.leaves(self))
        return is_padded(*self.shape) and not spread

    def total(self) -> Any:
        """The weight of all the rows."""
        if self.weights is None:
            return np.float64(self.shape[0])
        if is_traced(self.weights):
            return self.weights.sum()
        with eager_float64(), np.errstate(over="ignore"):
            spread = isinstance(self.weights, Array) and len(self.weights.devices()) > 1
            return np.asarray(self.weights.sum(dtype=float) if spread else self.weights).sum(dtype=np.float64)

    def varies(self) -> np.ndarray:
        """Whether each column does. A traced one is taken to."""
        if is_traced(self.blocks):
            return np.full(self.shape[1], True)
        with eager_float64():
            return np.concatenate([block.max(0) > block.min(0) for block in self.blocks])

    def padded(self) -> "Table":
        """If the table is short, one NumPy block of a shared length, whose last rows are weightless."""
        if not self.is_short:
            return self
        padding = 0, padded_rows(*self.shape) - self.shape[0]

        def pad(blocks: list[Any]) -> list[Any]:
            return [np.pad(np.concatenate(blocks, axis=1, dtype=precision_of(blocks)), [padding, (0, 0)], "edge")]

        weights = np.ones(self.shape[0]) if self.weights is None else np.asarray(self.weights, np.float64)
        scores = self.score_blocks and pad(self.score_blocks)
        marks = self.marks and self.marks.padded(padding)
        return Table(pad(self.blocks), self.importance, np.pad(weights, padding), scores, marks)

    @property
    def stays_on_host(self) -> bool:
        """Whether this is one NumPy block, so large that a copy for JAX would double the memory in use."""
        is_numpy = all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(self))
        return is_numpy and self.blocks[0].size > _LARGEST_SENT and on_cpu()

    def rows(self) -> Array:
        """For use in compiled code, as are the next two. A large table that float32 holds exactly is not widened."""
        return jnp.hstack([block.astype(precision_of(self.blocks)) for block in self.blocks])

    def masses(self) -> Array:
        # Ones that come from the data: XLA would spend seconds folding a million constant ones.
        return normalised(jnp.isfinite(self.blocks[0][:, 0]).astype(float) if self.weights is None else self.weights)

    def measure(self) -> Empirical | Scored:
        rows, masses = join_blocks(self.blocks), self.masses()
        if self.score_blocks is None:
            return Empirical(rows, masses)
        return Scored(rows, join_blocks(self.score_blocks), masses)


def precision_of(blocks: list[Any]) -> Any:
    """The type in which these columns are held and multiplied."""
    is_exact = all(np.can_cast(block.dtype, np.float32) for block in blocks)
    return np.float32 if is_exact and sum(block.size for block in blocks) > SMALL_TABLE else np.float64


def table_floats(blocks: list[Any]) -> float:
    """The most float64 numbers that passes over these columns hold on one device: a copy, and one more to pad it."""
    rows, dim = len(blocks[0]), sum(block.shape[1] for block in blocks)
    mesh = row_mesh(blocks[0]) if isinstance(blocks[0], Array) else None
    row = (1 + is_padded(rows, dim)) * dim * np.dtype(precision_of(blocks)).itemsize / 8 + _SAMPLING_FLOATS
    return padded_rows(rows, dim) * row / (1 if mesh is None else mesh.size) + _SQUARE_MATRICES * dim**2


def looks_transposed(source: Container, rows: int, dim: int) -> bool:
    """Whether arrays are so much wider than long that their first axis is more likely chains or variables."""
    return isinstance(source, Tree) and len(source.row_shape) == 1 and dim >= max(10 * rows, 50)


def join_blocks(blocks: list[Array]) -> Array:
    return jnp.hstack([block.astype(jnp.float64) for block in blocks])
