"""The file of recorded runs. Each line has a job, a case, a measurement, and its value in each run."""

from pathlib import Path

PATH = Path(__file__).with_name("record.txt")
_HEADING = "# Written by `make record`: job | case | measurement | its value in each run"


def read(path=PATH):
    """The values, by job, case and measurement."""
    record = {}
    for line in path.read_text(encoding="utf-8").splitlines()[1:] if path.exists() else []:
        job, case, measurement, values = line.split(" | ")
        record.setdefault(job, {}).setdefault(case, {})[measurement] = list(map(float, values.split()))
    return record


def write(job, measured, path=PATH):
    """Replace one job's lines."""
    lines = [
        " | ".join([name, case, measurement, " ".join(f"{value:.3g}" for value in values)])
        for name, cases in sorted((read(path) | {job: measured}).items())
        for case, measurements in sorted(cases.items())
        for measurement, values in measurements.items()
    ]
    path.write_text("\n".join([_HEADING, *lines, ""]), encoding="utf-8")
