import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from herdjax.compression.streams.thinning import thin


def thinned(rows, masses=None, strata=None, focus=None, size=400, copies=0, seed=0):
    ones = np.ones(len(rows))
    given = (
        default if x is None else x for x, default in [(masses, ones), (strata, 0 * ones.astype(int)), (focus, ones)]
    )
    return thin(rows, *given, size, copies, np.random.default_rng(seed))


@given(st.integers(0, 2**32), st.integers(1, 5), st.integers(1, 30), st.floats(-200, 200))
def test_a_sample_has_the_means_and_each_stratum_its_mass(seed, dim, labels, power):
    rng = np.random.default_rng(seed)
    rows = rng.standard_t(2, (5000, dim)) @ rng.normal(size=(dim, dim))
    masses, strata = rng.lognormal(size=5000), rng.choice(labels, 5000, p=rng.dirichlet(np.full(labels, 0.2)))
    indices, weights = thinned(rows, masses * 10.0**power, strata, rng.lognormal(size=5000), size=1000, seed=seed)
    weights = weights / 10.0**power
    assert abs(len(indices) - 1000) <= 1
    assert (np.diff(indices) > 0).all()
    assert (weights > 0).all()
    np.testing.assert_allclose(np.bincount(strata[indices], weights), np.bincount(strata, masses), rtol=1e-10)
    np.testing.assert_allclose((weights @ rows[indices] - masses @ rows) / masses.sum() / rows.std(0), 0, atol=1e-9)


def test_second_moments_are_exact_and_other_averages_unbiased():
    rng = np.random.default_rng(0)
    rows, unmatched = rng.lognormal(0, 0.5, (4000, 3)), rng.normal(size=4000)
    values, errors = np.c_[np.sin(5 * rows), rows[:, :1] > 2, unmatched], []
    for seed in range(60):
        indices, weights = thinned(rows, seed=seed)
        np.testing.assert_allclose(rows[indices].T * weights @ rows[indices], rows.T @ rows, rtol=1e-4)
        errors.append((weights @ values[indices] - values.sum(0)) / 4000 / values.std(0))
    assert (np.abs(np.mean(errors, 0)) < 3.5 * np.std(errors, 0) / 60**0.5).all()
    assert (np.std(errors, 0)[:4] < 0.8 / 400**0.5).all()  # more even than random rows


def test_rare_rows_are_kept_wherever_they_lie():
    rng = np.random.default_rng(0)
    side = rng.choice([-1.0, 1.0], 50_000) + 0.01 * rng.normal(size=50_000)
    rows = np.c_[side, rng.normal(size=50_000), np.zeros(50_000)]
    rows[10, 1], rows[20, 0] = 100, 0.0  # far out, and between the two clusters
    rows[:, 2] = rows[:, 0] + rows[:, 1]
    rows[30, 2] += 0.01  # breaks the relation
    for seed in range(3):
        assert {10, 20, 30} <= set(thinned(rows, size=4000, seed=seed).indices)


def test_focus_spends_rows_and_leaves_the_masses():
    rows = np.random.default_rng(0).normal(size=(20_000, 2))
    indices, weights = thinned(rows, focus=np.where(rows[:, 0] > 0, 10.0, 1.0))
    assert np.mean(rows[indices, 0] > 0) > 0.8
    assert abs(weights @ (rows[indices, 0] > 0) / np.sum(rows[:, 0] > 0) - 1) < 0.05


def test_copies_are_drawn_by_weight():
    rows, masses = np.repeat(np.arange(300.0), 2)[:, None], np.tile([1.0, 4.0], 300)
    indices, weights = thinned(rows, masses)
    np.testing.assert_array_equal(indices // 2, np.arange(300))
    np.testing.assert_allclose(weights, 5)
    assert 0.72 < np.mean(indices % 2) < 0.88


def test_a_table_too_wide_to_calibrate_is_still_sampled():
    rows = np.random.default_rng(0).normal(size=(2000, 150))
    indices, weights = thinned(rows)
    assert np.sqrt(np.mean((weights @ rows[indices] / 2000 - rows.mean(0)) ** 2)) < 1.2 / 400**0.5
