"""The other ways to integrate. Each gives (estimate, half-width of its 95% interval) for a problem, n and a seed."""

import logging
import warnings

import numpy as np
from scipy import stats

Z95 = stats.norm.ppf(0.975)


def monte_carlo(problem, n, seed):
    values = problem.f(problem.from_cube(np.random.default_rng(seed).uniform(size=(n, len(problem.inputs)))))
    return values.mean(), stats.t.ppf(0.975, n - 1) * stats.sem(values)


def sobol(problem, n, seed):
    """One scrambled net of n points, which has no interval."""
    return problem.f(problem.from_cube(stats.qmc.Sobol(len(problem.inputs), rng=seed).random(n))).mean(), np.nan


def other_sobol(problem, n, seed):
    """The root mean square error of 16 unrelated scrambles, returned as an estimate that is off by that much."""
    nets = np.vstack([stats.qmc.Sobol(len(problem.inputs), rng=[seed, 1 + each]).random(n) for each in range(16)])
    errors = problem.f(problem.from_cube(nets)).reshape(16, n).mean(1) - problem.mean
    return problem.mean + np.sqrt(np.mean(errors**2)), np.nan


def qmcpy(problem, n, seed):
    """The Bayesian digital net, stopped at n by a tolerance that any result meets."""
    import qmcpy as qp

    cube = qp.Uniform(qp.DigitalNetB2(len(problem.inputs), seed=seed))
    integrand = qp.CustomFun(cube, lambda u: problem.f(problem.from_cube(u)))
    with warnings.catch_warnings(action="ignore"):
        _, data = qp.CubQMCBayesNetG(integrand, abs_tol=1e30, n_init=n, n_limit=2 * n, alpha=0.05).integrate()
    return float(data.muhat), float(data.bounds_half_width)


def emukit(problem, n, seed):
    """Emukit's loop, refitting an RBF kernel with one lengthscale per input at each step, from n / 2 Sobol' points.

    It is given what it leaves to the user: inputs on the unit cube (standard normal, if any is unbounded) and
    standardised values.
    """
    import GPy
    from emukit.model_wrappers.gpy_quadrature_wrappers import create_emukit_model_from_gpy_model
    from emukit.quadrature.loop import VanillaBayesianQuadratureLoop
    from emukit.quadrature.measures import GaussianMeasure, LebesgueMeasure
    from emukit.quadrature.methods import VanillaBayesianQuadrature

    logging.disable(logging.WARNING)
    np.random.seed(seed)  # noqa: NPY002 (Emukit draws from the global generator)
    d = len(problem.inputs)
    if np.isfinite([each.support() for each in problem.inputs]).all():
        measure, coordinate = LebesgueMeasure.from_bounds([(0, 1)] * d), stats.uniform()
    else:
        measure, coordinate = GaussianMeasure(np.zeros(d), 1.0), stats.norm()

    def f(x):
        return problem.f(problem.from_cube(coordinate.cdf(x).clip(1e-15, 1 - 1e-15)))[:, None]

    start = coordinate.ppf(stats.qmc.Sobol(d, rng=seed).random(n // 2))
    values = f(start)
    centre, scale = values.mean(), values.std() or 1.0
    kernel = GPy.kern.RBF(d, lengthscale=np.full(d, 2 * coordinate.std()), ARD=True)
    with warnings.catch_warnings(action="ignore"):
        process = GPy.models.GPRegression(start, (values - centre) / scale, kernel)
        process.Gaussian_noise.fix(1e-10)
        process.optimize()
        base = create_emukit_model_from_gpy_model(process, measure=measure)
        model = VanillaBayesianQuadrature(base, base.X, base.Y)
        VanillaBayesianQuadratureLoop(model).run_loop(lambda x: (f(x) - centre) / scale, n - len(start))
        mean, variance = model.integrate()
    return centre + scale * mean, Z95 * scale * np.sqrt(max(variance, 0.0))


PEERS = {"Monte Carlo": monte_carlo, "Sobol'": sobol, "other Sobol'": other_sobol, "QMCPy": qmcpy, "Emukit": emukit}
