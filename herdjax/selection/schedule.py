"""How many points the greedy loop adds at a time, the buffers that it passes through, and their size."""

from typing import Any, NamedTuple

import numpy as np

from herdjax.gp.weights import Weighting
from herdjax.numerics.padding import padded_size

LARGEST_EXACT = 128  # points: up to here the exact order takes about 10 ms, and compiles in half the time of blocks
_EXACT_LEAD = 64  # points: a block among the first few would spoil `mmd_history` where people read it
_GROWTH = 4  # a block adds at most a quarter, since its shortlist knows only the points before it
_LEAST_BLOCK = 8  # shorter ones cost as much, and gain nothing once later blocks have followed
_LONGEST_SHORTLIST = 768  # beyond this, its own pairs become the main cost
REPLACEMENTS = 8  # replacements on a sweep's shortlist for each point of a block
_FEWEST_BLOCKS = 12  # to a buffer: a growing rule would seldom fill longer ones
# A step costs as much as a full buffer, so a long run passes through smaller ones: these shares of the last.
_STAGES, _SMALLEST_STAGE = (1 / 4, 3 / 5), 512  # a shorter stage would not win back its compilation


class Pace(NamedTuple):
    """How long a search's blocks may be, and how its shortlist is made up."""

    blocks_per_buffer: int
    largest: int
    largest_equal: int  # with equal weights, which need no large products to be fast
    winners: range  # the shortlist has so many winners of parts of the pool for each point of a block
    spread: int  # and this many members from all over it, since the winners crowd where the rule is thinnest now

    def winners_for(self, pool: int, n: int, block: int) -> int:
        """As many as cost about what the update of the pool does."""
        affordable = min(pool // n, _LONGEST_SHORTLIST // block)
        return max(self.winners[0], min(affordable, self.winners[-1]))


# An ascent moves a block's points after choosing them, so it can take longer blocks from a shorter list than a pool.
MOVED = Pace(blocks_per_buffer=_FEWEST_BLOCKS, largest=128, largest_equal=32, winners=range(3, 4), spread=3)
PICKED = Pace(blocks_per_buffer=32, largest=64, largest_equal=64, winners=range(4, 25), spread=1)


class Stage(NamedTuple):
    """A run of the loop with one compiled body."""

    capacity: int
    block: int
    least: int  # blocks start this short, and grow with the rule

    def size_at(self, count: Any) -> Any:
        return (count // _GROWTH).clip(self.least, self.block)

    def counts(self, count: int) -> np.ndarray:
        """How many points there are before each block, starting from `count`, if none is ever dropped."""
        counts = []
        while count < self.capacity:
            counts.append(count)
            count += int(self.size_at(np.int32(count)))
        return np.array(counts, np.int32)


def schedule(
    capacity: int, block: int | None, pace: Pace, weighting: Weighting, *, exact_lead: bool, given: int = 0
) -> list[Stage]:
    """The stages that fill `capacity` slots. They choose the same points for all capacities of one `padded_size`."""
    padded = padded_size(capacity)
    shorter = [] if weighting == "equal" else [int(share * padded) for share in _STAGES]
    sizes = [*(size for size in shorter if size >= _SMALLEST_STAGE), padded]
    if block is not None or padded <= LARGEST_EXACT:
        stages = [Stage(size, block or 1, block or 1) for size in sizes]
    else:
        stages = [Stage(_EXACT_LEAD, 1, 1)] if exact_lead else []
        largest = pace.largest_equal if weighting == "equal" else pace.largest
        longest = min(padded_size(padded // pace.blocks_per_buffer, _LEAST_BLOCK), largest)
        stages += [
            Stage(size, min(longest, padded_size(size // _FEWEST_BLOCKS, _LEAST_BLOCK)), _LEAST_BLOCK) for size in sizes
        ]
    return [
        Stage(*(min(part, stage.capacity, capacity) for part in stage)) for stage in stages if stage.capacity >= given
    ]


def loop_floats(stages: list[Stage], pool: int, width: int, weighting: Weighting) -> float:
    """How many numbers the loop's buffers hold, for sites of this width."""
    capacity, block, _ = stages[-1]
    listed = max((REPLACEMENTS + 1) * block, _LONGEST_SHORTLIST) * (block > 1)
    floats = (capacity + pool) * (2 * width + 8) + 4 * block * pool + 3 * listed * (listed + capacity)
    if weighting == "equal":
        return floats
    # While the buffers are enlarged, both exist. Afterwards the weights may be solved for afresh.
    columns = sum(stage.capacity for stage in stages[-2:]) * pool
    return floats + columns + (6 if weighting == "simplex" else 3.5) * capacity**2
