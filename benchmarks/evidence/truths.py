"""Each problem's log evidence and posterior moments, from millions of calls. They are kept under results/."""

import json

import numpy as np
from scipy import special, stats

from benchmarks.harness import output_path

_PARTICLES, _MOVES, _COMPONENTS, _DRAWS = 2000, 15, 24, 2**14


def annealed(problem, rng):
    """Normal scores that follow the posterior, by sequential Monte Carlo with differential-evolution moves."""
    scores, power = rng.normal(size=(_PARTICLES, problem.dim)), 0.0
    values = problem.log_likelihood(problem.at_scores(scores))
    while power < 1:
        step = 1 - power
        while 1 / np.sum((weights := special.softmax(step * values)) ** 2) < np.isfinite(values).sum() / 2:
            step /= 1.5
        kept, power = rng.choice(_PARTICLES, _PARTICLES, p=weights), min(1, power + step + 1e-15)
        scores, values = scores[kept], values[kept]
        for _ in range(_MOVES):
            moved = scores + rng.choice([0.15, 0.5, 1], (_PARTICLES, 1)) * (
                rng.permutation(scores) - rng.permutation(scores)
            )
            new = problem.log_likelihood(problem.at_scores(moved))
            accepted = -rng.exponential(size=_PARTICLES) < power * (new - values) + (scores**2 - moved**2).sum(1) / 2
            scores[accepted], values[accepted] = moved[accepted], new[accepted]
    return scores


def _importance_sampled(problem):
    """From Student distributions fitted to neighbourhoods of the particles, with Sobol' points."""
    rng, dim = np.random.default_rng(0), problem.dim
    particles, components, scores = annealed(problem, rng), [], []
    whitened = particles @ np.linalg.cholesky(np.linalg.inv(np.atleast_2d(np.cov(particles.T))))
    for index in range(_COMPONENTS):
        near = particles[((whitened - whitened[index]) ** 2).sum(1).argsort()[: _PARTICLES >> index % 4]]
        components.append(each := stats.multivariate_t(near.mean(0), 1.2 * np.cov(near.T), df=4))
        cube = stats.qmc.Sobol(dim + 2, rng=rng).random(_DRAWS) + 2.0**-31
        standard = special.ndtri(cube[:, :dim]) / np.sqrt(-np.log(cube[:, dim:]).mean(1, keepdims=True))
        scores.append(each.loc + standard @ np.linalg.cholesky(each.shape).T)
    points, logs = [problem.at_scores(each) for each in scores], []
    for z, x in zip(scores, points, strict=True):
        proposal = special.logsumexp([each.logpdf(z) for each in components], axis=0, b=1 / _COMPONENTS)
        logs.append(problem.log_likelihood(x) + stats.norm.logpdf(z).sum(1) - proposal)
    points, weights = np.vstack(points), special.softmax(logs).reshape(_COMPONENTS, 4, -1)
    return {
        "log_evidence": special.logsumexp(logs) - np.log(weights.size),
        "error": 2 * weights.sum((0, 2)).std(ddof=1),  # from the four quarters of each net
        "mean": (weights.ravel() @ points).tolist(),
        "covariance": np.atleast_2d(np.cov(points.T, aweights=weights.ravel())).tolist(),
    }


def _on_a_grid(problem):
    """The trapezoid rule in the normal scores of one or two parameters."""
    axis = np.linspace(-7, 7, 1001)
    scores = np.stack(np.meshgrid(*[axis] * problem.dim), -1).reshape(-1, problem.dim)
    values = np.concatenate([problem.log_likelihood(problem.at_scores(part)) for part in np.array_split(scores, 50)])
    return special.logsumexp(values + stats.norm.logpdf(scores).sum(1)) + problem.dim * np.log(axis[1] - axis[0])


def truth_of(name, problem):
    path = output_path(f"evidence-truth-{name}.json")
    if not path.exists():
        truth = _importance_sampled(problem)
        if problem.log_evidence is not None or problem.dim <= 2:
            exact = _on_a_grid(problem) if problem.log_evidence is None else problem.log_evidence
            assert abs(exact - truth["log_evidence"]) < 0.02, f"{name} has two truths that disagree"
            truth |= {"log_evidence": exact, "error": 0.0}
        path.write_text(json.dumps(truth))
    return json.loads(path.read_text())
