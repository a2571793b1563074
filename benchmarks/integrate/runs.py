"""What the drivers share: runs that are kept on disk, and the size of their errors."""

import json

import numpy as np
from tqdm import tqdm

from benchmarks.harness import output_path


def kept_runs(folder, method, wanted, compute):
    """Map each wanted tuple to `compute(*run)`, which is appended to results/FOLDER/METHOD.jsonl and not repeated."""
    path = output_path(folder) / ("-".join(method.lower().replace("'", "").split()) + ".jsonl")
    path.parent.mkdir(exist_ok=True)
    path.touch()
    done = {tuple(run): result for run, result in map(json.loads, path.read_text().splitlines())}
    for run in tqdm([run for run in wanted if run not in done], desc=method, disable=None):
        done[run] = compute(*run)
        with path.open("a") as file:
            print(json.dumps([run, done[run]]), file=file)
    return {run: done[run] for run in wanted}


def rms(errors):
    return float(np.sqrt(np.mean(np.square(errors))))


def holds(estimate, truth):
    """Whether the estimate's 95% interval contains the truth."""
    low, high = estimate.interval(0.95)
    return bool(low <= truth <= high)


def add_choices(parser):
    """The options that choose which runs of a benchmark with a tuning and an untuned half are made."""
    parser.add_argument("--half", choices=["tuning", "untuned", "both"], default="both")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", default="", metavar="TEXT", help="only the cases whose name or family has this")


def chosen_halves(parser, options, tuning, untuned, label=str):
    """Map each chosen half that has any chosen cases to their names. `--only` searches `label(name)`."""
    halves = {
        half: [name for name in cases if options.only.lower() in label(name).lower()]
        for half, cases in {"tuning": tuning, "untuned": untuned}.items()
        if options.half in (half, "both")
    }
    if options.seeds < 1 or not any(halves.values()):
        parser.error("these options leave nothing to run")
    return {half: names for half, names in halves.items() if names}
