"""`Surrogate`: the user's containers, units and names around the models."""

from collections import OrderedDict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from herdjax.integration.models.model import FEWEST_VALUES
from herdjax.integration.posterior import Posterior
from herdjax.integration.surrogate.distribution import Distribution
from herdjax.integration.surrogate.functions import OfColumns
from herdjax.integration.surrogate.indices import sobol_indices
from herdjax.integration.surrogate.mixture import Mixture
from herdjax.integration.surrogate.plain import Answer
from herdjax.integration.surrogate.prediction import Predictor, predicted, predicted_under_trace
from herdjax.integration.surrogate.quantiles import quantiles
from herdjax.numerics.checks import as_floats, is_traced
from herdjax.numerics.chunks import in_chunks
from herdjax.numerics.memory import require_memory
from herdjax.numerics.unstable import eager_float64
from herdjax.quadrature import Estimate
from herdjax.runs.complex import Parts
from herdjax.runs.formats import ValueFormat

_FLOATS_PER_OUTPUT = 2**16  # in the large sample, the paths and their copies


class Indices(NamedTuple):
    """The share of each output's variance that is due to each independent group of inputs."""

    first: Estimate  # to the group on its own
    total: Estimate  # to the group and all its interactions


class Surrogate:
    """What some runs say about f and its distribution, from `Integrator.surrogate()`. Later runs do not change it.

    Each answer is an `Estimate` shaped like f's value, whose `std` carries the model's own uncertainty.
    """

    def __init__(self, posterior: Posterior, layout: ValueFormat, parts: Parts) -> None:
        self._posterior, self._layout, self._parts, self._space = posterior, layout, parts, posterior.space
        with eager_float64():
            self._mixture = Mixture(posterior)

    @property
    def values(self) -> Any:
        """The results that it rests on, with a row for each."""
        return self._shaped(self._posterior.values)

    @property
    def groups(self) -> list[Any]:
        """The name or position of each independent group of inputs, in the order of `sobol`'s rows."""
        names = [group.name for group in self._space.groups]
        return [", ".join(map(str, name)) if self._is_joined(name) else name for name in names]

    @property
    def has_names(self) -> bool:
        """Whether the inputs have names, and so whether `sobol` gives dicts."""
        return self._space.layout.names is not None

    @property
    def loo_error(self) -> Any:
        """The root mean square error in predicting each run from the others, over the runs' standard deviation."""
        sizes = self._mixture.sizes * self._posterior.varies
        errors, sizes = self._parts.std(sizes * self._mixture.loo_errors), self._parts.std(sizes)
        return self._layout.unflatten(self._unless_few(errors / np.where(sizes > 0, sizes, 1)))

    def leave_one_out(self) -> Estimate:
        """The prediction of each of `values` from the other runs. Its `std` includes any noise."""
        return self._estimate(*(each.T for each in self._mixture.left_out))

    def predict(self, points: Any) -> Estimate:
        """f at points as `ask` gives them, with a row for each, or at one as f takes it. JAX can transform this."""
        if is_traced(points):
            moments = predicted_under_trace(self._predictor, self._space.layout, points)
        else:
            rows, is_alone = self._space.layout.rows(points)
            if not len(rows):
                raise ValueError("points is empty: give at least one.")
            with eager_float64():
                moments = in_chunks(partial(predicted, self._predictor), rows)[0 if is_alone else ...]  # type: ignore[assignment]
        return self._estimate(moments[..., 0, :], moments[..., 1, :])

    def expect(self, g: Callable[[Any], Any]) -> Estimate:
        """E g(f(X)), where g is a JAX function of one value of f. The answer is shaped like g's value."""
        return self._mean_of(g, "g")

    def probability(self, event: Callable[[Any], Any]) -> Estimate:
        """P(event(f(X))), where `event` is a JAX function from one value of f to a boolean, or a pytree of them."""
        return self._mean_of(event, "event")

    def variance(self) -> Estimate:
        """Var f(X), or for a complex output E |f − E f|²."""
        with eager_float64():
            mean, std = np.array(self._distribution.variance) * self._mixture.sizes**2
        return Estimate(*map(self._layout.unflatten, (self._summed(mean), self._unless_few(self._summed(std)))))

    def quantile(self, q: Any) -> Estimate:
        """The value that each output stays below with probability q. Several levels give a row for each.

        A complex output beside real ones gets NaN.
        """
        levels = None if is_traced(q) else np.asarray(as_floats(q, "q"), float)
        if levels is None or levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"q must be one or more untraced numbers strictly between 0 and 1, such as 0.95, not {q}.")
        if all(map(np.iscomplexobj, jax.tree.leaves(self._layout.example))):
            raise TypeError("A complex output has no quantiles. Have f return its modulus or its parts.")
        with eager_float64():
            answer = quantiles(self._distribution, levels.ravel())
        found = self._estimate(*(each.reshape(*levels.shape, -1) for each in answer))
        blanks = jax.tree.map(lambda leaf: np.nan if np.iscomplexobj(leaf) else 1.0, found.mean)
        return jax.tree.map(lambda leaf, blank: leaf.real * blank, found, Estimate(blanks, blanks))

    def sobol(self) -> Indices:
        """Sobol' indices of the `groups`: a dict by name if the inputs have names, and otherwise a row for each."""
        groups = self._space.groups
        varying = [index for index, group in enumerate(groups) if group.coordinates]
        if len(varying) == 1 and len(groups[varying[0]].columns) > 1:
            raise ValueError(
                "Sobol' indices need independent inputs, and all those that vary here depend on each other. Give "
                "independent groups of them as separate entries of a list or dict."
            )
        mean, std = self._indices
        table = np.zeros((2, 2, len(groups), mean.shape[-1]))  # a constant's indices are exactly 0
        table[:, :, varying] = mean, self._unless_few(std)
        return Indices(*(Estimate(*map(self._by_group, table[:, order])) for order in range(2)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Surrogate, (self._posterior, self._layout, self._parts)

    def __repr__(self) -> str:
        count, outputs = len(self._posterior.values), len(self._parts.is_imaginary)
        return f"Surrogate(inputs={self._space.layout.width}, outputs={outputs}, n={count})"

    @cached_property
    def _predictor(self) -> Predictor:
        with eager_float64():
            return Predictor.of(self._mixture)

    @cached_property
    def _distribution(self) -> Distribution:
        if not self._space.has_sample:
            raise TypeError(
                "A Density has no draws, so its surrogate can only predict. Draw from it, and pass a Scored measure."
            )
        outputs = len(self._mixture.runs)
        require_memory(_FLOATS_PER_OUTPUT * outputs, f"A study of {outputs} outputs", "Have f return fewer")
        return Distribution(self._mixture)

    @cached_property
    def _indices(self) -> Answer:
        with eager_float64():
            return sobol_indices(self._distribution, self._summed)

    def _mean_of(self, g: Callable[[Any], Any], name: str) -> Estimate:
        if not callable(g):
            raise TypeError(f"{name} must be a function of one value of f, such as lambda y: y > 3, not {type(g)}.")
        with eager_float64():
            function = OfColumns(lambda columns: g(self._shaped(columns)), self._mixture.runs, name)
            mean, std = self._distribution.mean_of(function, is_event=name == "event")
        mean = mean.clip(0, 1) if name == "event" else mean
        std = self._unless_few(function.parts.std(std))
        return Estimate(function.layout.unflatten(function.parts.mean(mean)), function.layout.unflatten(std))

    def _shaped(self, columns: Any) -> Any:
        return self._layout.unflatten(self._parts.mean(columns))

    def _estimate(self, mean: Any, std: Any) -> Estimate:
        return Estimate(self._shaped(mean), self._layout.unflatten(self._unless_few(self._parts.std(std))))

    def _summed(self, columns: np.ndarray) -> np.ndarray:
        """Over the real and imaginary parts of each output."""
        outputs = self._parts.mean(columns)
        return outputs.real + outputs.imag if self._parts.is_complex else outputs

    def _unless_few(self, std: Any) -> Any:
        return std if len(self._posterior.values) >= FEWEST_VALUES else (std + 1) * np.inf

    def _is_joined(self, name: Any) -> bool:
        """Whether it lists some columns of named inputs, as opposed to being a key of the user's."""
        names = self._space.layout.names
        return isinstance(name, tuple) and names is not None and name not in names

    def _by_group(self, rows: np.ndarray) -> Any:
        if not self.has_names:
            return self._layout.unflatten(rows)
        kind = dict if len(set(map(type, self.groups))) == 1 else OrderedDict  # JAX sorts a plain dict's keys
        return kind(zip(self.groups, map(self._layout.unflatten, rows), strict=True))
