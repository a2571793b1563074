"""The comparison that `make check` makes, on made-up runs, and that its record fits its cases."""

import ast
import itertools
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import herdjax as hj
from benchmarks.check import __main__ as command
from benchmarks.check import figures, record
from benchmarks.check.cases import judged
from benchmarks.check.figures import KINDS, compare, p_value
from benchmarks.check.running import JOBS, cases_of

FAMILIES = {f"case {index}": "ab"[index % 2] for index in range(6)}


def made_up(seed, runs=16, error=1.0, width=1.0):
    """Heavy-tailed errors, on a different scale in each case."""
    rng, found = np.random.default_rng(seed), {}
    for index, case in enumerate(FAMILIES):
        errors = error * 10.0**-index * np.abs(rng.standard_t(3, runs))
        widths = width * 10.0**-index * rng.lognormal(0.7, 0.3, runs)
        found[case] = {"error": errors, "width": widths, "coverage": 1.0 * (errors < 2 * widths), "gain": 1 / errors}
    return found


def failing(measured, false_alarms=0.01):
    found = compare(FAMILIES, made_up(0), measured, false_alarms)
    return {(figure.family, figure.measurement) for figure in found if figure.fails}


def test_the_same_runs_a_part_of_them_and_better_ones_pass():
    first = {case: {name: values[:6] for name, values in runs.items()} for case, runs in made_up(0).items()}
    assert not failing(made_up(0)) | failing(first) | failing(made_up(1, error=0.1, width=0.5))


def test_false_alarms_keep_to_their_rate(monkeypatch):
    monkeypatch.setattr(figures, "MARGIN", 1.0)
    monkeypatch.setattr(figures, "_DEALS_AT_ONCE", 100)
    checks = [compare(FAMILIES, made_up(seed), made_up(seed + 1, 8), 0.2) for seed in range(0, 200, 2)]
    assert 5 <= sum(any(figure.fails for figure in check) for check in checks) <= 25


@pytest.mark.parametrize(
    ("change", "measurements"),
    [
        ({"error": 3, "width": 3}, {"error", "width", "gain"}),
        ({"width": 0.3}, {"coverage"}),
        ({"width": 1.5}, {"width"}),
        ({"width": np.inf}, {"width"}),
        ({"error": np.nan}, {"error", "coverage", "gain"}),
    ],
)
def test_a_change_for_the_worse_fails_its_own_figures(change, measurements):
    assert {measurement for _, measurement in failing(made_up(1, **change))} == measurements


def test_one_broken_case_fails_its_family():
    found = failing(made_up(1) | {"case 0": made_up(1, error=100)["case 0"]})
    assert ("a", "error") in found
    assert "b" not in dict(found)


def test_the_p_value_of_a_share_is_that_of_fishers_exact_test():
    found = p_value(KINDS["coverage"], [[1] * 19 + [0]], [[1] * 7 + [0] * 3], 1e-3)
    assert found == pytest.approx(stats.fisher_exact([[19, 1], [7, 3]], alternative="greater").pvalue, rel=0.2)


def test_a_size_that_never_varies_may_move_by_the_margin_only():
    chances = [p_value(KINDS["width"], [[0.5] * 16], [[width] * 16], 1e-3) for width in (0.52, 0.53)]
    assert chances[0] > 0.5 > 1e-3 > chances[1]


def test_figures_pool_runs_and_then_cases():
    assert KINDS["error"].figure([[1, 7], [0.05]]) == pytest.approx(0.5)
    assert KINDS["width"].figure([[1, 4], [8]]) == pytest.approx(4)
    assert KINDS["coverage"].figure([[1, 1, 0, 1], [1]]) == 0.875


def test_an_estimate_is_judged_within_the_truths_own_error():
    assert judged(hj.Estimate(13.0, 1.0), 10.0, 2.0, 1e-9) == pytest.approx({"coverage": 0, "error": 1.5, "width": 0.5})
    assert judged(hj.Estimate(10.1, 0.0), 10.0, 1.0, 0.2) == pytest.approx({"coverage": 1, "error": 0.2, "width": 0.2})
    assert judged(hj.Estimate(0.0, np.inf), 10.0, 1.0, 0.2)["width"] == np.inf
    assert judged(hj.Estimate(np.nan, 1.0), 10.0, 1.0, 0.2)["coverage"] == 0


def test_recording_one_job_keeps_the_others(tmp_path):
    path = tmp_path / "record.txt"
    record.write("first", {"a, n = 2": {"width": [1.0]}}, path)
    record.write("second", {"b": {"error": [0.12345, np.inf]}}, path)
    record.write("first", {"c": {"gain": [2.0]}}, path)
    assert record.read(path) == {"first": {"c": {"gain": [2.0]}}, "second": {"b": {"error": [0.123, np.inf]}}}


@pytest.mark.parametrize(
    ("change", "errors", "message"),
    [
        (lambda runs: runs, {}, None),
        (lambda runs: {name: np.divide(values, 3) for name, values in runs.items()}, {}, "all, ridge gain"),
        (lambda runs: {"ridge gain": runs["ridge gain"]}, {}, "not those of the record"),
        (lambda runs: runs, {"copula": "ValueError"}, "copula raised an error"),
    ],
)
def test_the_command_says_what_fails(change, errors, message, monkeypatch, capsys):
    measured = {case: change(runs) for case, runs in record.read()["cubature"].items()}
    monkeypatch.setattr(command, "run_jobs", lambda *_: [("cubature", measured, errors, 0.0)])
    monkeypatch.setattr(command, "report", lambda *_: None)
    monkeypatch.setattr(command, "FALSE_ALARMS", 0.5)  # needs fewer deals
    assert command.main(["cubature"]) == (message is not None)
    assert (message or "No figure is worse") in capsys.readouterr().out


@pytest.mark.parametrize("job", JOBS)
def test_the_record_has_every_run_and_no_seed_is_shared(job):
    cases = cases_of(job, is_quick=False)
    counts = {case: {len(values) for values in runs.values()} for case, runs in record.read()[job].items()}
    assert counts == {case.name: {case.runs} for case in cases}
    assert min(case.runs for case in cases) >= 10
    seeds = list(itertools.chain(*(case.seeds(False) for case in cases)))
    assert len(seeds) == len(set(seeds))
    assert all(set(case.seeds(True)) <= set(case.seeds(False)) for case in cases)


def test_the_check_imports_only_the_top_of_the_package():
    root, seen = Path(command.__file__).parents[2], set()
    waiting = {f"benchmarks.check.{path.stem}" for path in root.glob("benchmarks/check/*.py")}
    while waiting:
        seen.add(module := waiting.pop())
        path = root / f"{module.replace('.', '/')}.py"
        if module.startswith("benchmarks.") and path.exists():
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom):
                    waiting |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)} - seen
                elif isinstance(node, ast.Import):
                    waiting |= {alias.name for alias in node.names} - seen
    assert {module for module in seen if module.startswith("herdjax")} == {"herdjax"}
