"""Variational inference for a logistic regression, with each rule in place of the exact ELBO."""

import functools

import numpy as np
from scipy import optimize, special

from benchmarks.cubature.rules import RULES


def fitted_gaussian(features, expected):
    """Maximise a logistic regression's ELBO over N(m, LLᵀ). `expected` gives the mean loss and its two gradients."""
    dim = features.shape[1]
    lower = np.tril_indices(dim)

    def loss(flat, expected=expected):
        mean, root = flat[:dim], np.zeros((dim, dim))
        root[lower] = flat[dim:]
        value, by_centres, by_spreads = expected(features @ mean, features @ root)
        value += (flat**2).sum() / 2 - np.log(np.abs(root.diagonal())).sum()
        by_root = features.T @ by_spreads - np.diag(1 / root.diagonal())
        return value, np.concatenate([features.T @ by_centres, by_root[lower]]) + flat

    start = np.concatenate([np.zeros(dim), 0.3 * np.eye(dim)[lower]])
    return optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-12}).x, loss


def by_rule(x, w, centres, spreads):
    margins = centres[:, None] + spreads @ x.T
    slopes = -special.expit(-margins) * w
    return np.logaddexp(0, -margins).sum(0) @ w, slopes.sum(1), slopes @ x


def exactly(centres, spreads):
    nodes, masses = special.roots_hermitenorm(60)
    deviations = np.linalg.norm(spreads, axis=1, keepdims=True)
    value, by_centres, by_deviations = by_rule(nodes[:, None], masses / masses.sum(), centres, deviations)
    return value, by_centres, by_deviations * spreads / deviations


def elbo(seeds, _):
    """The error of the ELBO at the best q, and the nats lost by maximising the rule's ELBO in place of the true one."""
    for dim in (5, 20, 50):
        found = {}
        for seed in range(seeds):
            rng = np.random.default_rng(seed)
            features = rng.normal(size=(4 * dim + 20, dim)) * 2 / dim**0.5
            labels = rng.uniform(size=len(features)) < special.expit(features @ rng.normal(size=dim))
            features *= (2 * labels - 1)[:, None]
            best, true_loss = fitted_gaussian(features, exactly)
            rules = [(n, name, make) for n in (2 * dim, 8 * dim) for name, make in RULES.items()]
            for n, name, make in rules[:-1]:
                fitted, loss = fitted_gaussian(features, functools.partial(by_rule, *make(dim, n, seed)))
                errors = loss(best)[0] - true_loss(best)[0], true_loss(fitted)[0] - true_loss(best)[0]
                found.setdefault((n, name), []).append(errors)
        for (n, name), errors in found.items():
            value, lost = np.transpose(errors)
            yield {"d": dim, "n": n, "rule": name, "ELBO error": np.mean(value**2) ** 0.5, "nats lost": lost.mean()}
