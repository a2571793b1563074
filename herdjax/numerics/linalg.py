"""JAX's matrix factorisations and solves, made safe to batch on a CPU. Use these wherever a `vmap` can reach.

jaxlib shares a large batch out over XLA's threads, and blocks one of them until it is done. As many such calls at once
as there are threads wait for each other for ever. So a batch goes to LAPACK in chunks that are too small to share out.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from herdjax.numerics.sharding import on_each_device, row_mesh
from herdjax.numerics.unstable import FlatFunction, with_cpu_rules

# The work from which a batch is shared out, and that of each member, as jaxlib/cpu/lapack_kernels.cc counts them.
_SHARED_WORK = 200_000
_WORK: dict[Any, Callable[..., int]] = {  # from the shapes of the matrices
    lax.linalg.cholesky_p: lambda a: a[0] ** 3 // 3,
    lax.linalg.eigh_p: lambda a: 5 * a[0] ** 3,
    lax.linalg.lu_p: lambda a: math.prod(a) * min(a),
    lax.linalg.qr_p: lambda a: 2 * math.prod(a) * min(a),
    lax.linalg.triangular_solve_p: lambda a, b: math.prod(b) * a[0],
}


def _in_chunks(work: Callable[..., int], function: FlatFunction, *stacks: Array) -> Any:
    """`function` of stacks of matrices, which share their leading axes. Each device takes its own part."""
    batch = stacks[0].shape[:-2]
    if not batch or any(jax.export.is_symbolic_dim(length) for stack in stacks for length in stack.shape):
        return function(*stacks)
    most = max(1, _SHARED_WORK // max(1, work(*(stack.shape[-2:] for stack in stacks))))
    if math.prod(batch) <= most:
        return function(*stacks)
    loop, sharding = partial(_looped, function, most), jax.typeof(stacks[0]).sharding
    if axes := set(sharding.mesh.explicit_axes):
        spec = P(*sharding.spec[:-2])
        return jax.shard_map(loop, mesh=sharding.mesh, axis_names=axes, in_specs=spec, out_specs=spec)(stacks)
    return on_each_device(lambda own, _: loop(own), row_mesh(stacks[0]), stacks, (), returns_rows=True)


def _looped(function: FlatFunction, most: int, stacks: Sequence[Array]) -> list[Array]:
    batch = stacks[0].shape[:-2]
    count = math.prod(batch)
    turns = -(-count // most)
    size = -(-count // turns)
    # In the loop each matrix is one row, in LAPACK's order, which saves copies.
    flat = [stack.mT.reshape(count, -1) for stack in stacks]
    shapes = [result.shape[len(batch) :] for result in jax.eval_shape(function, *stacks)]

    def chunk(turn: Array | int) -> list[Array]:
        rows = [lax.dynamic_slice_in_dim(each, turn * size, size) for each in flat]
        results = function(
            *(_from_rows(row, (size,), stack.shape[-2:]) for row, stack in zip(rows, stacks, strict=True))
        )
        return [(result.mT if result.ndim == 3 else result).reshape(size, -1) for result in results]

    def write(turn: Array, wholes: list[Array]) -> list[Array]:
        # Slices stop at the end, so the last chunk may repeat some members.
        return jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, turn * size, 0), wholes, chunk(turn))

    empty = [lax.full_like(part, 0, shape=(count, part.shape[1])) for part in chunk(0)]
    wholes = lax.fori_loop(0, turns, write, empty)
    return [_from_rows(whole, batch, shape) for whole, shape in zip(wholes, shapes, strict=True)]


def _from_rows(rows: Array, batch: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    stack = rows.reshape(*batch, *shape[::-1])
    return stack.mT if len(shape) == 2 else stack


_chunked = with_cpu_rules({primitive: partial(_in_chunks, work) for primitive, work in _WORK.items()})


def _safe(function: Callable[..., Any], *options: str) -> Callable[..., Any]:
    return jax.jit(lambda *args, **given: _chunked(function, *args, **given), static_argnames=options, inline=True)


cholesky = _safe(lax.linalg.cholesky, "symmetrize_input")
triangular_solve = _safe(partial(lax.linalg.triangular_solve, left_side=True, lower=True), "transpose_a")
cho_solve = _safe(lambda lower, b: jax.scipy.linalg.cho_solve((lower, True), b))
eigh = _safe(jnp.linalg.eigh)
eigvalsh = _safe(jnp.linalg.eigvalsh)
qr = _safe(jnp.linalg.qr)
solve = _safe(jnp.linalg.solve)
inv = _safe(jnp.linalg.inv)
# The derivative of `slogdet` is a rule of its own, whose solve would go unchunked.
log_abs_det = _safe(lambda matrix: jnp.log(jnp.abs(jnp.diagonal(lax.linalg.lu(matrix)[0]))).sum())
