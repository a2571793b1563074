"""Published test simulators, with the input distributions that their sources give."""

from functools import cache
from pathlib import Path

import numpy as np
from scipy import optimize, special, stats

from benchmarks.integrate.hard_parts import along
from benchmarks.integrate.integrands import NORMAL, SIMULATORS, UNIT, Problem, simulator


def with_mean(f, inputs):
    """The problem, with its mean from 2²² scrambled Sobol' points."""
    problem, net = Problem(f, inputs, np.nan), stats.qmc.Sobol(len(inputs), rng=0, bits=52)
    return problem._replace(mean=np.mean([f(problem.from_cube(net.random(2**17))).mean() for _ in range(32)]))


def sulfur():
    """The direct radiative forcing of sulfate aerosols: Charlson et al. (1992), with Penner et al.'s (1994) inputs."""
    medians = np.array([71, 0.5, 5.5, 5, 0.3, 1.7, 0.58, 0.39, 0.72])
    widths = np.log([1.15, 1.5, 1.5, 1.4, 1.3, 1.2, 1.4, 1.1, 1.2])
    constant = -0.5 * 1361 * 3e12 / 5.1e14 / 365
    inputs = [stats.lognorm(width, scale=median) for width, median in zip(widths, medians, strict=True)]
    return Problem(lambda x: constant * np.prod(x, axis=0), inputs, constant * np.prod(medians * np.exp(widths**2 / 2)))


def welch():
    """Welch et al. (1992)."""
    slopes = np.array([0, 5, 8, 0, 100, -3, 3, 0, -9, -1, -7, 0, 0, -4, 6, 0, -1, -3, -500, 0]) / 100

    def f(x):
        return 5 * x[11] / (1 + x[0]) + 5 * (x[3] - x[19]) ** 2 + 40 * x[18] ** 3 + x[12] ** 2 / 4 + slopes @ x

    return Problem(f, [stats.uniform(-0.5, 1)] * 20, 41 / 48)


def oakley_ohagan():
    """Oakley and O'Hagan (2004)."""
    a, b, c, *rows = np.loadtxt(Path(__file__).with_name("oakley_ohagan.txt"))
    matrix = np.array(rows)

    def f(x):
        return a @ x + b @ np.sin(x) + c @ np.cos(x) + (x * (matrix @ x)).sum(0)

    return Problem(f, [NORMAL] * 15, c.sum() * np.exp(-0.5) + matrix.trace())


# The simulators below were chosen in advance, and written only after tuning had ended.


def lognormal(mean, sd):
    variance = np.log1p((sd / mean) ** 2)
    return stats.lognorm(np.sqrt(variance), scale=mean * np.exp(-variance / 2))


def hermite(nodes):
    z, weights = special.roots_hermitenorm(nodes)
    return z, weights / weights.sum()


def on_grid(f, rules):
    """The mean of f by the product of rules, each of nodes and weights."""
    mean = f(np.meshgrid(*(nodes for nodes, _ in rules), indexing="ij", sparse=True))
    for _, weights in reversed(rules):
        mean = mean @ weights
    return float(mean)


def in_scores(f, inputs, counts):
    """The mean of f by Gauss-Hermite rules in the inputs' normal scores. A count of 1 is for an input linear in f."""

    def rule(each, count):
        z, weights = hermite(count)
        nodes = np.where(z < 0, each.ppf(NORMAL.cdf(z)), each.isf(NORMAL.sf(z)))
        return nodes if count > 1 else np.array([each.mean()]), weights

    return on_grid(f, [rule(each, count) for each, count in zip(inputs, counts, strict=True)])


def steel_column():
    """A column's margin of stress: Kuschel and Rackwitz (1997), with the dimensions of Eldred et al. (2008).

    The mean is good to 1e-9 of the spread. It leaves out the pole at the buckling load, which has all but no mass.
    """
    scale = 9e4 * np.sqrt(6) / np.pi
    load = stats.gumbel_r(6e5 - np.euler_gamma * scale, scale)
    shape = optimize.brentq(lambda k: special.gamma(1 + 2 / k) / special.gamma(1 + 1 / k) ** 2 - 1 - 0.02**2, 10, 200)
    modulus = stats.weibull_min(shape, scale=210_000 / special.gamma(1 + 1 / shape))
    section = [lognormal(300, 3), lognormal(20, 2), lognormal(300, 5)]
    inputs = [lognormal(400, 35), stats.norm(5e5, 5e4), load, load, *section, stats.norm(30, 10), modulus]

    def f(x):
        strength, p1, p2, p3, b, d, h, deflection, e = x
        p, buckling = p1 + p2 + p3, np.pi**2 * e * b * d * h**2 / (2 * 7500**2)
        return strength - p * (1 / (2 * b * d) + deflection * buckling / (b * d * h * (buckling - p)))

    return Problem(f, inputs, in_scores(f, inputs, [1, 4, 16, 16, 3, 6, 4, 1, 10]))


class TruncatedGumbel(stats.rv_continuous):
    """The standard Gumbel distribution between the bounds `a` and `b`."""

    def _ends(self):
        return np.exp(-np.exp(-self.a)), np.exp(-np.exp(-self.b))

    def _pdf(self, x):
        low, high = self._ends()
        return np.exp(-x - np.exp(-x)) / (high - low)

    def _cdf(self, x):
        low, high = self._ends()
        return (np.exp(-np.exp(-x)) - low) / (high - low)

    def _ppf(self, u):
        low, high = self._ends()
        return -np.log(-np.log(low + u * (high - low)))


def flood():
    """A river's height above a dyke: Iooss and Lemaître (2015). The mean factorises, and is good to 1e-10."""
    flow = TruncatedGumbel(a=(500 - 1013) / 558, b=(3000 - 1013) / 558, name="truncated_gumbel")(1013, 558)
    friction = stats.truncnorm(-15 / 8, np.inf, 30, 8)
    ranges = [(49, 2), (54, 2), (55, 1), (4990, 20), (295, 10)]
    downstream, upstream, bank, length, width = (stats.triang(0.5, *each) for each in ranges)

    def f(x):
        q, ks, zv, zm, hd, cb, stretch, b = x
        return zv + (q / (b * ks * np.sqrt((zm - zv) / stretch))) ** 0.6 - hd - cb

    drop = stats.irwinhall(4, 3)  # upstream less downstream
    powers = [(flow, 0.6), (friction, -0.6), (width, -0.6), (length, 0.3)]
    height = np.prod([along(lambda v, power=power: v**power, each).mean for each, power in powers])
    height *= along(lambda v: v**-0.3, drop, 4, 6).mean
    inputs = [flow, friction, downstream, upstream, stats.uniform(7, 2), bank, length, width]
    return Problem(f, inputs, 50 + height - 8 - 55.5)


def damped_oscillator():
    """A secondary spring's RMS displacement: Igusa and Der Kiureghian (1985).

    The inputs are Der Kiureghian and De Stefano's (1991). The mean is good to 1e-9 of the spread.
    """
    means, variations = np.array([1.5, 0.01, 1, 0.01, 0.05, 0.02, 100]), np.array([1, 1, 2, 2, 4, 5, 1]) / 10
    inputs = [lognormal(*each) for each in zip(means, means * variations, strict=True)]

    def f(x):
        mp, ms, kp, ks, zp, zs, intensity = x
        wp, ws = np.sqrt(kp / mp), np.sqrt(ks / ms)
        wa, za = (wp + ws) / 2, (zp + zs) / 2
        resonance = zp * zs * (4 * za**2 + ((wp - ws) / wa) ** 2) + ms / mp * za**2
        return np.sqrt(np.pi * intensity * (zp * wp**3 + zs * ws**3) * wp / (16 * ws**3 * wa**4 * resonance))

    # The normal scores are turned so that the resonance, which needs a fine rule, lies along the first axis.
    widths, medians = np.sqrt(np.log1p(variations**2)), means / np.sqrt(1 + variations**2)
    turn = np.linalg.qr((widths[:4] * [[-1, 1, 1, -1], [-1, 1, 0, 0]]).T, mode="complete")[0]

    def turned(y):
        z = [*(sum(a * b for a, b in zip(row, y[:4], strict=True)) for row in turn), y[4], y[5], widths[6] / 4]
        return f([median * np.exp(width * each) for median, width, each in zip(medians, widths, z, strict=True)])

    fine = np.linspace(-8, 8, 129)
    rules = [(fine, special.softmax(-(fine**2) / 2)), *map(hermite, [6, 4, 4, 16, 16])]
    return Problem(f, inputs, on_grid(turned, rules))


def undamped_oscillator():
    """A margin of displacement under a pulse: Bucher and Bourgund (1990), with Gayton et al.'s (2003) inputs.

    The mean is good to 1e-10 of the spread, with the kinks at zero force and zero duration.
    """
    inputs = [stats.norm(*each) for each in [(1, 0.05), (1, 0.1), (0.1, 0.01), (0.5, 0.05), (1, 0.2), (1, 0.2)]]

    def swing(mass, stiffness, duration):
        return np.abs(2 / stiffness * np.sin(np.sqrt(stiffness / mass) * duration / 2))

    def f(x):
        return 3 * x[3] - np.abs(x[4]) * swing(x[0], x[1] + x[2], x[5])

    z, weights = hermite(16)
    rules = [(1 + 0.05 * z, weights), (1.1 + np.hypot(0.1, 0.01) * z, weights)]
    mean_swing = along(lambda t: on_grid(lambda y: swing(*y, t), rules), inputs[5], 0).mean
    return Problem(f, inputs, 1.5 - stats.foldnorm(5, scale=0.2).mean() * mean_swing)


def cantilever_beam():
    """The tip's displacement: Wu et al. (2001), with Surjanovic and Bingham's width of 4 and thickness of 2.

    The first input, the yield stress, has no effect on it. The mean is good to 1e-12 of the spread.
    """
    inputs = [stats.norm(40_000, 2000), stats.norm(2.9e7, 1.45e6), stats.norm(500, 100), stats.norm(1000, 100)]

    def f(x):
        return 4 * 100**3 / (x[1] * 4 * 2) * np.hypot(x[3] / 2**2, x[2] / 4**2)

    return Problem(f, inputs, in_scores(f, inputs, [1, 16, 16, 16]))


def friedman():
    """Friedman (1991). Five of the ten inputs have no effect. The mean is exact."""

    def f(x):
        return 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]

    sine = (np.euler_gamma + np.log(np.pi) - special.sici(np.pi)[1]) / np.pi
    return Problem(f, [UNIT] * 10, 10 * sine + 5 / 3 + 7.5)


def high_dimensional():
    """UQLab's function, as in Lüthen et al. (2021), with 50 inputs. The mean is good to 1e-12 of the spread."""
    d = 50
    k = np.arange(1, d + 1)
    lengths = np.where(k == 20, 2, 1)

    def f(x):
        pairs = x[0] * x[1] ** 2 + x[1] * x[3] - x[2] * x[4] + x[d // 2] + x[d // 2 - 1] * x[d // 2 + 3] ** 2
        return 3 + k @ (x**3 - 5 * x) / d + np.log(k @ (x**2 + x**4) / (3 * d)) + pairs

    # Frullani's integral, log s = ∫ (exp(-t) - exp(-ts)) d log t, turns the sum's logarithm into a product.
    u, weights = special.roots_sh_legendre(40)
    x = 1 + np.outer(lengths, u)
    terms, t = k[:, None] * (x**2 + x**4) / (3 * d), np.exp(np.arange(-20, 6, 0.1))
    centre = (terms @ weights).sum()
    transform = (np.exp(-np.multiply.outer(t, terms / centre)) @ weights).prod(1)
    logarithm = np.log(centre) + 0.1 * (np.exp(-t) - transform).sum()
    mean = 3 + k @ (x**3 - 5 * x) @ weights / d + logarithm + 8.5
    return Problem(f, [stats.uniform(1, length) for length in lengths], mean)


TUNING = {name: lambda name=name: simulator(name) for name in SIMULATORS}
TUNING |= {"sulfur": sulfur, "Welch": welch, "Oakley–O'Hagan": oakley_ohagan}
UNTUNED = {
    "steel column": steel_column,
    "flood": flood,
    "damped oscillator": damped_oscillator,
    "undamped oscillator": undamped_oscillator,
    "cantilever beam": cantilever_beam,
    "Friedman": friedman,
    "high-dimensional": high_dimensional,
}


@cache
def published(name):
    return (TUNING | UNTUNED)[name]()
