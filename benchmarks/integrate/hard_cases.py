"""Integrands on which an error bar is hard to get right, with known means: three in each of nine families.

`TUNING` may be used to tune `integrate`, and `UNTUNED` may not. Each maps a name to a cached `build(seed=0)` of a
`Case`. The seed changes only the draws of a `Scored` measure.
"""

import numpy as np
from scipy import special, stats

import herdjax as hj
from benchmarks.integrate.hard_parts import (
    EVENT,
    FAILING,
    HEAVY,
    LEVEL,
    MIXTURE,
    PEAK,
    PENALTY,
    SCORED,
    TABLE,
    Case,
    Moments,
    along,
    blend,
    builders,
    event,
    failing,
    log_normal,
    on_gaussian,
    over,
    product,
    total,
)
from benchmarks.integrate.hard_untuned import UNTUNED
from benchmarks.integrate.integrands import NORMAL, UNIT

__all__ = ["TUNING", "UNTUNED", "Case"]

DRAWS = 2000  # in a Scored measure


def softplus(x):
    return np.logaddexp(0, x)


def correlations(d, neighbours):
    return neighbours ** np.abs(np.subtract.outer(np.arange(d), np.arange(d)))


# Heavy-tailed inputs


def pareto_claim():
    """A claim with inflation and a handling cost. It has no variance."""
    mean = 1.8 / 0.8 * log_normal(0.03, 0.2).mean + 1.8 / 1.3
    inputs = [stats.pareto(1.8), stats.norm(0.03, 0.2)]
    return Case(HEAVY, lambda x: x[0] * np.exp(x[1]) + np.sqrt(x[0]), inputs, mean, np.inf, True)


def gust_drag():
    """Drag of either sign, quadratic in a Student-t gust."""
    gust, current = stats.t(5, 0.5), stats.t(3, -1)

    def drag(speed):
        return speed * np.hypot(1, speed)

    def f(x):
        return drag(x[0]) * np.exp(0.2 * x[1]) + np.arcsinh(x[2])

    moments = total(product(along(drag, gust), log_normal(0, 0.2)), along(np.arcsinh, current))
    return Case(HEAVY, f, [gust, NORMAL, current], *moments, True)


def lognormal_dose():
    """An exposure model: a product of powers with saturating uptake, over a background."""
    widths, powers = np.array([1.2, 0.6, 0.5, 0.25]), np.array([1, 1, 0.7, -0.75])
    inputs = [stats.lognorm(width) for width in [*widths, 1.0, 0.8]]

    def f(x):
        return np.exp(powers @ np.log(x[:4])) * x[4] / (1 + x[4]) + 0.1 * x[5]

    dose = product(log_normal(0, np.linalg.norm(widths * powers)), along(special.expit, NORMAL))
    return Case(HEAVY, f, inputs, *total(dose, log_normal(np.log(0.1), 0.8)), True)


# Events


def levee_overtopped():
    """Probability 0.01, along an axis. The second input has no effect."""
    flow = stats.gumbel_r(1013, 558)
    limit = flow.isf(0.01)
    return Case(EVENT, lambda x: 1.0 * (x[0] > limit), [flow, stats.uniform(49, 2)], *event(0.01), False)


def beam_yields():
    """Probability 0.001: stress passes strength, which is an oblique plane in the logarithms."""
    widths, powers = np.array([0.3, 0.05, 0.08, 0.06, 0.15]), np.array([1, 1, -1, -2, -1])
    safety = np.exp(NORMAL.isf(0.001) * np.linalg.norm(widths * powers))

    def f(x):
        load, span, breadth, depth, strength = x
        return 1.0 * (load * span / (breadth * depth**2) > safety * strength)

    return Case(EVENT, f, [stats.lognorm(width) for width in widths], *event(0.001), False)


def curved_limit_state():
    """Probability 0.049, beyond an oblique parabola in eight inputs."""

    def f(x):
        return 1.0 * (x.sum(0) / np.sqrt(8) > 1.85 - 0.15 * (x[0] - x[1]) ** 2 / 2)

    probability = along(lambda v: NORMAL.sf(1.85 - 0.15 * v**2), NORMAL).mean
    return Case(EVENT, f, [NORMAL] * 8, *event(probability), False)


# Rare levels


def plant_outage():
    """An outage of probability 0.005 multiplies one cost by 41."""

    def f(x):
        return (1 + 40 * x[0]) * np.exp(0.3 * x[1]) + np.sin(x[2]) + np.sqrt(x[3])

    cost = product(over([1, 41], [0.995, 0.005]), log_normal(0, 0.3))
    moments = total(cost, Moments.from_raw(0, -np.expm1(-2) / 2), Moments.from_raw(2 / 3, 1 / 2))
    return Case(LEVEL, f, [stats.bernoulli(0.005), NORMAL, NORMAL, UNIT], *moments, False)


def damage_state():
    """Four states, of which the dearest has probability 0.002."""
    shares, costs, size = [0.8, 0.17, 0.028, 0.002], np.array([1, 2.5, 12, 150]), stats.gamma(6, scale=0.5)
    inputs = [stats.rv_discrete(values=(range(4), shares)), size]
    moments = product(over(costs, shares), along(lambda s: s**0.8, size))
    return Case(LEVEL, lambda x: costs[np.int64(x[0])] * x[1] ** 0.8, inputs, *moments, False)


def pump_and_backup():
    """Output is lost when a pump and its backup are both down (0.006), and falls with a Poisson count of leaks."""
    leaks, head, counts = stats.poisson(0.05), stats.uniform(2, 3), np.arange(20)

    def f(x):
        return (1 - 0.1 * x[0] - 0.9 * x[0] * x[1]) * 0.6 ** x[2] * np.sqrt(x[3]) * x[4] + 0.05 * x[5]

    pumps = over([1, 0.9, 0], [0.96, 0.04 * 0.85, 0.04 * 0.15])
    flow = product(pumps, over(0.6**counts, leaks.pmf(counts)), along(np.sqrt, head), log_normal(0, 0.05))
    inputs = [stats.bernoulli(0.04), stats.bernoulli(0.15), leaks, head, stats.lognorm(0.05), NORMAL]
    return Case(LEVEL, f, inputs, *total(flow, Moments(0, 0.05)), False)


# Penalties that start in a tail


def late_delivery():
    """A fine that starts at the 98th percentile of the duration."""
    duration = stats.gamma(4)
    deadline = duration.isf(0.02)

    def cost(t):
        return np.sqrt(t) + 5 * np.maximum(t - deadline, 0) ** 1.5

    return Case(PENALTY, lambda x: cost(x[0]), [duration], *along(cost, duration, deadline), False)


def peak_demand():
    """A surcharge once a weighted sum of five demands is 2.3 standard deviations high."""
    shares, contrast = np.array([4, 3, 2, 2, 1]) / np.sqrt(34), np.array([0, 0, 1, -1, 0]) / np.sqrt(2)

    def cost(z):
        return 10 * np.exp(0.1 * z) + 60 * np.maximum(z - 2.3, 0)

    moments = total(along(cost, NORMAL, 2.3), along(np.tanh, NORMAL))
    return Case(PENALTY, lambda x: cost(shares @ x) + np.tanh(contrast @ x), [NORMAL] * 5, *moments, False)


def out_of_tolerance():
    """Rework that grows quadratically beyond 2.6 standard deviations on either side."""
    size, price, batch = stats.norm(25, 0.05), stats.uniform(0.8, 0.4), stats.uniform(5, 10)

    def rework(s):
        return 4e4 * np.maximum(np.abs(s - 25) - 0.13, 0) ** 2

    excess = along(lambda z: rework(25 + 0.05 * z), NORMAL, -2.6, 2.6)
    moments = total(product(excess, Moments(price.mean(), price.std())), along(np.log, batch))
    return Case(PENALTY, lambda x: rework(x[0]) * x[1] + np.log(x[2]), [size, price, batch], *moments, False)


# Likelihood-shaped peaks


def binomial_evidence():
    """37 successes in 400 trials, under a Beta(2, 2) prior."""
    ways = special.comb(400, 37)
    raw = [ways**k * special.beta(2 + 37 * k, 2 + 363 * k) / special.beta(2, 2) for k in (1, 2)]

    def f(x):
        return ways * x[0] ** 37 * (1 - x[0]) ** 363

    return Case(PEAK, f, [stats.beta(2, 2)], *Moments.from_raw(*raw), True)


def logistic_evidence():
    """A logistic regression's likelihood for 40 outcomes."""
    rng = np.random.default_rng(1)
    design = np.column_stack([np.ones(40), rng.normal(0.5, 1, size=40)])
    signs = np.where(rng.random(40) < special.expit(design @ [-0.7, 1.4]), 1, -1)

    def f(x):
        return np.exp(-softplus(-(signs[:, None] * design) @ x).sum(0))

    return Case(PEAK, f, [stats.norm(0, 1.5)] * 2, *on_gaussian(f, np.zeros(2), 1.5**2 * np.eye(2)), True)


def regression_evidence():
    """A linear regression's likelihood, with five correlated predictors and twelve observations."""
    rng = np.random.default_rng(2)
    design = rng.normal(size=(12, 5)) @ np.linalg.cholesky(correlations(5, 0.6)).T
    observed = design @ [0.8, -0.5, 0, 1.1, 0.3] + rng.normal(size=12)

    def moment(k):
        cov = np.eye(12) + k * design @ design.T
        return np.exp(-k * observed @ np.linalg.solve(cov, observed) / 2) / np.sqrt(np.linalg.det(cov))

    def f(x):
        return np.exp(-(((design @ x).T - observed) ** 2).sum(-1) / 2)

    return Case(PEAK, f, [NORMAL] * 5, *Moments.from_raw(moment(1), moment(2)), True)


# Failing regions. The mean and the spread are those of the function without its failures.


def diverges_under_load():
    """No result for the top 7% of loads, where the deflection is largest."""
    inputs = [stats.lognorm(0.4), stats.lognorm(0.15)]
    limit = inputs[0].isf(0.07)
    f = failing(lambda x: x[0] ** 1.5 / x[1], lambda x: x[0] > limit)
    return Case(FAILING, f, inputs, *log_normal(0, np.hypot(1.5 * 0.4, 0.15)), True)


def runaway_corner():
    """No result in an oblique corner of a box (12%), where a reaction is fastest."""
    rates = np.array([1.4, 1.1, 0.8, -0.6, 0.3, -0.2])
    f = failing(lambda x: np.exp(rates @ x), lambda x: x[:3].sum() > 2.1)
    moments = Moments.from_raw(*(special.exprel(k * rates).prod() for k in (1, 2)))
    return Case(FAILING, f, [UNIT] * 6, *moments, True)


def resonance_gap():
    """No result in an inner band of frequencies (10%), which hides the top of a resonance."""
    ratio, force = stats.uniform(0.4, 1.4), stats.weibull_min(4)

    def response(r):
        return 1 / np.hypot(1 - r**2, 0.3 * r)

    f = failing(lambda x: response(x[0]) * x[1] + 0.2 * x[2], lambda x: abs(x[0] - 1) < 0.07)
    moments = total(product(along(response, ratio), Moments(force.mean(), force.std())), Moments(0, 0.2))
    return Case(FAILING, f, [ratio, force, NORMAL], *moments, True)


# Heavy-tailed tables. The truth is the sum over the rows.


def table(f, rows, log_or_smooth, weights=None):
    return Case(TABLE, f, hj.Empirical(rows, weights), *over(f(rows.T), weights), log_or_smooth)


def claims_table():
    """10,000 Pareto claims, each paid above its own deductible."""
    rng = np.random.default_rng(3)
    rows = np.column_stack([2 * rng.pareto(1.7, 10_000), rng.uniform(0.2, 2, 10_000)])
    return table(lambda x: np.maximum(x[0] - x[1], 0), rows, False)


def returns_table():
    """50,000 days of eight correlated t(3) returns, in per cent, for a book with an option on their mean."""
    rng = np.random.default_rng(4)
    rows = rng.multivariate_normal(np.zeros(8), correlations(8, 0.6), 50_000, method="cholesky")
    rows /= np.sqrt(rng.chisquare(3, (50_000, 1)) / 3)
    holdings = np.array([0.3, 0.2, -0.1, 0.15, 0.1, -0.05, 0.25, 0.15])
    return table(lambda x: holdings @ x - 3 * softplus(-x.mean(0) - 1), rows, True)


def firms_table():
    """A weighted survey of 20,000 firms with log-normal sizes, and their Cobb-Douglas output."""
    rng = np.random.default_rng(5)
    logs = rng.multivariate_normal(np.zeros(4), correlations(4, 0.7), 20_000, method="cholesky")
    rows, weights = np.exp(logs * [1.9, 1.4, 1.6, 0.3]), rng.gamma(3, size=20_000)
    return table(lambda x: x[3] * x[0] ** 0.35 * x[1] ** 0.5 * x[2] ** 0.15, rows, True, weights)


# Mixtures


def contaminated_sensor():
    """2% of readings come from a uniform band far above the rest."""

    def damage(t):
        return softplus(t - 1) ** 1.5

    measure = hj.Mixture([0.98, 0.02], [hj.Gaussian(0.0, 1.0), hj.Uniform(8.0, 12.0)])
    moments = blend([0.98, 0.02], [along(damage, NORMAL), along(damage, stats.uniform(8, 4))])
    return Case(MIXTURE, lambda x: damage(x[0]), measure, *moments, True)


def three_sea_states():
    """Correlated components, with a storm of weight 0.01 far from the others."""
    weights, means = [0.7, 0.29, 0.01], np.array([[0, 0, 0], [2, 1, -1], [9, 7, 4]], float)
    covs = np.array([0.4 * correlations(3, 0.5), 0.7 * correlations(3, -0.4), 1.5 * correlations(3, 0.8)])

    def f(x):
        return np.sqrt(4 + x[0] ** 2 + x[1] ** 2) * np.exp(0.15 * x[2]) + np.sin(x[1])

    moments = blend(weights, [on_gaussian(f, *component, nodes=51) for component in zip(means, covs, strict=True)])
    return Case(MIXTURE, f, hj.GaussianMixture(weights, means, covs), *moments, True)


def credit_regimes():
    """Six uncorrelated factors, which are lower and wider in a regime of weight 0.04."""
    weights, means = [0.96, 0.04], np.array([np.zeros(6), [-4, -3, -3.5, -2, 1, -2.5]])
    variances = np.array([np.ones(6), [2, 3, 2, 1.5, 1, 2.5]])
    loadings = np.array([[-0.4, -0.3, -0.2, -0.2, 0.1, -0.1], [0.05, -0.1, 0, 0.1, 0.15, -0.05]])

    def loss(y):
        return special.expit(y[0] - 3) * np.exp(y[1])

    components = zip(means, variances, strict=True)
    parts = [on_gaussian(loss, loadings @ mean, loadings * spread @ loadings.T) for mean, spread in components]
    measure = hj.GaussianMixture(weights, means, variances)
    return Case(MIXTURE, lambda x: loss(loadings @ x), measure, *blend(weights, parts), True)


# Scored. The truth is the density's, not the draws'.


def two_modes(seed):
    """Exact draws of two separate modes, of weights 0.85 and 0.15 and unequal widths."""
    rng = np.random.default_rng([seed, 6])
    weights, means, widths = np.array([0.85, 0.15]), np.array([[-2, 0], [4, 3]]), np.array([1, 0.6])
    mode = rng.choice(2, DRAWS, p=weights)
    draws = means[mode] + widths[mode, None] * rng.normal(size=(DRAWS, 2))
    z = (draws[:, None] - means) / widths[:, None]
    shares = special.softmax(np.log(weights / widths**2) - (z**2).sum(-1) / 2, axis=1)
    scores = -np.einsum("nk,nkd->nd", shares / widths, z)

    def f(x):
        return softplus(x[0]) + np.cos(x[1])

    parts = [on_gaussian(f, mean, width**2 * np.eye(2)) for mean, width in zip(means, widths, strict=True)]
    return Case(SCORED, f, hj.Scored(draws, scores), *blend(weights, parts), True)


def funnel(seed):
    """Exact draws of v ~ N(0, 1.5²) and three effects of variance exp(v)."""
    z = np.random.default_rng([seed, 7]).normal(size=(DRAWS, 4))
    v = 1.5 * z[:, :1]
    effects = np.exp(v / 2) * z[:, 1:]
    scores = np.hstack([-v / 1.5**2 + (z[:, 1:] ** 2 - 1).sum(1, keepdims=True) / 2, -effects * np.exp(-v)])

    def g(v, pooled):
        return special.expit(v) + np.log1p(pooled**2)

    def f(x):
        return g(x[0], x[1:].sum(0) / np.sqrt(3))

    moments = on_gaussian(lambda y: g(y[0], np.exp(y[0] / 2) * y[1]), np.zeros(2), np.diag([1.5**2, 1]), nodes=1000)
    return Case(SCORED, f, hj.Scored(np.hstack([v, effects]), scores), *moments, True)


def biased_rates(seed):
    """The logarithms of three gamma rates, drawn from a normal approximation that is too high and too wide."""
    shapes = np.array([4, 8, 6])
    draws = np.log(shapes) + (0.3 + 1.3 * np.random.default_rng([seed, 8]).normal(size=(DRAWS, 3))) / np.sqrt(shapes)

    def power(shape, exponent):
        return Moments.from_raw(special.poch(shape, exponent), special.poch(shape, 2 * exponent))

    def f(x):
        return 4 * np.exp(x[0] - x[1]) + np.exp(x[2] / 2)

    moments = total(product(Moments(4, 0), power(4, 1), power(8, -1)), power(6, 0.5))
    return Case(SCORED, f, hj.Scored(draws, shapes - np.exp(draws)), *moments, True)


TUNING = builders(
    *(pareto_claim, gust_drag, lognormal_dose),
    *(levee_overtopped, beam_yields, curved_limit_state),
    *(plant_outage, damage_state, pump_and_backup),
    *(late_delivery, peak_demand, out_of_tolerance),
    *(binomial_evidence, logistic_evidence, regression_evidence),
    *(diverges_under_load, runaway_corner, resonance_gap),
    *(claims_table, returns_table, firms_table),
    *(contaminated_sensor, three_sea_states, credit_regimes),
    *(two_modes, funnel, biased_rates),
)
