"""`cubature` with no key, and `kernel=None`, against mirrored, whitened Sobol' points and the 2d-point rule.

    python -m benchmarks.cubature [--seeds 8] [--tuning] [PART ...]

Errors are root mean squares over seeds and directions, as a share of the Sobol' points' error, and then geometric means
over functions. The library's constants were set on the functions of --tuning, under N(0, I).
"""

import argparse

import jax

from benchmarks.cubature.elbo import elbo
from benchmarks.cubature.filters import filters
from benchmarks.cubature.functions import HELD_OUT, TUNING
from benchmarks.cubature.gaussian import default_kernel, gaussian
from benchmarks.cubature.measures import inputs, mixtures_and_boxes
from benchmarks.harness import report

PARTS = {part.__name__: part for part in (gaussian, elbo, filters, mixtures_and_boxes, inputs, default_kernel)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"any of {list(PARTS)}")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--tuning", action="store_true")
    options = parser.parse_args()
    for part in options.parts:
        with jax.enable_x64(True):
            rows = list(PARTS[part](options.seeds, TUNING if options.tuning else HELD_OUT))
        report(f"cubature_{part}{'_tuning' * options.tuning}", rows)
