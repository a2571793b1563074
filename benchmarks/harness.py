"""Timing and reporting that all benchmarks share."""

import multiprocessing
import os
import platform
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

RESULTS = Path(os.environ.get("HERDJAX_RESULTS", "results"))


class Timing(NamedTuple):
    result: Any
    first: float  # seconds, compilation included
    warm: float  # seconds, the best of the repeats


def time_once(call: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - began


def time_call(call: Callable[[], Any], repeats: int = 5, patience: float = 2.0) -> Timing:
    """Time the first call, then up to `repeats` warm ones: at least one, and no more after `patience` seconds."""
    result, first = time_once(call)
    warm: list[float] = []
    while len(warm) < repeats and sum(warm) < patience:
        warm.append(time_once(call)[1])
    return Timing(result, first, min(warm))


def in_new_processes(function: Callable[..., Any], *columns: Any) -> list[Any]:
    """`map`, with a new process for each call, so that first calls and peak memory are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        return list(processes.map(function, *columns))


def peak_gigabytes() -> float:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def fitted_exponent(sizes: Any, values: Any) -> float:
    """The slope of the least-squares line through the points on log axes."""
    return float(np.polyfit(np.log(sizes), np.log(values), 1)[0])


def hardware() -> str:
    return f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores, jax {jax.__version__}"


def output_path(name: str) -> Path:
    RESULTS.mkdir(parents=True, exist_ok=True)
    return RESULTS / name


def report(name: str, rows: list[dict[str, Any]]) -> None:
    """Print rows as a Markdown table, and save it as results/NAME.md."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [[_cell(row.get(column, "")) for column in columns] for row in rows]
    table = "\n".join("| " + " | ".join(line) + " |" for line in [columns, ["---"] * len(columns), *cells])
    text = f"{name} ({hardware()})\n\n{table}\n"
    output_path(f"{name}.md").write_text(text, encoding="utf-8")
    print(text, flush=True)


def _cell(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
