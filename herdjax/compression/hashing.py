"""Random numbers and fingerprints as elementwise integer arithmetic: the same in NumPy and on any number of devices,
and far quicker to compile than `jax.random`."""

import numpy as np
from jaxtyping import Array, Float, UInt32, UInt64

from herdjax.numerics.arrays import map_over_rows, namespace

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def scramble(bits: UInt64[Array, "..."], salt: int | Array) -> UInt64[Array, "..."]:
    """SplitMix64's output function, at position `salt` of the stream that starts from `bits`."""
    bits = bits + (namespace(bits, salt).asarray(salt, np.uint64) + 1) * _GOLDEN
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def seed_of(key: UInt32[Array, "2"], salt: int) -> UInt64[Array, ""]:
    return scramble(key[0].astype(np.uint64) << 32 | key[1].astype(np.uint64), salt)


def exponentials(seed: UInt64[Array, ""], count: int) -> Float[Array, " count"]:
    """Standard exponential draws, all positive. The first ones do not depend on `count`."""
    xp = namespace(seed)
    bits = scramble(seed, xp.arange(count, dtype=np.uint64))
    return -xp.log(((bits >> 12).astype(np.float64) + 0.5) * 2.0**-52)


def fingerprints(rows: Float[Array, "rows dim"], tags: Array | None = None) -> UInt64[Array, " rows"]:
    """64 bits that are equal for equal rows, if their tags are equal too. Tags are a few more columns."""
    xp = namespace(rows)

    def of_tile(_: None, rows: Array) -> Array:
        bits = xp.where(rows == 0, 0, rows).view(f"uint{8 * rows.itemsize}")  # −0.0 equals 0.0
        return scramble(bits.astype(np.uint64), xp.arange(rows.shape[1])[None]).sum(axis=1)

    own = map_over_rows(of_tile, None, (rows,))
    return own if tags is None else scramble(own, 0) + fingerprints(tags)
