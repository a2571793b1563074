"""Calling compiled programs from NumPy code on a few fixed shapes, so that new sizes compile nothing."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from herdjax.numerics.float64 import in_float64
from herdjax.numerics.padding import PADDING_NOISE

_CHUNK = 512  # new points go to a compiled program this many at a time


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, callable on NumPy arrays. A run takes milliseconds, so compile time is what matters."""
    return in_float64(function, fast_compile=True)


def padded(rows: np.ndarray, least: int = 64, *, size: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The rows repeated up to `size`, or a power of two so that few are compiled, and the noise that hides repeats."""
    size = size or max(least, 1 << (len(rows) - 1).bit_length())
    return np.resize(rows, (size, *rows.shape[1:])), np.where(np.arange(size) < len(rows), 0, PADDING_NOISE)


def in_chunks(function: Callable[[np.ndarray], Any], rows: np.ndarray, size: int = _CHUNK) -> np.ndarray:
    """`function` of the rows, a fixed number at a time, so that their number causes no compilation."""
    chunks = np.resize(rows, (-(-len(rows) // size), size, rows.shape[1]))
    return np.concatenate(jax.device_get([function(chunk) for chunk in chunks]))[: len(rows)]
