"""How the time and memory of `herd` and `sbq` grow with n. Each size runs in a new process."""

import numpy as np

import herdjax as hj
from benchmarks.harness import fitted_exponent, in_new_processes, peak_gigabytes, report, time_call

SIZES = {"herd": (1250, 2500, 5000, 10_000), "sbq": (250, 500, 1000, 2000)}


def measure(name, n):
    timing = time_call(lambda: getattr(hj, name)(hj.RBF(1.0), hj.Gaussian(np.zeros(4), 1.0), n), patience=1.0)
    peak = peak_gigabytes()
    mmd = float(timing.result.mmd_history[-1])
    return {"method": name, "n": n, "first call s": timing.first, "warm s": timing.warm, "peak GB": peak, "MMD": mmd}


def main():
    table = []
    for name, sizes in SIZES.items():
        rows = in_new_processes(measure, [name] * len(sizes), sizes)
        rows[-1]["exponent"] = fitted_exponent(sizes, [row["warm s"] for row in rows])
        table += rows
    report("scaling", table)


if __name__ == "__main__":
    main()
