"""How often `bq`'s 95% interval holds under jit, and how wide it is.

    python -m benchmarks.pipelines.error_bars_bq [tuning | held_out] [none | fit]

Each cell is one measure, one kind of points and one family of functions. The held-out functions, dimensions and seeds
played no part in tuning. "none" is `bq(None, ...)`, and "fit" is `bq` with `fit(RBF(), ...)`.
"""

import sys
from typing import NamedTuple

import jax
import numpy as np
from scipy import special, stats

import herdjax as hj
from benchmarks.harness import report

DESIGNS, FUNCTIONS = 5, 12  # for each cell: sets of points, and functions on each
LEAST_HITS = 10


class Suite(NamedTuple):
    seed: int
    cases: list  # of the measure's kind, its dimension and the number of points
    profiles: dict  # for each family, functions of a standardised projection t and a shift c
    peak: object  # of one coordinate's distance from the peak, in widths


SUITES = {
    "tuning": Suite(
        0,
        [("Gaussian", 2, 64), ("Gaussian", 8, 64), ("Gaussian", 16, 128), ("box", 4, 64)],
        {
            "smooth": [
                lambda t, c: np.logaddexp(0, 2 * (t + c)),
                lambda t, c: np.exp(0.5 * t + c),
                lambda t, c: special.expit(1.5 * t + c),
                lambda t, c: np.cos(t + 2 * c),
            ],
            "kinks": [lambda t, c: np.maximum(t - c, 0), lambda t, c: np.abs(t - c)],
            "steps": [lambda t, c: t / 2 + (t > c), lambda t, c: np.floor(t + c)],
            "single inputs": [lambda t, c: np.sin(2 * t + c), lambda t, c: np.abs(t - c), lambda t, c: (t + c) ** 3],
        },
        lambda r: np.exp(-(r**2) / 2),
    ),
    "held_out": Suite(
        1,
        [("Gaussian", 1, 64), ("Gaussian", 3, 64), ("Gaussian", 6, 128), ("Gaussian", 10, 80), ("Gaussian", 20, 160)]
        + [("box", 2, 64), ("box", 7, 64)],
        {
            "smooth": [
                lambda t, c: np.tanh(0.8 * t + c),
                lambda t, c: special.log_ndtr(t + 1 + c),
                lambda t, c: np.sqrt(1 + (t - 2 * c) ** 2),
                lambda t, c: np.sin(0.9 * t + c) + 0.2 * t**2,
            ],
            "kinks": [lambda t, c: np.clip(t + c, -0.5, 1), lambda t, c: np.maximum(np.exp(0.4 * t + c / 3) - 1, 0)],
            "steps": [lambda t, c: np.cos(t) * np.sign(t - c), lambda t, c: np.exp(0.3 * t) * (t < c)],
            "single inputs": [
                lambda t, c: np.exp(0.7 * t + c),
                lambda t, c: t + (t > c),
                lambda t, c: np.cos(3 * t + c),
            ],
        },
        lambda r: 1 / (1 + r**2 / 2),
    ),
}
FAMILIES = ("smooth", "kinks", "steps", "events", "single inputs", "peaks")


class Problems:
    """Random functions of independent standardised inputs, with their means and standard deviations."""

    def __init__(self, suite, kind, dim, n):
        self.suite, self.dim, self.n, self.is_box = suite, dim, n, kind == "box"
        edge = 3**0.5 if self.is_box else 9.0
        self.measure = hj.Uniform(np.full(dim, -edge), edge) if self.is_box else hj.Gaussian(np.zeros(dim), 1.0)
        self.nodes = edge * (2 * (np.arange(40_000) + 0.5) / 40_000 - 1)
        self.masses = special.softmax(0 * self.nodes if self.is_box else -(self.nodes**2) / 2)
        self.rows = edge * (2 * stats.qmc.Sobol(dim, seed=0).random_base2(17) - 1) if self.is_box else None

    def draw(self, family, index, points, rng):
        """The values at the points, the mean and the standard deviation."""
        if family == "peaks":
            return self._peak(points, rng)
        direction, shift = rng.normal(size=self.dim), 0.6 * rng.normal()
        if family == "single inputs":
            direction = np.eye(self.dim)[rng.integers(self.dim)]
        direction /= np.linalg.norm(direction)
        nodes, masses = self.nodes, self.masses
        if self.is_box and family != "single inputs":
            nodes, masses = self.rows @ direction, np.full(len(self.rows), 1 / len(self.rows))
        if family == "events":
            chance = rng.uniform(LEAST_HITS, 2 * LEAST_HITS) / self.n
            shift = np.quantile(nodes, 1 - chance) if self.is_box else -special.ndtri(chance)
        profiles = [lambda t, c: 1.0 * (t > c)] if family == "events" else self.suite.profiles[family]
        profile = profiles[index % len(profiles)]
        everywhere = profile(nodes, shift)
        mean = masses @ everywhere
        return profile(points @ direction, shift), mean, (masses @ (everywhere - mean) ** 2) ** 0.5

    def _peak(self, points, rng):
        centre, width = 0.5 * rng.normal(size=self.dim), rng.uniform(0.35, 0.7) * self.dim**0.5
        factors = self.suite.peak((self.nodes[::10, None] + 4.5 * np.diff(self.nodes[:2]) - centre) / width)
        masses = self.masses.reshape(-1, 10).sum(1)
        mean, square = (masses @ factors).prod(), (masses @ factors**2).prod()
        return self.suite.peak((points - centre) / width).prod(1), mean, (square - mean**2) ** 0.5


def designs(measure, n, seed):
    keys = jax.random.split(jax.random.key(seed), DESIGNS)
    return {
        "sbq": [hj.sbq(None, measure, n, key=key).points for key in keys],
        "cubature": [hj.cubature(measure, n).points] * DESIGNS,
        "random": [measure.sample(n, key) for key in keys],
    }


def problems(suite, kind, dim, n):
    """The measure, and for each kind of points and family a list of (points, values, means, deviations)."""
    source, rng, cells = Problems(suite, kind, dim, n), np.random.default_rng([suite.seed, dim]), {}
    for name, sets in designs(source.measure, n, suite.seed).items():
        for family in FAMILIES:
            cells[name, family] = [
                (
                    points,
                    *map(np.array, zip(*(source.draw(family, i, points, rng) for i in range(FUNCTIONS)), strict=True)),
                )
                for points in np.asarray(sets, float)
            ]
    return source.measure, cells


def estimator(kernel, measure):
    def one(points, values):
        return hj.bq(None if kernel == "none" else hj.fit(hj.RBF(), points, values), measure, points, values)

    return jax.jit(lambda points, values: jax.lax.map(lambda row: one(points, row), values))


def judged(estimate, runs):
    """Errors and standard deviations, both in units of Monte Carlo's."""
    errors, stds = [], []
    for points, values, means, deviations in runs:
        found, unit = estimate(points, values), deviations / len(points) ** 0.5
        errors.append((np.asarray(found.mean) - means) / unit)
        stds.append(np.asarray(found.std) / unit)
    return np.concatenate(errors), np.concatenate(stds)


def summary(results):
    errors, stds = (np.concatenate([each[i] for each in results.values()]) for i in range(2))
    row = {}
    for family in FAMILIES:
        own = np.concatenate([each for cell, each in results.items() if cell[-1] == family], axis=1)
        row[family] = f"{np.mean(np.abs(own[0]) <= 1.96 * own[1]):.0%}"
    smooth = np.concatenate([each[1] for cell, each in results.items() if cell[-1] == "smooth"])
    return row | {"smooth std / MC": float(np.median(smooth)), "RMSE / MC": float(np.mean(errors**2) ** 0.5)}


def main(part="held_out", kernel="none"):
    suite, results = SUITES[part], {}
    for case in suite.cases:
        measure, cells = problems(suite, *case)
        estimate = estimator(kernel, measure)
        results |= {(case, *cell): judged(estimate, runs) for cell, runs in cells.items()}
    rows = []
    for points in ("sbq", "cubature", "random"):
        for case in [*suite.cases, None]:
            chosen = {cell: each for cell, each in results.items() if cell[1] == points and case in (None, cell[0])}
            name = "all" if case is None else "{}, d = {}, n = {}".format(*case)
            rows.append({"points": points, "measure": name} | summary(chosen))
    report(f"error_bars_bq_{part}_{kernel}", rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
