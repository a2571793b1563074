"""Typical days for capacity planning, against tsam, on its example year.

python -m benchmarks.compress.typical_days PATH/testdata.csv [--seeds 4] [--first-seed 100] [--tuning]

The file is docs/data/testdata.csv in tsam's source distribution. Regret is the whole year's cost of the plan made on
the typical days, over the least possible. tsam's extreme days count towards n. Its results are kept in results/.
"""

import argparse
import functools
import itertools

import numpy as np
import pandas as pd
import tsam

import herdjax as hj
from benchmarks.compress.cache import cached
from benchmarks.compress.planning import HELD_OUT, TUNING, solve, year
from benchmarks.harness import report

SIZES = 8, 24
# For tsam's exact k-medoids, which returns the best found when the seconds run out. Presolve could use them all up.
SOLVER = {"time_limit": 180, "presolve": "off"}
METHODS = {
    "hierarchical": tsam.ClusterConfig(method="hierarchical"),
    "hierarchical, means": tsam.ClusterConfig(method="hierarchical", representation="mean"),
    "hierarchical, distribution": tsam.ClusterConfig(method="hierarchical", representation="distribution_minmax"),
    "k-means": tsam.ClusterConfig(method=tsam.KMeans(random_state=0)),
    "k-medoids": tsam.ClusterConfig(method=tsam.KMedoids(options=SOLVER)),
}
# With "net", tsam is given the net load that the recipe uses, as one more column.
EXTREMES = {
    "none": {},
    "load, sun, wind": {"max_value": ["load"], "min_period": ["solar", "wind"]},
    "net": {"max_period": ["net"]},
    "net, peak": {"max_period": ["net"], "max_value": ["net"]},
}


def net_load(load, solar, wind):
    """What is left of the load if sun and wind each make about a third of it."""
    return load - load.mean() / 3 * (solar / solar.mean() + wind / wind.mean())


def recipe(days, n, key):
    net = net_load(*days.transpose(2, 0, 1))
    hardest = [net.sum(axis=1).argmax(), net.max(axis=1).argmax()]
    return hj.compress(days, n, features=days.mean(axis=1), keep=hardest, key=key)


def clustered(table, n, method, extremes):
    if extremes.startswith("net"):
        table = table.assign(net=net_load(table["load"], table["solar"], table["wind"]))
    wanted = EXTREMES[extremes]
    config = tsam.ExtremeConfig(method="append", **wanted) if wanted else None
    found = tsam.aggregate(table, n - sum(map(len, wanted.values())), cluster=METHODS[method], extremes=config)
    days = found.cluster_representatives[["load", "solar", "wind"]].to_numpy().reshape(-1, 24, 3)
    return days, np.bincount(found.cluster_assignments)


def regrets(days, settings, typical, counts):
    once = np.ones(len(days))
    return {
        name: solve(days, once, costs, solve(typical, counts, costs)[1])[0]
        / cached("typical-days", f"optimum, {name}", lambda costs=costs: solve(days, once, costs)[0])
        - 1
        for name, costs in settings.items()
    }


def peer_regrets(table, days, part, settings, n, method, extremes):
    def run():
        return [array.tolist() for array in clustered(table, n, method, extremes)]

    name = f"{n}; {method}; {extremes}"
    return cached(
        "typical-days",
        f"{part}; {name}",
        lambda: regrets(days, settings, *map(np.array, cached("typical-days", name, run))),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--first-seed", type=int, default=100, help="those below were used in tuning")
    parser.add_argument("--tuning", action="store_true", help="use the costs that the recipe was tuned on")
    arguments = parser.parse_args()
    part, settings = ("tuning", TUNING) if arguments.tuning else ("held-out", HELD_OUT)
    table, rows = year(arguments.path), []
    days = table.to_numpy().reshape(-1, 24, 3)
    for n in SIZES:
        peer = functools.partial(peer_regrets, table, days, part, settings, n)
        theirs = pd.DataFrame({"; ".join(choice): peer(*choice) for choice in itertools.product(METHODS, EXTREMES)})
        keys = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
        summaries = (recipe(days, n, key) for key in keys)
        ours = pd.DataFrame([regrets(days, settings, s.data, len(days) * s.weights) for s in summaries])
        best = theirs.mean().idxmin()
        figures = pd.DataFrame(
            {
                "herdjax": ours.mean(),
                "its worst key": ours.max(),
                "tsam, best setting": theirs[best],
                "tsam, best for these costs": theirs.min(axis=1),
                "tsam, median setting": theirs.median(axis=1),
                "tsam, default": theirs["hierarchical; none"],
            }
        )
        figures.loc[f"mean (best setting: {best})"] = figures.mean()
        rows += [{"days": n, "costs": name} | (100 * row).to_dict() for name, row in figures.iterrows()]
    report(f"compress-typical-days-{part}", rows)


if __name__ == "__main__":
    main()
