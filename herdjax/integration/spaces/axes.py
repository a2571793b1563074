"""The variables in which each input's polynomials are tried: its standard coordinate, and the user's own units."""

import numpy as np
from scipy import linalg, special

from herdjax.integration.spaces.base import LAST_SCORE, Sample
from herdjax.integration.spaces.coordinates import Block
from herdjax.integration.spaces.dependent import Correlated
from herdjax.integration.spaces.marginal import Marginal
from herdjax.integration.spaces.polynomials import Axis, Polynomials

# The trapezoid rule on normal scores is exact to rounding for smooth quantile functions. The coarse rule shows how far
# it is from that for others: it has every second node, and stops short in the tails.
_SCORES = np.linspace(-8, 8, 513)
_CUBE = special.ndtr(_SCORES)
_MASSES = special.softmax(-(_SCORES**2) / 2)
_COARSE_MASSES = special.softmax(
    np.where((np.arange(len(_SCORES)) % 2 == 0) & (abs(_SCORES) < 7.5), np.log(_MASSES), -np.inf)
)


def bases_for(blocks: list[Block], levels: dict[int, Sample]) -> list[Polynomials]:
    """`levels` are the rules of the coordinates that are neither uniform nor normal."""
    owners = [block for block in blocks for _ in range(block.dim)]
    axes = [_standard_axis(block, levels.get(index)) for index, block in enumerate(owners)]
    bent = [_in_user_units(axis, block) for axis, block in zip(axes, owners, strict=True)]
    if not any(isinstance(block, Correlated) for block in blocks):
        return _distinct(axes, bent)
    # f is far smoother in a copula's own marginals than in the whitened coordinates, but only those have exact means.
    whitened, start = Polynomials(list(axes)), 0
    for block in blocks:
        for index, marginal in enumerate(block.marginals if isinstance(block, Correlated) else (), start):
            own = _standard_axis(marginal, None)
            axes[index] = bent[index] = _on_scores(own, marginal)
            if (in_units := _in_user_units(own, marginal)) is not own:
                bent[index] = _on_scores(in_units, marginal)
        start += block.dim
    colours = (block.scores.colour if isinstance(block, Correlated) else np.eye(block.dim) for block in blocks)
    return [whitened, *_distinct(axes, bent, linalg.block_diag(*colours))]


def _distinct(axes: list[Axis], bent: list[Axis], mixing: np.ndarray | None = None) -> list[Polynomials]:
    is_same = all(first is second for first, second in zip(axes, bent, strict=True))
    return [Polynomials(basis, mixing) for basis in ([axes] if is_same else [axes, bent])]


def _standard_axis(block: Block, levels: Sample | None) -> Axis:
    if levels is not None:
        return Axis(levels.coordinates[:, 0], levels.masses, levels.masses)
    return Axis(_SCORES if block.is_normal else _CUBE, _MASSES, _COARSE_MASSES)


def _on_scores(axis: Axis, marginal: Marginal) -> Axis:
    """The same variable, as a function of the marginal's normal score."""
    from scipy.interpolate import CubicSpline  # slow to import

    if marginal.is_normal:
        return axis
    return axis._replace(nodes=_SCORES, variable=CubicSpline(_SCORES, axis.variable(_CUBE)))


def _in_user_units(axis: Axis, block: Block) -> Axis:
    """The axis with the user's input as its variable, unless that is only a change of scale."""
    from scipy.interpolate import CubicSpline  # slow to import

    if not isinstance(block, Marginal) or len(axis.nodes) < 3:
        return axis
    # A spline is much faster than some quantile functions. Its knots stop where those grow unreliable.
    is_table = axis.masses is not _MASSES
    knots = axis.nodes if is_table else axis.nodes[::4][abs(_SCORES[::4]) <= (LAST_SCORE if block.is_normal else 4)]
    with np.errstate(all="ignore"):
        points = block.to_user(knots)
    knots, points = knots[np.isfinite(points)], points[np.isfinite(points)]
    if not np.ptp(points):
        return axis
    scaled = (points - np.median(points)) / np.ptp(points)
    is_straight = np.abs(scaled - scaled[0] - (knots - knots[0]) / np.ptp(knots)).max() < 1e-6
    if is_straight:
        return axis
    coarse = axis.coarse_masses * (is_table or abs(_SCORES) < LAST_SCORE)
    return Axis(axis.nodes, axis.masses, coarse / coarse.sum(), CubicSpline(knots, scaled))
