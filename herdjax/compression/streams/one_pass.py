"""A stream read once, with the options that a stream can take."""

import math
from typing import Any

import numpy as np
from tqdm import tqdm

from herdjax.compression.locating import same_rows
from herdjax.compression.marks import check_room, kept_positions
from herdjax.compression.options import Options, check_options
from herdjax.compression.streams.parcels import Parcels
from herdjax.compression.streams.reservoir import Reservoir
from herdjax.compression.streams.stand_ins import StandIns
from herdjax.numerics.checks import is_traced
from herdjax.tables.labels import row_labels
from herdjax.tables.picking import is_tuple_name, listed_names, unread


def read_once(stream: Any, n: int, options: Options) -> StandIns:
    _check_options(options, n)
    kept = None if options.keep is None else _kept(options.keep, n)
    reservoir, parcels = Reservoir(int(n), options, kept), Parcels(stream)
    with tqdm(desc="reading", unit=" rows", unit_scale=True, disable=not options.progress) as bar:
        for parcel in parcels:
            reservoir.add(parcel)
            bar.update(reservoir.seen - bar.n)
    if kept is not None:
        _check_reach(options.keep, kept, reservoir.seen)
    rows = StandIns(*reservoir.contents(), (reservoir.seen,), options.weights is not None, parcels.devices)
    if kept is not None and rows.options.masses is not None:  # a short stream is whole, and is read as any table is
        _check_same_rows(options.keep, rows)
    return rows


def _check_same_rows(keep: Any, rows: StandIns) -> None:
    """Rows are kept by position as they pass, so only afterwards can a summary's rows or a mask's labels be checked."""
    columns = unread(rows.data, rows.options.features, chains=False)
    if hasattr(keep, "row_shape"):
        places = np.searchsorted(rows.positions, np.asarray(keep.indices))
        agrees = same_rows(keep.data, columns.source, places, keep.names)
    elif _is_mask(keep) and (labels := row_labels(keep)) is not None:
        index = columns.index
        agrees = labels.is_monotonic_increasing if index is None else labels[rows.positions].equals(index)
    else:
        return
    if not agrees:
        raise ValueError(
            "keep has other rows or labels than the stream has at those positions, and a stream cannot be reordered. "
            "Pass the positions in the stream, or a mask as an array."
        )


def _check_options(options: Options, n: int) -> None:
    check_options(options, n)
    if is_traced((options.key, options.kernel, options.keep)):
        raise TypeError("A stream cannot be compressed under jit or vmap. Call compress outside.")
    if options.scores is not None:
        raise ValueError(
            "scores are tested on all the draws at once, so a stream cannot take them. Compress each chain with its "
            "scores, and join the summaries with hj.merge."
        )
    if options.chains:
        raise ValueError(
            "A stream's rows are the first axis of each batch, so it cannot take chains=True. Join the (chain, draw) "
            "axes of each batch, as x.reshape(-1, *x.shape[2:]) does."
        )
    by_name = {keyword: _is_name(getattr(options, keyword)) for keyword in ("weights", "strata", "focus")}
    for keyword, is_name in (by_name | {"features": _are_names(options.features)}).items():
        if not is_name:
            raise TypeError(
                f"With a stream, {keyword} must name columns of the batches. If those are arrays, yield dicts such as "
                f"{{'x': x, 'other': values}}, and pass {keyword}='other'."
            )


def _is_name(given: Any) -> bool:
    return isinstance(given, str | None) or (is_tuple_name(given) and isinstance(given[0], str))


def _are_names(features: Any) -> bool:
    return _is_name(features) or listed_names(features) is not None


def _kept(keep: Any, n: int) -> np.ndarray:
    """What `read_kept` would refuse, as far as that can be told with no rows."""
    given = kept_positions(keep)
    if not hasattr(keep, "row_shape") and np.asarray(keep).dtype.kind in "iu":
        if np.ndim(keep) > 1:
            raise ValueError(f"keep must be a vector of positions, not shape {np.shape(keep)}.")
        if len(given) > 2 and np.isin(given, (0, 1)).all():
            raise ValueError("keep has only zeros and ones. If it is a mask, make it boolean with astype(bool).")
    positions = np.unique(given).astype(np.int64)
    if len(positions) > n:  # exactly n will do if the stream has no other rows
        check_room(len(positions), 0, n)
    if (positions < 0).any():
        raise ValueError(
            f"keep has position {positions[0]}, but a stream's end is not known until it has been read. Add the number "
            "of rows, so as to count from its start."
        )
    return positions


def _is_mask(keep: Any) -> bool:
    return not hasattr(keep, "row_shape") and np.asarray(keep).dtype == bool


def _check_reach(keep: Any, positions: np.ndarray, rows: int) -> None:
    if (length := np.size(keep) if _is_mask(keep) else math.prod(getattr(keep, "row_shape", [rows]))) != rows:
        raise ValueError(f"keep is for data of {length} rows, but the stream has {rows}. Pass positions instead.")
    if (positions >= rows).any():
        raise ValueError(
            f"keep has position {positions[-1]}, but data has {rows} rows. It takes positions, not labels."
        )
