"""Peers' results, kept in results/ so that they are computed once."""

import json

from benchmarks.harness import output_path


def cached(file, name, compute):
    path = output_path(f"compress-{file}.json")

    def known():
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}

    if name not in known():
        value = compute()  # which may add entries of its own
        path.write_text(json.dumps(known() | {name: value}), encoding="utf-8")
    return known()[name]
