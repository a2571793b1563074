"""`mmd_squared`, against brute force in NumPy float64 and finite differences of it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from references import directional_difference, rbf
from scipy.spatial.distance import cdist, pdist

import herdjax as hj

RNG = np.random.default_rng(0)
# Two tiles and three, the last of each overlapping.
LONG_X, LONG_Y = RNG.normal(size=(1301, 3)).astype(np.float32), RNG.normal(0.2, 1.1, (2050, 3)).astype(np.float32)
X, Y = RNG.normal(size=(7, 3)), RNG.normal(0.5, 1.5, (9, 3))


def brute_force(gram, x, y, unbiased=True):
    def own(rows):
        values = gram(rows, rows)
        return values[~np.eye(len(rows), dtype=bool)].mean() if unbiased else values.mean()

    return own(x) + own(y) - 2 * gram(x, y).mean()


def with_rbf(x, y, lengthscale=1.0, unbiased=True):
    return brute_force(lambda a, b: rbf(a, b, lengthscale), x, y, unbiased)


def rbf_gradient(x, y, lengthscale):
    """In x."""
    x, y = x.astype(float), y.astype(float)

    def pull(others):
        return np.einsum("ij,ijk->ik", rbf(x, others, lengthscale), others[None] - x[:, None]) / lengthscale**2

    return 2 * (pull(x) / (len(x) - 1) - pull(y) / len(y)) / len(x)


@jax.jit
def loss_and_gradients(x, y, lengthscale):
    return jax.value_and_grad(lambda x, y, length: hj.mmd_squared(hj.RBF(length), x, y), (0, 1, 2))(x, y, lengthscale)


def apart(gap):
    return lambda rows: rows / 3 + gap * np.sign(rows[:, :1])


# name: a change to both samples, and a lengthscale
PLACES = {
    "plain": (lambda rows: rows, 2.0),
    "far from the origin": (lambda rows: rows + 1e5, 2.0),
    "small units": (lambda rows: rows * 1e-12, 2e-12),
    "long lengthscale": (lambda rows: rows, 50.0),
    "short lengthscale": (lambda rows: rows, 0.1),
    "two values": (lambda rows: 2.2 * np.sign(rows[:, :1] - 0.1) * np.ones(3, np.float32), 1.0),
    "clusters": (apart(40), 1.0),
    "far clusters": (apart(1e4), 1.0),
    "outlier": (lambda rows: np.vstack([rows[:1] * 1e9, rows[1:]]), 2.0),
}


@pytest.mark.parametrize("place", PLACES)
def test_float32_is_accurate_wherever_the_rows_lie(place, cpu):
    change, lengthscale = PLACES[place]
    x, y = change(LONG_X), change(LONG_Y)
    value, (in_x, in_y, in_lengthscale) = loss_and_gradients(x, y, lengthscale)
    expected = with_rbf(x, y, lengthscale)
    assert abs(value - expected) < 1e-6 + 1e-4 * abs(expected)
    for found, own, other in [(in_x, x, y), (in_y, y, x)]:
        exact = rbf_gradient(own, other, lengthscale)
        np.testing.assert_allclose(found, exact, atol=1e-3 * abs(exact).max() + 1e-5 / lengthscale / len(own))
    slope = (with_rbf(x, y, 1.001 * lengthscale) - with_rbf(x, y, 0.999 * lengthscale)) / 0.002
    assert lengthscale * float(in_lengthscale) == pytest.approx(slope, rel=1e-2, abs=1e-5)


def test_rows_that_cannot_see_each_other_have_no_gradient(cpu):
    value, (in_x, in_y, _) = loss_and_gradients(LONG_X, LONG_Y, 1e-30)
    assert value == 0
    assert not np.any(in_x)
    assert not np.any(in_y)


class Learned(hj.Kernel):
    """Neither stationary nor bounded, and with a leaf that is no array."""

    matrix: jax.Array
    activation: object

    def evaluate(self, x, y):
        return (1 + self.activation(self.matrix @ x) @ self.activation(self.matrix @ y)) ** 2


def matern(a, b, lengthscale):
    z = 3**0.5 * cdist(a, b) / lengthscale
    return (1 + z) * np.exp(-z)


# name: a kernel of one parameter, and the same in NumPy
KERNELS = {
    "sum": (lambda t: t * hj.RBF(t) + hj.Matern(1.5, 2 * t), lambda t, a, b: t * rbf(a, b, t) + matern(a, b, 2 * t)),
    "kinked": (lambda t: hj.Matern(0.5, t), lambda t, a, b: np.exp(-cdist(a, b) / t)),
    "own": (
        lambda t: Learned(t * jnp.eye(3), jnp.tanh),
        lambda t, a, b: (1 + np.tanh(t * a) @ np.tanh(t * b).T) ** 2,
    ),
}


@pytest.mark.parametrize(("name", "dtype"), [("sum", "f4"), ("sum", "f8"), ("kinked", "f4"), ("own", "f4")])
def test_any_kernel_is_differentiable_in_its_parameters_and_the_rows(name, dtype, wide):
    kernel, gram = KERNELS[name]
    x, y = (rows[:250].astype(dtype) for rows in (LONG_X, LONG_Y))
    step = np.cos(x, dtype=float)

    def exact(t, x):
        return brute_force(lambda a, b: gram(t, a, b), x, y.astype(float))

    value, (in_t, in_x) = jax.jit(jax.value_and_grad(lambda t, x: hj.mmd_squared(kernel(t), x, y), (0, 1)))(1.3, x)
    x, tolerance = x.astype(float), 1e-3 if (name, dtype) == ("sum", "f4") else 1e-6
    assert value.dtype == np.float64
    assert value == pytest.approx(exact(1.3, x), rel=tolerance / 10)
    assert in_t == pytest.approx(directional_difference(lambda t: exact(t, x), 1.3, 1.0), rel=tolerance)
    slope = directional_difference(lambda x: exact(1.3, x), x, step)
    assert np.vdot(in_x, step) == pytest.approx(slope, rel=tolerance)


def test_float64_rows_arrive_unrounded_with_x64_off():
    x, y = X + 1e9, Y + 1e9
    value, slope = jax.value_and_grad(lambda length: hj.mmd_squared(hj.RBF(length), x, y))(1.0)
    assert value.dtype == np.float32
    assert value == pytest.approx(with_rbf(x - 1e9, y - 1e9), rel=1e-6)
    assert slope == pytest.approx(directional_difference(lambda t: with_rbf(x - 1e9, y - 1e9, t), 1.0, 1.0), rel=1e-5)


def test_the_biased_estimate_is_the_square_of_mmd():
    value = hj.mmd_squared(hj.RBF(), X, Y, unbiased=False)
    assert value == pytest.approx(with_rbf(X, Y, unbiased=False))
    assert value == pytest.approx(float(hj.mmd(hj.RBF(), hj.Empirical(Y), X)) ** 2)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_none_is_the_median_distance_held_fixed_to_second_order(dtype):
    x, median = jnp.asarray(X, jnp.float32), np.median(pdist(np.vstack([X, Y])))

    def loss(scale):
        return hj.mmd_squared(None, scale * x, Y.astype(dtype))

    def slope(scale):
        return directional_difference(lambda scale: with_rbf(scale * X, Y, median), scale, 1.0, 1e-3)

    found = jax.jit(lambda t: (loss(t), jax.jacfwd(loss)(t), jax.grad(jax.grad(loss))(t)))(1.0)
    expected = with_rbf(X, Y, median), slope(1.0), directional_difference(slope, 1.0, 1.0, 1e-3)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_second_derivatives_pass_through_the_loop_over_tiles(cpu):
    x, y, step = LONG_X, LONG_Y[:20], np.cos(LONG_X)
    gradient = jax.grad(lambda x: hj.mmd_squared(hj.RBF(2.0), x, y))
    found = jax.jit(jax.grad(lambda x: jnp.vdot(gradient(x), step)))(x)
    expected = directional_difference(lambda x: rbf_gradient(x, y, 2.0), x.astype(float), step)
    np.testing.assert_allclose(found, expected, atol=1e-4 * abs(expected).max())


def test_the_median_of_many_rows_ignores_equal_pairs_and_units_under_vmap():
    x, y = LONG_X[:200], LONG_Y[:200] + 1
    rare = [np.where(rows[:, :1] > 1.5, np.float32(2), 0) * np.float32([1, 0, 0]) for rows in (x, y)]
    xs, ys = ([rows, 1e-25 * rows, few, 0 * rows, np.nan * rows] for rows, few in zip((x, y), rare, strict=True))
    values = jax.vmap(lambda x, y: hj.mmd_squared(None, x, y))(np.stack(xs), np.stack(ys))
    plain = with_rbf(x, y, np.median(pdist(np.vstack([x, y]))))
    np.testing.assert_allclose(values, [plain, plain, with_rbf(*rare, 2.0), 0, np.nan], rtol=0.03, atol=1e-6)


def test_float32_needs_one_pass_no_float64_and_no_matrix(cpu):
    rows = jax.ShapeDtypeStruct((65_536, 64), jnp.float32)
    program = jax.jit(jax.value_and_grad(lambda x, y: hj.mmd_squared(None, x, y))).lower(rows, rows)
    value = jax.jit(lambda x, y: hj.mmd_squared(None, x, y)).lower(rows, rows)
    assert "f64" not in program.as_text()
    assert program.as_text().count("exponential") == value.as_text().count("exponential")
    assert program.compile().memory_analysis().temp_size_in_bytes < 2e8


def test_half_precision_is_summed_in_float32():
    x, y = (jnp.asarray(rows, jnp.bfloat16) for rows in (X, Y))
    with jax.numpy_dtype_promotion("strict"):
        value, gradient = jax.value_and_grad(hj.mmd_squared, 1)(hj.RBF(), x, y)
    assert gradient.dtype == jnp.bfloat16
    assert value == pytest.approx(with_rbf(x, y), abs=1e-6)


def test_columns_are_matched_by_their_labels():
    x, y = (pd.DataFrame(rows, columns=list("abc")) for rows in (X, Y))
    assert hj.mmd_squared(hj.RBF(), x, y[list("cab")], unbiased=False) == pytest.approx(with_rbf(X, Y, unbiased=False))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, X, Y), TypeError, "must be a kernel"),
        ((None, X, hj.Empirical(Y)), TypeError, "y must be an array"),
        ((None, X, Y[:, :2]), ValueError, "same number of columns"),
        ((None, X[:1], Y), ValueError, "x has one"),
        ((None, X[None], Y), ValueError, "x must have shape"),
        ((None, X, Y[:0]), ValueError, "y is empty"),
        ((None, X, Y * np.inf), ValueError, "y must be finite"),
        ((hj.RBF([1.0, 2.0]), X, Y), ValueError, "lengthscales of shape"),
        ((eqx.tree_at(lambda k: k.lengthscale, hj.RBF(), np.array(-1.0)), X, Y), ValueError, "must be positive"),
    ],
)
def test_bad_input_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        hj.mmd_squared(*arguments)


def test_a_traced_choice_of_estimate_is_refused():
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(hj.mmd_squared)(None, X, Y, unbiased=False)


@pytest.mark.parametrize("shape", [(), (5,)], ids=["one", "one for each column"])
def test_the_gradient_in_a_lengthscale_is_accurate_on_distant_clusters_in_any_units(shape, cpu):
    rng, offset = np.random.default_rng(0), np.array([340, 0, 0, 0, 0])
    x, y = (rng.normal(size=(rows, 5)) + offset * (np.arange(rows) % 2)[:, None] for rows in (300, 210))
    gradient = jax.jit(jax.grad(lambda length, x, y: hj.mmd_squared(hj.RBF(length), x, y)))
    steps = np.eye(5) if shape else [1.0]
    exact = [directional_difference(lambda length: with_rbf(x, y, length), np.full(shape, 2.0), s) for s in steps]
    for unit in (1.0, 1e-25, 1e25):
        found = gradient(np.full(shape, 2 * unit), np.float32(x * unit), np.float32(y * unit))
        np.testing.assert_allclose(unit * np.ravel(found), exact, atol=1e-3 * np.abs(exact).max())
