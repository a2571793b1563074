"""How much work each stage of `compress` gets."""

import math

import equinox as eqx

from herdjax.gp.weights import Weighting

SHORTEST_PADDED = 256  # a table this short costs nothing to pad
LONGEST_PADDED = 2**19  # beyond this, copying the rows to pad them costs too much
SIZE_BITS = 3  # four sizes to each doubling, so that padding adds at most a quarter

LEAST_POOL = 2048  # its pairs take only milliseconds, so a smaller one would save little
GOOD_CHOICE, LEAST_CHOICE = 16, 4  # candidates for each row kept: where their matrix fits, and always
MAX_TABULATED = 4096  # this pool's Gram matrix takes 128 MiB
TABULATED_COLUMN = 12  # a column computed alone costs about dim / 12 times as much as one of a matrix

# Annealing needs about a thousand swaps to cool, and any n needs a warm sweep before the two cold ones.
EQUAL_SWEEPS = (32, 1024), (8, 2048), (3, math.inf)
# With optimal weights, one sweep over many rows costs several times the greedy pass and gains little.
WEIGHTED_SWEEPS = (8, 128), (1, 256)

# The smooth part of a kernel, which the landmarks must span, has more terms in more dimensions.
LEAST_LANDMARKS, LANDMARKS_PER_COLUMN, ENOUGH_LANDMARKS = 32, 24, 256
MOST_LANDMARKS = 1024  # each costs a pass over the rows, and their factor is cubic
CHEAP_KERNEL_VALUES = 2**26  # a few tenths of a second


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
    if rows <= LEAST_POOL:
        return max(SHORTEST_PADDED, 1 << (rows - 1).bit_length())
    return rows if rows > LONGEST_PADDED else rows + -rows % (1 << rows.bit_length() - SIZE_BITS)


def plan_for(rows: int, dim: int, n: int, weighting: Weighting, effort: float) -> Plan:
    """The pool and the number of sweeps each grow as √effort. Once the pool is every row, the sweeps take it all."""
    equal, growth = weighting == "equal", effort**0.5
    usual_pool = max(LEAST_POOL, min(GOOD_CHOICE * n, MAX_TABULATED), LEAST_CHOICE * n)
    pool = min(max(int(usual_pool * growth), 2 * n), rows)
    # What a short table saves on its pool goes to as many as twice the sweeps.
    sweeps = int(effort * _usual_sweeps(n, equal) * usual_pool / max(pool, usual_pool / 2 * min(growth, 1)))
    landmarks = max(int(growth * _usual_landmarks(rows, dim, n, equal)), 1)
    columns_read = (2 * sweeps + 1) * n
    tabulated = pool <= MAX_TABULATED and columns_read * dim > TABULATED_COLUMN * pool
    return Plan(pool, min(landmarks, pool), sweeps, tabulated)


def _usual_sweeps(n: int, equal: bool) -> float:
    """The most that any tier allows, each being a number of sweeps and a budget of swaps."""
    return max(min(sweeps, swaps / n) for sweeps, swaps in (EQUAL_SWEEPS if equal else WEIGHTED_SWEEPS))


def _usual_landmarks(rows: int, dim: int, n: int, equal: bool) -> int:
    """Optimal weights make use of all the accuracy that the means have; equal ones get more only where it is cheap."""
    least = min(LEAST_LANDMARKS + LANDMARKS_PER_COLUMN * dim, ENOUGH_LANDMARKS)
    return min(max(least, min(2 * n, CHEAP_KERNEL_VALUES // rows), 0 if equal else n), MOST_LANDMARKS)
