"""What each mechanism of `integrate` and `Surrogate` is worth: the check's cases without it, against the record.

Each is tried on the cases that it is meant for, with the record's first seeds. So record the check before running this.
"""

import argparse
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks.check import record
from benchmarks.check.figures import KINDS
from benchmarks.check.running import cases_of, fingerprint
from benchmarks.harness import report
from benchmarks.integrate.runs import kept_runs

RUNS = 8


class Mechanism(NamedTuple):
    stand_ins: dict  # for names in herdjax.integration
    cases: list[str]
    answer: str = ""  # of a `Surrogate`; by default, the mean


def gives(value):
    return lambda *_, **__: value


def no_probes(space, draws, *_, **__):
    return np.zeros(draws.shape, bool)


_ROUGH = ["kinked, n = 64", "discontinuous, n = 64", "discontinuous, n = 16", "call option, n = 64"]
_TAILS = ["late delivery, n = 64", "frost damage, n = 64"]
_PEAKS = ["lighthouse, n = 64", "enzyme evidence, n = 64"]
_SMOOTH = ["oscillatory, n = 64", "ishigami, n = 64", "borehole, n = 64"]
_ROUGH_STUDIES = ["discontinuous", "frost damage"]
MECHANISMS = {
    "polynomial models": Mechanism({"spaces.independent.bases_for": gives([])}, _SMOOTH),
    "all three warps": Mechanism({"ensemble._MOST_WARPED": 0}, ["gust drag, n = 64", "borehole, n = 64", *_PEAKS]),
    "the asinh warp": Mechanism({"models.warps._OUTLIER": np.inf}, ["claims table, n = 64"]),
    "moving the points": Mechanism({"design._move": lambda *given: given[4]}, _SMOOTH),
    "probes of the tails": Mechanism({"design.probe_ends": no_probes}, _TAILS),
    "probes of levels": Mechanism({"design.probe_levels": gives(None)}, ["damage state, n = 64"]),
    "stages on a peak": Mechanism({"design._MOST_PEAKS": 0}, _PEAKS),
    "log scale for rows": Mechanism({"spaces.rows._HEAVY_KURTOSIS": np.inf}, ["claims table, n = 64"]),
    "misfit": Mechanism({"ensemble.misfit_error": gives(0.0)}, _ROUGH),
    "lone runs": Mechanism({"ensemble.lone_run_error": gives(0.0)}, _TAILS),
    "unseen mass": Mechanism(
        {"unseen.Unseen.error": gives(0.0)}, ["levee overtopped, n = 64", "diverges under load, n = 64"]
    ),
    "closed forms": Mechanism({"surrogate.distribution.controls_for": gives([])}, ["oscillatory"], "variance"),
    "grids of predictions": Mechanism({"surrogate.nodes._ROUGH_ERROR": 0}, ["oscillatory"], "probability"),
    "the plain sample's share": Mechanism({"surrogate.distribution.POOR_ERROR": np.inf}, _ROUGH_STUDIES, "variance"),
    "drawing back": Mechanism({"models.warps.BLIND_ERROR": np.inf}, _ROUGH_STUDIES, "variance"),
    "the warp with a step": Mechanism({"models.warps._GAP": np.inf}, ["ignition"], "quantile"),
    "atoms": Mechanism({"surrogate.plain._NOISY": -1}, _ROUGH_STUDIES, "quantile"),
}


def without(mechanism, case, seed):
    with ExitStack() as stack:
        for name, stand_in in mechanism.stand_ins.items():
            stack.enter_context(patch(f"herdjax.integration.{name}", stand_in))
        return case.run(seed)


def worth(name, mechanism):
    job = "surrogate" if mechanism.answer else "integrate"
    cases = [case for case in cases_of(job, False) if case.name in mechanism.cases]
    recorded = [record.read()[job][case.name] for case in cases]
    folder, measured = f"mechanisms-{fingerprint()}", []
    for case in cases:
        seeds = [(seed,) for seed in case.seeds(False)[:RUNS]]
        measured.append(kept_runs(folder, f"{name} {case.name}", seeds, partial(without, mechanism, case)).values())

    def figures(kind):
        column = f"{mechanism.answer} {kind}".strip()
        off = [[run[column] for run in runs] for runs in measured]
        return KINDS[kind].figure([each[column][:RUNS] for each in recorded]), KINDS[kind].figure(off)

    ratios = {f"{kind}, off / on": off / on for kind in ("error", "width") for on, off in [figures(kind)]}
    held = "{:.0%} to {:.0%}".format(*figures("coverage"))
    return {"mechanism": name, "answer": mechanism.answer or "mean", "cases": len(cases)} | ratios | {"held": held}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="only the mechanisms whose name has this")
    only = parser.parse_args().only
    report("mechanisms", [worth(name, mechanism) for name, mechanism in MECHANISMS.items() if only in name])


if __name__ == "__main__":
    main()
