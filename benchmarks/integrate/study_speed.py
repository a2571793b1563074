"""The time of a whole study once the runs are in: 256 of them, with 10 inputs."""

import time

import jax
import numpy as np

import herdjax as hj
from benchmarks.harness import report, time_once
from benchmarks.integrate.simulators import published


def whole_study(integrator, threshold):
    surrogate = integrator.surrogate()
    return (
        surrogate.variance(),
        surrogate.quantile(0.95),
        surrogate.probability(lambda y: y < threshold),
        surrogate.sobol(),
    )


def main():
    task, times, rows = published("wing weight"), np.linspace(0, 1, 1000), []
    functions = {1: task.f, 1000: lambda x: task.f(x) * (1.2 + np.sin(times * x[2]) * np.exp(-times * x[7] / 3))}
    for outputs, f in functions.items():
        estimate, seconds = time_once(lambda f=f: hj.integrate(f, task.inputs, 256, key=jax.random.key(0)))
        rows.append({"outputs": outputs, "integrate, s": seconds})
        for label in ("first", "warm"):
            began = time.process_time()
            rows[-1][f"study, {label}, s"] = time_once(lambda e=estimate: whole_study(e.integrator, e.mean))[1]
        rows[-1]["warm, CPU s"] = time.process_time() - began
    report("study-speed", rows)


if __name__ == "__main__":
    main()
