"""Measure accuracy and error bars on fixed seeds, and fail if a figure is worse than its record by more than chance."""

import argparse
import sys

from benchmarks.check import record
from benchmarks.check.figures import FALSE_ALARMS, KINDS, compare
from benchmarks.check.running import JOBS, cases_of, run_jobs
from benchmarks.harness import report


def shown(figure):
    """The figure, with its record in brackets if that differs."""
    style = ".1%" if KINDS[figure.measurement.split()[-1]].is_share else ".3g"
    now, then = format(figure.measured, style), format(figure.recorded, style)
    return now + f" ({then})" * (now != then) + " WORSE" * figure.fails


def judge(job, families, recorded, measured):
    """Print the job's table, and return what fails."""
    changed = [case for case in families if set(measured[case]) != set(recorded.get(case, ()))]
    failures = [f"{case}: its measurements are not those of the record" for case in changed]
    families = {case: family for case, family in families.items() if case not in changed}
    rows = {}
    for figure in compare(families, recorded, measured, FALSE_ALARMS / len(JOBS)):
        rows.setdefault(figure.family, {"family": figure.family})[figure.measurement] = shown(figure)
        if figure.fails:
            chance = f"p = {figure.p_value:.1g}, where {figure.level:.1g} fails"
            failures.append(f"{figure.family}, {figure.measurement}: {shown(figure)}, {chance}")
    if rows:
        report(f"check-{job}", list(rows.values()))
    return failures


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; all by default")
    parser.add_argument("--tier", choices=["full", "quick"], default="full")
    parser.add_argument("--record", action="store_true", help="compare, and then make these runs the record")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args(arguments)
    is_quick = options.tier == "quick"
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {', '.join(sorted(unknown))}: choose from {', '.join(JOBS)}")
    if options.record and is_quick:
        parser.error("only the full tier can be recorded")

    failures = []
    for job, measured, errors, seconds in run_jobs(options.jobs or JOBS, is_quick, options.workers):
        print(f"{job}: the {options.tier} tier's runs took {seconds:.0f} CPU seconds. Brackets hold the record.\n")
        families = {case.name: case.family for case in cases_of(job, is_quick) if case.name not in errors}
        worse = judge(job, families, record.read().get(job, {}), measured)
        if options.record and not errors:
            record.write(job, measured)
        else:
            failures += [f"{job}: {each}" for each in worse]
        failures += [f"{job}: {case} raised an error\n{trace}" for case, trace in errors.items()]
    print(*(f"FAILS {each}" for each in failures), sep="\n", end="\n" * bool(failures))
    if not failures:
        print(f"Recorded in {record.PATH}." if options.record else "No figure is worse by more than chance.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
