"""The sizes that arrays are padded to, so that jobs of about the same size share a compiled program."""

_SIZE_BITS = 3  # four sizes to each doubling, so that padding adds at most a quarter


def padded_size(size: int, step: int = 32) -> int:
    """The least shared size that holds `size`. They are multiples of `step`, a power of two that costs little."""
    return size + -size % max(step, 1 << max(size.bit_length() - _SIZE_BITS, 0))
