"""The accuracy of gradients through selection, and of `refine` when cut short and on a periodic Sobolev space."""

import jax
import jax.numpy as jnp
import numpy as np

import herdjax as hj
from benchmarks.core.paper import KERNEL, mixture_from_command_line
from benchmarks.harness import report, time_call


def gradient_rows(method, dim):
    """E cos(a·x) under N(θ, I) with 100 points, for |a| = 1 and a·θ = 0.8, over eight directions of a."""
    directions = np.random.default_rng(dim).normal(size=(8, dim))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)

    def estimate(mean, a, lengthscale):
        return method(hj.RBF(lengthscale), hj.Gaussian(mean, 1.0), 100).integrate(lambda x: jnp.cos(a @ x))

    forward, both = jax.jit(estimate), jax.jit(jax.value_and_grad(estimate))
    value, slope = np.exp(-0.5) * np.cos(0.8), np.exp(-0.5) * np.sin(0.8)
    for lengthscale in (0.5, 1.0, dim**0.5, 3 * dim**0.5):
        results = [(a, *both(0.8 * a, a, lengthscale)) for a in directions]
        arguments = 0.8 * directions[0], directions[0], lengthscale
        seconds = [time_call(lambda call=call, at=arguments: call(*at)).warm for call in (both, forward)]
        yield {
            "method": method.__name__,
            "d": dim,
            "lengthscale": lengthscale,
            "value error": np.mean([abs(float(got) / value - 1) for _, got, _ in results]),
            "gradient error": np.mean([np.linalg.norm(np.asarray(got) / slope + a) for a, _, got in results]),
            "gradient time ÷ forward": seconds[0] / seconds[1],
        }


def fixed_point_rows():
    """The gradient in θ from 100 evaluations that stay put, under a kernel that is guessed or fitted."""
    for dim in (2, 10):
        a = np.full(dim, dim**-0.5)
        points = np.asarray(hj.Gaussian(0.8 * a, 1.0).sample(100))
        values = np.cos(points @ a)
        for name, kernel in (("RBF(1.0)", hj.RBF(1.0)), ("fitted", hj.fit(hj.RBF(), points, values))):
            gradient = jax.grad(lambda mean, k, x, y: hj.bq(k, hj.Gaussian(mean, 1.0), x, y).mean)(
                0.8 * a, kernel, points, values
            )
            yield {"d": dim, "kernel": name, "gradient ÷ truth": float(-a @ gradient / (np.exp(-0.5) * np.sin(0.8)))}


def sobolev_rows():
    kernel, cube = hj.PeriodicSobolev(3), hj.Uniform(np.zeros(3), 1.0)
    greedy = time_call(lambda: hj.sbq(kernel, cube, 128, weighting="simplex"))
    refined = time_call(lambda: hj.refine(kernel, cube, greedy.result))
    for name, timing in (("sbq, simplex", greedy), ("then refine", refined)):
        squared = float(hj.mmd(kernel, cube, timing.result)) ** 2
        yield {"rule": name, "MMD²": squared, "least weight": float(timing.result.weights.min()), "warm s": timing.warm}


def short_refinement_rows(mixture):
    for n in (100, 200, 400):
        greedy = time_call(lambda n=n: hj.sbq(KERNEL, mixture, n, weighting="free"))
        refined = time_call(lambda rule=greedy.result: hj.refine(KERNEL, mixture, rule, steps=30))
        mmd = float(hj.mmd(KERNEL, mixture, refined.result))
        yield {"n": n, "MMD after 30 steps": mmd, "time ÷ sbq's": refined.warm / greedy.warm}


def main():
    report("short_refinement", list(short_refinement_rows(mixture_from_command_line(__doc__))))
    report(
        "gradients", [row for method in (hj.sbq, hj.herd) for dim in (2, 10, 20) for row in gradient_rows(method, dim)]
    )
    report("gradients_on_fixed_points", list(fixed_point_rows()))
    report("sobolev", list(sobolev_rows()))


if __name__ == "__main__":
    main()
