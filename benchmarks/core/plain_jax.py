"""`mmd_squared` and a batch of `herd`, against the few lines of JAX that a user would write instead. Data is float32.

python -m benchmarks.core.plain_jax [loss] [memory] [herding] [--cpu-time]
"""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import herdjax as hj
from benchmarks.compress.scoring import clustered, median_lengthscale, mmd_to_rows, rbf_sum
from benchmarks.harness import in_new_processes, peak_gigabytes, report

SEED = 7
MOST_SUBTRACTED = 8  # dimensions: beyond this, subtraction is never the plain formula's fastest form


def gram_by_product(a, b):
    return jnp.exp(a @ b.T - (a * a).sum(1)[:, None] / 2 - (b * b).sum(1) / 2)


def gram_by_subtraction(a, b):
    return jnp.exp(-((a[:, None] - b) ** 2).sum(2) / 2)


def plain_forms(function, dim):
    return [
        functools.partial(function, gram)
        for gram in (gram_by_product, gram_by_subtraction)[: 1 + (dim <= MOST_SUBTRACTED)]
    ]


def plain_loss(gram, x, y, lengthscale):
    x, y, n = x / lengthscale, y / lengthscale, len(x)
    return (gram(x, x).sum() + gram(y, y).sum() - 2 * n) / (n * (n - 1)) - 2 * gram(x, y).mean()


def plain_herding(gram, x, lengthscale, n):
    matrix = gram(x / lengthscale, x / lengthscale)
    means = matrix.mean(1)

    def step(total, count):
        row = jnp.argmax(means - total / (count + 1))
        return total + matrix[row], row

    return jax.lax.scan(step, jnp.zeros(len(x)), jnp.arange(n))[1]


def race(clock, functions, *arguments):
    """Each function's result and median warm time. They take turns, so that all meet the same load."""
    compiled = [jax.jit(function) for function in functions]
    results = [jax.block_until_ready(function(*arguments)) for function in compiled]

    def seconds(function):
        began = clock()
        jax.block_until_ready(function(*arguments))
        return clock() - began

    rounds = []
    while len(rounds) < 3 or np.sum(rounds) < 0.5:
        rounds.append([seconds(function) for function in compiled])
    return results, np.median(rounds, 0)


def samples(n, dim):
    """Draws of one mixture, the second set a little wider."""
    rows = clustered(max(2 * n, 1000), dim, SEED).astype(np.float32)
    return rows[:n], np.float32(1.1) * rows[n : 2 * n], median_lengthscale(rows)


def exact_loss(x, y, lengthscale):
    x, y, n = x.astype(float), y.astype(float), len(x)
    xx, yy, xy = (rbf_sum(a, np.ones(n), b, np.ones(n), lengthscale) for a, b in [(x, x), (y, y), (x, y)])
    return float((xx + yy - 2 * n) / (n * (n - 1)) - 2 * xy / n**2)


def our_loss(x, y, lengthscale):
    return hj.mmd_squared(hj.RBF(lengthscale), x, y)


def loss(clock):
    for n in (256, 1024, 4096):
        for dim in (2, 32, 128, 512):
            x, y, lengthscale = samples(n, dim)
            losses = [
                functools.partial(each, lengthscale=lengthscale) for each in [our_loss, *plain_forms(plain_loss, dim)]
            ]
            results, (ours, *plain) = race(clock, map(jax.value_and_grad, losses), jnp.asarray(x), jnp.asarray(y))
            exact = exact_loss(x, y, lengthscale)
            yield {
                "n": n,
                "d": dim,
                "plain ms": 1e3 * min(plain),
                "mmd_squared ms": 1e3 * ours,
                "ratio": ours / min(plain),
                "error over 1e-6 + 1e-4·value": abs(float(results[0][0]) - exact) / (1e-6 + 1e-4 * abs(exact)),
            }


def peak_of_loss(n, dim):
    jax.block_until_ready(jax.jit(jax.value_and_grad(our_loss))(*samples(n, dim)))
    return peak_gigabytes()


def memory(clock):
    n, dim = 65_536, 32
    yield {"n": n, "d": dim, "peak GB of the process": in_new_processes(peak_of_loss, [n], [dim])[0]}


def our_herding(x, lengthscale, n):
    return hj.herd(hj.RBF(lengthscale), hj.Empirical(x), n).indices


def herding(clock):
    sets, rows = 8, 2000
    for dim, n in [(2, 128), (12, 128), (64, 128), (64, 512), (256, 128)]:
        x = clustered(sets * rows, dim, SEED).astype(np.float32).reshape(sets, rows, dim)
        lengthscale = median_lengthscale(x[0])
        calls = [our_herding, *plain_forms(plain_herding, dim)]
        batched = [jax.vmap(functools.partial(call, lengthscale=lengthscale, n=n)) for call in calls]
        results, (ours, *plain) = race(clock, batched, jnp.asarray(x))
        mmds = [
            [mmd_to_rows(one.astype(float), lengthscale, chosen) for one, chosen in zip(x, result, strict=True)]
            for result in results[:2]
        ]
        yield {
            "d": dim,
            "n": n,
            "plain ms": 1e3 * min(plain),
            "herd ms": 1e3 * ours,
            "ratio": ours / min(plain),
            "ratio of MMDs": np.mean(mmds[0]) / np.mean(mmds[1]),
        }


def main():
    parts = {part.__name__: part for part in (loss, memory, herding)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--cpu-time", action="store_true", help="in place of wall time, for a busy machine")
    arguments = parser.parse_args()
    for name in arguments.parts:
        report(f"plain-jax-{name}", list(parts[name](time.process_time if arguments.cpu_time else time.perf_counter)))


if __name__ == "__main__":
    main()
