"""Arrays that are longer than what they hold, so that jobs of about the same size share a compiled program."""

import jax.numpy as jnp
from jax import Array, lax

PADDING_NOISE = 1e30  # of a variance: a padded point is an observation that tells nothing, so it needs no mask
LONGEST_PAIRED = 2**14  # rows: beyond this, padding adds more to a pass over all pairs than compiling it takes
_SIZE_BITS = 3  # four sizes to each doubling, so that padding adds at most a quarter


def padded_size(size: int, step: int = 32) -> int:
    """The least shared size that holds `size`. They are multiples of `step`, a power of two that costs little."""
    return size + -size % max(step, 1 << max(size.bit_length() - _SIZE_BITS, 0))


def write_block(buffer: Array, block: Array, start: Array, size: Array | int, axis: int = 0) -> Array:
    """The buffer with the block's first `size` entries from `start` on. The rest of the block may overhang its end."""
    width = block.shape[axis]
    if isinstance(size, int) and size == width:
        return lax.dynamic_update_slice_in_dim(buffer, block, start, axis)
    window = jnp.minimum(start, buffer.shape[axis] - width)
    places = jnp.arange(width) - (start - window)
    is_new = jnp.expand_dims((places >= 0) & (places < size), [other for other in range(block.ndim) if other != axis])
    old = lax.dynamic_slice_in_dim(buffer, window, width, axis)
    merged = jnp.where(is_new, jnp.take(block, places, axis, mode="clip"), old)
    return lax.dynamic_update_slice_in_dim(buffer, merged, window, axis)
