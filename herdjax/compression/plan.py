"""How much work each stage of `compress` gets."""

import equinox as eqx

from herdjax.quadrature.weights import Weighting


class Plan(eqx.Module):
    pool: int = eqx.field(static=True)  # rows to choose among
    sample: int = eqx.field(static=True)  # rows that estimate the kernel means at those
    landmarks: int = eqx.field(static=True)  # rows at which the means are exact
    sweeps: int = eqx.field(static=True)


def plan_for(rows: int, n: int, weighting: Weighting, stein: bool, effort: float) -> Plan:
    """Time is about proportional to `effort`: the pool and the number of sweeps each grow as its square root."""
    equal, growth = weighting == "equal", effort**0.5
    wanted = max(2048, min(16 * n, 8192), 4 * n) if equal else max(2048, min(8 * n, 4096), 3 * n)
    if stein:  # its means are known, and the rows that cancel a bias are few
        wanted = max(wanted, 16384)
    pool = max(int(wanted * growth), 2 * n)
    sweeps = effort * (8 if equal else 1) * wanted / min(pool, max(rows, 1024))
    sample = pool if stein else 2 * pool
    landmarks = int(growth * max(256, n // 4 if equal else min(2 * n, 1024)))
    return Plan(min(pool, rows), min(sample, rows), min(landmarks, pool, rows), int(sweeps))
