"""The names and signatures that the docs show are those of the code."""

import ast
import inspect
import re
from pathlib import Path

import herdjax as hj
from herdjax import plot

DOCS = Path(__file__).parents[1] / "docs"


def code_spans(page):
    return re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL))


def test_the_api_page_lists_every_public_name():
    listed = {span.split("(")[0] for span in code_spans(DOCS / "api.md")}
    assert not {*hj.__all__, *(f"plot.{name}" for name in plot.__all__)} - listed


def test_signatures_in_tables_mark_keyword_only_arguments():
    checked, wrong = 0, []
    for page in set(DOCS.glob("*.md")) - {DOCS / "benchmarks.md"}:  # its rows name calls, not signatures
        for name, shown in re.findall(r"^\| `([\w.]+)\(([^`]*)\)` \|", page.read_text(encoding="utf-8"), re.MULTILINE):
            owners = [plot] if name.startswith("plot.") else [hj, hj.Integrator, hj.Summary]
            found = [getattr(owner, name.split(".")[-1], None) for owner in owners]
            try:
                arguments = ast.parse(f"def f({shown.removesuffix(', ...')}): pass").body[0].args
            except SyntaxError:  # an example of a call, with values in it
                continue
            if function := next(filter(callable, found), None):
                actual = inspect.signature(function).parameters
                by_keyword = {name for name, each in actual.items() if each.kind is each.KEYWORD_ONLY}
                checked += 1
                if by_keyword & {each.arg for each in arguments.args}:
                    wrong.append(f"{page.name}: {name} takes {by_keyword} by keyword only")
                if unknown := {each.arg for each in arguments.kwonlyargs} - set(actual):
                    wrong.append(f"{page.name}: {name} has no {unknown}")
    assert checked > 40
    assert not wrong
