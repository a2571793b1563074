"""The public call."""

from typing import Any

from herdjax.compression.options import Options
from herdjax.compression.streams.one_pass import read_once
from herdjax.compression.summarizing import summarize
from herdjax.compression.summary import Summary
from herdjax.gp.weights import Weighting
from herdjax.kernels import Kernel
from herdjax.numerics.checks import Key
from herdjax.tables.batches import is_stream


def compress(
    data: Any,
    n: int,
    *,
    weights: Any = None,
    features: Any = None,
    strata: Any = None,
    keep: Any = None,
    focus: Any = None,
    scores: Any = None,
    kernel: Kernel | None = None,
    weighting: Weighting = "simplex",
    key: Key = None,
    chains: bool = False,
    effort: float = 1.0,
    progress: bool = False,
) -> Summary:
    """n distinct rows of `data`, with weights, whose averages are close to those of all the rows.

    Time is linear in the number of rows. Arrays and pytrees may be traced, with n and the other options static.

    Args:
        data: An array, a pytree of arrays with a common leading axis, a DataFrame, a list of dicts, a sparse matrix,
            xarray or ArviZ data, or an `Empirical` or `Scored`. Tables and xarray may have missing values. Or a stream,
            which is read once in bounded memory: an iterator of batches of any of those containers, a Polars LazyFrame,
            a PyArrow dataset or a Dask DataFrame. The keywords must then name their columns.
        n: How many rows to keep. It must exceed the number of rows that `keep` and `strata` demand.
        weights: One non-negative number for each row, on any scale, or the name of a column of them. A row of weight
            zero is never chosen.
        features: What is matched: the names of columns, or an array or table with a row for each row. The rows come
            back whole. By default it is every column but those named as `weights` or `focus`.
        strata: A label for each row, or the name of a column of them. Each label gets at least one row, and exactly its
            share of the weight; with equal weights, the nearest whole number of rows.
        keep: Rows that must be in, and count towards n: positions, a boolean mask or an earlier `Summary`.
        focus: A positive number for each row, or the name of a column of them. Rows are spent about in proportion to
            weight times focus, and the weights still stand for the data as it is. Equal weights take no focus.
        scores: ∇log p at each row, in the same container. Draws that disagree with them are first reweighted to stand
            for p. Scores that cannot describe the draws are refused.
        kernel: Used on the columns as they are. By default the columns are scaled, and the kernel matches moments,
            quantiles out to 1/n, thin directions, distances from the centre and the joint distribution.
        weighting: "simplex" weights are non-negative and sum to 1. "equal" gives a plain subset, and is much the
            fastest for large n. "sum_to_one" and "free" allow negative weights.
        key: A JAX key or an integer, to seed the pool and the sweeps. Without one, every call gives the same summary.
        chains: Whether the two leading axes are (chain, draw). Dims with those names need no telling.
        effort: Trades time for accuracy; time is about proportional to it. Equal weights in few dimensions gain most.
        progress: Show a progress bar.

    Returns:
        A `Summary`, whose rows are in the container that they came in.

    Examples:
        >>> summary = hj.compress(np.random.default_rng(0).normal(3.0, 1.0, size=(1000, 2)), 20)
        >>> print(summary.data.shape, summary.average(summary.data).round(1))
        (20, 2) [3. 3.]

    Notes:
        - Copies of a row count as one row with their total weight. If there are no more than n distinct rows, the
          summary is just those, with their exact weights. Under `jit` it is padded to n with rows of weight zero.
        - With equal weights, a row whose share is w may be used up to ⌈nw⌉ times. Each use is another of its copies,
          and an index repeats only when those run out. The summary has n rows, unless the distinct rows all have the
          same share and too few copies to make up n.
        - A very smooth `kernel` in few dimensions can be matched to rounding by fewer than n rows. The others then have
          weight zero.
    """
    options = Options(weights, features, strata, keep, focus, scores, kernel, weighting, key, chains, effort, progress)
    if not is_stream(data):
        return summarize(data, n, options)
    rows = read_once(data, n, options)
    return rows.placed(summarize(rows.data, n, rows.options))
