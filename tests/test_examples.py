"""The examples in the docstrings, the pages and the notebooks run."""

import doctest
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import herdjax as hj
from herdjax import plot

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PUBLIC = {name: getattr(module, name) for module in (hj, plot) for name in module.__all__}
IMPORTS = {"jax": jax, "jnp": jnp, "np": np, "stats": stats, "hj": hj, "plot": plot}  # as the reference states

pytestmark = pytest.mark.examples


@pytest.fixture
def _as_a_user_would(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")


@pytest.mark.usefixtures("_as_a_user_would")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")],
    ids=lambda path: str(path.relative_to(ROOT)),
)
def test_page_runs(page):
    subprocess.run([sys.executable, ROOT / "docs/tools/run_page.py", page], check=True)


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("Agg")
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    for examples in doctest.DocTestFinder().find(PUBLIC[name], name, globs=IMPORTS):
        runner.run(examples)
    plt.close("all")
    assert runner.tries > 0
    assert runner.failures == 0


@pytest.mark.usefixtures("_as_a_user_would")
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebook_runs_and_is_stored_with_its_pictures(path, tmp_path):
    import nbclient
    import nbformat

    def pictures(notebook):
        return sum("image/png" in out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", []))

    notebook = nbformat.read(path, as_version=4)
    stored = pictures(notebook)
    assert pictures(nbclient.execute(notebook, cwd=tmp_path, timeout=600)) == stored > 0
