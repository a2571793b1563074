"""Run the Python blocks of a page in order, as one program.

    python docs/tools/run_page.py PAGE [--write]

A `text` block directly after a Python block shows what it prints, and an image directly after those is the figure that
it draws. With --write, both are replaced by what the code gives now. Without it, they only have to be there: their
digits differ between machines.
"""

import argparse
import contextlib
import io
import re
import tempfile
import warnings
from pathlib import Path

import matplotlib.pyplot as plt

EXAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r"(?P<output>\n```text\n.*?^```\n)?"
    r"(?P<image>\n!\[[^\n]*\]\((?P<picture>[^)\n]*)\)\n)?",
    re.DOTALL | re.MULTILINE,
)


def run_page(page, write):
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}

    def run(example):
        line = text.count("\n", 0, example.start("code"))
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            exec(compile("\n" * line + example["code"], str(page), "exec"), names)  # tracebacks give the page's lines
        printed = stdout.getvalue()
        if not write and bool(printed) != bool(example["output"]):
            raise SystemExit(f"{page}:{line}: the output shown is out of date. Run `make docs-output`.")
        if bool(plt.get_fignums()) != bool(example["picture"]):
            raise SystemExit(f"{page}:{line}: an image must follow a block if, and only if, the block draws a figure.")
        if write and example["picture"]:
            plt.savefig(page.parent / example["picture"], dpi=100, bbox_inches="tight")
        plt.close("all")
        output = f"\n```text\n{printed}```\n" if printed else ""
        return f"```python\n{example['code']}```\n{output}{example['image'] or ''}"

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        refreshed = EXAMPLE.sub(run, text)
    if write:
        page.write_text(refreshed, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("page", type=Path)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    plt.switch_backend("Agg")
    plt.rcParams["figure.figsize"] = 6, 3.8
    warnings.simplefilter("error", UserWarning)  # an example that herdjax warns of teaches the wrong thing
    run_page(arguments.page.resolve(), arguments.write)
