"""How many points the greedy loop adds at a time, and the buffers that it passes through."""

from typing import Any, NamedTuple

import numpy as np

from herdjax.numerics.padding import padded_size

LARGEST_EXACT = 128
_EXACT_LEAD = 64
_GROWTH = 4
_BLOCKS_PER_BUFFER = 12
_LARGEST_BLOCK = 128
_SMALLEST_STAGE = 300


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


def schedule(capacity: int, block: int | None, *, staged: bool, exact_lead: bool, given: int = 0) -> list[Stage]:
    """The stages that fill `capacity` slots. They are the same for every capacity with the same `padded_size`."""
    padded = padded_size(capacity)
    sizes = [size for size in (padded // 3, 2 * padded // 3) if staged and size >= _SMALLEST_STAGE] + [padded]
    if block is not None or padded <= LARGEST_EXACT:
        stages = [Stage(size, block or 1, block or 1) for size in sizes]
    else:
        stages = [Stage(_EXACT_LEAD, 1, 1)] * exact_lead + [Stage(size, _block_for(size), 1) for size in sizes]
    stages = [stage._replace(capacity=min(stage.capacity, capacity)) for stage in stages if stage.capacity >= given]
    return [Stage(size, min(block, size), min(least, size)) for size, block, least in stages]


def _block_for(capacity: int) -> int:
    return min(padded_size(capacity // _BLOCKS_PER_BUFFER, 8), _LARGEST_BLOCK)
