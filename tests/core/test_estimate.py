"""An estimate's named errors, and differences of estimates."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import herdjax as hj

from_errors = hj.Estimate.from_errors


def test_errors_add_in_quadrature_leaf_by_leaf():
    estimate = from_errors({"y": np.zeros(2)}, {"a": {"y": np.array([3.0, 0.0])}, "b": {"y": np.array([4.0, 1e-200])}})
    assert isinstance(estimate, hj.Estimate)
    np.testing.assert_array_equal(estimate.std["y"], [5, 1e-200])
    assert list(estimate.errors) == ["a", "b"]
    std = jnp.ones(3)
    assert from_errors(std, {"sampling": std}).std is std
    assert hj.Estimate(1.0, 2.0).errors == {"model": 2.0}


def test_the_sum_and_its_gradient_survive_zeros_and_float32s_extremes():
    parts = np.array([[3e-30, 4e-30], [3e30, 4e30], [0, 2], [0, 0], [np.inf, 1]], np.float32)
    std, slopes = jax.vmap(jax.value_and_grad(lambda p: from_errors(0.0, {"a": p[0], "b": p[1]}).std))(parts)
    np.testing.assert_allclose(std, [5e-30, 5e30, 2, 0, np.inf], rtol=1e-6)
    np.testing.assert_allclose(slopes, [[0.6, 0.8], [0.6, 0.8], [0, 1], [0, 0], [0, 0]], rtol=1e-6)
    assert np.isnan(from_errors(0.0, {"a": jnp.array(np.nan), "b": 1.0}).std)


def test_errors_pass_through_scan_export_and_pickle():
    def scanned(xs):
        return jax.lax.scan(lambda _, x: (None, from_errors(x, {"a": 3 * x, "b": 4 * x})), None, xs)[1]

    xs = jnp.arange(3.0)
    exported = jax.export.deserialize(jax.export.export(jax.jit(scanned))(xs).serialize())
    estimate = pickle.loads(pickle.dumps(exported.call(xs)))
    np.testing.assert_allclose([estimate.std, estimate.errors["b"]], [5 * xs, 4 * xs], rtol=1e-6)


def test_an_asymmetric_interval_passes_through_jit_pickle_and_a_difference():
    estimate = from_errors(5.0, {"model": 1.0, "unseen": 2.0}).with_sides(1.0, 5**0.5)
    expected = 5 + 1.959964 * np.array([-1, 5**0.5])
    for same in jax.jit(lambda each: each)(estimate), pickle.loads(pickle.dumps(estimate)):
        np.testing.assert_allclose(same.interval(), expected, rtol=1e-6)
    np.testing.assert_allclose((1 - estimate).interval(), 1 - expected[::-1], rtol=1e-6)
    assert repr(estimate).endswith("mostly unseen)")


def test_a_difference_combines_errors_by_name():
    first = from_errors({"y": 5.0}, {"model": {"y": 3.0}, "sampling": {"y": 12.0}})
    difference = first - hj.Estimate({"y": 1.0}, {"y": 4.0})
    assert (difference.mean, difference.std) == ({"y": 4}, {"y": 13})
    assert difference.errors == {"model": {"y": 5}, "sampling": {"y": 12}}
    assert (first - 1).mean == (first - {"y": 1}).mean == {"y": 4}
    assert jax.jit(lambda a: a - a)(first).errors["model"]["y"] == pytest.approx(18**0.5)


@pytest.mark.parametrize("exact", [3, np.float64(3), np.full(2, 3.0), jnp.full(2, 3.0)])
def test_a_number_on_either_side_is_exact(exact):
    estimate = hj.Estimate(1.0, 0.5)
    for difference, mean in ((estimate - exact, -2), (exact - estimate, 2)):
        assert np.shape(difference.mean) == np.shape(difference.std) == np.shape(exact)
        assert np.all(difference.mean == mean)
        assert np.all(difference.std == 0.5)


def test_a_log_evidence_of_minus_infinity_leaves_the_difference_unbounded():
    nothing, something = hj.Estimate(np.float64(-np.inf), np.float64(np.inf)), hj.Estimate(-3.0, 0.1)
    assert ((nothing - something).mean, (something - nothing).mean) == (-np.inf, np.inf)
    for difference in (nothing - something, something - nothing, nothing - nothing):
        assert difference.interval() == (-np.inf, np.inf)
    assert jax.jit(lambda a, b: (a - b).interval())(something, nothing) == (-np.inf, np.inf)


def test_mismatches_are_refused():
    with pytest.raises(ValueError, match="same structure"):
        hj.Estimate({"a": 1.0}, {"a": 1.0}) - hj.Estimate(1.0, 1.0)
    with pytest.raises(ValueError, match=r"errors\['a'\] must have the same structure"):
        from_errors((1.0, 2.0), {"a": 1.0})
    with pytest.raises(TypeError, match="one or more named"):
        from_errors(1.0, {})
    with pytest.raises(TypeError, match="unsupported operand"):
        hj.Estimate(1.0, 1.0) - "one"


def test_a_complex_interval_may_be_unbounded():
    low, high = hj.Estimate(np.array([1j]), np.array([np.inf])).interval()
    assert -low[0].real == -low[0].imag == high[0].real == high[0].imag == np.inf
