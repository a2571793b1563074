"""`integrate` on eight workers: its time beside `executor.map` on the same runs, and its error beside a serial study's.

A run sleeps for a second and then for an exponential time of mean 0.7 s, which depends only on its point.
"""

import argparse
import contextlib
import multiprocessing
import time
import zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import jax
import numpy as np

import herdjax as hj
from benchmarks.harness import report, time_once
from benchmarks.integrate.runs import holds, rms
from benchmarks.integrate.simulators import TUNING, UNTUNED, published

WORKERS = 8
AT_ONCE = 10  # studies, for the errors: they sleep nearly all the time


def checksum(point):
    return zlib.crc32(point.tobytes())


def slowly(f, point):
    time.sleep(1 + np.random.default_rng(checksum(point)).exponential(0.7))
    return f(point)


@contextlib.contextmanager
def started(kind):
    if kind == "Dask":
        from distributed import Client

        options = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}
        with Client(n_workers=2, threads_per_worker=WORKERS // 2, **options) as client:
            yield client.get_executor()
        return
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["herdjax", "scipy.stats"])
    with ThreadPoolExecutor(WORKERS) if kind == "threads" else ProcessPoolExecutor(WORKERS, context) as executor:
        list(executor.map(time.sleep, [0.5] * 2 * WORKERS))
        yield executor


def times(n, kinds):
    """The first row compiles, so it must come before any other study in this process."""
    task, rows = published("borehole"), []
    f = partial(slowly, task.f)
    for seed, kind in enumerate([kinds[0], *kinds]):
        with started(kind) as executor:
            integrator = hj.Integrator(task.inputs, jax.random.key(seed))
            ours = time_once(partial(integrator.run, f, n, executor=executor))[1]
            points = sorted(integrator.points, key=checksum)
            plain = time_once(lambda: list(executor.map(f, points)))[1]  # noqa: B023
        label = kind if seed else f"{kind}, first call"
        rows.append({"executor": label, "n": n, "study (s)": ours, "map (s)": plain, "ratio": ours / plain})
    return rows


def errors(name, n, seeds):
    task = published(name)

    def on_threads(key):
        with ThreadPoolExecutor(WORKERS) as executor:
            return hj.integrate(partial(slowly, task.f), task.inputs, n, key=key, executor=executor)

    keys = [jax.random.key(seed) for seed in range(seeds)]
    serial = rms([hj.integrate(task.f, task.inputs, n, key=key).mean - task.mean for key in keys])
    with ThreadPoolExecutor(AT_ONCE) as studies:
        estimates = list(studies.map(on_threads, keys))
    ours, held = rms([each.mean - task.mean for each in estimates]), [holds(each, task.mean) for each in estimates]
    return {"case": name, "n": n, "serial RMSE": serial, "RMSE": ours, "ratio": ours / serial, "held": np.mean(held)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=64)
    parser.add_argument("--seeds", type=int, default=20, help="0 leaves out the errors")
    parser.add_argument("--half", choices=["tuning", "untuned"], default="untuned")
    parser.add_argument("--executors", nargs="*", default=["threads", "processes", "Dask"], help="to time, if any")
    options = parser.parse_args()
    if options.executors:
        report("parallel-time", times(options.n, options.executors))
    if options.seeds:
        # The 50 inputs of the last would leave 64 runs no stage to plan.
        names = [name for name in (TUNING if options.half == "tuning" else UNTUNED) if name != "high-dimensional"]
        rows = [errors(name, options.n, options.seeds) for name in names]
        mean = np.exp(np.mean(np.log([row["ratio"] for row in rows])))
        report("parallel-error", [*rows, {"case": "geometric mean", "ratio": mean}])


if __name__ == "__main__":
    main()
