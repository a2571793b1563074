import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.examples


def code_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))


@pytest.fixture(autouse=True)
def _as_a_user_would(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")


@pytest.mark.parametrize(
    "page", list(filter(code_in, [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])), ids=lambda path: path.name
)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    subprocess.run([sys.executable, "-c", code_in(page)], check=True, cwd=tmp_path)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebook_runs_and_is_stored_with_its_pictures(path, tmp_path):
    import nbclient
    import nbformat

    def pictures(notebook):
        return sum("image/png" in out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", []))

    notebook = nbformat.read(path, as_version=4)
    stored = pictures(notebook)
    assert pictures(nbclient.execute(notebook, cwd=tmp_path, timeout=600)) == stored > 0
