"""Weighted means and quantiles of values that have a row for each row of a summary."""

import datetime
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from herdjax.numerics.checks import as_floats, is_traced
from herdjax.tables import container
from herdjax.tables.encoding import object_numbers
from herdjax.tables.missing import blanks
from herdjax.tables.times import from_seconds, seconds

# Optimal weights on continuous data seldom pass 3/n. A heavier row is a value that the data repeats, so the quantile
# stays at that value over the rest of its weight.
WIDEST_SPREAD = 3.0
# Levels averaged for one quantile, in standard errors of a random sample's level. At n = 64 this cut the error by a
# tenth to a half; twice as wide, it was biased in skewed tails.
WINDOW = (np.arange(32) - 15.5) / 16
LOPSIDED = 3.0  # how much further the window may reach on one side: chance spacings seldom differ by more

Statistic = Callable[[Any, Any, Any], Any]  # of NumPy or jax.numpy, and values and weights of shape (rows, columns)


def weighted_average(weights: Any, values: Any) -> Any:
    return _reduce(lambda xp, values, weights: (weights * values).sum(axis=0), weights, values, None)


def weighted_quantile(weights: Any, values: Any, q: Any, n: int, rows: int, density: Any) -> Any:
    """For a summary that was asked for n of so many rows. With a focus, each row is as one of n × its `density`."""
    q = as_floats(q, "q")
    if q.ndim > 1 or not (is_traced(q) or ((np.asarray(q) >= 0) & (np.asarray(q) <= 1)).all()):
        raise ValueError(f"q must be a level from 0 to 1, or a vector of them, not {q}.")
    counts = n * (np.ones(weights.shape) if density is None else density)
    return _reduce(lambda xp, values, weights: _quantiles(xp, values, weights, q, counts, rows), weights, values, q)


def _quantiles(xp: Any, values: Any, weights: Any, q: Any, counts: Any, rows: int) -> Any:
    """Straight lines between the midpoints of the rows' weights (Hazen's rule), averaged over the levels near q."""
    failed = xp.isnan(values * weights).any(axis=0)
    # A row of no weight becomes one more copy of the greatest value, where it changes nothing.
    values = xp.where(weights != 0, values, xp.where(weights != 0, values, -xp.inf).max(axis=0, keepdims=True))
    order = xp.argsort(values, axis=0)
    values, weights = xp.take_along_axis(values, order, axis=0), xp.take_along_axis(weights, order, axis=0)
    widest, n = WIDEST_SPREAD / xp.asarray(counts)[order], xp.asarray(counts).max()
    running = xp.cumsum(weights, axis=0)
    # With negative weights the running total can fall, and a distribution function cannot.
    upper = xp.clip(xp.maximum.accumulate(running / running[-1:], axis=0), 0, 1)
    lower = xp.concatenate([xp.zeros_like(upper[:1]), upper[:-1]])
    inset = xp.minimum(upper - lower, widest) / 2
    knots = xp.stack([lower + inset, xp.maximum(upper - inset, lower + inset)], axis=1).reshape(2 * len(values), -1)
    heights = xp.repeat(values, 2, axis=0)
    half_width = xp.minimum(xp.sqrt(q * (1 - q) * xp.maximum(1 / n - 1 / rows, 0)), xp.minimum(q, 1 - q))
    levels = xp.expand_dims(q, -1) + xp.expand_dims(half_width, -1) * WINDOW.reshape(*(1,) * q.ndim, -1)
    centre, nearby = _interpolate(xp, q, knots, heights), _interpolate(xp, levels, knots, heights)
    # Beside a gap or in a long tail, the far side of the window would drag the average after it.
    offsets = nearby - xp.expand_dims(centre, -2)
    reach = LOPSIDED * xp.minimum(-offsets[..., :1, :], offsets[..., -1:, :])
    smooth = centre + xp.clip(offsets, -reach, reach).mean(axis=-2)
    # The average stops at repeated values, so that counts and flags keep quantiles that they can take.
    tied = (values[1:] == values[:-1]) & (weights[1:] != 0) & (weights[:-1] != 0)
    repeated = (upper - lower > widest) | xp.pad(tied, [(0, 1), (0, 0)])
    values, centre = values[None], centre.reshape(-1, 1, values.shape[1])
    least = xp.where(repeated[None] & (values <= centre), values, values[:, :1]).max(axis=1)
    most = xp.where(repeated[None] & (values >= centre), values, values[:, -1:]).min(axis=1)
    found = xp.clip(smooth.reshape(least.shape), least, most)
    is_repeated = [(repeated[None] & (values == end[:, None])).any(axis=1) for end in (least, most)]
    is_step = is_repeated[0] & is_repeated[1] & ~((values > least[:, None]) & (values < most[:, None])).any(axis=1)
    found = xp.where(is_step, xp.where(found - least <= most - found, least, most), found)
    return xp.where(failed[None], xp.nan, found).reshape(smooth.shape)


def _interpolate(xp: Any, levels: Any, knots: Any, heights: Any) -> Any:
    if xp is np:
        return np.stack([np.interp(levels, *column) for column in zip(knots.T, heights.T, strict=True)], axis=-1)
    return jax.vmap(jnp.interp, (None, 1, 1), -1)(levels, knots, heights)


def _comparable(cells: np.ndarray) -> np.ndarray:
    """Periods as their starts and intervals as their midpoints; dates and durations as NumPy's, in UTC."""
    present = ~blanks(cells)
    points = [_in_utc(getattr(cell, "start_time", getattr(cell, "mid", cell))) for cell in cells[present]]
    found = np.full(cells.shape, None)
    found[present] = np.fromiter(points, object, len(points))
    for kind, dtype in (datetime.date, "datetime64[us]"), (datetime.timedelta, "timedelta64[us]"):
        if points and all(isinstance(point, kind) for point in points):
            return found.astype(dtype)
    return found


def _in_utc(point: Any) -> Any:
    is_zoned = isinstance(point, datetime.datetime) and point.tzinfo
    return point.astimezone(datetime.UTC).replace(tzinfo=None) if is_zoned else point


def _reduce(statistic: Statistic, weights: Any, values: Any, levels: Any) -> Any:
    source = container(values)
    if source.row_shape != weights.shape:
        raise ValueError(
            f"values must have a row for each of the summary's {weights.shape[-1]} rows, not rows {source.row_shape}. "
            "Compute them from summary.data, or take the rows at summary.indices."
        )

    def of_numbers(array: Any) -> Any:
        on_device = any(isinstance(x, jax.Array) for x in (array, weights, levels))
        xp: Any = jnp if on_device and not source.allows_missing else np
        columns = xp.asarray(array, float).reshape(len(array), -1)
        shares = xp.broadcast_to(xp.asarray(weights, float)[:, None], columns.shape)
        with np.errstate(invalid="ignore", divide="ignore"):  # a column with no values gives NaN
            if source.allows_missing:
                kept = np.where(np.isnan(columns), 0.0, shares)
                shares = kept * np.where((kept == shares).all(axis=0), 1.0, shares.sum(axis=0) / kept.sum(axis=0))
            result = statistic(xp, xp.where(shares == 0, 0.0, columns), shares)
        return result.reshape(result.shape[:-1] + array.shape[1:])[()]

    def of_column(name: str, array: Any) -> Any:
        array = _comparable(array) if array.dtype == object else array
        if array.dtype.kind in "mM":
            return from_seconds(np.asarray(of_numbers(seconds(array)), np.float64), array)
        if array.dtype.kind in "OUST" and (array := object_numbers(array)) is None:
            raise TypeError(f"Column {name!r} does not hold numbers. Leave it out, or compare it with a label.")
        return of_numbers(as_floats(array, name))

    return source.reduce(of_column, levels)
