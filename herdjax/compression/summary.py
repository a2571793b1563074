"""What `compress` returns."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from herdjax.compression.assignment import Metric, SummaryRows, assign
from herdjax.compression.locating import positions_in
from herdjax.compression.options import Names, Options
from herdjax.compression.quality import Quality, measure_quality
from herdjax.compression.reading import read
from herdjax.compression.statistics import weighted_average, weighted_quantile
from herdjax.compression.steering import densities
from herdjax.numerics.checks import is_traced
from herdjax.quadrature.rule import weighted_total
from herdjax.tables import container
from herdjax.tables.labelled import is_labelled
from herdjax.tables.labels import aligned, aligned_axes, labelled_like, row_labels


class Summary(eqx.Module):
    """Weighted rows that stand in for all the rows, as `compress` and `merge` return them.

    It holds no reference to the full data, and can be pickled. For arrays and pytrees it is a pytree, so `jit` can
    return it.

    Attributes:
        data: The rows, in the container they came in and in their original order, with one leading axis. The
            weights follow that order, so sort a copy and not this table in place.
        weights: One for each row: NumPy float64 for host data, a JAX array for JAX data.
        indices: The rows' positions. With `chains=True` they count through the chains in turn, so
            `np.unravel_index(indices, row_shape)` gives the chains and the draws.
        weighting: As passed to `compress`.
        row_shape: The leading axes of the full data, (rows,) or (chains, draws).
        from_weights: Whether the full data came with weights.
        asked: The n passed to `compress`, which is more than the rows kept if the data had fewer distinct ones.
        total: The weight of all the rows that it stands for, on the scale given; without weights, their number.
        features: The rows' features, if those were given as values and not as names.
        focus: Each row's focus, if there was one.
        kept: Whether each row is in because of `keep`, if that was given.
        names: The columns that `features`, `weights`, `strata` and `focus` named.

    Examples:
        >>> summary = hj.compress(np.array([1.0, 1.0, 1.0, 5.0]), 2)
        >>> print(summary.data, summary.weights, summary.expect(lambda row: row**2))
        [1. 5.] [0.75 0.25] 7.0
        >>> print(summary.assign(np.array([0.0, 4.0, 9.0])))
        [0 1 1]
    """

    data: Any
    weights: Any
    indices: Any
    weighting: str = eqx.field(static=True)
    row_shape: tuple[int, ...] = eqx.field(static=True)
    from_weights: bool = eqx.field(static=True)
    asked: int = eqx.field(static=True, default=0)
    total: Any = None
    features: Any = None
    focus: Any = None
    kept: Any = None
    names: Names = eqx.field(static=True, default=Names())
    # Text cannot pass through jit, so labels that are not numbers are static, and each row holds a place among them.
    _strata: Any = None
    _labels: tuple[Any, ...] | None = eqx.field(static=True, default=None)
    _metric: Metric | None = None

    # Equinox would wrap each method in an object that is hashed by its arrays, which `jax.jit(summary.assign)` refuses.
    __getattribute__ = object.__getattribute__

    @property
    def strata(self) -> Any:
        """Each row's label, if `strata` was given. A missing label is NaN among numbers, and otherwise None."""
        if self._labels is None:
            return self._strata
        return np.fromiter(self._labels, object, len(self._labels))[np.asarray(self._strata)]

    @property
    def chains(self) -> bool:
        return len(self.row_shape) == 2

    @property
    def sample_weight(self) -> Any:
        """The weights scaled to mean 1, which is what learners' penalties and least leaf weights assume.

        To keep settings that were tuned on all N rows, pass `N * weights` instead.
        """
        return self.weights / self.weights.mean(axis=-1, keepdims=True)

    def average(self, values: Any) -> Any:
        """Σ weightsᵢ valuesᵢ, for values that you have computed.

        Args:
            values: A row for each of the summary's, in any container that `compress` takes. Values with an index or
                coordinates are matched to the rows by those. The default index 0, 1, ... goes by position, so keep the
                rows' order or their index through a join.

        Returns:
            The mean. Pytrees and xarray keep their form, and a table gives a dict by column. Tables and xarray skip
            missing values. Dates and periods give a time, and intervals count as their midpoints.
        """
        return weighted_average(self.weights, self._aligned(values))

    def quantile(self, values: Any, q: Any) -> Any:
        """The weighted quantiles of each column of `values`.

        They are interpolated between the midpoints of the rows' weights, and averaged over the levels within √(q(1 −
        q)(1/n − 1/N)) of q. They never pass the least or greatest value, nor a value that is repeated or outweighs 3/n,
        so they say little beyond q = 1/n.

        Args:
            values: As for `average`.
            q: A level from 0 to 1, or a vector of them.

        Returns:
            The quantiles, in the form that `average` gives. A vector q adds a leading axis.
        """
        n = max(self.asked, self.weights.shape[-1])
        density = None if self.focus is None else densities(self.focus, abs(self.weights))
        return weighted_quantile(self.weights, self._aligned(values), q, n, math.prod(self.row_shape), density)

    def expect(self, f: Callable[[Any], Any]) -> Any:
        """The weighted mean of `f(row)`.

        Args:
            f: A function of one row, which returns any pytree. A DataFrame's row arrives as a dict. On JAX data, f is
                mapped with `vmap`. On host data it is called row by row, and may be any Python function.

        Returns:
            The mean, shaped like one value. Values of pandas or xarray are matched by their labels, which it keeps.
            A gap in a row reaches f as NaN, and is not skipped: for that, pass a table to `average`.
        """
        first: dict[str, Any] = {}

        def in_order(row: Any) -> Any:
            if is_traced(value := f(row)):
                return value
            return aligned_axes(value, first.setdefault("value", value), "A value of f", "its first")

        values = container(self.data).map_rows(in_order)
        if all(isinstance(leaf, np.ndarray) for leaf in [self.weights, *jax.tree.leaves(values)]):
            means = jax.tree.map(lambda leaf: np.tensordot(self.weights, leaf, 1)[()], values)
            return jax.tree.map(labelled_like, means, first["value"])
        return weighted_total(self.weights, values)

    def quality(self, data: Any, *, weights: Any = None, scores: Any = None, features: Any = None) -> Quality:
        """The summary's errors beside those of as many random rows. It cannot run under `jit`.

        Args:
            data: All the rows, as `compress` had them.
            weights: As `compress` had them, unless they were the name of a column.
            scores: The same. Both errors are then measured against the draws as reweighted to agree with them.
            features: The same, unless they were names of columns.

        Returns:
            A `Quality`, which prints as a table.
        """
        if is_traced((self.weights, data, weights, scores, features)):
            raise TypeError("quality reports plain numbers, so call it outside jit, vmap and grad.")
        options = self._options(features, "quality")._replace(scores=scores, chains=self.chains)
        options = options._replace(**{"weights" if options.weights is None else "masses": weights})
        data = _in_order_of(data, self.data, "data")
        given = read(data, self.asked or len(self.weights), options)
        if given.source.row_shape != self.row_shape:
            raise ValueError(f"This summary came from data with rows {self.row_shape}, not {given.source.row_shape}.")
        if self.from_weights and not given.weighted:
            raise ValueError("This summary came from weighted rows: pass the same weights to quality.")
        if (positions := positions_in(given.data, self)) is None:
            raise ValueError(
                "data has the summary's rows neither under their labels nor at their positions. Pass quality the data "
                "that compress had, in the same order unless it has an index."
            )
        return measure_quality(dataclasses.replace(given.table, marks=None), positions, self.weights)

    def assign(
        self, data: Any, *, features: Any = None, strata: Any = None, balanced: bool = False, chains: bool | None = None
    ) -> Any:
        """For each row of `data`, the position in the summary of the nearest row of its stratum.

        Distance is Euclidean in the features, each over its standard deviation in the original data; a categorical
        column counts as one. With a `kernel` of your own it is that kernel's distance. The summary's own rows get
        themselves, a row of weight zero gets no other, and a label that the summary lacks may go to any row.

        Args:
            data: The original rows, a part of them, or new rows with the same columns.
            features: Those of `data`, if `compress` had them as values and not as names.
            strata: The same for the labels.
            balanced: Make the counts follow the weights, as nearly as whole numbers can, so that the rebuilt data has
                the summary's averages. The sum of squared distances is then least, within batches of 512 rows of a
                stratum. It needs unweighted data and non-negative weights, and cannot be traced.
            chains: Whether the two leading axes are (chain, draw). By default it is as it was.

        Returns:
            An integer for each row, with both leading axes if there are chains.
        """
        options = self._options(features, "assign")._replace(chains=self.chains if chains is None else chains)
        if strata is None and self._strata is not None and self.names.strata is None:
            raise ValueError("This summary's strata were given as values: pass each row's label to assign as strata.")
        if strata is not None and self._strata is None:
            raise ValueError("This summary was made without strata, so assign takes none.")
        if balanced and self.from_weights:
            raise ValueError("balanced=True counts rows, but this summary came from rows of unequal weight.")
        if np.ndim(self.weights) > 1:
            raise ValueError("This Summary is a batch, as jax.vmap returns. Call assign inside jax.vmap.")
        own, data = self.data if self.features is None else self.features, _in_order_of(data, self.data, "data")
        if features is not None:
            options = options._replace(features=_in_order_of(features, own, "features"))
        rows = SummaryRows(own, self.weights, self.indices, self.row_shape, self._strata, self._labels)
        return assign(rows, self._metric, data, options, options.strata if strata is None else strata, balanced)

    def _aligned(self, values: Any) -> Any:
        index, count = row_labels(self.data), self.weights.shape[-1]
        # Labels of 0 to n - 1 are the summary's own positions, unless they may be those of all the data.
        wanted = range(count) if index is None and count < math.prod(self.row_shape) else index
        return aligned(values, wanted, "values", "the summary")

    def _options(self, features: Any, method: str) -> Options:
        if features is None and self.features is not None:
            raise ValueError(f"This summary's features were given as values: pass them to {method} as well.")
        names = self.names
        return Options(names.weights, names.features if features is None else features, names.strata, None, names.focus)

    def __repr__(self) -> str:
        text = f"Summary({np.shape(self.weights)[-1]:,} of {math.prod(self.row_shape):,} rows, {self.weighting} weights"
        if not is_traced(self.weights) and self.weighting != "equal":
            weights = np.asarray(self.weights)
            text += f" from {weights.min():.2g} to {weights.max():.2g}"
        return f"{text}, in a {'JAX array' if isinstance(self.data, jax.Array) else type(self.data).__name__})"


def _in_order_of(data: Any, own: Any, name: str) -> Any:
    """xarray's cells are read by position, so their coordinates must run as the summary's do. Tables go by name."""
    return aligned_axes(data, own, name, "the summary", rows=False) if is_labelled(data) else data
