"""What a standard rule minimises: its mean squared error over the functions that people integrate.

For points x with weights w, the energy is a weighted sum of three kinds of term:

- *waves*: MMD² under RBF kernels of several lengthscales, which is the mean squared error over random sinusoids;
- *bumps*: (Σ wᵢ f(xᵢ) − E f)² for f = exp(−rate · t²), where t is one coordinate or the radius;
- *steps*: the Cramér–von Mises distance ∫ (F̂ − F)² dF, between the rule's and the true distribution of such a t.

An optimiser lets any error grow that its objective leaves out, so waves alone would not do. Each term returns its value
and its gradients by points and by weights.
"""

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist

from herdjax.rules.axes import Axes

Term = tuple[float, np.ndarray, np.ndarray]

LOWEST_FREQUENCY = 0.35  # of the waves, in radians per standard deviation; each further one doubles it
RATES = np.array([-0.1, 0.25, 1.0, 3.0])  # of the bumps exp(−rate · x²); the one that grows measures the tails

# What a squared error in each kind of function costs. They were set on the tuning part of benchmarks/cubature.
WAVES = (10.0, 1.0, 0.06, 3e-4)
AXIS_BUMPS, AXIS_STEPS, RADIUS_BUMPS, RADIUS_STEPS = 3e-5, 2e-4, 3e-5, 3e-5
BOXES = 10.0  # the factor on single coordinates in a box, whose waves are so easily met that they would decide all


def energy(axes: Axes, x: np.ndarray, w: np.ndarray, mirrored: bool) -> Term:
    """For points x with weights w that sum to 1. If `mirrored`, each shares its weight with −x."""
    squares = x**2
    radii = squares.sum(1, keepdims=True)
    below, density = axes.cdf(x)
    folded = (np.abs(2 * below - 1), 2 * np.sign(x) * density) if mirrored else (below, density)
    per_axis = BOXES ** (axes.uniform / axes.dim) / axes.dim**0.5
    terms = [
        (1.0, _waves(axes, x, w, mirrored), 1.0),
        (AXIS_BUMPS * per_axis, _features(*axis_bumps(axes, squares), w), 2 * x),
        (RADIUS_BUMPS, _features(*radius_bumps(axes, radii), w), 2 * x),
        (AXIS_STEPS * per_axis, _steps(folded[0], w), folded[1]),
    ]
    if not axes.uniform:
        shape, half = axes.dim / 2, np.maximum(radii / 2, 1e-300)
        slope = np.exp((shape - 1) * np.log(half) - half - special.gammaln(shape))
        terms.append((RADIUS_STEPS, _steps(special.gammainc(shape, half), w), slope * x))
    parts = [(cost * value, cost * by_input * chain, cost * by_w) for cost, (value, by_input, by_w), chain in terms]
    return tuple(map(sum, zip(*parts, strict=True)))  # type: ignore[return-value]


def axis_bumps(axes: Axes, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bumps of mean 0 and variance 1, in shape (rates, points, coordinates), and their slopes by the squares."""
    return _bumps(squares, RATES, np.log(axes.bump_means(RATES)), np.log(axes.bump_means(2 * RATES)))


def radius_bumps(axes: Axes, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same for a column of squared radii, whose spread grows as the root of the dimension."""
    rates = RATES / axes.dim**0.5
    return _bumps(radii, rates, *(np.log(axes.bump_means(r)).sum(1, keepdims=True) for r in (rates, 2 * rates)))


def _bumps(squares: np.ndarray, rates: np.ndarray, log_means: np.ndarray, log_squares: np.ndarray) -> tuple:
    deviations = np.sqrt(np.expm1(log_squares - 2 * log_means))[:, None]
    values = np.exp(-rates[:, None, None] * squares - log_means[:, None]) / deviations
    return values - 1 / deviations, -rates[:, None, None] * values


def _features(values: np.ndarray, slopes: np.ndarray, w: np.ndarray) -> Term:
    errors = (w @ values)[:, None]
    return (errors**2).sum(), 2 * w[:, None] * (errors * slopes).sum(0), 2 * (errors * values).sum((0, 2))


def _steps(u: np.ndarray, w: np.ndarray) -> Term:
    """The Cramér–von Mises distance of each column from the uniform distribution on [0, 1]."""
    order = np.argsort(u, axis=0)
    ranked, masses = np.take_along_axis(u, order, 0), w[order]
    below, moments = masses.cumsum(0), (masses * ranked).cumsum(0)
    maxima = ranked * below + moments[-1] - moments  # Σⱼ wⱼ max(uᵢ, uⱼ)
    by_u, by_w = np.empty_like(u), np.empty_like(u)
    np.put_along_axis(by_u, order, 2 * masses * (ranked - below + masses / 2), 0)
    np.put_along_axis(by_w, order, ranked**2 - 2 * maxima, 0)
    return u.shape[1] / 3 + (masses * (ranked**2 - maxima)).sum(), by_u, by_w.sum(1)


def _waves(axes: Axes, x: np.ndarray, w: np.ndarray, mirrored: bool) -> Term:
    """The squared MMD under a sum of RBFs. Each has half the lengthscale of the last, so it is its fourth power."""
    others, masses = (np.vstack([x, -x]), np.tile(w / 2, 2)) if mirrored else (x, w)
    weighted = masses[:, None] * np.column_stack([np.ones(len(others)), others])
    precision = LOWEST_FREQUENCY**2 / axes.dim
    gram = np.exp(-precision / 2 * cdist(x, others, "sqeuclidean"))
    value, by_x, by_w = 0.0, np.zeros_like(x), np.zeros_like(w)
    for level, cost in enumerate(WAVES):
        if level:
            np.maximum(gram, 1e-70, out=gram)  # subnormal numbers are slow
            gram *= gram
            gram *= gram
            precision *= 4
        sums, (means, slopes) = gram @ weighted, axes.rbf_means(x, precision)
        value += cost * (w @ (sums[:, 0] - 2 * means) + axes.rbf_norm(precision))
        by_x += 2 * cost * w[:, None] * (precision * (sums[:, 1:] - sums[:, :1] * x) - means[:, None] * slopes)
        by_w += 2 * cost * (sums[:, 0] - means)
    return value, by_x, by_w
