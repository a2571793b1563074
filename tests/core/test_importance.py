import numpy as np
import pytest
from scipy import special, stats

from herdjax.numerics.importance import Proposal, softened
from herdjax.numerics.sampling import effective_size

SHARES, MEANS = np.array([0.75, 0.25]), np.array([[0.0, 1.0], [4.0, -2.0]])
SHAPES = np.array([[[1.0, 0.6], [0.6, 2.0]], [[0.1, 0.0], [0.0, 0.3]]])


def test_the_density_is_scipys():
    points = 3 * np.random.default_rng(0).normal(size=(50, 2))
    each = [stats.multivariate_t(mean, shape, 6).pdf(points) for mean, shape in zip(MEANS, SHAPES, strict=True)]
    proposal = Proposal(SHARES, MEANS, np.linalg.cholesky(SHAPES))
    np.testing.assert_allclose(proposal.log_density(points), np.log(SHARES @ each), rtol=1e-10)


def test_weighted_draws_stand_for_another_density():
    proposal, count = Proposal(SHARES, MEANS, np.linalg.cholesky(SHAPES)), 4096
    rng, target = np.random.default_rng(0), stats.multivariate_normal([0.5, 0.5], 0.4)
    draws, logs = proposal.draw(count, rng)
    weights = np.exp(target.logpdf(draws) - logs) / count
    np.testing.assert_allclose([weights.sum(), *weights @ draws], [1, 0.5, 0.5], atol=0.01)


def test_adapting_finds_a_narrow_peak_and_its_constant():
    rng, peak = np.random.default_rng(0), stats.multivariate_normal([1.5, -2, 0.5], [1e-6, 1e-4, 1e-2])
    proposal = Proposal.standard(3)
    for _ in range(12):
        draws, logs = proposal.guarded(np.zeros((0, 3))).draw(1024, rng)
        logs = 7 + peak.logpdf(draws) - logs
        proposal = Proposal.fitted(draws, softened(logs, 3), rng)
    assert special.logsumexp(logs) - np.log(1024) == pytest.approx(7, abs=0.05)
    assert effective_size(special.softmax(logs)) > 300
