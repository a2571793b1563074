"""Pictures of rules, summaries and studies. Needs matplotlib, which the `plot` extra installs."""

from herdjax.plot.posteriors import corner, log_evidence
from herdjax.plot.rules import convergence, points
from herdjax.plot.studies import distribution, estimates, indices, leave_one_out
from herdjax.plot.summaries import marginals

__all__ = [
    "convergence",
    "corner",
    "distribution",
    "estimates",
    "indices",
    "leave_one_out",
    "log_evidence",
    "marginals",
    "points",
]
