"""The memory limit: a request whose buffers would pass it is refused before any work starts."""

GIB = 2**30
_limit: float = 4 * GIB


def set_memory_limit(limit_bytes: float) -> float:
    """Set how many bytes of buffers one call may need (4 GiB at first). Returns the previous limit."""
    global _limit
    if not limit_bytes > 0:
        raise ValueError(f"The memory limit must be a positive number of bytes, not {limit_bytes!r}.")
    previous, _limit = _limit, limit_bytes
    return previous


def require_memory(floats: float, request: str, way_out: str) -> None:
    needed = 8 * floats
    if needed > _limit:
        raise ValueError(
            f"{request} needs about {needed / GIB:.3g} GiB, over the memory limit of {_limit / GIB:.3g} GiB. "
            f"{way_out}, or raise the limit with hj.set_memory_limit(bytes)."
        )
