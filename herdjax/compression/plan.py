"""How much work each stage of `compress` gets. It goes by padded sizes, so that like jobs share a compiled program."""

import math
from typing import NamedTuple

import equinox as eqx

from herdjax.gp.weights import Weighting
from herdjax.numerics.padding import padded_size
from herdjax.selection.sweeps import pool_stages

ROW_STEP = 256  # so many more rows cost next to nothing
LONGEST_PADDED, LARGEST_PADDED = 2**19, 2**24  # rows and values: beyond these, a padded copy costs too much
FEW_KEPT, FINE_STEP = 64, 8  # so few rows would lose half their sweeps to the usual padding

LEAST_POOL = 2048  # its pairs take only milliseconds, so a smaller one would save little
GOOD_CHOICE, LEAST_CHOICE = 16, 4  # candidates for each row kept: where their matrix fits, and at the usual effort
BARE_CHOICE = 2  # at any effort; with fewer, the summary would be little but a random sample
MAX_TABULATED = 4096  # this pool's Gram matrix takes 128 MiB
# A column of kernel values that is computed alone costs dim / 12 times as much as one of a whole matrix, or
# 1 + dim / 12 times with the default kernel. So a matrix pays only if enough columns are read.
TABULATED_COLUMN = 12
COLUMNS_PER_SWAP = 2  # of the row that leaves, and of the one that enters
# A table is *crowded* if it has this many columns, with at most so many rows kept for each, or one with equal weights.
# Its summary can match little beyond the moments, so the default kernel leaves out its dearest term, for each column's
# quantiles. That costs those quantiles 2% to 6% of their accuracy, and halves the time.
LEAST_CROWDED, ROWS_PER_COLUMN = 64, 2


class Tier(NamedTuple):
    """So many sweeps, or as many as fit in so many swaps. A job gets the most that any tier allows."""

    sweeps: int
    swaps: float


# Annealing needs about a thousand swaps to cool, and any n needs a warm sweep before the two cold ones.
EQUAL_SWEEPS = Tier(32, 1024), Tier(8, 2048), Tier(3, math.inf)
# With optimal weights, one sweep over many rows costs several times the greedy pass and gains little.
WEIGHTED_SWEEPS = Tier(8, 128), Tier(1, 256)
CROWDED_SWEEPS = (Tier(8, 96),)  # a swap there costs more, and gains less
SWEEPS_PER_CHOICE, SHORT_STEP = 8, 64  # at most, with equal weights, by the table's rows rounded up to this step
SHORT_TABLE_SWEEPS = 2  # what a short table saves on its pool goes to at most this many times the sweeps

# The smooth part of a kernel, which the landmarks must span, has more terms in more dimensions.
LEAST_LANDMARKS, LANDMARKS_PER_COLUMN, ENOUGH_LANDMARKS = 32, 24, 256
USEFUL_LANDMARKS = 2  # for each row kept: the means are then far finer than the summary can follow
MOST_LANDMARKS = 1024  # each costs a pass over the rows, and solving for them is cubic
CHEAP_KERNEL_VALUES = 2**26  # a few tenths of a second


class Plan(eqx.Module):
    capacity: int = eqx.field(static=True)  # slots for the rows kept, of which the first n are filled
    pool: int = eqx.field(static=True)  # rows to choose among
    landmarks: int = eqx.field(static=True)  # of those, with kernel means summed over all rows; none if they are all
    sweeps: int = eqx.field(static=True)
    tabulated: bool = eqx.field(static=True)  # whether to keep the pool's Gram matrix
    watches_columns: bool = eqx.field(static=True, default=True)  # whether the default kernel matches their quantiles
    searches: bool = eqx.field(static=True, default=True)  # not if every row is sure to be kept

    def floats(self, width: int) -> int:
        """How many numbers it takes to make sites of this width, their Gram matrix and that of the landmarks."""
        return self.pool * (width + 2 * self.pool * self.tabulated) + 3 * self.landmarks**2


def is_padded(rows: int, dim: int) -> bool:
    return rows <= LONGEST_PADDED and rows * dim <= LARGEST_PADDED


def padded_rows(rows: int, dim: int) -> int:
    return padded_size(rows, ROW_STEP) if is_padded(rows, dim) else rows


def plan_for(rows: int, dim: int, columns: float, n: int, weighting: Weighting, effort: float, default: bool) -> Plan:
    """The pool and the number of sweeps each grow as √effort. Once the pool is every row, the sweeps take it all.

    `columns` counts those that vary, with a category's indicators as one. `default` is whether the kernel is.
    """
    equal, growth, capacity = weighting == "equal", effort**0.5, _capacity(n)
    choice = padded_size(rows, SHORT_STEP) / capacity
    searches, rows = n < rows or equal, padded_rows(rows, dim)
    if not searches:
        return Plan(rows, rows, landmarks=0, sweeps=0, tabulated=False, searches=False)
    is_crowded = default and columns >= max(LEAST_CROWDED, capacity / (1 if equal else ROWS_PER_COLUMN))
    usual_pool = max(LEAST_POOL, min(GOOD_CHOICE * capacity, MAX_TABULATED), LEAST_CHOICE * capacity)
    pool = min(max(int(usual_pool * growth), BARE_CHOICE * capacity), rows)
    charged_pool = max(pool, usual_pool / SHORT_TABLE_SWEEPS * min(growth, 1))
    tiers = EQUAL_SWEEPS if equal else CROWDED_SWEEPS if is_crowded else WEIGHTED_SWEEPS
    usual_sweeps = max(min(tier.sweeps, tier.swaps / capacity) for tier in tiers) * usual_pool / charged_pool
    if equal:  # among few more candidates than slots, there is little to anneal
        usual_sweeps = min(usual_sweeps, SWEEPS_PER_CHOICE * max(choice, 1))
    sweeps = int(effort * usual_sweeps)
    landmarks = max(int(growth * _usual_landmarks(rows, dim, capacity, equal)), 1)
    columns_read = (COLUMNS_PER_SWAP * sweeps + 1) * capacity
    is_one_by_one = pool_stages(capacity, weighting)[-1].block == 1
    column_cost = default + dim / TABULATED_COLUMN if is_one_by_one else 1
    tabulated = pool <= MAX_TABULATED and columns_read * column_cost > pool
    return Plan(capacity, pool, min(landmarks, pool) if pool < rows else 0, sweeps, tabulated, not is_crowded)


def _capacity(n: int) -> int:
    return padded_size(n, FINE_STEP) if n <= FEW_KEPT else padded_size(n)


def _usual_landmarks(rows: int, dim: int, n: int, equal: bool) -> int:
    """Optimal weights make use of all the accuracy that the means have; equal ones get more only where it is cheap."""
    least = min(LEAST_LANDMARKS + LANDMARKS_PER_COLUMN * dim, ENOUGH_LANDMARKS)
    cheap = min(USEFUL_LANDMARKS * n, CHEAP_KERNEL_VALUES // rows)
    return min(max(least, cheap, 0 if equal else n), MOST_LANDMARKS)
