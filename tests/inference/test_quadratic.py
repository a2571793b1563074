import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize

from herdjax.inference.quadratic import Noise, Quadratic


@settings(max_examples=15)
@given(st.integers(1, 5), st.integers(0, 1000))
def test_the_gradient_matches_finite_differences(dim, seed):
    rng = np.random.default_rng(seed)
    data = rng.normal(size=(20, dim)), rng.normal(size=20), Noise(*rng.uniform(0.3, 1, (3, 20)))
    scores = 0.5 * rng.normal(size=2 * dim + 6)
    differences = [
        (Quadratic.at(*data, scores + step).loss - Quadratic.at(*data, scores - step).loss) / 2e-4
        for step in 1e-4 * np.eye(len(scores))
    ]
    np.testing.assert_allclose(Quadratic.at(*data, scores).derivatives(data[2])[0], differences, atol=1e-4)


def test_predictions_match_a_direct_solve_with_a_vague_mean():
    rng = np.random.default_rng(0)
    sites, new, values, deviations = rng.normal(size=(15, 2)), rng.normal(size=(4, 2)), rng.normal(size=15), np.ones(15)
    process = Quadratic.at(sites, values, Noise(deviations, 0 * deviations, 0 * deviations), rng.normal(size=10) / 2)
    cross = process.kernel(new, sites) + 1e7
    weights = np.linalg.solve(process.kernel(sites, sites) + 1e7 + np.eye(15), cross.T).T
    covariance = process.kernel(new, new) + 1e7 - weights @ cross.T
    np.testing.assert_allclose(process.predict(new), [weights @ values, covariance.diagonal() ** 0.5], atol=1e-4)
    np.testing.assert_allclose(process.covariance(new), covariance, atol=1e-4)


def test_a_fit_nears_the_optimum_and_learns_the_direction_of_a_funnel():
    sites = np.random.default_rng(0).normal(size=(60, 3))
    data = (
        sites,
        -(1 + sites[:, 0] ** 2 + sites[:, 1] ** 2) * np.exp(-0.6 * sites[:, 2]),
        Noise(*np.full((3, 60), 0.01)),
    )
    process = Quadratic.fit(*data, None)
    assert (
        process.loss < optimize.minimize(lambda each: Quadratic.at(*data, each).loss, process.kernel.whitened).fun + 5
    )
    np.testing.assert_allclose(process.kernel.tilt, [0, 0, -0.6], atol=0.2)
