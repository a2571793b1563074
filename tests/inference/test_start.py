"""Starting from posterior draws, from one good point, or from results of one's own."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import integrate, special, stats

import herdjax as hj
from benchmarks.evidence.exact import NORMAL, conjugate, peak

DESIGN = np.random.default_rng(0).normal(size=(60, 4))
DATA = DESIGN @ [1.0, -0.5, 0.2, 2.0] + 0.1 * np.random.default_rng(1).normal(size=60)
VAGUE = [*[stats.norm(0, 10)] * 4, stats.halfcauchy()]
BEST = np.append(np.linalg.lstsq(DESIGN, DATA)[0], 0.09)


def regression(x):
    return stats.norm.logpdf(DATA, x[..., :4] @ DESIGN.T, x[..., 4:]).sum(-1)


def regression_truth():
    def joint(deviation):
        covariance = 100 * DESIGN @ DESIGN.T + deviation**2 * np.eye(60)
        return stats.halfcauchy.pdf(deviation) * stats.multivariate_normal.pdf(DATA, cov=covariance)

    return np.log(integrate.quad(joint, 0.04, 0.25, epsabs=0)[0])


def run(log_likelihood, prior, n=None, **keywords):
    return hj.evidence(log_likelihood, prior, n, vectorized=True, progress=False, **keywords)


def test_draws_save_the_search_and_the_result_says_so():
    draws = np.random.default_rng(0).normal([2.0, -1.0], 0.01, (100, 2))
    result = run(peak([2.0, -1.0], 0.01), NORMAL, start=draws)
    assert (result.converged, result.searched) == (True, False)
    assert "no search for other modes" in repr(result)
    assert result.n < 45
    assert result.log_evidence.mean == pytest.approx(conjugate([2.0, -1.0], 0.01), abs=0.005)


def test_draws_from_two_modes_need_not_be_in_proportion():
    left, right = peak([-1.0, 1.0], 0.05, np.log(0.3)), peak([1.0, -0.5], 0.05, np.log(0.7))
    draws = np.random.default_rng(0).normal(np.repeat([[-1.0, 1.0], [1.0, -0.5]], [85, 15], axis=0), 0.05)
    result = run(lambda x: np.logaddexp(left(x), right(x)), NORMAL, start=draws)
    masses = np.log([0.7, 0.3]) + [conjugate([1.0, -0.5], 0.05), conjugate([-1.0, 1.0], 0.05)]
    assert result.log_evidence.mean == pytest.approx(special.logsumexp(masses), abs=0.01)
    np.testing.assert_allclose([mode.share for mode in result.modes], special.softmax(masses), atol=0.01)


def test_a_mode_with_one_draw_is_not_lost():
    centres = [-1.0, 1.0], [1.0, -0.5]
    draws = np.random.default_rng(0).normal(np.repeat(centres, [99, 1], axis=0), 0.05)
    result = run(lambda x: np.logaddexp(*(peak(each, 0.05)(x) for each in centres)), NORMAL, start=draws)
    assert result.log_evidence.mean == pytest.approx(
        np.logaddexp(*(conjugate(each, 0.05) for each in centres)), abs=0.02
    )


@pytest.mark.parametrize("count", [1, 100])
def test_told_runs_do_not_displace_a_start(count):
    def log_likelihood(x):
        return np.where(np.abs(x - 2).max(1) < 0.1, peak(2.0, 0.01)(x), -np.inf)

    rng = np.random.default_rng(0)
    integrator, told = hj.EvidenceIntegrator(NORMAL, start=rng.normal(2, 0.01, (count, 2))), rng.normal(size=(12, 2))
    integrator.tell(told, log_likelihood(told))
    result = integrator.run(log_likelihood, 100, vectorized=True)
    assert result.log_evidence.mean == pytest.approx(conjugate([2.0, 2.0], 0.01), abs=0.05)


def test_a_told_grid_may_reach_the_bounds_of_the_prior():
    integrator, grid = (
        hj.EvidenceIntegrator([stats.uniform(-5, 10)] * 2),
        np.indices((9, 9)).reshape(2, -1).T * 1.25 - 5,
    )
    integrator.tell(grid, peak([1.0, -0.5], 0.2)(grid))
    assert integrator.result().log_evidence.std >= 0.5  # nothing has checked it
    result = integrator.run(peak([1.0, -0.5], 0.2), vectorized=True, progress=False)
    assert result.n < 200
    assert result.log_evidence.mean == pytest.approx(np.log(0.01), abs=0.01)


@pytest.mark.parametrize(("shift", "scale"), [(0.5, 0.1), (0.0, 0.005), (0.0, 1.0)], ids=["off", "narrow", "wide"])
def test_poor_draws_only_cost_calls(shift, scale):
    result = run(peak(0.5, 0.1), NORMAL, start=np.random.default_rng(0).normal(0.5 + shift, scale, (100, 2)))
    assert result.converged
    assert result.log_evidence.mean == pytest.approx(conjugate([0.5, 0.5], 0.1), abs=0.01)


@pytest.mark.parametrize("is_told", [True, False])
@pytest.mark.slow
def test_one_good_point_helps(is_told):
    integrator = hj.EvidenceIntegrator(VAGUE, start=None if is_told else BEST)
    if is_told:
        integrator.tell(BEST, regression(BEST))
    result = integrator.run(regression, 100, vectorized=True)  # too few to climb from the prior alone
    assert result.searched
    assert result.log_evidence.mean == pytest.approx(regression_truth(), abs=0.1)
    assert abs(run(regression, VAGUE, 100).log_evidence.mean - regression_truth()) > 1


@pytest.mark.slow
def test_a_told_point_in_an_unknown_mode_reopens_the_search():
    def log_likelihood(x):
        return np.logaddexp(peak([0.5, 0.2], 0.3)(x), peak([-1.7, 1.1], 0.003)(x))

    integrator = run(log_likelihood, NORMAL).integrator
    integrator.tell([-1.7, 1.1], log_likelihood(np.array([-1.7, 1.1])))
    assert not integrator.result().converged
    result = integrator.run(log_likelihood, vectorized=True, progress=False)
    truth = np.logaddexp(conjugate([0.5, 0.2], 0.3), conjugate([-1.7, 1.1], 0.003))
    assert result.log_evidence.mean == pytest.approx(truth, abs=0.02)


def test_a_start_is_saved_with_the_study(tmp_path):
    prior = {"a": stats.norm(), "g": 9.81, "b": stats.norm()}
    draws = dict(zip("ba", np.random.default_rng(0).normal(0.5, 0.1, (2, 50)), strict=True))

    def log_likelihood(x):
        return peak(0.5, 0.1)(np.column_stack([x["a"], x["b"]]))

    whole = run(log_likelihood, prior, start=draws)
    hj.EvidenceIntegrator(prior, start=draws).save(tmp_path / "a")
    resumed = hj.EvidenceIntegrator.load(tmp_path / "a").run(log_likelihood, vectorized=True, progress=False)
    np.testing.assert_array_equal(resumed.runs, whole.runs)
    assert (resumed.log_evidence.mean, resumed.searched) == (whole.log_evidence.mean, False)


@pytest.mark.slow
def test_the_recipe_for_numpyro_matches_quadrature():
    page = (Path(__file__).parents[2] / "docs/evidence.md").read_text(encoding="utf-8")
    recipe = re.search(r"from a NumPyro model.*?```python\n(.*?)```", page, re.DOTALL)[1]
    times = np.linspace(0, 3, 8)
    data = 2 * np.exp(-0.8 * times) + 0.1 * np.random.default_rng(0).normal(size=8)
    program = f"import numpy as np, herdjax as hj\ntimes, data = np.array({[times.tolist(), data.tolist()]})\n{recipe}"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)  # it turns x64 on

    amplitudes, rates = np.linspace(1, 3, 201), np.linspace(0.3, 1.5, 201)
    curves = amplitudes[:, None, None] * np.exp(-rates[:, None] * times)
    joint = stats.norm.pdf(data, curves, 0.1).prod(2) * stats.lognorm.pdf(amplitudes, 1)[:, None] / 5
    truth = np.log(integrate.simpson(integrate.simpson(joint, x=rates), x=amplitudes))
    assert "calls, converged" in printed
    assert float(re.search(r"log Z = (\S+)", printed)[1]) == pytest.approx(truth, abs=0.01)
