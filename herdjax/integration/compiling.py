"""How this package's numerical steps are compiled."""

from collections.abc import Callable
from typing import Any

from herdjax.numerics.float64 import in_float64


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, callable on NumPy arrays. A run takes milliseconds, so compile time is what matters."""
    return in_float64(function, fast_compile=True)
