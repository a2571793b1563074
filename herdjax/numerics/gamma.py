"""Expectations under a gamma distribution, which turn Matérn and rational kernels into mixtures of RBFs."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_LOG_TOLERANCE = 37.0  # tails below e⁻³⁷ are dropped
_SMALLEST_RESOLVED = -26.0  # below this log value, nodes thin out doubly exponentially
MOST_NODES = 176


def gamma_rule(shape: Any) -> tuple[Array, Array]:
    """Nodes G/shape and weights for G ~ Gamma(shape): a trapezoid rule in log G, good to about 1e-14.

    A Python `shape` gets only as many nodes as it needs.
    """
    static = isinstance(shape, float)
    xp: Any = np if static else jnp
    fixed = shape if static else jax.lax.stop_gradient(shape)
    span = _LOG_TOLERANCE / fixed + xp.sqrt(2 * _LOG_TOLERANCE / fixed)
    high = xp.log1p(span)
    low = xp.maximum(-span, _SMALLEST_RESOLVED - 1 - xp.log1p(span))
    count = math.ceil((high - low) / min(0.25, 0.6 / math.sqrt(shape + 3))) + 1 if static else MOST_NODES
    grid = low + (high - low) * xp.linspace(0.0, 1.0, count)
    thinning = xp.exp(_SMALLEST_RESOLVED - grid)
    logs = grid - thinning
    weights = xp.exp(shape * (logs - xp.expm1(logs))) * (1 + thinning)
    # Beyond e⁻⁸⁰ a node acts like zero already, and its powers would leave float64's range in a derivative.
    return jnp.asarray(xp.exp(xp.maximum(logs, -80.0))), jnp.asarray(weights / weights.sum())
