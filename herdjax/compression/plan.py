"""How much work each stage of `compress` gets."""

import equinox as eqx

from herdjax.gp.weights import Weighting

MAX_TABULATED = 4096
LONGEST_PADDED = 2**19  # beyond this, copying the rows to pad them costs too much


class Plan(eqx.Module):
    pool: int = eqx.field(static=True)  # rows to choose among
    landmarks: int = eqx.field(static=True)  # rows of the pool whose kernel means are summed over all rows
    sweeps: int = eqx.field(static=True)
    tabulated: bool = eqx.field(static=True)  # whether to keep the pool's Gram matrix

    @property
    def floats(self) -> int:
        """How many numbers the kernel matrices hold."""
        return self.pool * (2 * self.landmarks + 3 * self.pool * self.tabulated)


def rounded_up(rows: int) -> int:
    """One of a few sizes, so that tables of about the same length share a compiled program."""
    if rows <= 2048:
        return max(256, 1 << (rows - 1).bit_length())
    return rows if rows > LONGEST_PADDED else rows + -rows % (1 << rows.bit_length() - 3)


def plan_for(rows: int, dim: int, n: int, weighting: Weighting, stein: bool, effort: float) -> Plan:
    """The pool and the number of sweeps each grow as √effort. Once the pool is every row, the sweeps take it all."""
    equal, growth = weighting == "equal", effort**0.5
    usual_pool = max(2048, min(16 * n, 4096), 4 * n)
    if stein:  # its means cost nothing, and the rows that cancel a bias are few
        usual_pool = max(usual_pool, min(16384, rows))
    pool = min(max(int(usual_pool * growth), 2 * n), rows)
    # With optimal weights, one sweep over many rows costs several times the greedy pass and gains little.
    usual_sweeps = max(3, min(8, 2048 / n), min(32, 1024 / n)) if equal else min(8, max(128 / n, min(1, 256 / n)))
    sweeps = int(effort * usual_sweeps * usual_pool / max(pool, usual_pool / 2 * min(growth, 1)))
    # Optimal weights make use of all the accuracy that the means have; equal ones get more only where it is cheap.
    landmarks = int(
        growth * max(min(32 + 24 * dim, 256), min(2 * n, 1024, 2**26 // rows), 0 if equal else min(n, 1024))
    )
    # A column computed alone costs about dim / 12 times as much as one of a matrix.
    tabulated = not stein and pool <= MAX_TABULATED and (2 * sweeps + 1) * n * dim > 12 * pool
    return Plan(pool, min(landmarks, pool), sweeps, tabulated)
