"""OpenTURNS' sparse polynomial chaos and Smolyak grids."""

import itertools
import math

import numpy as np
import openturns as ot
from scipy import interpolate, special, stats

ot.Log.Show(ot.Log.NONE)
MOST_TERMS = 3000  # of the basis that LARS chooses from


def marginal(each):
    """OpenTURNS' own form of a SciPy distribution, so that it has its usual polynomials."""
    name, (low, high) = each.dist.name, each.support()
    shapes, loc, scale = each.dist._parse_args(*each.args, **each.kwds)
    forms = {
        "uniform": lambda: ot.Uniform(low, high),
        "norm": lambda: ot.Normal(loc, scale),
        "lognorm": lambda: ot.LogNormal(np.log(scale), shapes[0], loc),
        "gumbel_r": lambda: ot.Gumbel(scale, loc),
        "weibull_min": lambda: ot.WeibullMin(scale, shapes[0], loc),
        "triang": lambda: ot.Triangular(low, loc + shapes[0] * scale, high),
        "truncnorm": lambda: ot.TruncatedNormal(loc, scale, low, min(high, loc + 9 * scale)),
    }
    return forms[name]() if name in forms else ot.Distribution(ot.SciPyDistribution(each))


def chaos(problem, n, seed):
    """The LARS expansion on n scrambled Sobol' points with the least corrected leave-one-out error.

    It is chosen over the total degree, the hyperbolic truncation, and polynomials in the inputs or in their normal
    scores. Returns OpenTURNS' result.
    """
    d = len(problem.inputs)
    x = problem.from_cube(stats.qmc.Sobol(d, rng=seed).random(n))
    marginals = [marginal(each) for each in problem.inputs]
    own = [ot.StandardDistributionPolynomialFactory(each) for each in marginals]
    is_classical = [each.dist.name in ("uniform", "norm") for each in problem.inputs]
    hermite = [
        factory if classical else ot.HermiteFactory() for factory, classical in zip(own, is_classical, strict=True)
    ]
    least_squares = ot.LeastSquaresMetaModelSelectionFactory(ot.LARS(), ot.CorrectedLeaveOneOut())
    results = []
    for factories, norm in itertools.product([own] if all(is_classical) else [own, hermite], (0.5, 0.75, 1.0)):
        order = ot.HyperbolicAnisotropicEnumerateFunction(d, norm)
        basis, errors = ot.OrthogonalProductPolynomialFactory(factories, order), []
        for degree in range(1, 9):
            terms = order.getBasisSizeFromTotalDegree(degree)
            if terms > MOST_TERMS or (len(errors) > 2 and min(errors[-2:]) > min(errors)):
                break
            strategies = ot.FixedStrategy(basis, terms), ot.LeastSquaresStrategy(least_squares)
            fit = ot.FunctionalChaosAlgorithm(x.T, problem.f(x)[:, None], ot.JointDistribution(marginals), *strategies)
            fit.run()
            errors.append(min(fit.getResult().getErrorHistory()))
            results.append((errors[-1], fit.getResult()))
    return min(results, key=lambda pair: pair[0])[1]


def chaos_mean(problem, n, seed):
    return ot.FunctionalChaosRandomVector(chaos(problem, n, seed)).getMean()[0]


def chaos_draws(problem, result, seed):
    """The expansion at 2²⁰ scrambled Sobol' points. Its own metamodel gives the same values, far more slowly."""
    d, basis, size = len(problem.inputs), result.getOrthogonalBasis().getImplementation(), 2**20
    # In each input the points are a permutation of one grid, so its map to the polynomials' variable is tabulated.
    knots = np.linspace(-5, 5, 401)
    variables = np.array(result.getTransformation()(problem.from_cube(np.tile(special.ndtr(knots), (d, 1)).T).T))
    scores = special.ndtri((np.arange(size) + 0.5) / size)
    tables = [interpolate.CubicSpline(knots, column)(scores) for column in variables.T]
    degrees = np.array([list(basis.getEnumerateFunction()(index)) for index in result.getIndices()])
    polynomials = {
        (i, degree): np.polynomial.Polynomial(family.build(degree).getCoefficients())
        for i, family in enumerate(basis.getPolynomialFamilyCollection())
        for degree in set(degrees[:, i].tolist()) - {0}
    }
    net, draws = stats.qmc.Sobol(d, rng=seed, bits=20), []
    for _ in range(64):
        x = [table[column] for table, column in zip(tables, (size * net.random(size // 64)).astype(int).T, strict=True)]
        factors = {(i, degree): polynomial(x[i]) for (i, degree), polynomial in polynomials.items()}
        terms = (math.prod(factors[i, row[i]] for i in np.flatnonzero(row)) for row in degrees)
        draws.append(sum(map(np.multiply, np.ravel(result.getCoefficients()), terms), np.zeros(size // 64)))
    return np.concatenate(draws)


def chaos_study(problem, n, seed, threshold):
    """The standard deviation and the total indices from the coefficients, and the rest from `chaos_draws`."""
    result = chaos(problem, n, seed)
    draws, indices = chaos_draws(problem, result, seed), ot.FunctionalChaosSobolIndices(result)
    return {
        "standard deviation": ot.FunctionalChaosRandomVector(result).getCovariance()[0, 0] ** 0.5,
        "quantile": np.quantile(draws, 0.95),
        "probability": np.mean(draws < threshold),
        "total indices": [indices.getSobolTotalIndex(i) for i in range(len(problem.inputs))],
    }


def smolyak_mean(problem, n):
    """From the finest sparse grid of Gauss rules with at most n nodes."""
    rules = [ot.GaussProductExperiment(marginal(each)) for each in problem.inputs]
    for level in itertools.count(1):
        nodes, weights = ot.SmolyakExperiment(rules, level).generateWithWeights()
        if len(nodes) > n:
            break
        mean = problem.f(np.array(nodes).T) @ np.array(weights)
    return mean
