"""The first call on 16,384 rows, compilation included, against Coreax's. Each runs in a new process."""

import functools

import jax
import jax.numpy as jnp
from coreax import Data
from coreax.kernels import SquaredExponentialKernel
from coreax.solvers import KernelHerding

import herdjax as hj
from benchmarks.compress.scoring import clustered, median_lengthscale
from benchmarks.harness import in_new_processes, report, time_call


def coreax_herding(rows, lengthscale):
    solver = KernelHerding(128, SquaredExponentialKernel(lengthscale), block_size=256)
    compiled = jax.jit(lambda rows: solver.reduce(Data(rows))[0].unweighted_indices)
    return functools.partial(compiled, jnp.asarray(rows))


CALLS = {  # each makes the call, from the rows and a lengthscale
    "Coreax herding": coreax_herding,
    "herd": lambda rows, scale: lambda: hj.herd(hj.RBF(scale), hj.Empirical(rows), 128),
    "sbq": lambda rows, scale: lambda: hj.sbq(hj.RBF(scale), hj.Empirical(rows), 128),
    "compress, RBF and equal weights": lambda rows, scale: (
        lambda: hj.compress(rows, 128, kernel=hj.RBF(scale), weighting="equal")
    ),
    "compress, no options": lambda rows, scale: lambda: hj.compress(rows, 128),
}


def measure(name):
    rows = clustered(16_384, 10, seed=1)
    timing = time_call(CALLS[name](rows, median_lengthscale(rows)), patience=1.0)
    return {"call": name, "first s": timing.first, "warm s": timing.warm}


def main():
    report("first_calls", in_new_processes(measure, CALLS))


if __name__ == "__main__":
    main()
