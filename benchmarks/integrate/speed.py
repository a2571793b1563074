"""The time that `integrate` adds to the evaluations, beside Emukit's loop with refitting, on the borehole function."""

import jax

import herdjax as hj
from benchmarks.harness import report, time_call
from benchmarks.integrate.integrands import simulator
from benchmarks.integrate.peers import emukit


def main():
    task = simulator("borehole")
    calls = {
        "herdjax, n = 64": lambda: hj.integrate(task.f, task.inputs, 64, key=jax.random.key(0)),
        "Emukit, n = 64": lambda: emukit(task, 64, 0),
        "herdjax, n = 256": lambda: hj.integrate(task.f, task.inputs, 256, key=jax.random.key(0)),
    }
    timings = {name: time_call(call, patience=6) for name, call in calls.items()}
    rows = [{"run": name, "first (s)": timing.first, "warm (s)": timing.warm} for name, timing in timings.items()]
    report("integration-speed", rows)


if __name__ == "__main__":
    main()
