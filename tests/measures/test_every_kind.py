"""Every call that takes a measure takes every kind. Each kind here has two columns, so that they share programs."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import herdjax as hj

pytestmark = pytest.mark.slow

ROWS = np.random.default_rng(0).normal(size=(300, 2))
COV = np.array([[1.0, 0.5], [0.5, 2.0]])


class Triangle(hj.Measure):
    """Uniform below the diagonal of the unit square, with nothing but what a measure must have."""

    dim = 2

    def from_uniform(self, u):
        return jnp.sqrt(u[0]) * jnp.array([1, u[1]])


def copula_draws(rng, n):
    u = stats.norm.cdf(rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], n))
    return np.c_[stats.gamma(3).ppf(u[:, 0]), stats.beta(2, 5).ppf(u[:, 1])]


def hierarchy_draws(rng, n):
    scale = rng.gamma(4, 0.25, n)
    return np.c_[scale, scale * rng.normal(size=n)]


# Each measure, with a way to draw from it that owes nothing to herdjax.
KINDS = {
    "scipy": (
        lambda: [stats.gamma(2), stats.binom(5, 0.3)],
        lambda rng, n: np.c_[rng.gamma(2, size=n), rng.binomial(5, 0.3, n)],
    ),
    "newer scipy in a dict": (
        lambda: {"a": stats.Normal(mu=1, sigma=2), "b": stats.Uniform(a=0, b=3)},
        lambda rng, n: np.c_[rng.normal(1, 2, n), rng.uniform(0, 3, n)],
    ),
    "independent": (
        lambda: hj.Independent(stats.beta(2, 5), hj.Gaussian(1.0, 4.0)),
        lambda rng, n: np.c_[rng.beta(2, 5, n), rng.normal(1, 2, n)],
    ),
    "multivariate normal": (
        lambda: stats.multivariate_normal([1, 2], COV),
        lambda rng, n: rng.multivariate_normal([1, 2], COV, n),
    ),
    "dirichlet": (lambda: stats.dirichlet([2, 3]), lambda rng, n: rng.dirichlet([2, 3], n)),
    "copula": (lambda: hj.Copula([stats.gamma(3), stats.beta(2, 5)], 0.6), copula_draws),
    "kde": (lambda: stats.gaussian_kde(ROWS[:20].T), lambda rng, n: stats.gaussian_kde(ROWS[:20].T).resample(n, rng).T),
    "rows": (lambda: hj.Empirical(ROWS), lambda rng, n: np.resize(ROWS, (n, 2))),
    "mixture": (
        lambda: hj.Mixture([1, 1], [[stats.gamma(2), stats.norm()], stats.multivariate_normal([4, 1], COV)]),
        lambda rng, n: np.r_[np.c_[rng.gamma(2, size=n), rng.normal(size=n)], rng.multivariate_normal([4, 1], COV, n)],
    ),
    "numpyro": (lambda: dist.Gamma(np.array([2.0, 5.0]), 2.0), lambda rng, n: rng.gamma([2, 5], 0.5, (n, 2))),
    "numpyro by quantiles": (
        lambda: dist.TruncatedNormal(0.0, 2.0, low=0.0).expand([2]),
        lambda rng, n: abs(rng.normal(0, 2, (n, 2))),
    ),
    "distrax": (
        lambda: (dx := pytest.importorskip("distrax")).Transformed(dx.Normal(np.zeros(2), 1.0), dx.Sigmoid()),
        lambda rng, n: 1 / (1 + np.exp(-rng.normal(size=(n, 2)))),
    ),
    "transformed": (
        lambda: hj.Transformed(
            {"s": stats.gamma(4, scale=0.25), "z": stats.norm()}, lambda x: [x["s"], x["s"] * x["z"]]
        ),
        hierarchy_draws,
    ),
    "periodic": (
        lambda: [hj.Periodic(0, 2 * np.pi), stats.uniform()],
        lambda rng, n: rng.uniform(0, [2 * np.pi, 1], (n, 2)),
    ),
    "own class": (Triangle, lambda rng, n: np.sort(rng.uniform(size=(n, 2)))[:, ::-1]),
}


@pytest.fixture(scope="module", params=KINDS)
def case(request):
    measure, draw = KINDS[request.param]
    return measure(), draw(np.random.default_rng(1), 300_000)


def standard(points, draws):
    points = np.stack(list(points.values()), -1) if isinstance(points, dict) else np.asarray(points)
    return (points - draws.mean(0)) / draws.std(0)


def bump(points, draws):
    return np.exp(-((standard(points, draws) - 0.5) ** 2).sum(-1) / 4)


def test_sample(case):
    measure, draws = case
    own = standard(hj.Independent(measure).sample(4000), draws)
    np.testing.assert_allclose(own.T @ own / 4000, np.corrcoef(draws.T), atol=0.15)


@pytest.mark.parametrize(
    ("choose", "error"),
    [(hj.cubature, 0.006), (lambda *given: hj.sbq(None, *given), 0.004), (lambda *given: hj.herd(None, *given), 0.02)],
    ids=["cubature", "sbq", "herd"],
)
def test_rules(case, choose, error):
    """The error of 32 random draws is about 0.045."""
    measure, draws = case
    rule = choose(measure, 32)
    assert rule.weights @ bump(rule.points, draws) == pytest.approx(bump(draws, draws).mean(), abs=error)
    assert np.min(rule.points) >= 0 or draws.min() < 0


def test_expect_with_a_traced_key(case):
    measure, draws = case

    def f(x):
        point = jnp.stack([x[name] for name in x]) if isinstance(x, dict) else x
        return jnp.exp(-(((point - draws.mean(0)) / draws.std(0) - 0.5) ** 2).sum() / 4)

    estimate = jax.jit(lambda key: hj.expect(f, measure, 256, key=key))(jax.random.key(0))
    assert estimate.std < 0.012
    assert abs(estimate.mean - bump(draws, draws).mean()) < 3 * estimate.std + 0.0015


def test_mmd(case):
    measure, draws = case
    scale, points = 2 * draws.std(0), np.array([draws.mean(0) + 2 * draws.std(0)])

    def mean_kernel(x, y):
        return np.exp(-(((x - y) / scale) ** 2).sum(1) / 2).mean()

    squared = mean_kernel(draws, np.random.default_rng(2).permutation(draws)) - 2 * mean_kernel(draws, points) + 1
    assert hj.mmd(hj.RBF(scale), measure, points) == pytest.approx(squared**0.5, abs=0.003)


def test_integrate(case):
    measure, draws = case
    estimate = hj.integrate(lambda x: bump(x, draws), measure, 32)
    assert estimate.std < 0.015
    assert estimate.mean == pytest.approx(bump(draws, draws).mean(), abs=3 * estimate.std + 0.0015)


def test_evidence(case):
    measure, draws = case
    result = hj.evidence(lambda x: 8 * np.log(bump(x, draws)), measure, 60)
    error = abs(result.log_evidence.mean - np.log((bump(draws, draws) ** 8).mean()))
    assert error < np.clip(3 * result.log_evidence.std, 0.03, 0.1)
