"""Figures from runs, and the test of whether one is worse than its record.

If a change only reshuffles the random numbers, a case's new runs and its recorded ones are exchangeable. So the test
deals each case's runs at random into two sets of the same sizes, and counts the deals that make the figure look at
least as much worse as it does. That is a stratified permutation test. It assumes nothing about the distribution of
the errors, which have heavy tails, and it allows for the record's own sampling error. Bonferroni's inequality shares
the false-alarm rate out among the figures.
"""

from typing import NamedTuple

import numpy as np

FALSE_ALARMS = 0.01  # the most chance that a whole check fails by luck
MARGIN = 1.05  # an error, a width or a gain may be this much worse for free, since some hardly vary with the seed
ALL = "all"  # the family of every case
_EXTREMES = 1e-12, 1e12  # stand for zero and infinity, whose logarithms cannot be averaged
_DEALS_AT_ONCE = 2000
_ENOUGH_DEALS = 20  # that look as bad as the runs do, for a p-value good to about a quarter


class Kind(NamedTuple):
    """How the runs of a case, and then the cases, are pooled. Shares are averaged. Sizes get a geometric mean."""

    is_share: bool
    higher_is_better: bool
    is_rms: bool = False  # within a case

    def terms(self, values):
        """What is averaged over a case's runs. NaN counts as the worst value."""
        low, high = (0, 1) if self.is_share else _EXTREMES
        values = np.clip(
            np.nan_to_num(np.asarray(values, float), nan=low if self.higher_is_better else high), low, high
        )
        return values if self.is_share else values**2 if self.is_rms else np.log(values)

    def of_case(self, terms):
        """What is averaged over the cases, from terms along the last axis."""
        return np.log(terms.mean(-1)) / 2 if self.is_rms else terms.mean(-1)

    def figure(self, cases):
        mean = np.mean([self.of_case(self.terms(values)) for values in cases])
        return float(mean if self.is_share else np.exp(mean))

    def forgiven(self, values):
        return np.multiply(values, 1 if self.is_share else MARGIN if self.higher_is_better else 1 / MARGIN)


KINDS = {
    "coverage": Kind(is_share=True, higher_is_better=True),
    "error": Kind(is_share=False, higher_is_better=False, is_rms=True),
    "width": Kind(is_share=False, higher_is_better=False),
    "converged": Kind(is_share=True, higher_is_better=True),
    "misleading": Kind(is_share=True, higher_is_better=False),
    "gain": Kind(is_share=False, higher_is_better=True),
}


class Figure(NamedTuple):
    family: str
    measurement: str
    recorded: float
    measured: float
    p_value: float
    level: float  # it fails with a p-value of this or less

    @property
    def fails(self):
        return self.p_value <= self.level


def p_value(kind, recorded, measured, level):
    """The chance of a figure at least this much worse. Both lists have the values of each case's runs.

    Dealing stops once enough deals look as bad (Besag and Clifford's sequential p-value), so passing is quick.
    """
    pairs = zip(recorded, measured, strict=True)
    cases = [(kind.terms([*old, *kind.forgiven(new)]), len(old)) for old, new in pairs]

    def worsening(deal):
        dealt = ((deal(terms), count) for terms, count in cases)
        rise = sum(kind.of_case(terms[..., count:]) - kind.of_case(terms[..., :count]) for terms, count in dealt)
        return -rise if kind.higher_is_better else rise

    rng, observed, deals, as_bad = np.random.default_rng(0), worsening(lambda terms: terms), 0, 0
    while as_bad < _ENOUGH_DEALS and deals < _ENOUGH_DEALS / level:
        shuffled = worsening(lambda terms: rng.permuted(np.tile(terms, (_DEALS_AT_ONCE, 1)), axis=1))
        deals, as_bad = deals + _DEALS_AT_ONCE, as_bad + np.sum(shuffled >= observed - 1e-9)  # ties, to rounding
    return float((as_bad + 1) / (deals + 1))


def compare(families, recorded, measured, false_alarms):
    """A job's figures, for each family and for all its cases.

    `families` maps each case to its family, and `recorded` and `measured` map it to each measurement's values. Half
    of the false-alarm rate goes to the few figures for all cases, which can show a small change that is everywhere.
    """
    by_family, overall = {}, {}
    for case, family in families.items():
        for measurement in measured[case]:
            by_family.setdefault((family, measurement), []).append(case)
            overall.setdefault((ALL, measurement), []).append(case)
    figures = []
    for groups in by_family, overall:
        for (family, measurement), cases in groups.items():
            kind, level = KINDS[measurement.split()[-1]], false_alarms / 2 / len(groups)
            old, new = ([runs[case][measurement] for case in cases] for runs in (recorded, measured))
            chance = p_value(kind, old, new, level)
            figures.append(Figure(family, measurement, kind.figure(old), kind.figure(new), chance, level))
    return figures
