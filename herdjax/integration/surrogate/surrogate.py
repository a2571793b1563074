"""`Surrogate`: the user's containers, units and names around the models."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from herdjax.gp.conditioning import TINY
from herdjax.integration.budget import Answer, estimate_of
from herdjax.integration.models.model import FEWEST_VALUES
from herdjax.integration.posterior import Posterior
from herdjax.integration.surrogate.distribution import Distribution
from herdjax.integration.surrogate.functions import OfColumns
from herdjax.integration.surrogate.groups import named_groups
from herdjax.integration.surrogate.indices import sobol_indices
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
    """What some runs say about f and its distribution, from `Integrator.surrogate()`.

    Each answer is an `Estimate` shaped like f's value, whose `errors` say where its `std` comes from. With `noise`, all
    are about f without its noise. Later runs do not change a surrogate, and it can be pickled for one version of
    herdjax: to keep a study, `save` its `Integrator`.

    Examples:
        >>> surrogate = hj.integrate(lambda x: np.exp(x["a"]), {"a": stats.uniform(0, 1)}, 16).integrator.surrogate()
        >>> print(f"{surrogate.probability(lambda y: y > 2).mean:.2f}")  # 1 − log 2
        0.31
        >>> print(f"{surrogate.quantile(0.5).mean:.2f}")
        1.65
    """

    def __init__(self, posterior: Posterior, layout: ValueFormat, parts: Parts) -> None:
        self._posterior, self._layout, self._parts, self._space = posterior, layout, parts, posterior.space
        self._ensemble, self._indices = posterior.ensemble, dict[Any, Answer]()
        with eager_float64():
            self._left_out = self._ensemble.left_out

    @property
    def values(self) -> Any:
        """The results that its models were fitted to, with a row for each."""
        return self._shaped(self._ensemble.runs.T)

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
        ensemble, count = self._ensemble, len(self._ensemble.coordinates)
        errors = np.hypot.reduce(ensemble.runs - self._left_out.mean, axis=1) / count**0.5
        errors = self._parts.std(errors) / (self._parts.std(ensemble.sizes * ensemble.varies) + TINY)
        return self._layout.unflatten(errors if count >= FEWEST_VALUES else errors + np.inf)

    def leave_one_out(self) -> Estimate:
        """The prediction of each of `values` from the other runs. Its `std` includes any noise."""
        return self._estimate(Answer(self._left_out.mean.T, self._left_out.errors.mT))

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
        table = moments.swapaxes(0, -2)
        return self._estimate(Answer(table[0], table[1:]))

    def expect(self, g: Callable[[Any], Any]) -> Estimate:
        """E g(f(X)), where g is a JAX function of one value of f. The answer is shaped like g's value.

        For an affine g it follows from `Integrator.estimate()`, so `lambda y: y` gives that.
        """
        return self._mean_of(g, "g")

    def probability(self, event: Callable[[Any], Any]) -> Estimate:
        """P(event(f(X))), where `event` is a JAX function from one value of f to a boolean, or a pytree of them."""
        return self._mean_of(event, "event")

    def variance(self) -> Estimate:
        """Var f(X), or for a complex output E |f − E f|²."""
        with eager_float64():
            answer = self._distribution.variance
        answer = Answer._make(self._summed(each * self._ensemble.sizes**2) for each in answer)
        return estimate_of(self._if_known(answer), self._layout.unflatten)

    def quantile(self, q: Any) -> Estimate:
        """The value that each output stays below with probability q. Several levels give a row for each.

        Its interval is where that of `probability` holds q, so it may be asymmetric or have an infinite end.
        A complex output beside real ones gets NaN.
        """
        levels = None if is_traced(q) else np.asarray(as_floats(q, "q"), float)
        if levels is None or levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"q must be one or more untraced numbers strictly between 0 and 1, such as 0.95, not {q}.")
        if all(map(np.iscomplexobj, jax.tree.leaves(self._layout.example))):
            raise TypeError("A complex output has no quantiles. Have f return its modulus or its parts.")
        with eager_float64():
            answer, *sides = quantiles(self._distribution, levels.ravel())

        def shaped(columns: np.ndarray) -> Any:
            value = self._layout.unflatten(columns[0 if levels.ndim == 0 else ..., : len(self._parts.is_imaginary)])
            blanked = lambda leaf, example: leaf.real * (np.nan if np.iscomplexobj(example) else 1)  # noqa: E731
            return jax.tree.map(blanked, value, self._layout.example)

        found = estimate_of(self._if_known(answer), shaped)
        return found.with_sides(*map(shaped, sides)) if len(self._ensemble.coordinates) >= FEWEST_VALUES else found

    def sobol(self, groups: Mapping[Any, Any] | None = None) -> Indices:
        """Sobol' indices of each of `self.groups`: a dict if the inputs have names, and otherwise a row for each.

        With `groups`, such as {"soil": ["cohesion", "angle"]}, they are dicts with an index for each set of inputs.
        """
        own = self._space.groups
        if len(varying := [group for group in own if group.coordinates]) == 1 and len(varying[0].columns) > 1:
            raise ValueError(
                "Sobol' indices need independent inputs, and all those that vary here depend on each other. Give "
                "independent groups of them as separate entries of a list or dict."
            )
        wanted = [group.coordinates for group in own] if groups is None else named_groups(self._space, groups)
        rest = tuple(sorted(set(range(self._space.dim)).difference(*wanted)))
        if (partition := tuple(filter(None, [*wanted, rest]))) not in self._indices:
            with eager_float64():
                self._indices[partition] = sobol_indices(self._distribution, list(partition), self._summed)
        found = self._if_known(self._indices[partition])

        def shaped(rows: np.ndarray) -> Any:
            # A constant's indices are exactly 0.
            rows = np.array([rows[partition.index(each)] if each else np.zeros_like(rows[0]) for each in wanted])
            if groups is None and not self.has_names:
                return self._layout.unflatten(rows)
            names = self.groups if groups is None else list(groups)
            kind = dict if len(set(map(type, names))) == 1 else OrderedDict  # JAX sorts a plain dict's keys
            return kind(zip(names, map(self._layout.unflatten, rows), strict=True))

        return Indices(*(estimate_of(Answer(found.mean[order], found.errors[:, order]), shaped) for order in range(2)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Surrogate, (self._posterior, self._layout, self._parts)

    def __repr__(self) -> str:
        count, outputs = len(self._ensemble.coordinates), len(self._parts.is_imaginary)
        return f"Surrogate(inputs={self._space.layout.width}, outputs={outputs}, n={count})"

    @cached_property
    def _predictor(self) -> Predictor:
        with eager_float64():
            return Predictor.of(self._posterior)

    @cached_property
    def _distribution(self) -> Distribution:
        if not self._space.has_sample:
            raise TypeError(
                "A Density has no draws, so its surrogate can only predict. Draw from it, and pass a Scored measure."
            )
        outputs = len(self._ensemble.runs)
        require_memory(_FLOATS_PER_OUTPUT * outputs, f"A study of {outputs} outputs", "Have f return fewer")
        return Distribution(self._posterior)

    def _mean_of(self, g: Callable[[Any], Any], name: str) -> Estimate:
        if not callable(g):
            raise TypeError(f"{name} must be a function of one value of f, such as lambda y: y > 3, not {type(g)}.")
        with eager_float64():
            distribution = self._distribution
            function = OfColumns(lambda own: g(self._shaped(own)), distribution.runs, name, len(distribution.nodes))
            answer = distribution.probability(function) if name == "event" else distribution.expectation(function)
        return estimate_of(self._if_known(answer), function.layout.unflatten, function.parts)

    def _shaped(self, columns: Any) -> Any:
        return self._layout.unflatten(self._parts.mean(columns))

    def _estimate(self, answer: Answer) -> Estimate:
        return estimate_of(self._if_known(answer), self._layout.unflatten, self._parts)

    def _summed(self, columns: np.ndarray) -> np.ndarray:
        """Over the real and imaginary parts of each output."""
        outputs = self._parts.mean(columns)
        return outputs.real + outputs.imag if self._parts.is_complex else outputs

    def _if_known(self, answer: Answer) -> Answer:
        """With an infinite error if there are too few runs."""
        if len(self._ensemble.coordinates) >= FEWEST_VALUES:
            return answer
        xp = answer.errors.__array_namespace__()
        return Answer(answer.mean, xp.asarray(Answer.of(np.zeros(answer.mean.shape), unseen=np.inf).errors))

    def _is_joined(self, name: Any) -> bool:
        """Whether it lists some columns of named inputs, as opposed to being a key of the user's."""
        names = self._space.layout.names
        return isinstance(name, tuple) and names is not None and name not in names
