"""The memory model. A call's peak is its buffers, which it states, and one tile of scratch, which is cut to fit.

Buffers are counted in float64 numbers and passed to `require_memory` before any work starts. Each count has a row in
tests/core/test_memory.py, which compares it with what the compiler allots.
"""

from herdjax.numerics.device import on_cpu

GIB = 2**30
_limit: float = 4 * GIB

# Tiles are counted as if the compiler fused nothing, so most take a fraction of this.
_CPU_TILE, _ACCELERATOR_TILE = 2**25, 2**29
_SMALLEST_TILE = 2**20


def set_memory_limit(limit_bytes: float) -> float:
    """Set how many bytes of buffers one call may need. A call that needs more is refused before any work.

    A new limit compiles programs again.

    Args:
        limit_bytes: The new limit. It is 4 GiB at first.

    Returns:
        The previous limit.

    Examples:
        >>> previous = hj.set_memory_limit(16 * 2**30)
        >>> hj.set_memory_limit(previous) / 2**30
        16.0
    """
    global _limit
    if not limit_bytes > 0:
        raise ValueError(f"The memory limit must be a positive number of bytes, not {limit_bytes!r}.")
    previous, _limit = _limit, limit_bytes
    return previous


def require_memory(floats: float, request: str, way_out: str) -> None:
    """Refuse a request whose buffers hold too many numbers."""
    needed = 8 * floats
    if needed > _limit:
        raise ValueError(
            f"{request} needs about {needed / GIB:.3g} GiB, over the memory limit of {_limit / GIB:.3g} GiB. "
            f"{way_out}, or raise the limit with hj.set_memory_limit(bytes)."
        )


def gram_floats(n: int, m: int) -> float:
    """A kernel's matrix in float64, and again as it is returned."""
    return 1.5 * n * m


def solve_floats(n: int, *, simplex: bool, copies: int = 0) -> float:
    """A Gram matrix, the same with its ridge, and the factor. Simplex weights reorder all three."""
    return (max(copies, 3) + 3 * simplex) * n**2


def fit_floats(n: int, values: int) -> float:
    """The covariance, the inverse factors of two fits and the gradient's sides; and the values, whitened and not."""
    return 10 * n**2 + 4 * values


def draw_floats(n: int, dim: int) -> float:
    """Random bits, the uniform numbers and the draws; and an index and a rank for each row."""
    return n * (3 * dim + 2)


def memory_limit() -> float:
    return _limit


def scratch_floats() -> int:
    """The most numbers that any step may hold besides the buffers: half the limit."""
    return int(min(max(_limit / 16, _SMALLEST_TILE), _ACCELERATOR_TILE))


def tile_floats() -> int:
    """How many numbers a tile should hold. A CPU gains nothing from large ones."""
    return min(scratch_floats(), _CPU_TILE if on_cpu() else _ACCELERATOR_TILE)
