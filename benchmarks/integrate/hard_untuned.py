"""The hard cases that were written only after tuning had ended, from the parts in hard_parts.py.

They were fixed before `integrate` was run on any of them. Do not tune on them, or change one because of its result.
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
from benchmarks.integrate.integrands import NORMAL

DRAWS = 1500  # in a Scored measure


def plain(distribution):
    return Moments(float(distribution.mean()), float(distribution.std()))


def on_square(g, nodes=300):
    """Of a smooth g of columns (2, n) on the unit square, by a Gauss-Legendre product rule."""
    x, weights = special.roots_sh_legendre(nodes)
    return over(g(np.stack(np.meshgrid(x, x)).reshape(2, -1)), np.outer(weights, weights).ravel())


# Heavy-tailed inputs


def storm_runoff():
    """The curve-number runoff of a Fréchet rainfall."""
    rain = stats.invweibull(2.8, scale=40)

    def runoff(depth):
        return depth**2 / (depth + 90)

    return Case(HEAVY, lambda x: runoff(x[0]), [rain], *along(runoff, rain), True)


def queue_delay():
    """Pollaczek and Khinchine's delay, with a log-logistic service time. It has no variance."""
    service, arrivals, load = stats.fisk(3.4), stats.gamma(8, scale=0.05), stats.uniform(0.3, 0.5)
    mean = service.mean() + arrivals.mean() * service.moment(2) * np.log(0.7 / 0.2)

    def f(x):
        return x[0] + x[1] * x[0] ** 2 / (2 * (1 - x[2]))

    return Case(HEAVY, f, [service, arrivals, load], float(mean), np.inf, True)


def robust_loss():
    """A pseudo-Huber loss over six Student-t residuals, times an uncertain price."""
    residuals = [stats.t(df, 0.3, scale) for df, scale in [(3, 1.5), (3.5, 1), (4, 1), (4, 0.5), (6, 0.7), (8, 0.3)]]
    price = stats.triang(0.3, 0.7, 0.8)

    def loss(r):
        return np.hypot(1, r) - 1

    moments = product(total(*(along(loss, each) for each in residuals)), plain(price))
    return Case(HEAVY, lambda x: loss(x[:6]).sum(0) * x[6], [*residuals, price], *moments, True)


# Events


def near_miss():
    """Probability 0.03: a position falls within a ball that is off its mean."""
    centre = np.array([1.2, -0.9, 0.6])
    reach = stats.ncx2(3, centre @ centre).ppf(0.03)
    return Case(EVENT, lambda x: 1.0 * (((x.T - centre) ** 2).sum(-1) < reach), [NORMAL] * 3, *event(0.03), False)


def warranty_claim():
    """Probability 0.008: the first of four parts wears out within the warranty."""
    lives = [stats.weibull_min(shape, scale=scale) for shape, scale in [(2, 30), (3, 14), (1.5, 400), (4, 12)]]
    probability = 1 - np.prod([life.sf(2) for life in lives])
    return Case(EVENT, lambda x: 1.0 * (x.min(0) < 2), lives, *event(probability), False)


def schedule_overrun():
    """Probability 0.002: the longer of two chains of three tasks passes the deadline."""
    tasks = [stats.gamma(shape) for shape in (2, 5, 3, 1.5, 4, 3)]
    probability = 1 - stats.gamma(10).cdf(22) * stats.gamma(8.5).cdf(22)

    def f(x):
        return 1.0 * (np.maximum(x[:3].sum(0), x[3:].sum(0)) > 22)

    return Case(EVENT, f, tasks, *event(probability), False)


# Rare levels


def scrapped_board():
    """A board with two or more bad joints of twelve (0.006) is scrapped, and one with one is reworked."""
    joints, hours, freight, counts = stats.binom(12, 0.01), stats.weibull_min(2.5), stats.beta(2, 5), np.arange(13)

    def cost(bad):
        return np.where(bad >= 2, 55, 2 + 1.5 * bad)

    making = product(over(cost(counts), joints.pmf(counts)), along(lambda t: 1 + np.log1p(t), hours))

    def f(x):
        return cost(x[0]) * (1 + np.log1p(x[1])) + 3 * x[2]

    return Case(LEVEL, f, [joints, hours, freight], *total(making, along(lambda u: 3 * u, freight)), False)


def retried_request():
    """A geometric number of attempts, with a wait that triples up to the fifth."""
    attempts, trip, counts = stats.geom(0.88), stats.invgauss(0.2), np.arange(1, 40)

    def waits(count):
        return 3.0 ** (np.minimum(count, 5) - 1)

    moments = product(over(waits(counts), attempts.pmf(counts)), along(lambda t: np.hypot(0.1, t), trip))
    return Case(LEVEL, lambda x: waits(x[0]) * np.hypot(0.1, x[1]), [attempts, trip], *moments, False)


def poor_metaboliser():
    """A drug's trough level. Two copies of an allele (0.0036) all but stop its clearance."""
    copies, activity = stats.binom(2, 0.06), np.array([1, 0.75, 0.08])
    uptake, dose = stats.beta(12, 4), stats.uniform(0.9, 0.2)

    def trough(level, z):
        return 1 / np.expm1(1.2 * activity[np.int64(level)] * np.exp(0.2 * z[0] - 0.1 * z[1]))

    parts = [on_gaussian(lambda z, level=level: trough(level, z), np.zeros(2), np.eye(2)) for level in range(3)]
    moments = product(blend(copies.pmf(range(3)), parts), plain(uptake), plain(dose))
    inputs = [NORMAL, NORMAL, copies, uptake, dose]
    return Case(LEVEL, lambda x: trough(x[2], x[:2]) * x[3] * x[4], inputs, *moments, False)


# Penalties that start in a tail


def reinstated_layer():
    """A commission, and a capped layer that attaches at the 97.5th percentile of a product of three factors."""
    widths = np.array([0.4, 0.3, 0.15])
    loss = stats.lognorm(np.linalg.norm(widths))
    attachment = loss.isf(0.025)

    def paid(amount):
        return 0.1 * amount + 4 * np.clip(amount - attachment, 0, 2)

    moments = along(paid, loss, attachment, attachment + 2)
    return Case(PENALTY, lambda x: paid(x.prod(0)), [stats.lognorm(width) for width in widths], *moments, False)


def frost_damage():
    """A harvest's value, less damage that starts in the coldest 1% of springs and saturates."""
    coldest, water = stats.logistic(4, 1.1), stats.gamma(5, scale=0.3)
    onset = coldest.ppf(0.01)

    def value(t):
        return 10 + np.tanh((t - 4) / 5) + 25 * np.expm1(np.minimum(t - onset, 0) / 1.5)

    def growth(w):
        return w / (0.15 + w)

    moments = product(along(value, coldest, onset), along(growth, water))
    return Case(PENALTY, lambda x: value(x[0]) * growth(x[1]), [coldest, water], *moments, False)


def overloaded_feeders():
    """Losses on four feeders, each with its own fine beyond a rating that is seldom passed."""
    loads = [stats.rayleigh(scale=scale) for scale in (1, 0.8, 1.3, 0.6)]
    ratings = np.array([load.isf(p) for load, p in zip(loads, (0.01, 0.003, 0.005, 0.02), strict=True)])

    def cost(load, rating):
        return 0.3 * load**1.8 + 40 * np.log1p(np.maximum(load - rating, 0))

    terms = [along(lambda v, r=r: cost(v, r), load, r) for load, r in zip(loads, ratings, strict=True)]
    return Case(PENALTY, lambda x: cost(x.T, ratings).sum(-1), loads, *total(*terms), False)


# Likelihood-shaped peaks


def lighthouse():
    """A Cauchy likelihood for a position from seven flashes, under a wide prior."""
    flashes, prior = np.array([2.1, 2.9, 3.3, 3.4, 4.6, -1.5, 9.0]), stats.norm(0, 6)

    def likelihood(position):
        return (1 / (1 + np.subtract.outer(position, flashes) ** 2)).prod(-1)

    return Case(PEAK, lambda x: likelihood(x[0]), [prior], *along(likelihood, prior, *flashes), True)


def enzyme_evidence():
    """A Michaelis-Menten curve's likelihood for eight rates: a curved ridge in a box."""
    substrate = np.array([0.1, 0.2, 0.4, 0.7, 1, 1.5, 2.5, 4])
    rates = 1.7 * substrate / (0.9 + substrate) + 0.12 * np.random.default_rng(11).normal(size=8)

    def f(x):
        fitted = np.multiply.outer(x[0], substrate) / np.add.outer(x[1], substrate)
        return np.exp(-(((fitted - rates) / 0.12) ** 2).sum(-1) / 2)

    moments = on_square(lambda u: f([0.5 + 3 * u[0], 0.1 + 2.9 * u[1]]))
    return Case(PEAK, f, [stats.uniform(0.5, 3), stats.uniform(0.1, 2.9)], *moments, True)


def ward_counts():
    """The Poisson likelihood of four wards' infections, under gamma priors on their rates."""
    counts, exposures = np.array([7, 2, 15, 0]), np.array([3, 2.5, 4, 1.5])

    def moment(k):
        integrals = special.gamma(2 + k * counts) / (1 + k * exposures) ** (2 + k * counts)
        return (integrals * (exposures**counts / special.factorial(counts)) ** k).prod()

    def f(x):
        return stats.poisson.pmf(counts, x.T * exposures).prod(-1)

    return Case(PEAK, f, [stats.gamma(2)] * 4, *Moments.from_raw(moment(1), moment(2)), True)


# Failing regions. The mean and the spread are those of the function without its failures.


def stalled_settling():
    """No result for the slowest 8% of flows, where a tank's residence time is longest."""
    flow, volume, warmth = stats.gamma(5, scale=0.4), stats.uniform(8, 4), stats.norm(15, 4)
    limit = flow.ppf(0.08)
    f = failing(lambda x: x[1] / x[0] * 1.05 ** (x[2] - 20), lambda x: x[0] < limit)
    moments = product(plain(stats.invgamma(5, scale=2.5)), plain(volume), log_normal(*np.log(1.05) * np.array([-5, 4])))
    return Case(FAILING, f, [flow, volume, warmth], *moments, True)


def tangled_mesh():
    """No result when five shape parameters are together far from nominal (11%), in any direction."""
    f = failing(lambda x: (1 + 0.15 * (x**2).sum(0)) ** 1.5, lambda x: (x**2).sum() > 9)
    return Case(FAILING, f, [NORMAL] * 5, *along(lambda q: (1 + 0.15 * q) ** 1.5, stats.chi2(5)), True)


def equal_rates():
    """Bateman's yield of a daughter product, with no result where the two rates nearly agree (15%)."""

    def daughter(x):
        return 2 * x[0] * np.exp(-2 * x[0]) * special.exprel(2 * (x[0] - x[1]))

    f = failing(daughter, lambda x: abs(x[0] - x[1]) < 0.16)
    return Case(FAILING, f, [stats.uniform(0.1, 2)] * 2, *on_square(lambda u: daughter(0.1 + 2 * u), 40), True)


# Heavy-tailed tables. The truth is the sum over the rows.


def table(f, rows, log_or_smooth, weights=None):
    return Case(TABLE, f, hj.Empirical(rows, weights), *over(f(rows.T), weights), log_or_smooth)


def towns_table():
    """15,000 towns with nearly Zipfian populations, and the length of road that each needs."""
    rows = np.round(500 * (1 + np.random.default_rng(12).pareto(1.2, (15_000, 1))))
    return table(lambda x: 0.02 * x[0] ** 0.83 + np.log(x[0]), rows, True)


def transfers_table():
    """30,000 file transfers: a size, a bandwidth and a round trip. The slower of two limits sets the time."""
    rng = np.random.default_rng(13)
    sizes = 5 * rng.weibull(0.4, 30_000)
    rows = np.column_stack([sizes, rng.choice([10, 50, 200], 30_000, p=[0.2, 0.5, 0.3]), rng.wald(0.05, 0.04, 30_000)])
    return table(lambda x: 3 * x[2] + x[0] / np.minimum(x[1], 4 / x[2]), rows, False)


def gauges_table():
    """25,000 days of rain at six gauges, often dry, with recent days weighted more, and the river's response."""
    rng = np.random.default_rng(14)
    scores = 0.8 * rng.normal(size=(25_000, 1)) + 0.6 * rng.normal(size=(25_000, 6))
    rows = stats.genpareto(0.3, scale=6).isf(np.minimum(NORMAL.sf(scores) / 0.45, 1))
    areas = np.array([0.3, 0.25, 0.15, 0.15, 0.1, 0.05])
    return table(lambda x: (2 + areas @ x) ** 1.3, rows, True, np.exp(np.linspace(-1, 0, 25_000)))


# Mixtures


def homes_near_a_stack():
    """Exposure to a plume in a town, a suburb, and a hamlet of weight 0.015 beside the stack."""
    weights = [0.685, 0.3, 0.015]
    boxes = np.array([[[0, 0], [3, 2]], [[2, 1], [6, 5]], [[8, 6], [9, 6.5]]], float)

    def f(x):
        return 50 / (1 + (x[0] - 9) ** 2 + 2 * (x[1] - 7) ** 2)

    parts = [on_square(lambda u, a=low, b=high: f((a + u.T * (b - a)).T), 40) for low, high in boxes]
    measure = hj.Mixture(weights, [hj.Uniform(*box) for box in boxes])
    return Case(MIXTURE, f, measure, *blend(weights, parts), True)


def jolted_mount():
    """Wear from vibration in five axes. The components share a centre, and the rarest is seven times as wide."""
    weights, widths = [0.88, 0.1, 0.02], np.array([1, 2.2, 7])

    def wear(energy):
        return (1 + energy) ** 0.75

    parts = [along(wear, stats.chi2(5, scale=width**2)) for width in widths]
    measure = hj.GaussianMixture(weights, np.zeros((3, 5)), widths[:, None, None] ** 2 * np.eye(5))
    return Case(MIXTURE, lambda x: wear((x**2).sum(0)), measure, *blend(weights, parts), True)


def patient_groups():
    """The cost of a stay, from four markers in five groups of patients, the sickest of weight 0.008."""
    rng = np.random.default_rng(15)
    weights = [0.5, 0.3, 0.15, 0.042, 0.008]
    means = np.array([[0, 0, 0, 0], [1, -1, 0.5, 0], [-1, 2, 1, 1], [3, 2, -2, 2], [6, 5, -3, 5]], float)
    roots = 0.3 * rng.normal(size=(5, 4, 4))
    covs = roots @ roots.transpose(0, 2, 1) + 0.2 * np.eye(4)
    indices = np.array([[0.25, 0.15, -0.1, 0.15], [0.3, -0.5, 0.6, 0.2]])

    def cost(y):
        return np.exp(y[0]) * (2 + np.arctan(y[1]))

    parts = [on_gaussian(cost, indices @ m, indices @ cov @ indices.T) for m, cov in zip(means, covs, strict=True)]
    measure = hj.GaussianMixture(weights, means, covs)
    return Case(MIXTURE, lambda x: cost(indices @ x), measure, *blend(weights, parts), True)


# Scored. The truth is the density's, not the draws'.


def three_periods(seed):
    """Exact draws of three logistic modes, the farthest of weight 0.05."""
    rng = np.random.default_rng([seed, 16])
    weights, centres, widths = np.array([0.65, 0.3, 0.05]), np.array([0, 4, 12]), np.array([0.4, 0.25, 0.5])
    mode = rng.choice(3, DRAWS, p=weights)
    draws = rng.logistic(centres[mode], widths[mode])[:, None]
    shares = special.softmax(np.log(weights) + stats.logistic.logpdf(draws, centres, widths), axis=1)
    scores = -(shares * np.tanh((draws - centres) / (2 * widths)) / widths).sum(1, keepdims=True)

    def axis(t):
        return (4 + t**2) ** (2 / 3)

    parts = [along(axis, stats.logistic(*each)) for each in zip(centres, widths, strict=True)]
    return Case(SCORED, lambda x: axis(x[0]), hj.Scored(draws, scores), *blend(weights, parts), True)


def banana(seed):
    """Exact draws of a curved ridge."""
    z = np.random.default_rng([seed, 17]).normal(size=(DRAWS, 2))

    def bend(z):
        return np.stack([z[0], 0.7 * (z[0] ** 2 - 1) + 0.4 * z[1]])

    def f(x):
        return np.sqrt(1 + (x[0] - 0.5) ** 2 + x[1] ** 2)

    scores = np.column_stack([-z[:, 0] + 1.4 * z[:, 0] * z[:, 1] / 0.4, -z[:, 1] / 0.4])
    moments = on_gaussian(lambda z: f(bend(z)), np.zeros(2), np.eye(2), nodes=401)
    return Case(SCORED, f, hj.Scored(bend(z.T).T, scores), *moments, True)


def metropolis_chain(seed):
    """Every fifth state of a random walk on a t(7) density in six dimensions, with its repeats."""
    rng = np.random.default_rng([seed, 18])
    state, states = rng.normal(size=6), []
    for step, threshold in zip(rng.normal(size=(6 * DRAWS, 6)), rng.exponential(size=6 * DRAWS), strict=True):
        proposal = state + step
        if 6.5 * np.log((7 + proposal @ proposal) / (7 + state @ state)) < threshold:
            state = proposal
        states.append(state)
    draws = np.array(states[DRAWS::5])
    scores = -13 * draws / (7 + (draws**2).sum(1, keepdims=True))
    contrast = np.array([0.5, -0.4, 0.3, 0.2, 0.2, -0.1])

    def risk(y):
        return special.ndtr(y - 1)

    moments = along(risk, stats.t(7, scale=np.linalg.norm(contrast)))
    return Case(SCORED, lambda x: risk(contrast @ x), hj.Scored(draws, scores), *moments, True)


UNTUNED = builders(
    *(storm_runoff, queue_delay, robust_loss),
    *(near_miss, warranty_claim, schedule_overrun),
    *(scrapped_board, retried_request, poor_metaboliser),
    *(reinstated_layer, frost_damage, overloaded_feeders),
    *(lighthouse, enzyme_evidence, ward_counts),
    *(stalled_settling, tangled_mesh, equal_rates),
    *(towns_table, transfers_table, gauges_table),
    *(homes_near_a_stack, jolted_mount, patient_groups),
    *(three_periods, banana, metropolis_chain),
)
