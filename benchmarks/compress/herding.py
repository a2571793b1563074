"""Exact herding over all rows, against Coreax's KernelHerding at its best block size.

python -m benchmarks.compress.herding [--data DIR] [--rows 16384 65536] [--dims 2 10 50]
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from coreax import Data
from coreax.kernels import SquaredExponentialKernel
from coreax.solvers import KernelHerding

import herdjax as hj
from benchmarks.compress.scoring import clustered, median_lengthscale, mmd_to_rows
from benchmarks.harness import report, time_call, time_once

BLOCK_SIZES = (64, 128, 256, 512, 1024, 2048)
TUNING_ROWS = 8192


def coreax_call(x, n, lengthscale, block_size):
    """A compiled call, so that even its first run is warm."""
    solver = KernelHerding(n, SquaredExponentialKernel(lengthscale), block_size=block_size)
    rows = jnp.asarray(x)
    compiled = jax.jit(lambda rows: solver.reduce(Data(rows))[0].unweighted_indices).lower(rows).compile()
    return lambda: compiled(rows)


def compare(rows, dim):
    """Both get float32 rows, Coreax's default and fastest. Its time per block does not depend on their number."""
    x, n = clustered(rows, dim, seed=1).astype(np.float32), int(rows**0.5)
    lengthscale = median_lengthscale(x)
    best = min(BLOCK_SIZES, key=lambda size: time_once(coreax_call(x[:TUNING_ROWS], n, lengthscale, size))[1])
    theirs, their_time = time_once(coreax_call(x, n, lengthscale, best))
    ours = time_call(lambda: hj.herd(hj.RBF(lengthscale), hj.Empirical(x), n, search=hj.Pool(unique=True)).indices)
    return {
        "N": rows,
        "d": dim,
        "n": n,
        "herd s": ours.warm,
        "Coreax s": their_time,
        "its block": best,
        "speed-up": their_time / ours.warm,
        "herd MMD": mmd_to_rows(x.astype(float), lengthscale, ours.result),
        "Coreax MMD": mmd_to_rows(x.astype(float), lengthscale, theirs),
    }


def published_orders(folder):
    cases = json.loads((folder / "coreax" / "expected.json").read_text(encoding="utf-8"))
    three, hundred = cases["herding_3pt"], cases["herding_100pt"]
    for name, kernel, measure, unique, expected in [
        ("3 points, unique", hj.RBF(0.5**0.5), hj.Empirical(three["x"]), True, three["unique"]),
        ("3 points, repeats", hj.RBF(0.5**0.5), hj.Empirical(three["x"]), False, three["repeats"]),
        (
            "3 points, weighted",
            hj.RBF(0.5**0.5),
            hj.Empirical(three["x"], three["weights"]),
            True,
            three["weighted_unique"],
        ),
        ("100 points", hj.IMQ(2**0.5), hj.Empirical(hundred["x"]), True, hundred["order"]),
    ]:
        order = hj.herd(kernel, measure, len(expected), search=hj.Pool(unique=unique)).indices
        yield {"case": name, "same order": np.array_equal(order, expected)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder that holds coreax/expected.json")
    parser.add_argument("--rows", type=int, nargs="+", default=[16384, 65536])
    parser.add_argument("--dims", type=int, nargs="+", default=[2, 10, 50])
    arguments = parser.parse_args()
    if arguments.data:
        report("herding-orders", list(published_orders(arguments.data)))
    report("herding-rows", [compare(rows, dim) for rows in arguments.rows for dim in arguments.dims])


if __name__ == "__main__":
    main()
