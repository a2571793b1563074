"""Compute in float64 whatever the caller's x64 setting, and return the caller's precision."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from herdjax.numerics.checks import is_sound
from herdjax.numerics.device import on_cpu
from herdjax.numerics.interrupt import call_interruptibly, with_polling
from herdjax.numerics.memory import memory_limit
from herdjax.numerics.programs import jitted_for
from herdjax.numerics.sharding import with_automatic_axes
from herdjax.numerics.unstable import (
    bind_with_x64,
    eager_float64,
    is_eager,
    is_float,
    is_traced,
    jit_fast_compile,
    varying_axes,
)

Params = ParamSpec("Params")
Result = TypeVar("Result")

COARSEST_ROUNDING = 0.03  # of a lengthscale or a spread: float32 points that move further are not returned
VISIBLE_ROUNDING = 1e-5  # of the points' range, a hundred times the usual: f gets float64 if float32 moves them further
_WIDE_BITS = object()  # marks a float64 leaf that travels as pairs of uint32
_ARRAY = object()


def in_float64(
    function: Callable[Params, Result], *, fast_compile: bool = False, keeps_tables: bool = False
) -> Callable[Params, Result]:
    """Compile `function` to compute in float64 and return the caller's precision.

    Arrays and Python floats in its pytree arguments are traced, and float64 ones arrive unrounded; all other leaves
    are static. If an argument holds a bad value, which only a trace lets through, every float output is NaN.
    `fast_compile` is for programs of many tiny steps, which the CPU compiler's costlier passes do not speed up.
    With `keeps_tables`, two-dimensional arrays arrive in their own precision, so that none is copied.
    """
    return _compiled(function, fast_compile=fast_compile, keeps_tables=keeps_tables, forces_x64=True)


def in_callers_precision(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """`in_float64` with `keeps_tables`, for work that needs no float64. With x64 off, its program holds none."""
    return _compiled(function, fast_compile=False, keeps_tables=True, forces_x64=False)


def _compiled(
    function: Callable[Params, Result], *, fast_compile: bool, keeps_tables: bool, forces_x64: bool
) -> Callable[Params, Result]:
    def compiled(_settings: Any, structure: Any, slots: tuple[Any, ...], *arrays: Array) -> Any:
        float32_out = returns_float32()
        structures: list[Any] = []

        def flat(*arrays: Array) -> list[Array]:
            supply = iter(arrays)
            leaves = [
                _widen(next(supply), slot, keeps_tables) if slot is _ARRAY or slot is _WIDE_BITS else slot
                for slot in slots
            ]
            args, kwargs = structure.unflatten(leaves)
            outputs, output_structure = jax.tree.flatten(function(*args, **kwargs))
            structures.append(output_structure)
            poison = jnp.where(is_sound((args, kwargs)), 1.0, jnp.nan)
            outputs = [output * poison if is_float(output) else jnp.asarray(output) for output in outputs]
            return [_narrow(output) for output in outputs] if float32_out else outputs

        program = with_automatic_axes(flat)
        needs_boundary = (float32_out and forces_x64) or varying_axes(arrays)
        with jax.numpy_dtype_promotion("standard"):
            outputs = bind_with_x64(program, *arrays) if needs_boundary else program(*arrays)
        return structures[0].unflatten(outputs)

    compiled.__name__ = getattr(function, "__name__", "in_float64")
    polled = with_polling(compiled)

    @functools.wraps(function)
    def wrapper(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        leaves, structure = jax.tree.flatten((args, kwargs))
        float32_out = returns_float32()
        slots, arrays = [], []
        for leaf in leaves:
            if isinstance(leaf, float | np.generic):
                leaf = np.asarray(leaf)
            if not isinstance(leaf, np.ndarray | Array):
                slots.append(leaf)
            elif float32_out and forces_x64 and leaf.dtype == np.float64:
                slots.append(_WIDE_BITS)
                arrays.append(_bits(leaf))
            else:
                slots.append(_ARRAY)
                arrays.append(leaf)
        settings = on_cpu(), memory_limit(), float32_out  # the trace reads them, so each has a program of its own
        jit = jit_fast_compile if fast_compile and settings[0] and is_eager() else jax.jit
        static = settings, structure, tuple(slots)
        return call_interruptibly(lambda polling: jitted_for(polled, (polling, *static), arrays, jit), arrays)

    return wrapper


def on_host_unless_traced(function: Callable[..., Any], *args: Any) -> Any:
    """Concrete arguments give NumPy float64, even inside someone's jit."""
    if is_traced(args):
        return function(*args)
    with eager_float64():
        return jax.tree.map(np.array, function(*args))


def returns_float32() -> bool:
    """Whether results are rounded to float32. Ask outside `in_float64`: inside, x64 is always on."""
    return not jax.enable_x64.value


def round_to_float32(values: Array) -> Array:
    # XLA may cancel a pair of casts, but never this.
    return lax.reduce_precision(values, exponent_bits=8, mantissa_bits=23)


def nan_if_rounded(points: Array, float32_out: bool, deviations: Array | None = None) -> Array:
    """The points, with NaN for any coordinate whose spread the caller's precision cannot hold."""
    if not float32_out:
        return points
    held = lax.stop_gradient(points)
    spread = (held - held[:1]).std(0) if deviations is None else deviations
    is_lost = (spread > 0) & (COARSEST_ROUNDING * spread < 2.0**-24 * jnp.abs(held[0]))
    return points * jnp.where(is_lost, jnp.nan, 1)[None]


def strictly_inside(points: Any, low: Any, high: Any, dtype: Any = None) -> Any:
    """Points that stay off the ends of an open support, where densities are infinite, when rounded to this type."""
    dtype = np.dtype(dtype or points.dtype)
    with np.errstate(over="ignore"):
        low, high = np.asarray(low, dtype), np.asarray(high, dtype)
    # XLA flushes subnormal numbers to zero. `where` also drops the infinite derivative that a log may send back.
    tiny = np.finfo(dtype).tiny
    least, most = np.maximum(np.nextafter(low, high), low + tiny), np.minimum(np.nextafter(high, low), high - tiny)
    xp: Any = jnp if isinstance(points, Array) else np
    least, most = (np.broadcast_to(each, points.shape) for each in (least, most))
    return xp.where(points < least, least, xp.where(points > most, most, points))


def _bits(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return np.asarray(array, order="C")[..., None].view(np.uint32)
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return lax.bitcast_convert_type(array, jnp.uint32)


def _widen(array: Array, slot: object, keeps_tables: bool) -> Array:
    if slot is _WIDE_BITS:
        return lax.bitcast_convert_type(array, jnp.float64)
    return array.astype(float) if is_float(array) and not (keeps_tables and array.ndim == 2) else array


def _narrow(array: Array) -> Array:
    if is_float(array):
        return array.astype(jnp.float32)
    return array.astype(jnp.int32) if array.dtype == jnp.int64 else array
