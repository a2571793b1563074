"""Every use of the interfaces that JAX does not promise to keep, so that a new release breaks one file at most."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr, Literal, Primitive, get_opaque_trace_state, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

FlatFunction = Callable[..., Sequence[Any]]

_FAST_COMPILE: dict[str, Any] = {"xla_backend_optimization_level": 1}
if jax.__version_info__ < (0, 11):
    _FAST_COMPILE["xla_cpu_use_fusion_emitters"] = False
with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def is_float(value: Any) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jnp.floating)


@contextlib.contextmanager
def eager_float64() -> Iterator[None]:
    """Run calls on concrete values now and with x64 on, even inside someone's jit."""
    with jax.core.eval_context(), jax.enable_x64(True):
        yield


def is_eager() -> bool:
    """Whether no transformation, such as `jit`, `grad` or `vmap`, is tracing."""
    return get_opaque_trace_state() == _EAGER


def jit_fast_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` without the CPU compiler's costlier passes. Only the outermost jit may turn them off."""
    return jax.jit(function, compiler_options=_FAST_COMPILE)


def hoist(function: Callable[[Array], Array], example: Array) -> Callable[[Array], Array]:
    """`function`, for arguments shaped like `example`, with all the work that does not depend on them done now.

    XLA leaves such work inside a loop: a mixture's Cholesky factors would be found again at each step of an ascent.
    """
    traced = jax.make_jaxpr(function)(example)
    jaxpr = traced.jaxpr
    (argument,) = jaxpr.invars
    varying, early, late = _split_by_dependence(jaxpr)
    used = [*(variable for equation in late for variable in equation.invars), *jaxpr.outvars]
    shared = list(dict.fromkeys(v for v in used if not isinstance(v, Literal) and v not in varying))
    before = jaxpr.replace(constvars=[], invars=list(jaxpr.constvars), eqns=early, outvars=shared)
    after = jaxpr.replace(constvars=[], invars=[*shared, argument], eqns=late)
    values = jax.core.eval_jaxpr(before, [], *traced.consts)
    return lambda x: jax.core.eval_jaxpr(after, [], *values, x)[0]


def _split_by_dependence(jaxpr: Any) -> tuple[set[Any], list[Any], list[Any]]:
    """The variables that depend on the arguments, the equations that do not, and those that do."""
    varying, early, late = set(jaxpr.invars), [], []
    for equation in jaxpr.eqns:
        if any(not isinstance(variable, Literal) and variable in varying for variable in equation.invars):
            varying.update(equation.outvars)
            late.append(equation)
        else:
            early.append(equation)
    return varying, early, late


class Step(NamedTuple):
    """One equation of a trace, in terms that do not change with JAX."""

    name: str
    inputs: list[tuple[int, ...]]  # shapes
    outputs: list[tuple[int, ...]]
    bodies: list[list["Step"]]  # of a loop, a branch or a call
    turns: int  # of a scan, and otherwise 1
    contracted: tuple[int, ...]  # the axes of its first input that a product sums over
    is_checkpoint: bool


def traced_steps(function: Callable[..., Any], *examples: Any) -> tuple[Callable[..., Any], list[Step]]:
    """`function`, for arguments like the examples and without being traced again, and its steps that depend on them."""
    traced, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)

    def again(*args: Any) -> Any:
        results = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return again, list(map(_step, _split_by_dependence(traced.jaxpr)[2]))


def _step(equation: Any) -> Step:
    name, params = equation.primitive.name, equation.params
    return Step(
        name,
        [variable.aval.shape for variable in equation.invars],
        [variable.aval.shape for variable in equation.outvars],
        [list(map(_step, body.eqns)) for body in jaxprs_in_params(params)],
        params["length"] if name == "scan" else 1,
        params["dimension_numbers"][0][0] if name == "dot_general" else (),
        "prevent_cse" in params,
    )


def with_cpu_rules(rules: dict[Primitive, Callable[..., Any]]) -> Callable[..., Any]:
    """A caller, `call(function, *args)`, under which a CPU runs each of these primitives as `rule(plain, *operands)`.

    Each is swapped for a twin that borrows its rules, so the swap lasts through `vmap` and derivatives of any order.
    """
    twins = {primitive: Primitive(primitive.name) for primitive in rules}

    def swapped(node: Any) -> Any:
        if not isinstance(node, ClosedJaxpr):
            return node
        equations = [
            step.replace(primitive=twins.get(step.primitive, step.primitive), params=jax.tree.map(swapped, step.params))
            for step in node.jaxpr.eqns
        ]
        return node.replace(jaxpr=node.jaxpr.replace(eqns=equations))

    def call(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        traced, shapes, others = eqx.filter_make_jaxpr(lambda: function(*args, **options))()
        arrays = jax.core.eval_jaxpr(swapped(traced).jaxpr, traced.consts)
        return eqx.combine(jax.tree.unflatten(jax.tree.structure(shapes), arrays), others)

    for primitive, twin in twins.items():
        twin.multiple_results = primitive.multiple_results
        twin.def_impl(primitive.bind)
        twin.def_effectful_abstract_eval(primitive.abstract_eval)
        mlir.register_lowering(twin, mlir.lower_fun(primitive.bind, primitive.multiple_results))
        mlir.register_lowering(twin, functools.partial(_lower_by_rule, primitive, rules[primitive]), platform="cpu")
        tables: Any = batching.fancy_primitive_batchers, ad.primitive_jvps, ad.primitive_transposes
        for table in tables:
            if primitive in table:
                table[twin] = functools.partial(call, table[primitive])
    return call


def _lower_by_rule(primitive: Primitive, rule: Callable[..., Any], context: Any, *args: Any, **params: Any) -> Any:
    def plain(*operands: Array) -> Sequence[Array]:
        results = primitive.bind(*operands, **params)
        return results if primitive.multiple_results else [results]

    return mlir.lower_fun(functools.partial(rule, plain), multiple_results=True)(context, *args)


# JAX differentiates, batches and lowers a function after any `with enable_x64` block in it has ended. So the function
# travels inside one primitive, and each rule of that primitive enters the scope again.
_boundary = Primitive("in_float64")
_boundary.multiple_results = True


def varying_axes(values: Sequence[Any]) -> frozenset[str]:
    """The axes of an enclosing `shard_map` over which any of the values differs."""
    return frozenset().union(*(jax.typeof(value).manual_axis_type.varying for value in values))


def _varying_over(aval: Any, axes: frozenset[str]) -> Any:
    return aval.update_manual_axis_type(jax.sharding.ManualAxisType(varying=axes))


def _spec(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=None if aval.sharding.mesh.empty else aval.sharding)


def bind_with_x64(function: FlatFunction, *args: Any) -> list[Array]:
    """Trace `function` with x64 on, and apply it as one primitive. Tracers that it closes over become operands."""
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        traced = jax.make_jaxpr(function)(*(_spec(jax.typeof(arg)) for arg in args))
    closed_over = [const for const in traced.consts if isinstance(const, Tracer)]
    constants = [None if isinstance(const, Tracer) else const for const in traced.consts]
    jaxpr = traced.jaxpr

    def program(*operands: Any) -> list[Array]:
        supply = iter(operands)
        return jax.core.eval_jaxpr(jaxpr, [next(supply) if c is None else c for c in constants], *supply)

    # To `shard_map` the primitive is elementwise, so that loops inside it need not track which values vary.
    operands = [*closed_over, *args]
    axes = varying_axes(operands)
    if axes:
        operands = [lax.pcast(x, tuple(axes - varying_axes([x])), to="varying") for x in operands]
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
    outputs = bind_with_x64(jax.vmap(program, in_axes=tuple(axes)), *args)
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
        return jax.jvp(lambda *varied: list(filter(is_float, partial(*varied))), primals, list(flat[count:]))[1]

    outputs = _boundary.bind(*args, program=program, **params)
    pushed = iter(bind_with_x64(push_forward, *args, *(tangents[position] for position in live)))
    return outputs, [next(pushed) if is_float(out) else ad.Zero(jax.typeof(out).to_tangent_aval()) for out in outputs]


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

    pulled = bind_with_x64(
        pull_back, *(args[position] for position in known), *(cotangents[position] for position in live)
    )
    by_position = dict(zip(linear, pulled, strict=True))
    return [by_position.get(position) for position in range(len(args))]


_boundary.def_impl(_run)
_boundary.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(_boundary, _lower)
batching.fancy_primitive_batchers[_boundary] = _batch
ad.primitive_jvps[_boundary] = _jvp
ad.primitive_transposes[_boundary] = _transpose
