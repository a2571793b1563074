import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import references
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls

import herdjax as hj
from herdjax.numerics.padding import padded_size
from herdjax.selection import schedule
from herdjax.selection.criterion import Candidates
from herdjax.selection.greedy import criterion_for
from herdjax.selection.shortlist import best_of_parts
from herdjax.selection.swaps import Exchanges
from herdjax.selection.sweeps import pool_stages

KERNEL, SPACE = hj.RBF(1.0), hj.Gaussian(np.zeros(3), 1.0)
ROWS = np.random.default_rng(6).normal(size=(40, 2))
GRAM, MEANS = references.rbf(ROWS, ROWS), references.normal_means(ROWS)


def on_rows(weighting):
    return criterion_for(
        KERNEL, Candidates(jnp.asarray(ROWS), jnp.asarray(MEANS), jnp.ones(40, bool)), weighting, 0.0, 32
    )


def simplex_weights(gram, means):
    root = np.linalg.cholesky(gram).T
    return nnls(np.vstack([root, np.full(len(means), 1e5)]), np.append(np.linalg.solve(root.T, means), 1e5))[0]


@pytest.mark.parametrize("weighting", ["equal", "free", "sum_to_one"])
def test_a_block_does_what_its_points_do_in_turn(weighting, wide):
    @jax.jit
    def run(size):
        criterion = on_rows(weighting)
        state = criterion.add(criterion.init(9), criterion.pool.at(jnp.arange(6)), 6)
        state = criterion.add(state, criterion.pool.at(jnp.arange(6, 12)), size)  # it overhangs the buffer
        if weighting == "equal":  # these are exchanged, and never dropped
            smaller = criterion.add(criterion.init(9), criterion.pool.at(jnp.array([0, 2, 3, 5, 6, 7, 8])), 7)
        else:
            smaller = criterion.drop(criterion.droppable(state), jnp.array([1, 4, 7]), size - 1)
        return state.picks.history[0], criterion.weights(state), criterion.pool_gains(smaller)

    history, weights, gains = run(jnp.int32(3))
    expected = [references.squared_mmd(ROWS[:size], weighting=weighting) for size in range(1, 10)]
    np.testing.assert_allclose(history + references.normal_norm(2), expected, atol=1e-10)
    np.testing.assert_allclose(weights, references.best_weights(GRAM[:9, :9], MEANS[:9], weighting), atol=1e-8)
    held = np.delete(ROWS[:9], [1, 4], 0)
    enlarged = np.array([references.squared_mmd(np.vstack([held, row]), weighting=weighting) for row in ROWS[9:]])
    assert np.ptp(gains[9:] + enlarged) < 1e-9


def test_a_block_under_simplex_weights_frees_the_points_that_lose_theirs(wide):
    @jax.jit
    def run():
        criterion = on_rows("simplex")
        state = criterion.add(criterion.init(32), criterion.pool.at(jnp.arange(30)), 30)
        return criterion.weights(state), state.picks.held, state.unexplained[2]

    weights, held, variances = map(np.asarray, run())
    kept = np.flatnonzero(held)
    assert 5 < len(kept) < 25
    assert np.array_equal(weights > 0, held)
    among = GRAM[np.ix_(kept, kept)]
    np.testing.assert_allclose(weights[kept], simplex_weights(among, MEANS[kept]), atol=1e-6)
    np.testing.assert_allclose(variances, 1 - (GRAM[kept] * np.linalg.solve(among, GRAM[kept])).sum(0), atol=1e-6)


@pytest.mark.parametrize("weighting", ["equal", "free", "sum_to_one"])
def test_a_block_climbs_the_true_gradient(weighting, wide):
    @jax.jit
    def slope(points):
        criterion = on_rows(weighting)
        state = criterion.add(criterion.init(9), criterion.pool.at(jnp.arange(5)), 5)

        def height(points):
            return criterion.block_height(state, points, jnp.exp(-(points**2).sum(1) / 4) / 2, 3)

        return jax.grad(height)(points)

    def expected(points):
        joined = np.vstack([ROWS[:5], points[:3]])
        after = references.squared_mmd(joined, weighting=weighting)
        weights = references.best_weights(references.rbf(joined, joined), references.normal_means(joined), weighting)
        return -64 * after if weighting == "equal" else np.log((before - after) / (1 + np.mean(weights[5:] ** 2)))

    before, direction = references.squared_mmd(ROWS[:5], weighting=weighting), ROWS[20:24]
    difference = references.directional_difference(expected, ROWS[10:14], direction)
    assert np.vdot(slope(ROWS[10:14]), direction) == pytest.approx(difference, rel=1e-6)


@pytest.mark.parametrize("weighting", ["equal", "free"])
def test_a_shortlist_of_the_whole_pool_gives_the_exact_order(weighting):
    exact, in_blocks = (
        hj.sbq(KERNEL, hj.Empirical(ROWS[:32]), 8, weighting=weighting, block=block) for block in (1, 8)
    )
    assert in_blocks.indices.tolist() == exact.indices.tolist()
    np.testing.assert_allclose(in_blocks.mmd_history, exact.mmd_history, rtol=1e-5)


@pytest.mark.parametrize("weighting", ["equal", "sum_to_one", "simplex"])
@pytest.mark.slow
def test_default_blocks_match_the_exact_order(weighting):
    ratios = []
    for key in range(6):  # one key's ratio is within about 0.1 of their mean
        rule, exact = (hj.sbq(KERNEL, SPACE, 150, weighting=weighting, block=block, key=key) for block in (None, 1))
        found = references.squared_mmd(rule.points, rule.weights) ** 0.5
        ratios.append(found / references.squared_mmd(exact.points, exact.weights) ** 0.5)
    assert np.mean(ratios) < 1.15
    assert rule.points.shape == (150, 3)
    assert float(rule.mmd_history[-1]) == pytest.approx(found, rel=1e-3)
    assert np.abs(rule.weights).sum() < 1.5
    assert weighting != "simplex" or rule.weights.min() > 0
    np.testing.assert_allclose(rule.mmd_history[:30], exact.mmd_history[:30], rtol=0.1)


@pytest.mark.filterwarnings("ignore:The lengthscale is too short")
def test_blocks_do_not_pair_points_up_with_huge_weights():
    mixture = hj.GaussianMixture([0.99, 0.01], np.zeros((2, 2)), [1.0, 1e4])
    rules = [hj.sbq(KERNEL, mixture, 200, key=jax.random.key(seed)) for seed in range(4)]
    assert max(np.abs(rule.weights).sum() for rule in rules) < 5


def test_points_do_not_run_off_down_heavy_tails():
    student = hj.Density(lambda x: -3 * jnp.log1p(x**2 / 5).sum(), np.random.default_rng(0).standard_t(5, (2000, 2)))
    assert hj.sbq(hj.IMQ(2.0), student, 40).integrate(lambda x: x[0] ** 2) == pytest.approx(5 / 3, rel=0.3)


def test_blocks_continue_a_start_and_can_empty_a_pool():
    begun = hj.Rule(ROWS[:7], indices=np.arange(7))
    rule = hj.herd(KERNEL, hj.Empirical(ROWS), 40, search=hj.Pool(unique=True), start=begun, block=3)
    assert rule.indices.tolist()[:7] == list(range(7))
    assert sorted(rule.indices.tolist()) == list(range(40))
    sizes = np.arange(1, 41)
    excess = [
        GRAM[np.ix_(rows, rows)].mean() - 2 * GRAM[rows].mean() for rows in (rule.indices.tolist()[:n] for n in sizes)
    ]
    np.testing.assert_allclose(np.square(rule.mmd_history), np.array(excess) + GRAM.mean(), atol=1e-7)


def test_blocks_take_any_optimiser_and_stay_in_the_support():
    box = hj.Uniform([0.1, 0.1], [0.7, 1.1])
    rule = hj.sbq(hj.RBF(0.4), box, 30, block=5, search=hj.Ascent(optax.adam(0.1)), weighting="simplex")
    points = np.asarray(rule.points, float)
    assert ((points >= box.low) & (points <= box.high)).all()
    assert rule.integrate(lambda x: jnp.exp(x[0])) == pytest.approx((np.exp(0.7) - np.exp(0.1)) / 0.6, rel=1e-3)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_padding_changes_nothing(self):
        rule = self.variant(lambda rows: hj.sbq(KERNEL, hj.Empirical(rows), 14, block=4))(ROWS.astype(np.float32))
        chosen = rule.indices.tolist()
        assert chosen == hj.sbq(KERNEL, hj.Empirical(ROWS), 30, block=4).indices.tolist()[:14]
        expected = references.best_weights(GRAM[np.ix_(chosen, chosen)], GRAM[chosen].mean(1), "sum_to_one")
        np.testing.assert_allclose(rule.weights, expected, atol=1e-5)


def test_gradients_and_vmap_pass_through_blocks():
    def expectation(mean):
        return hj.sbq(hj.RBF(1.5), hj.Gaussian(mean, 1.0), 12, block=4).integrate(lambda x: jnp.cos(x[0]))

    means = jnp.array([0.3, 1.0])
    np.testing.assert_allclose(jax.vmap(jax.grad(expectation))(means), -np.sin(means) * np.exp(-0.5), atol=1e-3)


def test_nearby_sizes_are_traced_and_compiled_once(compilations):
    traced = []

    class Watched(hj.Radial):
        def profile(self, squared):
            traced.append(n)
            return jnp.exp(-squared / 2)

    kernel, measure = Watched(1.5), hj.Empirical(np.random.default_rng(0).normal(size=(300, 6)))
    for n in range(100, 126, 5):
        assert len(hj.sbq(kernel, measure, n).points) == n
    assert set(traced) == {100}
    for n in range(100, 126, 5):
        if n == 105:
            compilations.clear()
        rule = hj.sbq(KERNEL, hj.Gaussian(np.zeros(2), 1.0), n)
        assert (len(rule.points), len(rule.mmd_history)) == (n, n)
    assert not compilations


def test_a_long_kernel_sends_no_point_far_out():
    dim = 50
    cov = 0.1 * np.eye(dim) + 0.9
    rule = hj.sbq(hj.RBF(3 * dim**0.5), hj.Gaussian(np.full(dim, 7.0), cov), 100)
    variances, axes = np.linalg.eigh(cov)
    offsets = np.asarray(rule.points) - 7
    assert np.abs(offsets).max() < 6.5
    assert np.abs(offsets @ (axes / variances[None] ** 0.5) @ axes.T).max() < 7


def test_a_rare_far_component_gets_its_points():
    rule = hj.sbq(KERNEL, hj.GaussianMixture([1 - 1e-4, 1e-4], [0.0, 50.0], 1.0), 30)
    assert rule.integrate(lambda x: x[0] ** 2) == pytest.approx(1.25, rel=0.01)


def test_refine_keeps_points_that_are_given_far_out():
    measure = hj.Empirical(np.append(np.linspace(-1, 1, 20_000), 100))
    refined = hj.refine(KERNEL, measure, hj.Rule([-0.9, 0.1, 0.5, 100], np.ones(4) / 4, "sum_to_one"), steps=5)
    assert refined.points.max() == pytest.approx(100, abs=0.1)
    assert np.sort(refined.points[:3, 0])[0] > -0.85


def test_many_rows_start_no_pass_over_all_pairs():
    def history(rows, **options):
        sample = jax.ShapeDtypeStruct((rows, 2), jnp.float32)
        return jax.eval_shape(lambda x: hj.herd(KERNEL, hj.Empirical(x), 5, **options), sample).mmd_history

    assert history(10**6) is None  # the history needs every row's kernel mean
    assert history(10**6, search=hj.Pool()).shape == history(10**4).shape == (5,)


@pytest.mark.parametrize("block", [0, 2.5, True])
def test_a_bad_block_is_refused(block):
    with pytest.raises((TypeError, ValueError), match="block must be"):
        hj.herd(KERNEL, SPACE, 10, block=block)


@given(st.integers(1, 6000), st.none() | st.integers(1, 300), st.floats(0, 1))
def test_a_schedule_is_that_of_its_padded_size_cut_short(n, block, share):
    def ends(capacity):
        count, sizes = int(share * n), []
        for stage in schedule.schedule(capacity, block, schedule.MOVED, "free", exact_lead=True, given=count):
            assert stage.least <= stage.block <= stage.capacity
            sizes += stage.counts(count).tolist()
            count = stage.capacity
        assert count == capacity
        return [size for size in sizes if size < n]

    assert ends(n) == ends(padded_size(n))


@given(st.integers(0, 2**32 - 1))
def test_the_best_of_each_part_is_found(seed):
    gains = np.random.default_rng(seed).standard_cauchy(size=(2, 37))
    with jax.enable_x64(True):
        found = jax.jit(best_of_parts, static_argnums=1)(gains, 5)
    np.testing.assert_array_equal(found, [[part + 5 * row[part::5].argmax() for part in range(5)] for row in gains])


@pytest.mark.parametrize(("slots", "size"), [([2], 1), ([0, 3, 5], 3), ([1, 4, 0], 2)])
def test_an_exchange_keeps_its_sums_exact_and_never_raises_the_mmd(slots, size, wide):
    @jax.jit
    def run(slots):
        criterion = on_rows("equal")
        swaps = Exchanges(criterion, 6, pool_stages(6, "equal")[-1], 1, None)
        before = swaps.start(criterion.add(criterion.init(6), criterion.pool.at(jnp.arange(6)), 6))
        after = swaps.swap(before, slots, size, None)
        return after, swaps.outcome(after).excess

    after, excess = jax.device_get(run(jnp.array(slots)))
    np.testing.assert_array_equal(np.delete(after.positions, slots[:size]), np.delete(np.arange(6), slots[:size]))
    np.testing.assert_array_equal(after.spare, 1 - np.bincount(after.positions, minlength=40))
    np.testing.assert_allclose(after.sums, GRAM[after.positions].sum(0) + 0.5, atol=1e-12)
    squared = references.squared_mmd(ROWS[after.positions], weighting="equal")
    assert excess + references.normal_norm(2) == pytest.approx(squared, abs=1e-12)
    assert squared < references.squared_mmd(ROWS[:6], weighting="equal")
