"""Input checks. Bad concrete input raises; bad traced values are found later, by `is_sound`."""

import contextlib
import dataclasses
import functools
import operator
import weakref
from collections.abc import Iterator
from numbers import Integral
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from herdjax.numerics.display import brief
from herdjax.numerics.unstable import eager_float64, is_traced

Fault = tuple[Any, str]  # where a value is bad, and what to tell the user
Key = Array | int | None  # as users give it
_ODD_MULTIPLIER = np.uint32(0x9E3779B9)  # 2³² over the golden ratio, which spreads small differences
_MOST_COPIED = 100_000  # a larger array is checked on its device, which is then worth a compilation


class Checked(eqx.Module):
    """A pytree whose values are checked on construction, or inside the compiled program if they are traced."""

    ranks: ClassVar[dict[str, int]] = {}  # of some fields, which would have more axes in a batch
    called: ClassVar[str] = ""  # in messages, where users never see the class

    def faults(self) -> Iterator[Fault]:
        """Conditions that its values must not meet, besides being NaN or infinite. Runs on NumPy and JAX arrays."""
        yield from ()

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.repr}
        shown = ", ".join(f"{name}={brief(value)}" for name, value in values.items() if value is not None)
        return f"{type(self).__name__}({shown})"

    def __check_init__(self) -> None:
        require_valid(self)


_checked: weakref.WeakValueDictionary[int, Checked] = weakref.WeakValueDictionary()


def require_valid(node: Checked) -> None:
    """Raise for bad values. `tree_map` and optax rebuild pytrees without this check, so callers ask again."""
    if id(node) in _checked:
        return
    name = node.called or type(node).__name__
    values = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    for field, rank in node.ranks.items():
        if np.ndim(values[field]) > rank:
            raise ValueError(f"This {name} is a batch, as jax.vmap returns. Use it inside jax.vmap.")
    for child in jax.tree.leaves(values, is_leaf=lambda part: isinstance(part, Checked)):
        if isinstance(child, Checked):
            require_valid(child)
    if not is_traced(node):
        for field, value in values.items():
            if isinstance(value, np.ndarray | Array | float):
                require_finite(value, f"{name}'s {field}")
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):  # sharded rows are float64 whatever the setting
            for bad, message in node.faults():
                if np.any(bad):
                    raise ValueError(f"{name}: {message}{_first_place(bad)}.")
    _checked[id(node)] = node


def is_sound(tree: Any) -> Array:
    """Whether every float in `tree` is finite and every `Checked` node in it is free of faults."""
    tree = jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if eqx.is_inexact_array(leaf) else leaf, tree)
    bad = [~jnp.isfinite(leaf) for leaf in jax.tree.leaves(tree) if eqx.is_inexact_array(leaf)]

    def visit(node: Any) -> bool:
        if isinstance(node, Checked):
            bad.extend(mask for mask, _ in node.faults())
        return False

    jax.tree.leaves(tree, is_leaf=visit)
    return jnp.logical_not(functools.reduce(operator.or_, map(jnp.any, bad), False))


def as_floats(value: Any, name: str, *, keeps_float32: bool = False) -> Any:
    """A float array. Host data becomes NumPy float64, so that nothing is rounded before it is used.

    With `keeps_float32`, host data that is float32 already stays so.
    """
    if isinstance(value, list | tuple) and is_traced(value):
        with jax.numpy_dtype_promotion("standard"):
            value = jnp.asarray(value)
    if not isinstance(value, Array):
        try:
            value = np.ma.filled(value.astype(float), np.nan) if np.ma.isMaskedArray(value) else np.asarray(value)
            if value.dtype == object:
                value = value.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from None
    if value.dtype == np.float64 or (keeps_float32 and value.dtype == np.float32):
        return value
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"{name} must hold real numbers, not {value.dtype}. For tables, use hj.compress.")
    if isinstance(value, np.ndarray):
        return value.astype(np.float64)
    if jnp.issubdtype(value.dtype, jnp.floating):
        return value
    with jax.ensure_compile_time_eval():
        return value.astype(float) if is_traced(value) else np.asarray(value, np.float64)


def as_points(value: Any, name: str = "points", *, keeps_float32: bool = False) -> Any:
    """An (n, d) float array. A 1-D array is n points in one dimension, and a `Rule` gives its points."""
    value = getattr(value, "points", value) if isinstance(value, eqx.Module) else value
    points = as_floats(value, name, keeps_float32=keeps_float32)
    if points.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (n, d), or (n,) in one dimension, not {points.shape}.")
    if points.size == 0:
        raise ValueError(f"{name} is empty, with shape {points.shape}: give at least one row and one column.")
    return points[:, None] if points.ndim == 1 else points


def as_vector(value: Any, name: str, length: int) -> Any:
    vector = as_floats(value, name)
    if vector.shape != (length,):
        raise ValueError(f"{name} must have shape ({length},), not {vector.shape}.")
    return vector


def as_scalar(value: Any, name: str) -> Any:
    scalar = as_floats(value, name)
    if scalar.ndim:
        raise ValueError(f"{name} must be one number, not an array of shape {scalar.shape}.")
    return scalar


def as_count(value: Any, name: str = "n", least: int = 1) -> int:
    if is_traced(value):
        raise TypeError(f"{name} sets an array size, so it cannot be traced: make it a static argument of jit.")
    if isinstance(value, bool) or np.ndim(value) or not np.issubdtype(np.asarray(value).dtype, np.integer):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def as_key(key: Any) -> Any:
    """Raw data for a threefry key, from an integer seed or a key of any generator. None is the seed 0.

    A concrete key gives NumPy data, so that it stays concrete inside someone's jit.
    """
    if key is None or (isinstance(key, Integral) and not isinstance(key, bool)):
        return np.array(divmod(int(key or 0) % 2**64, 2**32), np.uint32)
    if not isinstance(key, Array | np.ndarray) or key.shape not in ([()] if _is_typed_key(key) else [(2,), (4,)]):
        raise TypeError(f"key must be one JAX random key, such as jax.random.key(0), an integer or None; not {key!r}.")
    if is_traced(key):
        words: Any = jax.random.key_data(key) if _is_typed_key(key) else key.astype(np.uint32)
    else:
        with eager_float64():
            words = np.asarray(jax.random.key_data(key) if _is_typed_key(key) else key).astype(np.uint32)
    if len(words) == 2:
        return words
    # An rbg key made from a seed is threefry's key twice, so a plain xor of the halves would be zero.
    first, second = words[np.arange(4).reshape(2, 2) % len(words)]
    return first + (first ^ second) * _ODD_MULTIPLIER


def typed_key(words: Any) -> Array:
    """What `as_key` gave, as `jax.random` takes it."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def split_key(words: Any, count: int) -> Any:
    """So many independent keys, from what `as_key` gave and in the same form."""
    with contextlib.nullcontext() if is_traced(words) else eager_float64():
        keys = jax.random.key_data(jax.random.split(typed_key(words), count))
    return keys if is_traced(words) else np.asarray(keys)


def _is_typed_key(key: Any) -> bool:
    return jnp.issubdtype(key.dtype, jax.dtypes.prng_key)


def broadcast_vectors(**arrays: Any) -> list[Any]:
    """Scalars and vectors, broadcast to one length."""
    shapes = {name: array.shape for name, array in arrays.items()}
    lengths = {shape[0] for shape in shapes.values() if shape} or {1}
    if any(len(shape) > 1 for shape in shapes.values()) or len(lengths) > 1 or 0 in lengths:
        raise ValueError(f"{' and '.join(arrays)} must be scalars or vectors of one length, but have shapes {shapes}.")
    return [broadcast(array, tuple(lengths)) for array in arrays.values()]


def broadcast(array: Any, shape: tuple[int, ...]) -> Any:
    if array.shape == shape:
        return array
    return jnp.broadcast_to(array, shape) if is_traced(array) else np.full(shape, array, np.float64)


def require_finite(array: Any, name: str) -> None:
    if is_traced(array):
        return
    if _stays_on_device(array):
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            finite: Any = jnp.isfinite(array)
            if finite.all():
                return
    else:
        finite = np.isfinite(np.asarray(array))
        if finite.all():
            return
    raise ValueError(f"{name} must be finite, but there is a NaN or infinity{_first_place(~finite)}.")


def _stays_on_device(array: Any) -> bool:
    return isinstance(array, Array) and (
        is_traced(array) or array.size > _MOST_COPIED or not array.is_fully_addressable
    )


def _first_place(bad: Any) -> str:
    if np.size(bad) == 1 and np.ndim(bad) < 2 or not getattr(bad, "is_fully_addressable", True):
        return ""
    place = [int(index) for index in np.unravel_index(np.argmax(np.asarray(bad)), bad.shape)]
    if len(place) == 2:
        return f" (row {place[0]}, column {place[1]})"
    return f" (row {place[0]})" if len(place) == 1 else f" (index {tuple(place)})"


def weight_faults(weights: Any) -> Iterator[Fault]:
    weights = weights if _stays_on_device(weights) else np.asarray(weights)  # or each length would compile
    yield weights < 0, "weights must not be negative"
    yield (weights == 0).all(), "weights are all zero, so make at least one positive"
