import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import herdjax as hj
from herdjax.embeddings import embedding

pytestmark = pytest.mark.usefixtures("wide")
embed = jax.jit(embedding)


def matern(nu):
    def profile(r):
        z = np.maximum((2 * nu) ** 0.5 * r, 1e-30)
        return 2 ** (1 - nu) / special.gamma(nu) * z**nu * special.kv(nu, z)

    return profile


# name: the kernel for a lengthscale, and its correlation at a scaled distance
STATIONARY = {
    "rbf": (hj.RBF, lambda r: np.exp(-(r**2) / 2)),
    "matern-1/2": (lambda scale: hj.Matern(0.5, scale), matern(0.5)),
    "matern-0.3": (lambda scale: hj.Matern(0.3, scale), matern(0.3)),
    "matern-5/2": (lambda scale: hj.Matern(2.5, scale), matern(2.5)),
    "product-1/2": (lambda scale: hj.ProductMatern(0.5, scale), matern(0.5)),
    "product-7/2": (lambda scale: hj.ProductMatern(3.5, scale), matern(3.5)),
    "rational": (lambda scale: hj.RationalQuadratic(2.0, scale), lambda r: (1 + r**2 / 4) ** -2.0),
    "imq": (lambda scale: hj.IMQ(scale, exponent=0.2), lambda r: (1 + r**2) ** -0.2),
}


def overlap(t):
    return max(0.0, min(1.0, 2.5 + t) - max(0.0, 0.5 + t)) / 2


# Two measures on the line, the density of X − Y, and where that density has kinks
DIFFERENCES = [
    (hj.Gaussian(0.3, 1.0), hj.Dirac(np.array([2.0])), stats.norm(-1.7, 1).pdf, []),
    (hj.Uniform(0, 1), hj.Dirac(np.array([0.3])), stats.uniform(-0.3, 1).pdf, [-0.3, 0.7]),
    (hj.Uniform(0, 1), hj.Dirac(np.array([1.05])), stats.uniform(-1.05, 1).pdf, [-1.05, -0.05]),
    (hj.Gaussian(0.3, 1.0), hj.Gaussian(-1.0, 0.44), stats.norm(1.3, 1.2).pdf, []),
    (hj.Uniform(0, 1), hj.Uniform(0.5, 2.5), overlap, [-2.5, -1.5, -0.5, 0.5]),
    (hj.Uniform(0, 1), hj.Gaussian(0.0, 1.0), lambda t: special.ndtr(t) - special.ndtr(t - 1), []),
]


@pytest.mark.parametrize("name", STATIONARY)
def test_one_dimension_against_adaptive_quadrature(name):
    make, profile = STATIONARY[name]
    everything = jax.jit(lambda kernel, pairs: [embedding(kernel, p, q) for p, q in pairs])
    for scale in (0.01, 1.0, 100.0):
        results = everything(make(scale), [pair[:2] for pair in DIFFERENCES])
        for result, (_, _, density, kinks) in zip(results, DIFFERENCES, strict=True):
            expected, _ = integrate.quad(
                lambda t, density=density, scale=scale: profile(abs(t) / scale) * density(t),
                *(-12, 12),
                points=[*kinks, 0, -0.1, 0.1],
                epsabs=1e-11,
                epsrel=1e-11,
                limit=200,
            )
            assert result == pytest.approx(expected, abs=1e-10)


def legendre(low, high, order, cuts=()):
    edges = [low, *(cut for cut in sorted(cuts) if low < cut < high), high]
    nodes, weights = special.roots_legendre(order)
    halves = np.diff(edges)[:, None] / 2
    return (np.array(edges[:-1])[:, None] + halves * (nodes + 1)).ravel(), (halves * weights).ravel() / (high - low)


def tensor(first, second):
    points = np.stack(np.meshgrid(first[0], second[0], indexing="ij"), -1).reshape(-1, 2)
    return points, np.outer(first[1], second[1]).ravel()


def gaussian_grid(mean, cov):
    nodes, weights = special.roots_hermitenorm(24)
    points, weights = tensor(*[(nodes, weights / weights.sum())] * 2)
    return mean + points @ np.linalg.cholesky(cov).T, weights


def mixed(shares, *grids):
    weights = [share * grid[1] / sum(shares) for share, grid in zip(shares, grids, strict=True)]
    return np.vstack([grid[0] for grid in grids]), np.concatenate(weights)


COV = np.array([[0.05, 0.02], [0.02, 0.04]])
ROWS = np.array([[0.0, 0.1], [0.5, 0.4], [0.2, 0.9]])
BOX = tensor(legendre(0, 1, 20), legendre(0.2, 0.7, 20))
NORMAL = gaussian_grid([0.1, 0.4], np.diag([0.03, 0.06]))
HERMITE = special.roots_hermitenorm(24)
# name: a measure in the plane, and a fine quadrature rule for it
MEASURES = {
    "gaussian": (hj.Gaussian([0.1, 0.4], [0.03, 0.06]), NORMAL),
    "correlated": (hj.Gaussian([0.1, 0.4], COV), gaussian_grid([0.1, 0.4], COV)),
    "gaussian mixture": (
        hj.GaussianMixture([1, 3], ROWS[:2], [COV, COV / 2]),
        mixed([1, 3], gaussian_grid(ROWS[0], COV), gaussian_grid(ROWS[1], COV / 2)),
    ),
    "box": (hj.Uniform([0, 0.2], [1, 0.7]), BOX),
    "rows": (hj.Empirical(ROWS, [1, 2, 5]), (ROWS, np.array([1, 2, 5]) / 8)),
    "independent": (
        hj.Independent(hj.Uniform(0, 1), hj.Gaussian(0.4, 0.04)),
        tensor(legendre(0, 1, 20), (0.4 + 0.2 * HERMITE[0], HERMITE[1] / HERMITE[1].sum())),
    ),
    "mixture": (
        hj.Mixture(
            [2, 1, 1], [hj.Uniform([0, 0.2], [1, 0.7]), hj.Gaussian([0.1, 0.4], [0.03, 0.06]), hj.Empirical(ROWS)]
        ),
        mixed([2, 1, 1], BOX, NORMAL, (ROWS, np.full(3, 1 / 3))),
    ),
}
SCALES = np.array([1.5, 2.5])
# name: a kernel, and the tolerance that its kink leaves the fixed rules above
PLANAR = {
    "rbf": (hj.RBF(SCALES, 2.0), 1e-12),
    "matern": (hj.Matern(3.5, SCALES, 2.0), 1e-7),
    "product": (hj.ProductMatern(3.5, SCALES, 2.0), 1e-7),
    "rational + imq": (hj.RationalQuadratic(1.5, SCALES) + 0.5 * hj.IMQ(SCALES), 1e-9),
}


@pytest.mark.parametrize("kernel_name", PLANAR)
def test_table_of_pairs_in_the_plane(kernel_name):
    kernel, tolerance = PLANAR[kernel_name]
    points = np.array([[0.3, 0.5], [2.0, -1.0]])
    nodes = np.vstack([grid[0] for _, grid in MEASURES.values()])
    gram = np.asarray(kernel.gram(np.vstack([points, nodes]), nodes))
    stop = 0
    for name, (measure, (_, weights)) in MEASURES.items():
        start, stop = stop, stop + len(weights)
        both = jax.jit(
            lambda kernel, measure: (embedding(kernel, measure, hj.Dirac(points)), embedding(kernel, measure, measure))
        )
        is_by_rule = kernel_name == "product" and name in ("correlated", "gaussian mixture")
        allowed, (means, norm) = max(tolerance, 3e-4 * is_by_rule), both(kernel, measure)
        np.testing.assert_allclose(means, gram[:2, start:stop] @ weights, atol=allowed, rtol=0, err_msg=name)
        assert norm == pytest.approx(weights @ gram[2:][start:stop, start:stop] @ weights, abs=allowed), name


@pytest.mark.usefixtures("cpu")
def test_a_large_mixture_needs_little_memory():
    centres = np.random.default_rng(0).normal(size=(300, 6))
    mixture = hj.GaussianMixture(np.ones(300), centres, [0.1 * np.eye(6) + 0.1] * 300)
    program = jax.jit(lambda points: hj.mmd(hj.IMQ(), mixture, points)).lower(np.zeros((1000, 6))).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**28
    spikes = hj.GaussianMixture(np.ones(300), centres, 0.0)
    assert embed(hj.RBF(), spikes, spikes) == pytest.approx(float(hj.RBF().gram(centres).mean()), rel=1e-12)


def test_a_box_and_a_correlated_gaussian_are_paired_by_a_fixed_rule():
    (box, (x, v)), (gaussian, (y, w)) = MEASURES["box"], MEASURES["correlated"]
    assert embed(hj.RBF(), box, gaussian) == pytest.approx(v @ np.asarray(hj.RBF().gram(x, y)) @ w, abs=3e-4)


def test_a_diagonal_matrix_counts_as_uncorrelated():
    kernel = hj.ProductMatern(1.5)
    as_matrix, as_variances = (hj.mmd(kernel, hj.Gaussian([0, 0], cov), ROWS) for cov in (np.eye(2), 1.0))
    assert as_matrix == as_variances


@pytest.mark.parametrize("kernel", [hj.Brownian(2.0), hj.PeriodicSobolev(1), hj.PeriodicSobolev(3)], ids=repr)
def test_box_kernels(kernel):
    low, high = np.array([-0.25, 0.5]), np.array([0.5, 1.25])
    box = hj.Uniform(low, high)
    for x in np.array([[0.2, 0.8], [0.4, 1.6], [-0.9, 0.1]]):
        sides = [legendre(a, b, 8, [0, c - 1, c, c + 1]) for a, b, c in zip(low, high, x, strict=True)]
        nodes, weights = tensor(*sides)
        padding = [(0, 576 - len(nodes)), (0, 0)]  # one shape, so one compilation
        values = kernel.gram([x], np.pad(nodes, padding))[0, : len(nodes)]
        assert hj.kernel_mean(kernel, box, [x])[0] == pytest.approx(np.asarray(values) @ weights, abs=1e-11)
    nodes, weights = tensor(legendre(-0.25, 0.5, 8, [0]), legendre(0.5, 1.25, 8))
    assert embed(kernel, box, box) == pytest.approx(weights @ np.asarray(hj.kernel_mean(kernel, box, nodes)), abs=1e-11)


@pytest.mark.parametrize("kernel", [hj.RBF(), hj.Matern(1.5), hj.Brownian()], ids=["rbf", "matern", "brownian"])
def test_narrow_boxes_far_apart_act_as_points(kernel, wide):
    ends, points = np.array([1.0, 3.0]), hj.Rule([1.0, 2.9])
    boxes = hj.Mixture([1, 1], [hj.Uniform(end, end + 1e-7) for end in ends])
    np.testing.assert_allclose(hj.mmd(kernel, boxes, points), hj.mmd(kernel, hj.Empirical(ends), points), atol=1e-5)


def test_known_values(x64):
    assert hj.kernel_mean(hj.Matern(0.5), hj.Uniform(0, 1), [2.0])[0] == pytest.approx(0.2325441579, rel=1e-7)
    assert hj.kernel_mean(hj.Matern(0.5, 0.02), hj.Gaussian(0, 1), [0.0])[0] == pytest.approx(0.0159513158, rel=1e-7)
    assert hj.kernel_mean(hj.RBF(), hj.Empirical([0, 1, 2]), [0.0])[0] == pytest.approx(0.5806219810, rel=1e-7)
    no_weight = hj.mmd(hj.RBF([1, 2]), hj.Gaussian([0, 0], np.eye(2)), [[0, 0]], [0.0])
    assert no_weight**2 == pytest.approx(0.4714045208, rel=1e-6)


def test_singular_covariance_is_a_lower_dimensional_gaussian():
    on_a_line = hj.Gaussian([0, 0], np.ones((2, 2)) / 2)
    for kernel in (hj.RBF(0.7), hj.Matern(0.5)):
        along = hj.kernel_mean(kernel, on_a_line, np.ones((1, 2)) / 2**0.5)
        np.testing.assert_allclose(along, hj.kernel_mean(kernel, hj.Gaussian(0, 1), [1.0]), rtol=1e-7, equal_nan=False)


def test_a_new_kernel_and_its_embedding():
    class Linear(hj.Kernel):
        def evaluate(self, x, y):
            return x @ y

    @hj.register_embedding(Linear, hj.Gaussian, hj.Dirac)
    def _(kernel, p, q):
        return p.mean @ q.point

    mixture = hj.GaussianMixture([1, 3], ROWS[:2], 1.0)
    np.testing.assert_allclose(hj.kernel_mean(2 * Linear(), mixture, ROWS), 2 * ROWS @ ([0.25, 0.75] @ ROWS[:2]))
    gap = np.linalg.norm(ROWS.mean(0) - [0.25, 0.75] @ ROWS[:2])
    assert hj.mmd(Linear(), mixture, ROWS) == pytest.approx(gap, abs=1e-3)  # its pairs have no formula


def test_published_kernel_means(reference_data):
    checked = 0
    for case in json.loads((reference_data / "kernel_means/cases.json").read_text()):
        if case["kernel"].startswith("wendland"):
            continue
        given, dim = case["measure_config"], case["kernel_config"]["ndim"]
        scales = case["kernel_config"].get("lengthscales", [1.0] * dim)
        kernel = (
            hj.RBF(scales) if case["kernel"] == "expquad" else hj.ProductMatern(int(case["kernel"][-2]) / 2, scales)
        )
        if case["measure"] == "gaussian":
            measure = hj.Gaussian(given.get("means", np.zeros(dim)), given.get("variances", 1.0))
        else:
            measure = hj.Uniform(*np.transpose(given.get("bounds", [[0, 1]] * dim)))
        means, (low, high) = hj.kernel_mean(kernel, measure, case["x"]), np.transpose(case["intervals"])
        assert ((low <= means) & (means <= high)).all(), case["name"]
        checked += 1
    assert checked == 32


@pytest.mark.parametrize("name", ["correlated", "gaussian mixture", "rows", "independent", "mixture"])
def test_draws_have_the_measures_moments(name):
    measure, (nodes, weights) = MEASURES[name]
    draws = np.asarray(measure.sample(20_000, jax.random.key(1)))
    np.testing.assert_allclose(draws.mean(0), weights @ nodes, atol=0.01)
    np.testing.assert_allclose(np.cov(draws.T), np.cov(nodes.T, aweights=weights, ddof=0), atol=0.004)
    assert jnp.isfinite(draws).all()
