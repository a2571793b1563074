"""How often `expect`'s 95% interval holds the truth, and its width and error beside Monte Carlo's.

python -m benchmarks.pipelines.error_bars_expect
"""

import jax
import numpy as np
from scipy import stats

import herdjax as hj
from benchmarks.harness import report
from benchmarks.pipelines import problems

KEYS, LEAST_HITS = 200, 10
CASES = {
    problems.gaussian: [(1, 64), (2, 64), (2, 512), (5, 64), (10, 80), (10, 256), (20, 160), (50, 400)],
    problems.box: [(1, 64), (2, 64), (2, 1000), (10, 80), (10, 256)],
    problems.skewed: [(2, 64), (5, 256)],
    problems.mixture: [(1, 64), (2, 256), (10, 128)],
    problems.table: [(1, 64), (5, 256)],
}


def measured(problem, n):
    reference, functions = problems.Reference(problem), problems.families(problem.dim, seed=1)
    # Events that are only just common enough to be seen.
    edges = np.quantile(reference.points.sum(1), 1 - np.linspace(1, 2, 8) * LEAST_HITS / n)
    functions["rare events"] = [lambda z: 1.0 * (z.sum(-1, keepdims=True) > edges)]

    def values(z):
        return {family: np.concatenate([f(z) for f in each], -1) for family, each in functions.items()}

    def f(x):
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), values(np.zeros(problem.dim)))
        return jax.pure_callback(
            lambda x: values(reference.standardised(np.asarray(x))), shapes, x, vmap_method="expand_dims"
        )

    keys = jax.random.split(jax.random.key(1), KEYS)
    found = jax.device_get(jax.jit(jax.vmap(lambda key: hj.expect(f, problem.measure, n, key=key)))(keys))
    row = {}
    for family, each in functions.items():
        truth, spread = map(np.concatenate, zip(*map(reference.moments, each), strict=True))
        is_kept = spread**2 * n > LEAST_HITS * (1 - LEAST_HITS / n) * 0.99 if "step" in family else spread > 0
        errors, std = (found.mean[family] - truth)[:, is_kept], found.std[family][:, is_kept]
        row[family] = np.mean(np.abs(errors) <= 1.96 * std)
        if family == "smooth":
            row["std / Monte Carlo's"] = np.median(std / spread * n**0.5)
            row["RMSE / Monte Carlo's"] = stats.gmean((errors**2).mean(0) ** 0.5 / spread * n**0.5)
    return row


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    cases = [(make, *size) for make, sizes in CASES.items() for size in sizes]
    report("error_bars_expect", [{"measure": m.__name__, "d": d, "n": n, **measured(m(d), n)} for m, d, n in cases])
