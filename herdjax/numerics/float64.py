"""Compute in float64 whatever the caller's x64 setting.

JAX differentiates, batches and lowers a function after any `with enable_x64` block in it has ended. So with x64 off
the function travels inside one primitive, and each rule of that primitive enters the scope again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.extend.core import Primitive, get_opaque_trace_state
from jax.interpreters import ad, batching, mlir

from herdjax.numerics.checks import is_sound
from herdjax.numerics.sharding import with_automatic_axes

Params = ParamSpec("Params")
Result = TypeVar("Result")
FlatFunction = Callable[..., Sequence[Any]]

_WIDE_BITS = object()  # marks a float64 leaf that travels as pairs of uint32
_ARRAY = object()

_QUICK_COMPILE: dict[str, Any] = {"xla_backend_optimization_level": 1}
if jax.__version_info__ < (0, 11):
    _QUICK_COMPILE["xla_cpu_use_fusion_emitters"] = False
with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def in_float64(function: Callable[Params, Result], *, quick_compile: bool = False) -> Callable[Params, Result]:
    """Compile `function` to compute in float64 and return the caller's precision.

    Arrays and Python floats in its pytree arguments are traced, and float64 ones arrive unrounded; all other leaves
    are static. If an argument holds a bad value, which only a trace lets through, every float output is NaN.
    `quick_compile` is for programs of many tiny steps, which the CPU compiler's costlier passes do not speed up.
    """

    def compiled(structure: Any, slots: tuple[Any, ...], *arrays: Array) -> Any:
        single = returns_float32()
        structures: list[Any] = []

        def flat(*arrays: Array) -> list[Array]:
            supply = iter(arrays)
            leaves = [_widen(next(supply), slot) if slot is _ARRAY or slot is _WIDE_BITS else slot for slot in slots]
            args, kwargs = structure.unflatten(leaves)
            outputs, output_structure = jax.tree.flatten(function(*args, **kwargs))
            structures.append(output_structure)
            poison = jnp.where(is_sound((args, kwargs)), 1.0, jnp.nan)
            outputs = [output * poison if _is_float(output) else jnp.asarray(output) for output in outputs]
            return [_narrow(output) for output in outputs] if single else outputs

        program = with_automatic_axes(flat)
        outputs = _bind(program, *arrays) if single or _varying_axes(arrays) else program(*arrays)
        return structures[0].unflatten(outputs)

    compiled.__name__ = getattr(function, "__name__", "in_float64")
    jitted = jax.jit(compiled, static_argnums=(0, 1))
    hasty = jax.jit(compiled, static_argnums=(0, 1), compiler_options=_QUICK_COMPILE)

    @functools.wraps(function)
    def wrapper(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        leaves, structure = jax.tree.flatten((args, kwargs))
        single = returns_float32()
        slots, arrays = [], []
        for leaf in leaves:
            if isinstance(leaf, float | np.generic):
                leaf = np.asarray(leaf)
            if not isinstance(leaf, np.ndarray | Array):
                slots.append(leaf)
            elif single and leaf.dtype == np.float64:
                slots.append(_WIDE_BITS)
                arrays.append(_bits(leaf))
            else:
                slots.append(_ARRAY)
                arrays.append(leaf)
        # Only the outermost jit may have compiler options.
        outermost = quick_compile and jax.default_backend() == "cpu" and get_opaque_trace_state() == _EAGER
        return (hasty if outermost else jitted)(structure, tuple(slots), *arrays)

    return wrapper


def returns_float32() -> bool:
    """Whether results are rounded to float32. Ask outside `in_float64`: inside, x64 is always on."""
    return not jax.enable_x64.value


def round_to_float32(values: Array) -> Array:
    # XLA may cancel a pair of casts, but never this.
    return lax.reduce_precision(values, exponent_bits=8, mantissa_bits=23)


def _is_float(value: Any) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jnp.floating)


def _bits(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return np.asarray(array, order="C")[..., None].view(np.uint32)
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return lax.bitcast_convert_type(array, jnp.uint32)


def _widen(array: Array, slot: object) -> Array:
    if slot is _WIDE_BITS:
        return lax.bitcast_convert_type(array, jnp.float64)
    return array.astype(jnp.float64) if _is_float(array) else array


def _narrow(array: Array) -> Array:
    if _is_float(array):
        return array.astype(jnp.float32)
    return array.astype(jnp.int32) if array.dtype == jnp.int64 else array


_boundary = Primitive("in_float64")
_boundary.multiple_results = True


def _varying_axes(values: Sequence[Any]) -> frozenset[str]:
    """The axes of an enclosing `shard_map` over which any of the values differs."""
    return frozenset().union(*(jax.typeof(value).manual_axis_type.varying for value in values))


def _varying_over(aval: Any, axes: frozenset[str]) -> Any:
    return aval.update_manual_axis_type(jax.sharding.ManualAxisType(varying=axes))


def _spec(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=None if aval.sharding.mesh.empty else aval.sharding)


def _bind(function: FlatFunction, *args: Any) -> list[Array]:
    """Trace `function` with x64 on, and apply it as one primitive. Tracers that it closes over become operands."""
    with jax.enable_x64(True):
        traced = jax.make_jaxpr(function)(*(_spec(jax.typeof(arg)) for arg in args))
    closed_over = [const for const in traced.consts if isinstance(const, Tracer)]
    constants = [None if isinstance(const, Tracer) else const for const in traced.consts]
    jaxpr = traced.jaxpr

    def program(*operands: Any) -> list[Array]:
        supply = iter(operands)
        return jax.core.eval_jaxpr(jaxpr, [next(supply) if c is None else c for c in constants], *supply)

    # To `shard_map` the primitive is elementwise, so that loops inside it need not track which values vary.
    operands = [*closed_over, *args]
    axes = _varying_axes(operands)
    if axes:
        operands = [lax.pcast(x, tuple(axes - _varying_axes([x])), to="varying") for x in operands]
    return _boundary.bind(
        *operands, program=program, outputs=tuple(traced.out_avals), side_effects=frozenset(jaxpr.effects)
    )


def _run(*args: Any, program: FlatFunction, **_: Any) -> Sequence[Array]:
    with jax.enable_x64(True):
        return jax.jit(program)(*args)


def _abstract_eval(*avals: Any, outputs: Any, side_effects: Any, **_: Any) -> tuple[list[Any], Any]:
    axes = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    return [_varying_over(output, axes) if axes else output for output in outputs], side_effects


def _lower(context: Any, *args: Any, program: FlatFunction, outputs: Any, **_: Any) -> Any:
    inner = context.replace(avals_in=[_varying_over(aval, frozenset()) for aval in context.avals_in], avals_out=outputs)
    with jax.enable_x64(True):
        return mlir.lower_fun(program, multiple_results=True)(inner, *args)


def _batch(_axis: Any, args: Any, axes: Any, *, program: FlatFunction, **params: Any) -> tuple[list[Array], list[Any]]:
    if all(axis is None for axis in axes):
        outputs = _boundary.bind(*args, program=program, **params)
        return outputs, [None] * len(outputs)
    outputs = _bind(jax.vmap(program, in_axes=tuple(axes)), *args)
    return outputs, [0] * len(outputs)


def _with_some(program: FlatFunction, fixed: dict[int, Any], positions: list[int]) -> FlatFunction:
    """`program` as a function of the operands at `positions` alone."""

    def partial(*varied: Any) -> Sequence[Array]:
        merged = fixed | dict(zip(positions, varied, strict=True))
        return program(*(merged[position] for position in sorted(merged)))

    return partial


def _jvp(args: Any, tangents: Any, *, program: FlatFunction, **params: Any) -> tuple[list[Array], list[Any]]:
    live = [position for position, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    count = len(args)

    def push_forward(*flat: Any) -> list[Array]:
        partial = _with_some(program, dict(enumerate(flat[:count])), live)
        primals = [flat[position] for position in live]
        return jax.jvp(lambda *varied: list(filter(_is_float, partial(*varied))), primals, list(flat[count:]))[1]

    outputs = _boundary.bind(*args, program=program, **params)
    pushed = iter(_bind(push_forward, *args, *(tangents[position] for position in live)))
    return outputs, [next(pushed) if _is_float(out) else ad.Zero(jax.typeof(out).to_tangent_aval()) for out in outputs]


def _transpose(cotangents: Any, *args: Any, program: FlatFunction, **_: Any) -> list[Array | None]:
    linear = [position for position, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    known = [position for position in range(len(args)) if position not in linear]
    live = [position for position, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero]
    specs = [_spec(args[position].aval) for position in linear]

    def pull_back(*flat: Any) -> list[Array]:
        partial = _with_some(program, dict(zip(known, flat, strict=False)), linear)

        def live_outputs(*varied: Any) -> list[Array]:
            outputs = partial(*varied)
            return [outputs[position] for position in live]

        return list(jax.linear_transpose(live_outputs, *specs)(list(flat[len(known) :])))

    pulled = _bind(pull_back, *(args[position] for position in known), *(cotangents[position] for position in live))
    by_position = dict(zip(linear, pulled, strict=True))
    return [by_position.get(position) for position in range(len(args))]


_boundary.def_impl(_run)
_boundary.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(_boundary, _lower)
batching.fancy_primitive_batchers[_boundary] = _batch
ad.primitive_jvps[_boundary] = _jvp
ad.primitive_transposes[_boundary] = _transpose
