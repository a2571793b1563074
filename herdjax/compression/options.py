"""What `compress` was asked for, and what a summary remembers of that."""

from typing import Any, NamedTuple

from herdjax.gp.weights import Weighting
from herdjax.kernels import Kernel


class Options(NamedTuple):
    """The keywords of `compress`, as the user gave them."""

    weights: Any = None
    features: Any = None
    strata: Any = None
    keep: Any = None
    focus: Any = None
    scores: Any = None
    kernel: Kernel | None = None
    weighting: Weighting = "simplex"
    key: Any = None
    chains: bool = False
    effort: float = 1.0
    progress: bool = False


class Names(NamedTuple):
    """The columns that each keyword named. None where it was left out, or was given as values."""

    features: tuple[Any, ...] | None = None
    weights: Any = None
    strata: Any = None
    focus: Any = None
