import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.test_util import check_grads
from scipy import stats

import herdjax as hj

KEYS = jax.random.split(jax.random.key(0), 1000)
NORMAL = hj.Gaussian(np.zeros(2), 1.0)


def over_keys(function):
    return jax.device_get(jax.jit(jax.vmap(function))(KEYS))


def assert_unbiased(estimates, truth, largest_error):
    error = stats.sem(estimates)
    assert np.all(np.abs(estimates.mean(0) - truth) <= 4 * error + 1e-5)
    assert np.all(error < largest_error)


def coverage(estimate, truth):
    return np.mean(np.abs(estimate.mean - truth) <= 1.96 * estimate.std, axis=0)


def test_any_pytree_of_outputs(x64):
    def f(x):
        return {"outer": jnp.outer(x, x), "pair": (x[0] > 0, jnp.exp(1j * x[0])), "count": 3, "nothing": None}

    estimate = hj.expect(f, NORMAL, 256, key=0)
    np.testing.assert_allclose(estimate.mean["outer"], np.eye(2), atol=1e-6)
    np.testing.assert_allclose(estimate.mean["pair"], [0.5, np.exp(-0.5)], atol=1e-3)
    assert estimate.mean["count"] == pytest.approx(3)
    assert 1.96 * estimate.std["count"] == pytest.approx(3 * 3 / 256, rel=0.05)  # the rule of three, times its size
    assert jax.tree.map(jnp.shape, estimate.std) == jax.tree.map(jnp.shape, estimate.mean)
    assert all(leaf.dtype == jnp.zeros(()).dtype for leaf in jax.tree.leaves(estimate.std))
    parts = [each["outer"] for each in estimate.errors.values()]
    np.testing.assert_allclose(np.hypot(*parts), estimate.std["outer"], rtol=1e-5)


@pytest.mark.parametrize(("dim", "n"), [(1, 4), (3, 5), (3, 27), (2, 43), (3000, 6)])
@pytest.mark.parametrize("kind", [hj.Gaussian, hj.Uniform])
def test_any_size_makes_at_most_n_calls(kind, dim, n):
    calls = []

    def f(x):
        jax.debug.callback(calls.append, x[0])
        return x.mean()

    estimate = hj.expect(f, kind(np.zeros(dim), 1.0), n, key=0)
    jax.effects_barrier()
    assert n - 6 < len(calls) <= n
    assert abs(estimate.mean - 0.5 * (kind is hj.Uniform)) <= 3 * estimate.std + 1e-6 < 3


@pytest.mark.parametrize("n", [16, 64], ids=["one rule", "four rules"])
def test_gaussian_intervals_hold_and_beat_monte_carlo(n):
    cuts = np.array([0.05, 0.3, 1.0])

    def f(x):
        return jnp.hstack([jnp.exp(x.sum() / 3), jnp.abs(x[0] - 0.5), x[0] > cuts])

    truth = [np.exp(1 / 9), stats.foldnorm(0.5).mean(), *stats.norm.sf(cuts)]
    estimate = over_keys(lambda key: hj.expect(f, NORMAL, n, key=key))
    assert_unbiased(estimate.mean, truth, 0.005)
    assert (coverage(estimate, truth) > 0.9).all()
    assert np.median(estimate.std[:, 0]) < (0.7 if n == 16 else 0.25) * stats.lognorm(2**0.5 / 3).std() / n**0.5


def test_nets_that_agree_about_a_step_still_hold_it():
    cuts = np.linspace(0.2, 0.8, 50)
    estimate = over_keys(lambda key: hj.expect(lambda x: (x[0] > cuts) + x[1], hj.Uniform([0, 0], 1), 256, key=key))
    assert coverage(estimate, 1.5 - cuts).mean() > 0.95
    assert coverage(hj.Estimate(estimate.mean, estimate.errors["sampling"]), 1.5 - cuts).mean() < 0.8


def test_named_inputs_come_as_a_dict_in_their_own_types():
    prices = jnp.array([1.0, 10.0, 100.0])
    inputs = {"grade": stats.randint(0, 3), "load": stats.gamma(2), "xy": NORMAL, "g": 9.81}
    estimate = hj.expect(lambda x: prices[x["grade"]] * x["load"] + x["g"] * x["xy"] @ x["xy"], inputs, 1024, key=0)
    assert abs(estimate.mean - (74 + 2 * 9.81)) < 3 * estimate.std < 5


def test_a_tail_that_no_point_reaches_is_not_certain():
    def f(x):
        return {
            "excess": jax.nn.relu(x[0] - 5),
            "floored": jnp.maximum(x[0], 5),
            "both": jax.nn.relu(x - jnp.array([5, 0])),
        }

    estimate = hj.expect(f, NORMAL, 64, key=0)
    excess = stats.norm.pdf(5) - 5 * stats.norm.sf(5)
    assert (estimate.mean["excess"], estimate.std["excess"]) == (0, np.inf)
    assert excess < estimate.std["floored"] < 0.2
    assert excess < estimate.std["both"][0] < 0.2
    assert jax.grad(lambda mean: hj.expect(f, hj.Gaussian(mean, 1.0), 64, key=0).mean["excess"])(0.0) == 0


def test_few_points_are_summed_exactly():
    estimate = hj.expect(lambda x: x[0] * x[1], [stats.bernoulli(1e-4), stats.randint(1, 4)], 8, key=0)
    assert (estimate.mean, estimate.std) == pytest.approx((2e-4, 0))


def test_derivatives_match_finite_differences_at_one_key(wide):
    @jax.jit
    def estimate(mean, root):
        found = hj.expect(lambda x: jnp.sin(x @ mean), hj.Gaussian(mean, root @ root.T), 24, key=0)
        return found.mean, found.std

    check_grads(estimate, (jnp.array([0.3, -0.2]), jnp.array([[1.0, 0], [0.5, 2]])), order=1, modes=["rev"], eps=1e-6)


def test_the_gradient_in_a_gamma_and_a_box_is_unbiased():
    def loss(p, key):
        return hj.expect(lambda x: x[0] ** 2 * x[1], [dist.Gamma(p[0], 1.0), hj.Uniform(0.0, p[1])], 8, key=key).mean

    assert_unbiased(over_keys(lambda key: jax.grad(loss)(jnp.array([2.0, 3.0]), key)), [7.5, 3], 0.1)


@pytest.mark.parametrize(
    "make",
    [
        lambda shares, places: hj.Empirical(places, shares),
        lambda shares, places: hj.GaussianMixture(shares, places, 0.25),
        lambda shares, places: hj.Mixture(shares, [hj.Uniform(a - 1, a + 1) for a in places]),
    ],
    ids=["rows", "gaussians", "boxes"],
)
def test_gradients_in_probabilities_are_unbiased_and_blind_to_an_offset(make):
    def shares_and_places(t):
        return jnp.exp(t * jnp.arange(5.0)), jnp.arange(5.0) + t

    def estimate(t, key):
        return hj.expect(lambda x: x[0] ** 2 + 1000, make(*shares_and_places(t)), 4, key=key).mean

    def truth(t):
        shares, places = shares_and_places(t)
        return shares @ places**2 / shares.sum()

    assert_unbiased(over_keys(lambda key: jax.grad(estimate)(0.2, key)), jax.grad(truth)(0.2), 0.3)


def test_parameters_whose_draws_may_jump_are_refused():
    class Coin(hj.Measure):
        p: jax.Array
        dim = 1

        def from_uniform(self, u):
            return 1.0 * (u < self.p)

    with pytest.raises(TypeError, match="cannot follow its parameters"):
        jax.grad(lambda p: hj.expect(jnp.sum, Coin(p), 8, key=0).mean)(0.3)
    with pytest.raises(TypeError, match="discrete"):
        jax.grad(lambda p: hj.expect(jnp.sum, dist.Poisson(p), 8, key=0).mean)(0.3)


def test_the_error_of_an_inner_expectation_shows_in_the_outer_one():
    def inner(x, key):
        return hj.expect(lambda y: jnp.cos(2 * y[0]), hj.Gaussian(x / 100, 1.0), 4, key=key).mean

    def step(total, key):
        return total, hj.expect(inner, hj.Gaussian(0.0, 1.0), 32, key=key, with_key=True)

    estimate = jax.device_get(jax.lax.scan(step, 0.0, KEYS)[1])
    assert_unbiased(estimate.mean, np.exp(-2.0002), 0.005)
    assert coverage(estimate, np.exp(-2.0002)) > 0.9


def test_points_far_from_the_origin_keep_their_digits_or_are_refused():
    with jax.enable_x64(False):
        times = hj.Uniform(1.7e9, 1.7e9 + 6)
        assert hj.expect(lambda t: t[0] - 1.7e9, times, 64, key=0).mean == pytest.approx(3, abs=1e-3)
        with pytest.raises(ValueError, match="cannot hold a spread of 1.73"):
            jax.jit(lambda key: hj.expect(lambda t: t[0] - 1.7e9, times, 64, key=key))(KEYS[0])


def test_a_constant_column_is_no_lost_spread():
    rows = hj.Empirical(np.column_stack([np.full(1000, 0.1), np.arange(1000.0)]), np.linspace(1, 2, 1000))
    mixture = hj.Mixture([0.3, 0.3, 0.4], [rows, [0.1, stats.norm()], [0.1, stats.expon()]])
    for measure in (rows, mixture):
        assert over_keys(lambda key, m=measure: hj.expect(lambda x: x[0], m, 8, key=key).mean) == pytest.approx(0.1)


def test_a_traced_spread_may_collapse():
    estimate = jax.jit(lambda mean: hj.expect(lambda x: x @ x, hj.Gaussian(mean, 1e-12), 8, key=0))(100.0)
    assert estimate.mean == pytest.approx(1e4)


def test_a_traced_point_mass_in_a_mixture():
    def mean(place):
        return hj.expect(jnp.sum, hj.Mixture([3, 1], [hj.Dirac(place), hj.Gaussian()]), 32, key=0).mean

    assert jax.value_and_grad(mean)(2.0) == pytest.approx((1.5, 0.75), abs=1e-6)


def test_f_never_sees_a_row_of_weight_zero():
    rows = hj.Empirical(np.arange(3.0), [0, 1, 1])
    assert hj.expect(lambda x: jnp.log(x[0]), rows, 8, key=0).mean == pytest.approx(np.log(2) / 2)

    def entropy(logits):
        return hj.expect(
            lambda x: -jnp.log(jax.nn.softmax(logits))[x["a"]], {"a": dist.Categorical(logits=logits)}, 8, key=key
        ).mean

    key, logits = KEYS[0], jnp.array([-1e9, 0.0, 1.0])
    assert jax.jit(entropy)(logits) == pytest.approx(stats.entropy(np.exp([0, 1])), rel=1e-5)


def test_the_derivative_in_a_weight_of_zero_is_exact_if_rows_are_listed_and_else_nan():
    def slopes(n, **options):
        def mean(weights):
            return hj.expect(lambda x: x[0], hj.Empirical(np.arange(5.0), weights, **options), n, key=0).mean

        return jax.jit(jax.grad(mean))(jnp.array([0.25, 0.25, 0.25, 0.25, 0]))

    np.testing.assert_allclose(slopes(8), np.arange(5) - 1.5, rtol=1e-6)
    np.testing.assert_array_equal(np.isnan(slopes(4)), np.arange(5) == 4)
    assert np.isfinite(slopes(4, importance=True)).all()


def test_a_masked_action_leaves_a_policys_gradient_finite():
    def entropy(logits, n):
        policy = dist.Categorical(logits=logits + jnp.array([-jnp.inf, 0, 0, 0, 0]))
        return hj.expect(lambda x: -policy.log_prob(x["a"]), {"a": policy}, n, key=0).mean

    for n in (4, 8):
        assert np.isfinite(jax.jit(jax.grad(entropy), static_argnums=1)(jnp.arange(5.0), n)).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda v: hj.Gaussian(0.0, v),
        lambda v: hj.Gaussian(0.0, jnp.diag(v)),
        lambda v: hj.GaussianMixture([1.0], np.zeros((1, 2)), v[None]),
    ],
    ids=["variances", "matrix", "mixture"],
)
def test_the_derivative_in_a_variance_of_zero_is_nan_and_spoils_no_other(make):
    def slopes(v):
        keyed = jax.grad(lambda v: hj.expect(lambda x: x @ x, make(v), 24, key=0).mean)(v)
        return keyed, jax.jacfwd(lambda v: hj.cubature(make(v), 6).integrate(lambda x: x @ x))(v)

    np.testing.assert_allclose(jax.jit(slopes)(jnp.array([2.0, 0])), [[1, np.nan]] * 2, rtol=1e-5)


def test_an_event_that_no_point_hit_has_the_interval_of_the_rule_of_three():
    estimate = hj.expect(lambda x: jnp.stack([x[0] > 9, x[0] < 9]), NORMAL, 256, key=0)
    np.testing.assert_allclose(estimate.interval()[1], np.array([0, 1]) + 3 / 256, rtol=1e-5)


def test_the_gradient_of_a_policy_is_unbiased():
    def reward(logits, key):
        policy = {"on": dist.Bernoulli(logits=logits[:2]), "arm": dist.Categorical(logits=logits)}
        return hj.expect(lambda x: x["on"].prod() * jnp.arange(3.0)[x["arm"]], policy, 16, key=key).mean

    logits = jnp.array([0.5, -0.3, 0.1])
    truth = jax.grad(lambda t: jax.nn.sigmoid(t[:2]).prod() * jax.nn.softmax(t) @ jnp.arange(3.0))(logits)
    assert_unbiased(over_keys(lambda key: jax.grad(reward)(logits, key)), truth, 0.01)


@pytest.mark.slow
def test_points_stay_off_the_ends_of_an_open_support():
    def f(x):
        return jnp.log(x["shares"]).sum() + jnp.log(x["fixed"] * (1 - x["fixed"]) * x["size"])

    def loss(a, key):
        inputs = {"shares": dist.Dirichlet(a * jnp.ones(3)), "fixed": stats.beta(0.5, 0.5), "size": dist.Gamma(a, 1.0)}
        return hj.expect(f, inputs, 16, key=key).mean

    def truth(a):
        return 4 * jax.scipy.special.digamma(a) - 3 * jax.scipy.special.digamma(3 * a) - 4 * np.log(2)

    with jax.enable_x64(False):
        found = np.transpose(over_keys(lambda key: jax.value_and_grad(loss)(0.2, key)))
        assert_unbiased(found, np.array(jax.value_and_grad(truth)(0.2)), 1)


def test_float32_points_stay_off_an_end_that_holds_much_of_the_mass():
    with jax.enable_x64(False):
        assert np.isfinite(hj.expect(lambda x: jnp.log1p(-x), stats.beta(0.2, 0.2), 256, key=0).mean)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hj.expect(NORMAL, jnp.sum, 8, key=0), "function first"),
        (lambda: hj.expect(jnp.sum, NORMAL, 3, key=0), "at least 4"),
        (lambda: hj.expect(jnp.sum, NORMAL, 8, key=None), "needs a key"),
        (lambda: hj.expect(jnp.sum, NORMAL, 10**12, key=0), "memory limit"),
        (lambda: hj.expect(lambda x: None, NORMAL, 8, key=0), "returned nothing"),
        (lambda: hj.expect(lambda x: float(x[0]), NORMAL, 8, key=0), "hj.integrate"),
        (lambda: hj.expect(jnp.sum, hj.Scored(np.eye(2), np.eye(2)), 8, key=0), "hj.bq"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
