"""Where to evaluate next, and how many points to plan at a time.

Points come in stages that double in size. Each starts as the next part of a scrambled Sobol' sequence, of which a few
become `probes`. Once a model predicts the runs, the rest move together to lower its posterior variance of the integral,
which is sequential Bayesian quadrature: Huszár and Duvenaud,
"Optimally-weighted herding is Bayesian quadrature" (2012).
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from herdjax.embeddings import Target
from herdjax.integration.budget import ROUNDING
from herdjax.integration.ensemble import Ensemble
from herdjax.integration.models.families import Family
from herdjax.integration.models.fits import POOR_ERROR, TRUSTED_ERROR
from herdjax.integration.models.members import Member
from herdjax.integration.probes import farthest_first, probe_ends, probe_levels, probe_rows, spread_rare_levels
from herdjax.integration.spaces import IndependentSpace, NativeSpace, Space
from herdjax.integration.unseen import is_event
from herdjax.integration.warped import importance_sample, is_peak, log_heights
from herdjax.measures import Density, Measure, Rows
from herdjax.measures.coordinates import SAMPLE_SIZE
from herdjax.numerics.chunks import compiled, padded
from herdjax.numerics.sampling import normal_net, resampled, widening
from herdjax.quadrature import Rule
from herdjax.selection import Pool
from herdjax.selection.methods import greedy_rule
from herdjax.selection.moving import move_points

_SMOOTH_BONUS = 5.0  # in log evidence: points placed for an RBF reach further into the tails, and suit all kernels
_FEWEST_TO_GUIDE = 8  # results: fewer cannot tell one kernel from another
_MOVE_STEPS = 60
_BOX_WIDENING = 1.3  # a smooth model errs most near a bounded input's ends, but any more leaves its middle bare
_RARE = 0.9  # an output with this share of equal values does whatever else it does in the tails

# An integrand is a peak if plain draws are worth less than this share of their number. Most of a stage then goes to it,
# and a little more widely than its own mass, since the flanks fix its shape.
_PEAK_EFFICIENCY, _PEAK_SHARE, _PEAK_POWER = 0.2, 0.75, 0.7
_MOST_PEAKS = 4  # outputs that share a stage, since each takes a sample of its own
_VALUES_PER_LENGTHSCALE = 3  # in the first stage; a model needs half as many to guide the next
_LEAST_GROWTH = 1.2  # a stage that adds under a fifth is not worth a fit


class Guide(NamedTuple):
    """What the results so far say about the next stage."""

    family: Family | None = None  # of the kernel to design for, if a model has earned that
    log_params: Any = None
    noise: float = 0.0
    is_wide: bool = False  # whether to draw from a wider distribution than the measure
    probes_ends: bool = True
    peaks: tuple[Member, ...] = ()  # outputs whose integral may come from a small part of the measure


def stage_end(count: int, dim: int, budget: int | None) -> int:
    """How many points there will be after the stage that follows `count`. Stages double, to end at the budget."""
    shortest = max(_FEWEST_TO_GUIDE, _VALUES_PER_LENGTHSCALE * dim)
    beyond = math.floor(_LEAST_GROWTH * count) + 1
    if budget is None or budget <= count:
        return 1 << (max(shortest, beyond) - 1).bit_length()
    # A small budget still gets a second stage.
    end, least = budget, max(beyond, min(shortest, max(_FEWEST_TO_GUIDE, budget // 2)))
    while (end + 1) // 2 >= least:
        end = (end + 1) // 2
    return end


def stage_size(guide: Guide, count: int, dim: int, budget: int | None) -> int:
    """A peak is closed in on by steps, so its stages are short."""
    size = stage_end(count, dim, budget) - count
    return min(size, max(_FEWEST_TO_GUIDE, 2 * dim, count // 4)) if any(map(is_peak, guide.peaks)) else size


def guide_from(ensemble: Ensemble) -> Guide:
    """The best plain model of the output that is hardest to predict, and any warped ones that beat the plain."""
    values, dim = ensemble.runs.T, ensemble.space.dim
    is_rare = len(values) >= _FEWEST_TO_GUIDE and bool(((values == np.median(values, axis=0)).mean(0) >= _RARE).all())
    # With as many lengthscales as values, a model seems to predict when it has only fitted them.
    if not ensemble.has_models or len(values) < max(_FEWEST_TO_GUIDE, _VALUES_PER_LENGTHSCALE * dim / 2):
        return Guide(is_wide=is_rare)
    plain, peaks = ensemble.plain.fits, _peaks(ensemble)
    evidence, loo_errors = plain.log_evidence(plain.first), plain.loo_errors(plain.first)
    # A narrow spike has large leave-one-out errors under any model, so they say nothing of this one's skill.
    errors = np.where(ensemble.is_spiky[ensemble.varies] & ~plain.has_plateau, 0, loo_errors)
    # A model with no skill would only match moments. On a plateau, Sobol' points are better until it is trusted.
    if is_rare or (errors >= np.where(plain.has_plateau, TRUSTED_ERROR, POOR_ERROR)).any():
        return Guide(is_wide=is_rare, probes_ends=is_rare or not is_event(values).all(), peaks=peaks)
    evidence += _SMOOTH_BONUS * np.array([[model.family.nu == math.inf] for model in plain.first])
    hardest = plain.first[evidence[:, loo_errors.argmax()].argmax()]
    # An input that matters to any output matters to the design.
    models = [plain.first[index] for index in np.unique(evidence.argmax(0))]
    shortest = np.min([model.log_params[:dim] for model in models if model.family.nu == hardest.family.nu], axis=0)
    log_params = np.append(shortest, hardest.log_params[dim:])
    # A model that predicts can undo the bias of wide draws.
    return Guide(hardest.family, log_params, hardest.noise, True, not is_event(values).all(), peaks)


def _peaks(ensemble: Ensemble) -> tuple[Member, ...]:
    """The warped models that beat the plain ones, for the outputs that may be peaks."""
    plain, winners = ensemble.plain, {}
    to_beat = dict(zip(plain.outputs, plain.fits.log_evidence(plain.fits.first).max(0), strict=True))
    for group in ensemble.warped if ensemble.is_spiky.any() else ():
        for member in group.each(group.fits.first):
            for row, output in enumerate(member.outputs):
                if member.log_evidence[row] > to_beat[output] and ensemble.is_spiky[output]:
                    winners[output], to_beat[output] = member.only([row]), member.log_evidence[row]
    return tuple(winners.values())[:_MOST_PEAKS]


def next_points(space: Space, guide: Guide, taken: np.ndarray, drawn: int, count: int, seed: int) -> np.ndarray:
    """Coordinates for `count` points to join those `taken`, of which `drawn` came from here. Needs x64 on.

    Some may be repeats, so spares follow them.
    """
    peaks = guide.peaks[:count]
    points = np.vstack([taken[:0], *(_on_peak(space, one, taken, count // len(peaks), seed + drawn) for one in peaks)])
    known, rest = np.vstack([taken, points]), count - len(points)
    if isinstance(space, IndependentSpace):
        points = np.vstack([points, _on_net(space, guide, known, drawn, rest, seed)])
    else:
        assert isinstance(space, NativeSpace)
        points = np.vstack([points, _among_draws(space, guide, known, drawn, rest, seed)])
    if space.support is not None:  # the heaviest points that are left make up for any repeats
        heaviest = np.argsort(-space.support.masses, kind="stable")[: len(taken) + count]
        points = np.vstack([points, space.support.points[heaviest]])
    return points


def _on_peak(space: Space, peak: Member, taken: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Most of `count` points, where the integral comes from, if that is a small part of the measure. Otherwise none."""
    nodes, masses = importance_sample(space, peak, seed, optimism=1)
    slopes = special.softmax(log_heights(peak, nodes, optimism=1))
    if (masses @ slopes) ** 2 / (masses @ slopes**2) > _PEAK_EFFICIENCY:
        return nodes[:0]
    nodes = nodes[resampled(masses * slopes**_PEAK_POWER, 3 * count)]
    units = nodes.std(0) + ROUNDING * space.spread
    nodes = nodes[farthest_first(nodes / units, taken / units, int(count * _PEAK_SHARE))]
    return nodes.clip(*space.edges) if isinstance(space, IndependentSpace) else nodes


def _on_net(space: IndependentSpace, guide: Guide, taken: np.ndarray, drawn: int, count: int, seed: int) -> np.ndarray:
    normals = normal_net(drawn + count, space.dim, seed)[drawn:]
    wide = widening(space.dim) if guide.is_wide else 1
    in_box = min(wide, _BOX_WIDENING) if guide.family is None or guide.family.nu == math.inf else 1
    draws = space.from_normal(normals * np.where(space.is_normal, wide, in_box)).clip(*space.edges)
    probe_levels(space, draws, taken)
    is_pinned = spread_rare_levels(space, draws, taken, seed)[:, None] | space.is_discrete
    if guide.probes_ends:
        is_pinned |= probe_ends(space, draws, taken, will_move=guide.family is not None)
    if guide.family is None:
        return draws
    bounds = np.where(is_pinned, draws, space.edges[:, None])[..., space.order]
    (fixed, fixed_padding), (free, free_padding) = (padded(space.sites(each), least=32) for each in (taken, draws))
    noise = guide.noise + np.concatenate([fixed_padding, free_padding])
    bounds = np.array([np.resize(each, free.shape) for each in bounds])
    moved = _move(guide.family, guide.log_params, space.model_sequences[0][0].measure, fixed, free, noise, bounds)
    return np.asarray(moved)[:count, space.order.argsort()]


def _among_draws(space: NativeSpace, guide: Guide, taken: np.ndarray, drawn: int, count: int, seed: int) -> np.ndarray:
    """Probes, and then sequential Bayesian quadrature among draws, or by ascent for a `Density`. Then spare draws."""
    draws = space.draws(drawn + count + len(taken), seed)
    spare = np.vstack([draws[drawn:], draws])
    family, log_params = guide.family, guide.log_params
    if family is None and isinstance(space.measure, Rows):  # rows have no Sobol' sequence
        family = space.model_sequences[0][-1].family
        log_params = family.prior()[0]
    probes = probe_rows(space, taken, spare[:count])
    if family is None:
        return np.vstack([probes, spare])
    known, candidate = np.vstack([taken, probes]), space.model_sequences[0][0]
    rule = greedy_rule(
        family.base(log_params),
        candidate.sketch or candidate.measure,
        len(taken) + count,
        key=seed + drawn,
        search=None if isinstance(space.measure, Density) else Pool(SAMPLE_SIZE),
        start=Rule(candidate.sites(known)[:, : space.dim]) if len(known) else None,
        noise=guide.noise,
        warns=False,  # its advice is to change a kernel that the user did not choose
    )
    return np.vstack([probes, space.usable(np.asarray(rule.points)[len(known) :]), spare])


@dataclass(eq=False)
class _Extension(Target):
    """A target whose points join some fixed ones, and each stay within bounds of their own."""

    fixed: Array
    bounds: Array

    def sites(self, points: Array, indices: Array | None = None) -> Array:
        return jnp.vstack([self.fixed, points])

    def each(self, function: object, points: Array) -> Array:
        return jnp.clip(points, *self.bounds)


@compiled
def _move(
    family: Family, log_params: Array, measure: Measure, fixed: Array, free: Array, noise: Array, bounds: Array
) -> Array:
    target = _Extension(family.base(log_params), measure, fixed, bounds)
    return move_points(
        target, free, family.spread, "sum_to_one", noise, target.squared_norm(), _MOVE_STEPS, newton=False
    )
