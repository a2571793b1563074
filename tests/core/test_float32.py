"""Float32 tiles, against brute force in NumPy float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from references import rbf

import herdjax as hj
from herdjax.kernels.float32 import suits_float32, with_float32_tiles
from herdjax.numerics.float64 import in_float64
from herdjax.numerics.tiles import weighted_self_sums

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(2100, 20)).astype(np.float32)  # three tiles, the last of them padded


def clusters(gap):
    return ROWS / 3 + np.float32(gap / 20**0.5) * RNG.choice(np.float32([-1, 1]), (len(ROWS), 1))


def with_outlier():
    return np.vstack([np.full((1, 20), 1e9, np.float32), ROWS[1:]])


# name: rows and a lengthscale. The clusters lie within the limit of each product, and past it.
PLACES = {
    "plain": (ROWS, 4.0),
    "far from the origin": (ROWS + np.float32(1e5), 4.0),
    "tiny units": (ROWS * np.float32(1e-25), 4e-25),
    "huge units": (ROWS * np.float32(1e25), 4e25),
    "tiny lengthscale": (ROWS, 1e-50),
    "outlier": (with_outlier(), 4.0),
    **{f"clusters {gap} lengthscales out": (clusters(gap), 1.0) for gap in (1, 12, 85, 400)},
}


@functools.partial(in_float64, keeps_tables=True)
def tile(kernel, rows):
    kernel = with_float32_tiles(kernel)
    return kernel.reduce_tile(rows[:64], rows[:512], lambda values: values), kernel.column(rows[1], rows)


@pytest.mark.parametrize("place", PLACES)
def test_values_are_accurate_wherever_the_rows_lie(place, wide):
    rows, lengthscale = PLACES[place]
    values, column = tile(hj.RBF(lengthscale), rows)
    np.testing.assert_allclose(values, rbf(rows[:64], rows[:512], lengthscale), atol=5e-6)
    np.testing.assert_allclose(column, rbf(rows[1:2], rows, lengthscale)[0], atol=5e-6)


def test_every_supported_kernel_agrees_with_its_float64_self(wide):
    kernels = [hj.IMQ(2.0, 1e-60), hj.RationalQuadratic(0.7, np.arange(1.0, 21)), hj.Matern(3.5, 1e-20)]
    kernels += [
        hj.Matern(1.5, 4.0) + 2 * (hj.RBF(3.0) + hj.IMQ(9.0)),
        hj.RBF(1e-30) + hj.RBF(4.0),
        kernels[1] + hj.RBF(),
    ]
    assert all(suits_float32(kernel, ROWS) for kernel in kernels)

    @jax.jit
    def both(kernels, rows):
        narrow = [with_float32_tiles(kernel).reduce_tile(rows, rows, lambda values: values) for kernel in kernels]
        return narrow, [kernel.pairwise(*[rows.astype(float)] * 2) for kernel in kernels]

    for narrow, exact in zip(*both(kernels, ROWS[:128]), strict=True):
        np.testing.assert_allclose(narrow, exact, atol=5e-6 * exact.max())


def test_long_sums_lose_no_more_than_one_value_does(wide, cpu):
    rows, masses = ROWS[:, :2].repeat(2, 0)[:3072], np.full(3072, 1 / 3072)
    means = jax.jit(lambda *both: weighted_self_sums(with_float32_tiles(hj.RBF(9.0)), *both))(rows, masses)
    assert means.dtype == np.float64
    # Later releases of XLA add along a row one term at a time, which costs a few roundings more.
    assert np.std(means - rbf(rows, rows, 9.0) @ masses) < (5e-8 if jax.__version_info__ < (0, 11) else 1e-6)


def narrow_exponentials(kernel, rows, n, call=hj.herd, **options):
    program = jax.jit(lambda: call(kernel, hj.Empirical(rows), n, **options).indices).lower().as_text()
    return any("exponential" in line and "f32" in line for line in program.splitlines())


def test_precision_follows_types_and_shapes():
    class Own(hj.Radial):
        def profile(self, squared):
            return jnp.exp(-squared)

    rows = ROWS[:, :2]
    assert narrow_exponentials(hj.RBF(), rows, 8)
    assert not narrow_exponentials(hj.RBF(), rows.astype(float), 8)
    assert not narrow_exponentials(hj.RBF(), rows[:1024], 8)
    assert not narrow_exponentials(hj.RBF(), rows, 2049)
    assert not narrow_exponentials(hj.RBF(), rows, 8, start=np.zeros((1, 2)))
    assert not narrow_exponentials(hj.RBF(), rows, 8, hj.sbq)
    assert not any(suits_float32(kernel, rows) for kernel in [Own(), hj.Matern(0.5), hj.RBF() + hj.Brownian()])


def test_float32_rows_are_not_copied_to_float64(x64):
    assert hj.Empirical(ROWS).points is ROWS
    program = jax.jit(lambda rows: hj.herd(hj.RBF(4.0), hj.Empirical(rows), 8).indices).lower(ROWS).as_text()
    assert "2100x20xf64" not in program


@pytest.mark.parametrize("place", ["plain", "far from the origin", "outlier", "clusters 85 lengthscales out"])
def test_herding_takes_the_best_row_at_each_step(place):
    rows, lengthscale = PLACES[place]
    weights = np.linspace(0, 1, len(rows))
    rule = hj.herd(hj.RBF(lengthscale, 1e-60), hj.Empirical(rows, weights), 32)
    gram, chosen = rbf(rows, rows, lengthscale), np.asarray(rule.indices)
    means = gram @ weights / weights.sum()
    np.testing.assert_array_equal(rule.points, rows[chosen])
    for step, row in enumerate(chosen):
        gains = means - gram[chosen[:step]].sum(0) / (step + 1)
        assert gains[row] > gains[1:].max() - 1e-6
    np.testing.assert_allclose(rule.mmd_history[-1], 1e-30 * squared_mmd(gram, weights, chosen) ** 0.5, rtol=1e-4)


def squared_mmd(gram, weights, chosen):
    signed = weights / weights.sum() - np.bincount(chosen, minlength=len(gram)) / len(chosen)
    return signed @ gram @ signed


def test_the_history_stops_at_its_rounding_error():
    with pytest.warns(UserWarning, match="too long"):
        rule = hj.herd(hj.RBF(1e4, 4.0), hj.Empirical(ROWS, np.ones(len(ROWS))), 32)
    assert 0.999 < rule.mmd_history[-1] / (2 * np.finfo(np.float32).eps ** 0.5) < 3


def test_a_sampled_pool_in_blocks_continues_a_rule_under_a_gradient():
    rows = jnp.asarray(ROWS[:, :2])

    def mean(shift):
        options = {"search": hj.Pool(500), "block": 8, "start": hj.Rule(rows[:2] + shift, indices=jnp.arange(2))}
        return hj.herd(hj.RBF(), hj.Empirical(rows + shift), 64, **options).points.mean()

    value, slope = jax.jit(jax.value_and_grad(mean))(3.0)
    assert value == pytest.approx(3 + ROWS[:, :2].mean(), abs=0.03)
    assert slope == pytest.approx(1)
