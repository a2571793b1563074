"""What all the pictures share."""

from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

DRAWS = 5000  # more points than this only slow a picture down


def axes(ax: Axes | None) -> Axes:
    return ax or plt.subplots(layout="constrained")[1]


def literal(text: Any) -> str:
    """Text that matplotlib shows as it is, without reading dollar signs as mathematics."""
    return str(text).replace("$", r"\$")
