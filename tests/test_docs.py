"""The reference is complete. `make docs` checks its links, and `make examples` runs its code."""

import inspect
import re
from pathlib import Path

import pytest

import herdjax as hj
from herdjax import plot

REFERENCE = Path(__file__).parents[1] / "docs" / "reference"
PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in (hj, plot) for name in module.__all__}
# Users receive these or subclass them, and do not call them.
NOT_CALLED = {hj.Estimate, hj.EvaluationError, hj.Evidence, hj.Kernel, hj.Measure, hj.Summary, hj.Surrogate}


def sections(docstring):
    return dict(re.findall(r"^(\w+):\n((?:    .*\n|\n)+)", inspect.cleandoc(docstring) + "\n", re.MULTILINE))


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text(encoding="utf-8") for page in REFERENCE.glob("*.md"))
    assert not set(PUBLIC) - set(re.findall(r"^::: (\S+)", text, re.MULTILINE))


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_has_the_arguments_the_result_and_an_example(name):
    public = PUBLIC[name]
    found = sections(public.__doc__)
    assert ">>>" in found.get("Examples", "")
    assert inspect.isclass(public) or "Returns" in found
    if public not in NOT_CALLED:
        taken = inspect.signature(public.__init__ if inspect.isclass(public) else public).parameters
        described = re.findall(r"^    \**(\w+):", found.get("Args", ""), re.MULTILINE)
        assert described == [each for each in taken if each != "self"]
