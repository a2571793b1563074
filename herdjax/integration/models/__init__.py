"""The Gaussian processes that `integrate` fits."""

from herdjax.integration.models import marginals  # noqa: F401  (it registers formulas)
