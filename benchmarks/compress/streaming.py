"""`compress` of streams: time and peak memory by source, and errors beside those of the same rows in memory.

python -m benchmarks.compress.streaming speed [--rows 100000000] [--file-rows 30000000]
python -m benchmarks.compress.streaming errors [--rows 1000000] [--seeds 8] [--only clusters]
python -m benchmarks.compress.streaming moments [--rows 1000000] [--seeds 8] [--only clusters]

Tuning used Gaussian and log-normal tables of 1, 3 and 10 columns, and none of the tables here. Errors in the moments
vary tenfold from seed to seed, so one such ratio from 8 seeds is good to about 40%. `moments` measures those alone,
which is quick enough for many seeds, and gives each ratio its standard error.
"""

import argparse
import dataclasses
import tempfile
import time

import numpy as np
import pandas as pd
from scipy import stats

import herdjax as hj
from benchmarks.harness import in_new_processes, peak_gigabytes, report

N, DIM, BATCH = 256, 10, 100_000
IN_MEMORY_ROWS, FILE_ROWS, PARTS = 5_000_000, 2_000_000, 8


def normal_batches(rows):
    rng = np.random.default_rng(0)
    return (rng.standard_normal((min(BATCH, rows - start), DIM)) for start in range(0, rows, BATCH))


def write_files(folder, rows):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    for start in range(0, rows, FILE_ROWS):
        table = pa.table({f"x{j}": rng.standard_normal(min(FILE_ROWS, rows - start)) for j in range(DIM)})
        pq.write_table(table, f"{folder}/{start:012}.parquet", use_dictionary=False)


def timed(source, rows, folder):
    """Per row. A stream is its process's first call, and so compiles; the call in memory is warm.

    A generator's own time is taken off, and that of reading a file is not.
    """
    making = np.zeros(2)

    def clocks():
        return np.array([time.perf_counter(), time.process_time()])

    def generator():
        began = clocks()
        for batch in normal_batches(rows):
            making[:] += clocks() - began
            yield batch
            began = clocks()

    if source == "in memory":
        data = np.concatenate(list(normal_batches(rows)))
        hj.compress(data, N)
    elif source == "generator":
        data = generator()
    elif source == "Polars LazyFrame":
        import polars as pl

        data = pl.scan_parquet(folder)
    else:
        import pyarrow.dataset

        data = pyarrow.dataset.dataset(folder)
    began = clocks()
    assert hj.compress(data, N).row_shape == (rows,)
    wall, cpu = (clocks() - began - making) / rows * 1e6
    figures = {"µs a row": wall, "CPU µs a row": cpu, "making batches, µs a row": making[0] / rows * 1e6}
    return {"source": source, "rows": rows, **figures, "peak GB": peak_gigabytes()}


def speed(rows, file_rows):
    cases = [("in memory", IN_MEMORY_ROWS), ("generator", rows)]
    cases += [("Polars LazyFrame", file_rows), ("PyArrow dataset", file_rows)]
    with tempfile.TemporaryDirectory() as folder:
        in_new_processes(write_files, [folder], [file_rows])
        report("compress-streaming-speed", in_new_processes(timed, *zip(*cases, strict=True), [folder] * len(cases)))


def returns(rng, rows):
    """Student's t with four degrees of freedom: a common factor, and a volatility that all columns share."""
    normal = rng.normal(size=(rows, DIM)) + rng.normal(size=(rows, 1)) * rng.uniform(0, 0.7, DIM)
    return pd.DataFrame(normal / np.sqrt(rng.chisquare(4, (rows, 1)) / 4))


def clusters(rng, rows):
    cluster = rng.choice(12, rows, p=rng.dirichlet(np.full(12, 0.5)))
    centres, spreads = 3 * rng.normal(size=(12, 4)), rng.uniform(0.1, 2, (12, 1))
    return pd.DataFrame(centres[cluster] + spreads[cluster] * rng.normal(size=(rows, 4)))


def orders(rng, rows):
    """Times, a long tail, counts, two columns of labels, and a column with gaps."""
    day, region = rng.uniform(0, 730, rows), rng.choice(5, rows, p=[0.5, 0.3, 0.15, 0.045, 0.005])
    price = rng.lognormal(3 + 0.2 * region + day / 730, 1)
    return pd.DataFrame(
        {
            "placed": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"),
            "price": price,
            "items": rng.poisson(np.log1p(price)),
            "region": pd.Categorical.from_codes(region, list("abcde")),
            "channel": np.where(rng.random(rows) < day / 1000 - 0.2, "app", "web"),
            "rating": np.where(rng.random(rows) < 0.3, np.nan, rng.normal(4 - region / 4, 1)),
        }
    )


def sensors(rng, rows):
    """Readings that follow two slow random walks, closely."""
    walks = np.cumsum(rng.normal(size=(rows, 2)), axis=0) / rows**0.5
    return pd.DataFrame(np.tanh(walks @ rng.normal(size=(2, DIM))) + 0.05 * rng.normal(size=(rows, DIM)))


TABLES = {table.__name__: table for table in (returns, clusters, orders, sensors)}


def streamed(frame, order, key):
    batches = (frame.iloc[order[start : start + BATCH]] for start in range(0, len(frame), BATCH))
    return hj.compress(batches, N, key=key)


def merged(frame, order, key):
    parts = [hj.compress(frame.iloc[rows], 2 * N, key=key) for rows in np.array_split(order, PARTS)]
    return hj.merge(parts, N, key=key)


def errors(rows, seeds, names, with_merge):
    """Each line's root-mean-square error over the seeds. The rows of a way are over those of the table in memory."""
    table = []
    for name in names:
        rng = np.random.default_rng(list(TABLES).index(name))
        frame = TABLES[name](rng, rows)
        shuffled, ordered = rng.permutation(rows), np.argsort(frame.iloc[:, 0].to_numpy())
        ways = {"in memory": (lambda frame, _, key: hj.compress(frame, N, key=key), np.arange(rows))}
        ways |= {"shuffled": (streamed, shuffled), "sorted": (streamed, ordered)}
        ways |= {"sorted, merged": (merged, ordered)} if with_merge else {}
        found = {}
        for way, (method, order) in ways.items():
            summaries = (method(frame, order, key) for key in range(seeds))
            lines = [dataclasses.replace(s, indices=order[s.indices]).quality(frame) for s in summaries]
            found[way] = {kind: np.mean([line[kind].summary ** 2 for line in lines]) ** 0.5 for kind in lines[0]}
            units = dict.fromkeys(found[way], 1.0) if way == "in memory" else found["in memory"]
            table.append({"table": name, "way": way} | {kind: found[way][kind] / units[kind] for kind in units})
    for way in list(ways)[1:]:
        ratios = [[row[kind] for kind in units] for row in table if row["way"] == way]
        table.append({"table": "geometric mean", "way": way} | dict(zip(units, stats.gmean(ratios), strict=True)))
    report(f"compress-streaming-errors-{rows}", table)


def moment_errors(z, summary, order):
    rows = z[order[summary.indices]]
    products = rows.T * summary.weights @ rows - z.T @ z / len(z)
    found = summary.weights @ rows, np.diag(products), products[np.triu_indices_from(products, 1)]
    return [np.mean(each**2) ** 0.5 for each in found]


def moments(rows, seeds, names):
    """The geometric mean of streamed errors over those in memory, with a new table for each seed."""
    table = []
    for name in (name for name in names if name != "orders"):  # whose columns are not all numbers
        logs = {"shuffled": [], "sorted": []}
        for seed in range(seeds):
            rng = np.random.default_rng([list(TABLES).index(name), seed, 1])
            frame = TABLES[name](rng, rows)
            z = stats.zscore(frame.to_numpy())
            units = moment_errors(z, hj.compress(frame, N, key=seed), np.arange(rows))
            for way, order in zip(logs, (rng.permutation(rows), np.argsort(z[:, 0])), strict=True):
                logs[way].append(np.log(moment_errors(z, streamed(frame, order, seed), order)) - np.log(units))
        for way, found in logs.items():
            ratios = np.exp(np.mean(found, axis=0))
            cells = map("{:.2f} ± {:.2f}".format, ratios, ratios * stats.sem(found))
            kinds = "means", "second moments", "cross moments"
            table.append({"table": name, "way": way} | dict(zip(kinds, cells, strict=True)))
    report(f"compress-streaming-moments-{rows}", table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "errors", "moments"])
    parser.add_argument("--rows", type=int)
    parser.add_argument("--file-rows", type=int, default=30_000_000)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--only", nargs="*", choices=TABLES, default=list(TABLES))
    parser.add_argument("--merge", action="store_true", help=f"also merge {PARTS} parts of {2 * N} rows")
    arguments = parser.parse_args()
    if arguments.part == "speed":
        speed(arguments.rows or 10**8, arguments.file_rows)
    elif arguments.part == "moments":
        moments(arguments.rows or 10**6, arguments.seeds, arguments.only)
    else:
        errors(arguments.rows or 10**6, arguments.seeds, arguments.only, arguments.merge)


if __name__ == "__main__":
    main()
