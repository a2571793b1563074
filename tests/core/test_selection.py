import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import references
import scipy.io

import herdjax as hj
from herdjax.selection import greedy
from herdjax.selection.criterion import Candidates
from herdjax.selection.greedy import criterion_for

KERNEL, NORMAL, PLANE = hj.RBF(1.0), hj.Gaussian(0.0, 1.0), hj.Gaussian(np.zeros(2), 1.0)
ROWS = np.random.default_rng(6).normal(size=(60, 2))
GRAM = references.rbf(ROWS, ROWS)


@pytest.mark.parametrize("weighting", ["equal", "free", "sum_to_one"])
def test_criterion_is_the_brute_force_change_in_squared_mmd(weighting, wide):
    @jax.jit
    def gains(rows, means):
        pool = Candidates(rows, means, jnp.ones(len(rows), bool))
        criterion = criterion_for(KERNEL, pool, weighting, 0.0, 8)
        loaded = jnp.array([0, 1, 3, 4, 5]) if weighting == "equal" else jnp.arange(6)
        state = greedy.load(criterion, criterion.init(8), pool.at(loaded), 1, keep=False)
        if weighting != "equal":
            state = criterion.drop(criterion.droppable(state), jnp.array([2]), 1)
        return criterion.pool_gains(state)[6:], criterion.heights(state, rows[6:], means[6:])

    on_pool, heights = gains(ROWS, references.normal_means(ROWS))
    held = ROWS[[0, 1, 3, 4, 5]]
    enlarged = np.array([references.squared_mmd(np.vstack([held, row]), weighting=weighting) for row in ROWS[6:]])
    drops = references.squared_mmd(held, weighting=weighting) - enlarged
    if weighting == "equal":
        assert np.ptp(on_pool - drops) < 1e-13
        assert np.ptp(heights / 36 - drops) < 1e-13
    else:
        np.testing.assert_allclose(on_pool, drops, atol=1e-10)
        # The ascent's height is the log of the same drop, discounted where the new weight would be over 5/5.
        enlarged = [np.vstack([held, row]) for row in ROWS[6:]]
        weights = [
            references.best_weights(references.rbf(x, x), references.normal_means(x), weighting)[-1] for x in enlarged
        ]
        np.testing.assert_allclose(np.exp(heights), drops / np.maximum(np.square(weights), 1), atol=1e-10)


def excess(rows, weighting, gram=GRAM):
    block, means = gram[np.ix_(rows, rows)], gram[rows].mean(1)
    weights = references.best_weights(block + 1e-12 * np.eye(len(rows)), means, weighting)
    return weights @ block @ weights - 2 * weights @ means


@pytest.mark.parametrize("weighting", ["equal", "free", "sum_to_one"])
def test_rows_are_chosen_as_by_brute_force(weighting, wide):
    # The Brownian kernel's diagonal varies, which is where the ½ k(x, x) matters.
    rows = np.abs(ROWS)
    gram = np.minimum(rows[:, None], rows[None]).prod(2)
    chosen, history = [], []
    for _ in range(8):
        values = [excess([*chosen, row], weighting, gram) for row in range(60)]
        chosen.append(int(np.argmin(values)))
        history.append(np.sqrt(min(values) + gram.mean()))
    rule = hj.sbq(hj.Brownian(), hj.Empirical(rows), 8, weighting=weighting)
    assert rule.indices.tolist() == chosen
    np.testing.assert_allclose(rule.mmd_history, history, rtol=1e-7)
    np.testing.assert_array_equal(rule.points, rows[chosen])


@pytest.mark.parametrize("weighting", ["equal", "sum_to_one"])
def test_ascent_finds_the_best_next_point(weighting):
    rule = hj.sbq(KERNEL, PLANE, 6, weighting=weighting, start=ROWS[:5])
    grid = np.stack(np.meshgrid(*[np.linspace(-3, 3, 41)] * 2), -1).reshape(-1, 2)
    best = min(references.squared_mmd(np.vstack([ROWS[:5], x]), weighting=weighting) for x in grid)
    np.testing.assert_allclose(rule.points[:5], ROWS[:5], rtol=1e-6)
    assert references.squared_mmd(rule.points, rule.weights) <= best + 1e-6


def test_weights_and_history_belong_to_the_points_returned(x64):
    rule = hj.sbq(KERNEL, PLANE, 30)
    points = np.asarray(rule.points, float)
    np.testing.assert_allclose(rule.weights, hj.bq_weights(KERNEL, PLANE, rule), atol=1e-7)
    expected = [references.squared_mmd(points[:size], weighting="sum_to_one") ** 0.5 for size in range(1, 31)]
    np.testing.assert_allclose(rule.mmd_history, expected, rtol=1e-6)
    assert rule.points.dtype == (np.float64 if x64 else np.float32)


def test_scale_key_and_compilation(compilations):
    rule = hj.sbq(KERNEL, PLANE, 30)
    compilations.clear()
    np.testing.assert_array_equal(hj.sbq(KERNEL, PLANE, 30).points, rule.points)
    for scale in (2.0**-20, 2.0**20):  # others round, and a greedy search then takes another path
        scaled = hj.sbq(hj.RBF(scale, variance=scale**2), hj.Gaussian(np.zeros(2), scale**2), 30)
        assert np.asarray(scaled.mmd_history)[-1] / scale == pytest.approx(np.asarray(rule.mmd_history)[-1], rel=1e-3)
    assert not compilations
    assert not np.array_equal(hj.sbq(KERNEL, PLANE, 30, key=jax.random.key(1)).points, rule.points)


def test_points_that_float32_cannot_hold_stay_float64():
    far = hj.Gaussian(np.full(2, 1e9), 1.0)
    rule = hj.sbq(KERNEL, far, 30)
    assert references.squared_mmd(rule.points - 1e9, rule.weights) < 1e-4
    assert rule.integrate(lambda x: jnp.cos(x[0] - 1e9)) == pytest.approx(np.exp(-0.5), abs=0.01)
    assert np.isnan(jax.jit(lambda: hj.sbq(KERNEL, far, 30).points)()).all()


@pytest.mark.parametrize("weighting", ["sum_to_one", "simplex"])
def test_more_points_than_float64_can_tell_apart(weighting):
    rule = hj.sbq(KERNEL, NORMAL, 200, weighting=weighting)
    assert np.abs(rule.points).max() < 10
    assert np.abs(rule.weights).sum() < 1.1
    assert references.squared_mmd(rule.points, rule.weights) < 1e-12
    assert 0 < rule.mmd_history[60:].max() < 1e-6


def test_ascent_does_not_pair_points_up_with_huge_weights():
    assert all(np.abs(hj.sbq(KERNEL, PLANE, 100, key=jax.random.key(seed)).weights).sum() < 7 for seed in range(6))


@pytest.mark.slow
def test_a_run_that_outgrows_its_first_buffer_starts_with_a_shorter_runs_points(wide):
    measure = hj.Empirical(np.random.default_rng(0).normal(size=(900, 3)))
    short, long = (hj.sbq(hj.RBF(0.3), measure, n, block=1) for n in (600, 800))  # the second is enlarged at 537
    np.testing.assert_array_equal(long.indices[:600], short.indices)


def test_simplex_selection_wastes_no_point():
    rule = hj.sbq(KERNEL, PLANE, 60, weighting="simplex")
    assert rule.weights.min() > 0
    assert rule.weights.sum() == pytest.approx(1, abs=1e-6)
    assert references.squared_mmd(rule.points, rule.weights) ** 0.5 == pytest.approx(
        float(rule.mmd_history[-1]), rel=1e-3
    )
    assert rule.mmd_history[-1] < 0.002


def test_continuing_from_a_start():
    sample, search = hj.Empirical(ROWS), hj.Pool(unique=True)
    whole = hj.herd(KERNEL, sample, 50, search=search)
    begun = hj.Rule(whole.points[:20], indices=whole.indices[:20])
    continued = hj.herd(KERNEL, sample, 50, search=search, start=begun)
    np.testing.assert_array_equal(continued.indices, whole.indices)
    np.testing.assert_allclose(continued.mmd_history, whole.mmd_history, rtol=1e-5)
    assert len(set(whole.indices.tolist())) == 50


@pytest.mark.parametrize("size", [None, 40])
def test_weightless_rows_are_never_chosen(size):
    weights = np.where(np.arange(60) % 3 == 0, 7.0, 0.0)
    rule = hj.herd(KERNEL, hj.Empirical(ROWS, weights), 40, search=hj.Pool(size))
    assert (weights[rule.indices] > 0).all()
    assert (rule.mmd_history is None) == (size is not None)
    assert hj.mmd(KERNEL, hj.Empirical(ROWS[::3]), rule) < 0.03


@pytest.mark.parametrize("search", [hj.Pool(), hj.Ascent(optax.lbfgs(), starts=2, steps=4)])
def test_other_searches(search):
    random_points = ((1 - references.normal_norm(2)) / 20) ** 0.5
    assert hj.herd(KERNEL, PLANE, 20, search=search).mmd_history[-1] < random_points / 3.5


def test_points_stay_in_the_support_after_rounding():
    # None of these bounds is a float32, and a long lengthscale drives points on to them.
    boxes = hj.Mixture([1, 1], [hj.Uniform(0.1, 0.3), hj.Uniform(0.7, 1.1)])
    measure = hj.Independent(boxes, hj.Empirical([0.0, 1.0]))
    rule = hj.sbq(hj.RBF(2.0), measure, 12)
    for points in (rule.points, hj.refine(hj.RBF(2.0), measure, rule, steps=10).points):
        x, switch = np.asarray(points, float).T
        assert (((x >= 0.1) & (x <= 0.3)) | ((x >= 0.7) & (x <= 1.1))).all()
        assert set(switch) == {0, 1}
    assert np.isclose(np.asarray(rule.points)[:, :1], [[0.1, 0.3, 0.7, 1.1]]).any()


def test_points_stay_on_a_singular_gaussians_line():
    rule = hj.sbq(KERNEL, hj.Gaussian([0, 1], np.ones((2, 2))), 12)
    np.testing.assert_allclose(np.diff(rule.points, axis=1), 1, atol=1e-5)
    assert rule.mmd_history[-1] < 1e-2


def test_a_constant_column_changes_nothing():
    padded = hj.Empirical(np.column_stack([ROWS, np.full(60, 0.1)]))
    rule = jax.jit(lambda lengthscale: hj.herd(hj.RBF(lengthscale), padded, 5))(1.0)
    np.testing.assert_allclose(rule.points[:, :2], hj.herd(KERNEL, hj.Empirical(ROWS), 5).points, equal_nan=False)


def test_vmap_matches_a_loop():
    def choose(lengthscale):
        return hj.sbq(hj.RBF(lengthscale), hj.Empirical(ROWS), 10, weighting="simplex")

    batch = jax.vmap(choose)(jnp.array([0.5, 2.0]))
    for member, lengthscale in enumerate((0.5, 2.0)):
        np.testing.assert_array_equal(batch.indices[member], choose(lengthscale).indices)
        np.testing.assert_allclose(batch.weights[member], choose(lengthscale).weights, atol=1e-6, equal_nan=False)


def test_too_short_a_lengthscale_warns():
    with pytest.warns(UserWarning, match="no two candidates see each other") as caught:
        hj.sbq(hj.RBF(1e-5), PLANE, 30)
    assert caught[0].filename == __file__


def test_progress_bar(capsys):
    hj.herd(KERNEL, hj.Empirical(ROWS), 5, progress=True)
    jax.effects_barrier()
    assert "5/5" in capsys.readouterr().err


@pytest.mark.parametrize("weighting", ["equal", "free", "simplex"])
def test_refine_reaches_a_far_lower_mmd(weighting):
    rule = hj.Rule(0.01 * ROWS[:16] if weighting == "equal" else ROWS[:16], np.full(16, 1 / 16), weighting)
    refined = hj.refine(KERNEL, PLANE, rule)
    assert (refined.weighting, refined.points.shape) == (weighting, (16, 2))
    # Sixteen Gauss–Hermite points reach 0.023.
    assert references.squared_mmd(refined.points, refined.weights) ** 0.5 < (0.025 if weighting == "equal" else 0.013)
    again = hj.refine(KERNEL, PLANE, hj.Rule(np.asarray(refined.points), np.asarray(refined.weights), weighting))
    assert (
        references.squared_mmd(again.points, again.weights)
        <= references.squared_mmd(refined.points, refined.weights) * 1.00001
    )


def test_refine_finds_the_midpoints_that_brownian_motion_wants():
    refined = hj.refine(hj.Brownian(), hj.Uniform(0, 1), hj.Rule([0.1, 0.2, 0.35, 1.0], np.ones(4), "sum_to_one"))
    np.testing.assert_allclose(np.sort(refined.points[:, 0]), [1 / 8, 3 / 8, 5 / 8, 7 / 8], atol=2e-3)


@pytest.mark.parametrize("weighting", ["equal", "sum_to_one"])
def test_refine_swaps_rows_as_by_brute_force(weighting, wide):
    chosen = list(range(6))
    for slot in range(6):
        others = chosen[:slot] + chosen[slot + 1 :]
        chosen[slot] = min(set(range(60)) - set(others), key=lambda row: excess([*others, row], weighting))
    rule = hj.Rule(ROWS[:6], np.ones(6) / 6, weighting, indices=np.arange(6))
    assert hj.refine(KERNEL, hj.Empirical(ROWS), rule, steps=1).indices.tolist() == chosen


@pytest.mark.slow
def test_the_papers_curves_and_claims(reference_data):
    data = scipy.io.loadmat(reference_data / "paper/yutian_mixture.mat")
    curves = json.loads((reference_data / "paper/mmd_curves.json").read_text())
    mixture = hj.GaussianMixture(data["p"][0], data["MU"], data["SIG"].transpose(2, 0, 1))
    kernel, at = hj.RBF(0.5, 1 / (2 * np.pi * 0.25)), np.array(curves["n"]) - 1
    herding, sbq = hj.herd(kernel, mixture, 400), hj.sbq(kernel, mixture, 400, weighting="free")
    for rule, published in ((herding, curves["herding"]), (sbq, curves["sbq"])):
        ratios = rule.mmd_history[at] / np.array(published)
        assert ratios.max() < 1.1
        assert np.log(ratios).mean() < 0
    assert sbq.mmd_history[7] < 1.02 * herding.mmd_history[19]
    assert sbq.mmd_history[399] < sbq.mmd_history[99] / 4
    weights = hj.bq_weights(kernel, mixture, sbq.points[:100], weighting="free")
    assert weights.min() < 0
    assert weights.sum() < 1


def test_published_herding_orders(reference_data):
    expected = json.loads((reference_data / "coreax/expected.json").read_text())
    small, large = expected["herding_3pt"], expected["herding_100pt"]
    kernel, unique = hj.RBF(0.5**0.5), hj.Pool(unique=True)
    assert hj.herd(kernel, hj.Empirical(small["x"]), 2).indices.tolist() == small["repeats"]
    assert hj.herd(kernel, hj.Empirical(small["x"]), 2, search=unique).indices.tolist() == small["unique"]
    weighted = hj.Empirical(small["x"], small["weights"])
    assert hj.herd(kernel, weighted, 2, search=unique).indices.tolist() == small["weighted_unique"]
    assert hj.herd(hj.IMQ(2**0.5), hj.Empirical(large["x"]), 10, search=unique).indices.tolist() == large["order"]
