"""What `compress` was asked for, and what a summary remembers of that."""

import math
from numbers import Real
from typing import Any, NamedTuple

from herdjax.gp.weights import Weighting, check_weighting
from herdjax.kernels import Kernel
from herdjax.numerics.checks import as_count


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
    masses: Any = None  # takes the place of the values of `weights`, for rows that stand for others
    in_order: bool = False  # whether `features` is known to be in the order of the rows, whatever its labels


class Names(NamedTuple):
    """The columns that each keyword named. None where it was left out, or was given as values."""

    features: tuple[Any, ...] | None = None
    weights: Any = None
    strata: Any = None
    focus: Any = None


def check_options(options: Options, n: int) -> None:
    """Refuse what is wrong whatever the data."""
    as_count(n)
    check_weighting(options.weighting)
    if not isinstance(options.effort, Real) or not 0 < options.effort < math.inf:
        raise ValueError(f"effort must be a positive number, not {options.effort!r}.")
    if options.kernel is not None and not isinstance(options.kernel, Kernel):
        raise TypeError(f"kernel must be a kernel, such as hj.RBF(1.0), or None; not {type(options.kernel)}.")
    if options.focus is not None and options.weighting == "equal":
        raise ValueError(
            "focus spends more rows in some places and gives them less weight, which weighting='equal' cannot do. "
            "Leave out one of the two."
        )
