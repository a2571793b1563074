"""Making the runs, in worker processes. They are kept on disk until the code changes."""

import hashlib
import importlib
import multiprocessing
import os
import re
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

import herdjax as hj
from benchmarks.compiling import QUICK_COMPILING
from benchmarks.integrate.runs import kept_runs

JOBS = "evidence", "integrate", "surrogate", "compress", "cubature"
_HERE = Path(__file__).parent
_ONLY_REPORTING = {_HERE / name for name in ("__main__.py", "figures.py", "record.py")}


def cases_of(job, is_quick):
    return [case for case in importlib.import_module(f"benchmarks.check.{job}").CASES if case.seeds(is_quick)]


def fingerprint():
    """Of all that a run depends on: the package, the problems and the libraries."""
    digest = hashlib.sha256(" ".join(map(version, ["jax", "jaxlib", "numpy", "scipy"])).encode())
    for folder in Path(hj.__file__).parent, _HERE.parent:
        for path in sorted(set(folder.rglob("*.py")) - _ONLY_REPORTING):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _runs_of(job, case, is_quick, folder):
    """Each measurement's value in each run, and the CPU seconds that the runs took when they were made."""

    def timed(seed):
        began = time.process_time()
        return case.run(seed), time.process_time() - began

    name, wanted = re.sub(r"\W+", " ", f"{job} {case.name}"), [(seed,) for seed in case.seeds(is_quick)]
    runs, seconds = zip(*kept_runs(folder, name, wanted, timed).values(), strict=True)
    return {measurement: [run[measurement] for run in runs] for measurement in runs[0]}, sum(seconds)


def _run_batch(job, batch, is_quick, folder):
    measured, errors, seconds = {}, {}, time.process_time()  # starting the process counts too
    for case in cases_of(job, is_quick):
        if case.batch == batch:
            try:
                measured[case.name], spent = _runs_of(job, case, is_quick, folder)
                seconds += spent
            except Exception:  # the other cases still have something to say
                errors[case.name] = traceback.format_exc()
    return measured, errors, seconds


def run_jobs(jobs, is_quick, workers):
    """Yield each job with its cases' measurements, the tracebacks of those that raised, and its CPU seconds."""
    os.environ["XLA_FLAGS"] = " ".join([*QUICK_COMPILING, os.environ.get("XLA_FLAGS", "")])
    os.environ |= {"JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
    folder = f"check-{fingerprint()}"
    # A new process for each batch, since the programs of all of them would pass the system's limit on memory maps.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    try:
        batches = {job: dict.fromkeys(case.batch for case in cases_of(job, is_quick)) for job in jobs}
        futures = {job: [pool.submit(_run_batch, job, each, is_quick, folder) for each in batches[job]] for job in jobs}
        for job in jobs:
            measured, errors, seconds = {}, {}, 0.0
            for batch_measured, batch_errors, spent in (future.result() for future in futures[job]):
                measured, errors, seconds = measured | batch_measured, errors | batch_errors, seconds + spent
            yield job, measured, errors, seconds
    finally:
        pool.shutdown(cancel_futures=True)
