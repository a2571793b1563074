"""SBQ against Emukit's integral-variance-reduction loop: 100 points for a Gaussian measure, with a fixed RBF kernel."""

import argparse
import logging

import GPy
import jax
import numpy as np
from emukit.core.optimization import GradientAcquisitionOptimizer
from emukit.core.parameter_space import ParameterSpace
from emukit.model_wrappers.gpy_quadrature_wrappers import BaseGaussianProcessGPy, RBFGPy
from emukit.quadrature.acquisitions import IntegralVarianceReduction
from emukit.quadrature.kernels import QuadratureRBFGaussianMeasure
from emukit.quadrature.measures import GaussianMeasure
from emukit.quadrature.methods import VanillaBayesianQuadrature
from scipy.spatial.distance import cdist

import herdjax as hj
from benchmarks.harness import report, time_call, time_once

POINTS = 100


def emukit_points(dim, lengthscale, seed):
    """Emukit at its fastest: its own acquisition and optimiser, with no refitting of the kernel."""
    np.random.seed(seed)  # noqa: NPY002  (Emukit draws from the global generator)
    points = np.zeros((1, dim))
    gp = GPy.models.GPRegression(points, np.zeros((1, 1)), GPy.kern.RBF(dim, lengthscale=lengthscale))
    kernel = QuadratureRBFGaussianMeasure(RBFGPy(gp.kern), GaussianMeasure(np.zeros(dim), 1.0))
    model = VanillaBayesianQuadrature(BaseGaussianProcessGPy(kernel, gp), points, np.zeros((1, 1)))
    acquisition = IntegralVarianceReduction(model)
    optimizer = GradientAcquisitionOptimizer(
        ParameterSpace(model.reasonable_box_bounds.convert_to_list_of_continuous_parameters())
    )
    while len(points) < POINTS:
        points = np.vstack([points, optimizer.optimize(acquisition)[0]])
        model.set_data(points, np.zeros((len(points), 1)))
    return points


def reference_mmd(points, lengthscale):
    """The MMD to N(0, I) under free BQ weights, in NumPy."""
    points, squared = np.asarray(points, np.float64), lengthscale**2
    dim = points.shape[1]
    gram = np.exp(-cdist(points, points, "sqeuclidean") / (2 * squared))
    means = (squared / (squared + 1)) ** (dim / 2) * np.exp(-(points**2).sum(1) / (2 * (squared + 1)))
    weights = np.linalg.solve(gram + 1e-13 * np.eye(len(points)), means)
    return float(np.sqrt((squared / (squared + 2)) ** (dim / 2) - 2 * weights @ means + weights @ gram @ weights))


def compare(dim, lengthscale, seeds):
    theirs = [time_once(lambda seed=seed: emukit_points(dim, lengthscale, seed)) for seed in range(seeds)]
    kernel, measure = hj.RBF(lengthscale), hj.Gaussian(np.zeros(dim), 1.0)
    jax.clear_caches()
    ours = time_call(lambda: hj.sbq(kernel, measure, POINTS, weighting="free"), repeats=10)
    rules = [hj.sbq(kernel, measure, POINTS, weighting="free", key=jax.random.key(seed)) for seed in range(seeds)]
    their_time = float(np.median([seconds for _, seconds in theirs]))
    return {
        "d": dim,
        "lengthscale": lengthscale,
        "Emukit s": their_time,
        "first call s": ours.first,
        "warm ms": 1e3 * ours.warm,
        "warm speed-up": their_time / ours.warm,
        "Emukit MMD": float(np.median([reference_mmd(points, lengthscale) for points, _ in theirs])),
        "our MMD": float(np.median([reference_mmd(rule.points, lengthscale) for rule in rules])),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dims", type=int, nargs="+", default=[2, 3, 5, 7, 10])
    parser.add_argument("--lengthscale", type=float, default=1.0)
    parser.add_argument("--seeds", type=int, default=5, help="runs on each side; medians are reported")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    report("sbq_vs_emukit", [compare(dim, args.lengthscale, args.seeds) for dim in args.dims])


if __name__ == "__main__":
    main()
