"""Time every public function, through every interface, against a floor or a peer.

By default RBF runs through all functions, interfaces, precisions and sizes, and the other kernels run eagerly. The
options narrow that, and `--kernels` puts any kernel through everything.
"""

import argparse
import functools
import itertools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from scipy.spatial.distance import cdist

import herdjax as hj
from benchmarks.harness import report, time_call
from herdjax.numerics.gamma import gamma_rule
from herdjax.numerics.padding import padded_size
from herdjax.selection.schedule import LARGEST_EXACT

BATCH = 4


class Size(NamedTuple):
    n: int  # points
    rows: int
    dim: int


class Family(NamedTuple):
    make: Callable  # from a positive number
    exponentials: Callable = lambda dim: 1  # that one value cannot do without


SIZES = {"small": Size(50, 2000, 2), "large": Size(400, 200_000, 10)}
KERNELS = {
    "RBF": Family(hj.RBF),
    "Matern-1/2": Family(lambda scale: hj.Matern(0.5, scale)),
    "Matern-5/2": Family(lambda scale: hj.Matern(2.5, scale)),
    "Matern-1.7": Family(lambda scale: hj.Matern(1.7, scale), lambda dim: len(gamma_rule(1.7)[0])),
    "ProductMatern": Family(lambda scale: hj.ProductMatern(2.5, scale), lambda dim: dim),
    "RationalQuadratic": Family(lambda scale: hj.RationalQuadratic(2.0, scale)),
    "IMQ": Family(hj.IMQ),
    "Brownian": Family(hj.Brownian),
    "PeriodicSobolev": Family(lambda scale: scale * hj.PeriodicSobolev(2)),
}


def functions(size):
    """name: (the call, given a kernel and the data), kernel values it needs, and flops of linear algebra."""
    n, rows, dim = size
    box = hj.Uniform(np.zeros(dim), 1.0)
    pool = hj.Ascent().pool_size(box, padded_size(n))
    # How often each point's kernel values with the others are needed: by nine climbs, or by a shortlist and one climb.
    climbs = 6 * 9 if n <= LARGEST_EXACT else 6 + 9
    some = min(rows, 16_384)

    def box_that_follows(kernel):  # herded points have no gradient in the kernel alone
        return hj.Uniform(np.zeros(dim), jax.tree.leaves(kernel)[0] / (0.15 * dim**0.5))

    return {
        "kernel_mean": (lambda k, x: hj.kernel_mean(k, hj.Empirical(x), x[:n]), n * rows, 0),
        "mmd": (lambda k, x: hj.mmd(k, hj.Empirical(x[:some]), x[:n]), some * (some / 2 + n), 0),
        "bq_weights": (lambda k, x: hj.bq_weights(k, box, x[:n]), n**2, n**3 / 3),
        "bq": (lambda k, x: hj.bq(k, box, x[:n], x[:n, 0]).mean, n**2, n**3 / 3),
        "herd": (lambda k, x: hj.herd(k, box_that_follows(k), n).points, n * (pool + climbs * n / 2), 0),
        "sbq": (
            lambda k, x: hj.sbq(k, box, n).weights,
            n * (pool + climbs * n / 2),
            n**2 * (pool + 2 * climbs * n / 3),
        ),
        "refine": (
            lambda k, x: hj.refine(k, box, hj.Rule(x[:n], weighting="sum_to_one"), steps=20).weights,
            40 * n**2,
            7 * n**3,
        ),
        "fit": (lambda k, x: hj.fit(k, x[:n], jnp.abs(x[:n] - 0.5).sum(1)).gram(x[:2]), None, None),
        "compress": (lambda k, x: hj.compress(x, n // 2, kernel=k).weights, None, None),
    }


NOT_DIFFERENTIABLE = ("fit", "compress")
INTERFACES = {
    "eager": lambda call: call,
    "jit": jax.jit,
    "vmap": lambda call: jax.jit(lambda scale, x: jax.vmap(call, (0, None))(scale * jnp.linspace(1, 1.2, BATCH), x)),
    "grad": lambda call: jax.jit(jax.grad(lambda scale, x: (call(scale, x) ** 2).sum())),
}


@functools.cache
def machine_rates():
    """Float64 exponentials and matrix-product flops per second, each on data that stays in cache."""
    with jax.enable_x64(True):
        tile = jnp.asarray(np.random.default_rng(0).uniform(size=(1024, 1024)))
        exponentials = jax.jit(lambda x: jax.lax.map(lambda shift: jnp.exp(x - shift).sum(1), x[0, :32]))
        product = jax.jit(jnp.matmul)
        return 32 * tile.size / time_call(lambda: exponentials(tile), 10).warm, 2 * 1024**3 / time_call(
            lambda: product(tile, tile), 10
        ).warm


def floor_seconds(values, flops, family, dim):
    exponential_rate, flop_rate = machine_rates()
    return values * family.exponentials(dim) / exponential_rate + (2 * (dim + 2) * values + flops) / flop_rate


def timing_columns(timing):
    return {"first s": timing.first, "warm ms": 1e3 * timing.warm}


def run_case(name, kernel, size_name, interface, x64):
    size, family = SIZES[size_name], KERNELS[kernel]
    call, values, flops = functions(size)[name]
    with jax.enable_x64(x64):
        data = jnp.asarray(np.random.default_rng(0).uniform(size=(size.rows, size.dim)))
        scale = 0.15 * size.dim**0.5
        if interface == "eager":  # NumPy slices, so that the case times herdjax and not JAX's indexing
            data = np.asarray(data)
        wrapped = INTERFACES[interface](lambda scale, x: call(family.make(scale), x))
        timing = time_call(lambda: wrapped(scale, data), patience=0.5)
        row = {"function": name, "kernel": kernel, "size": size_name, "interface": interface, "x64": x64}
        row |= timing_columns(timing)
        if interface != "eager":  # an eager call runs the same program as under jit
            memory = wrapped.lower(scale, data).compile().memory_analysis()
            row["peak MiB"] = (memory.temp_size_in_bytes + memory.argument_size_in_bytes) / 2**20
    if values is not None:
        row["÷ floor"] = (
            timing.warm / (BATCH if interface == "vmap" else 1) / floor_seconds(values, flops, family, size.dim)
        )
    return row


def sum_rows():
    """Sums of 2,048 points over 32,768 rows, for every kernel; a Stein kernel sums 11,585 points over themselves."""
    for dim in (2, 10, 50):
        rows = np.random.default_rng(0).normal(size=(32_768, dim))
        sample, values, rbf_seconds = hj.Empirical(rows), 2048 * len(rows), None
        for name, family in KERNELS.items():
            share = 16 if family.exponentials(dim) > 10 else 1
            kernel = family.make(dim**0.5)
            seconds = (
                share * time_call(functools.partial(hj.kernel_mean, kernel, sample, rows[: 2048 // share]), 3, 1).warm
            )
            rbf_seconds = rbf_seconds or seconds
            yield _sum_row(name, dim, values, seconds, rbf_seconds, floor_seconds(values, 0, family, dim))
        some = rows[: int((2 * values) ** 0.5)]
        scored, rule = hj.Scored(some, -some), hj.Rule(some, indices=np.arange(len(some)))
        seconds = time_call(functools.partial(hj.mmd, hj.IMQ(dim**0.5), scored, rule), 3, 1).warm
        yield _sum_row(
            "Stein of IMQ",
            dim,
            values,
            seconds,
            rbf_seconds,
            floor_seconds(values, 8 * dim * values, KERNELS["IMQ"], dim),
        )


def _sum_row(name, dim, values, seconds, rbf_seconds, floor):
    return {
        "kernel": name,
        "d": dim,
        "10⁹ values/s": values / seconds / 1e9,
        "÷ RBF": seconds / rbf_seconds,
        "÷ floor": seconds / floor,
    }


def numpy_weights(points):
    gram = np.exp(-cdist(points, points, "sqeuclidean") / 2) + 1e-13 * np.eye(len(points))
    means = np.exp(-(points**2).sum(1) / 4) / 2 ** (points.shape[1] / 2)
    free, ones = scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram), np.column_stack([means, np.ones(len(points))])).T
    return free + ones * (1 - free.sum()) / ones.sum()


def small_call_rows():
    points, kernel, normal = np.random.default_rng(0).normal(size=(50, 3)), hj.RBF(1.0), hj.Gaussian(np.zeros(3), 1.0)
    scales = np.linspace(0.5, 2, 256)

    def one(scale):
        return hj.sbq(hj.RBF(scale), normal, 16).weights

    batched = jax.jit(jax.vmap(one))
    pairs = {
        "bq_weights, 50 points; against NumPy and SciPy": (
            lambda: hj.bq_weights(kernel, normal, points),
            lambda: numpy_weights(points),
        ),
        "vmap of 256 sbq(n=16); against a loop": (lambda: batched(scales), lambda: list(map(one, scales))),
    }
    for name, calls in pairs.items():
        ours, theirs = (time_call(call, 500, 1) for call in calls)
        yield {"case": name, **timing_columns(ours), "other ms": 1e3 * theirs.warm, "÷ other": ours.warm / theirs.warm}
    for n, dim in ((32, 2), (128, 8)):
        cube = hj.Uniform(np.zeros(dim), 1.0)
        yield {
            "case": f"integrate, n={n}, d={dim}",
            **timing_columns(time_call(functools.partial(hj.integrate, lambda x: np.cos(x.sum()), cube, n))),
        }


def main():
    names = list(functions(SIZES["small"]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=["small-calls", "sums", "grid"], default=["small-calls", "sums", "grid"]
    )
    parser.add_argument("--functions", nargs="+", choices=names, default=names)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--x64", nargs="+", type=int, choices=[0, 1], default=[0, 1])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    exponential_rate, flop_rate = machine_rates()
    print(f"This machine: {exponential_rate:.3g} exponentials and {flop_rate:.3g} flops a second, in float64.")
    if "small-calls" in args.parts:
        report("small_calls", list(small_call_rows()))
    if "sums" in args.parts:
        report("sums", list(sum_rows()))
    if "grid" in args.parts:
        cases = list(
            itertools.product(args.functions, args.kernels or ["RBF"], args.sizes, args.interfaces, map(bool, args.x64))
        )
        if not args.kernels:
            some = [name for name in args.functions if name in ("bq_weights", "sbq")]
            cases += itertools.product(some, list(KERNELS)[1:], args.sizes, ["eager"], [False])
        report("grid", [run_case(*case) for case in cases if case[3] != "grad" or case[0] not in NOT_DIFFERENTIABLE])


if __name__ == "__main__":
    main()
