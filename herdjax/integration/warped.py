"""The integral of a model of warped values, which has no formula. It is taken over a sample that follows its mass.

The sample is an importance sample whose proposal is fitted by the cross-entropy method (Rubinstein and Kroese, "The
Cross-Entropy Method", 2004). Its error bar is that of the model linearised about its mean, as in Gunter and others,
"Sampling for inference in probabilistic models with fast Bayesian quadrature" (2014).

Each `Member` here has one output.
"""

import numpy as np
from scipy import linalg, special

from herdjax.gp.conditioning import TINY
from herdjax.integration.budget import Answer
from herdjax.integration.models.members import Member
from herdjax.integration.spaces import Space
from herdjax.numerics.cholesky import EPSILON
from herdjax.numerics.moments import Sample
from herdjax.numerics.sampling import effective_size, normal_net, resampled, widening

_PILOT, _NODES, _PAIRED = 512, 2048, 64  # draws to fit the proposal, to integrate, and for the double sum
PRECISION = 1e-5  # of an output's standard deviation: the sample misses tails that hold about this much
SECTIONS = 8  # each section of a net is a net of its own, so their spread shows the sampling error
OUT_OF_REACH = 4.0  # standard errors: a control whose formula the nodes miss by more has mass beyond them
_ROUNDS = 24  # each can narrow the proposal about tenfold in volume
_EFFECTIVE_SHARE, _ELITE_SHARE = 0.3, 0.1
_TAIL_RANGE = 2.0  # an unsure prediction further than this past the values is a polynomial running off in a tail
_PEAK_RANGE = 25.0  # warped values that span more than this are far beyond a heavy tail's, or any plain model


def is_peak(member: Member) -> bool:
    return bool(np.ptp(member.levels) * member.scale.spread.item() > _PEAK_RANGE)


def log_heights(member: Member, coordinates: np.ndarray, optimism: float) -> np.ndarray:
    """Of the warp's slope, so many standard deviations above the model's mean but no higher than it or the values."""
    levels, deviations = member.predict(coordinates)
    return member.scale.log_slopes(np.minimum(levels + optimism * deviations, levels.clip(member.range.high)))[0]


def importance_sample(space: Space, member: Member, seed: int, optimism: float = 0.0) -> Sample:
    """Its proposal is one Gaussian: a Student mixture would cost Sobol' points much of their accuracy."""
    if space.support is not None:
        return space.support
    centre, root = np.zeros(space.dim), np.eye(space.dim)
    for turn in range(_ROUNDS):
        normals, log_masses = _defensive_draws(centre, root, _PILOT, seed + turn + 1)
        log_weights = log_masses + log_heights(member, space.from_normal(normals), optimism)
        shares = special.softmax(log_weights)
        if (effective := effective_size(shares) / _PILOT) >= _EFFECTIVE_SHARE:
            break
        if effective < _ELITE_SHARE:  # too few to give a covariance, so the best ones count equally
            shares = special.softmax(np.where(log_weights >= np.quantile(log_weights, 1 - _ELITE_SHARE), 0, -np.inf))
        centre = shares @ normals
        root = linalg.cholesky(((normals - centre).T * shares) @ (normals - centre) + 1e-12 * np.eye(space.dim))
    normals, log_masses = _defensive_draws(centre, root, _NODES, seed)
    return Sample(space.from_normal(normals), np.exp(log_masses) / _NODES)


def warped_integral(space: Space, member: Member, plain: Member, seed: int) -> tuple[Answer, np.ndarray]:
    """The answer but for its misfit, and how much it moves with each level. A `plain` model is the control variate."""
    nodes, masses = importance_sample(space, member, seed)
    scale, (_, spread, unit) = member.scale, np.ravel(member.scale[:3])
    levels, variances = member.model.predict(nodes, member.columns)
    believed = scale.believed(levels, variances, member.range)
    # The median, since the mean of a log-normal explodes where the model is unsure.
    origin = 0.0 if scale.origin is None else scale.origin.item()
    (heights,) = scale.in_units(believed)
    (logs,), (values,) = scale.log_slopes(believed), scale.log_slopes(member.levels)
    mean, sampling, slopes = masses @ heights, 0.0, masses * np.exp(logs)
    if space.support is None:
        mean, sampling = _controlled_mean(masses, heights, *_control(plain, nodes))

    # To first order the integral is that of the warped model, under the measure times the warp's slope.
    total = slopes.sum()
    weights, variance = _linear_rule(member, Sample(nodes, slopes / total), np.sqrt(variances[0]))
    # The part of a prediction that was drawn back counts as error. If few runs lie near a peak's top, all of it does.
    is_grazed = is_peak(member) and (values > values.max() - _TAIL_RANGE).sum() <= space.dim + 1
    credible = np.where(is_grazed & (logs >= values.max()), _PEAK_RANGE, _TAIL_RANGE)
    unconfirmed = slopes @ np.expm1(np.minimum(spread * np.abs(levels - believed)[0], credible))
    # Where the model is unsure by a large factor, values may lie further above the median than first order allows.
    upper = np.minimum(believed + np.sqrt(variances), believed.clip(member.range.high))
    upside = masses @ (scale.in_units(upper)[0] - heights) - slopes @ (spread * (upper - believed)[0])
    # A step lies somewhere between two runs, so the mass on either side is unsure by half a run's share.
    edge = 0.0 if scale.step is None else scale.step.item() / member.levels.size
    answer = Answer.of(
        [origin + unit * mean],
        model=unit * total * spread * variance**0.5,
        unseen=unit * np.hypot.reduce([unconfirmed, upside, edge]),
        sampling=unit * np.hypot(sampling, PRECISION * total * min(spread, 1)),
    )
    return answer, unit * total * spread * weights[None]


def in_sections(values: np.ndarray) -> np.ndarray:
    """With the last axis split in two, and the sections first."""
    return np.moveaxis(values.reshape(*values.shape[:-1], SECTIONS, -1), -2, 0)


def sampling_error(by_section: np.ndarray) -> np.ndarray:
    """The standard error of their mean. It is conservative, since the errors of a net's sections partly cancel."""
    return by_section.std(0, ddof=1) / SECTIONS**0.5


def _linear_rule(member: Member, sample: Sample, deviations: np.ndarray) -> tuple[np.ndarray, float]:
    """The weights and the variance of the model's mean over a sample, from a few of its nodes."""
    doubts = 1 + deviations / (sample.masses @ deviations + TINY)  # they lean to where the model is unsure
    picks, model = resampled(sample.masses * doubts, _PAIRED), member.model
    nodes, shares = sample.points[picks], 1 / doubts[picks] / (1 / doubts[picks]).sum()
    cross, sites = model.cross(nodes), model.candidate.sites(nodes)
    covariance = model.conditioned.covariance(cross, model.kernel_matrix(sites, sites))
    own = shares**2 @ covariance.diagonal()  # a node paired with itself would bias the double sum
    variance = max(shares @ covariance @ shares - own, abs(own) * _PAIRED / _NODES)
    return model.conditioned.weights(cross) @ shares, member.amplitude.item() * variance


def _control(plain: Member, nodes: np.ndarray) -> tuple[np.ndarray, float]:
    """A plain model's mean less its integral, and the rounding error in that."""
    terms = plain.mean.coefficients[0, : len(plain.model.values)]
    means = plain.model.kernel_means
    return terms @ (plain.model.cross(nodes) - means), EPSILON * np.abs(terms) @ np.abs(means[:, 0])


def _controlled_mean(
    masses: np.ndarray, heights: np.ndarray, control: np.ndarray, rounding: float
) -> tuple[float, float]:
    """An importance sample's mean height, and its error, helped by a function whose mean is zero to `rounding`."""
    ratios = len(masses) * masses
    terms, zeros = ratios * heights, ratios[:, None] - 1
    if abs(masses @ control) < OUT_OF_REACH * sampling_error(in_sections(ratios * control).mean(1)):
        zeros = np.column_stack([zeros, ratios * control])
    slopes = linalg.lstsq(zeros - zeros.mean(0), terms)[0]
    sections = in_sections(terms - zeros @ slopes).mean(1)
    return sections.mean(), np.hypot(sampling_error(sections), slopes[1:].sum() * rounding)


def _defensive_draws(centre: np.ndarray, root: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Draws from N(centre, rootᵀroot) and, one in four, from a wide N(0, I), with their log importance weights."""
    dim, wide, share = len(centre), widening(len(centre)), 0.25
    net = normal_net(count, dim + 1, seed)
    # On a few cores, threads that BLAS starts for these small products would hold up the compiled programs.
    coloured = np.einsum("ni,ij->nj", net[:, :-1], root)
    normals = np.where(net[:, -1:] < special.ndtri(share), wide * net[:, :-1], centre + wide**0.5 * coloured)
    whitened = np.einsum("ni,ij->nj", normals - centre, np.linalg.inv(root))
    squares = (normals**2).sum(1)
    near = np.log(1 - share) - (whitened**2).sum(1) / (2 * wide) - np.log(wide**0.5 * root.diagonal()).sum()
    far = np.log(share) - squares / (2 * wide**2) - dim * np.log(wide)
    return normals, -squares / 2 - np.logaddexp(near, far)
