import ast
import graphlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import herdjax as hj

PACKAGE = Path(hj.__file__).parent
LAYERS = [
    {"numerics"},
    {"tables"},
    {"kernels", "measures"},
    {"embeddings"},
    {"stein"},
    {"gp"},
    {"quadrature"},
    {"selection"},
    {"runs"},
    {"compression", "inference", "integration"},
    {"rules"},
    {"plot"},
]


def imports():
    """For each file, the files that it imports, in any branch or function. A folder's file is its `__init__`."""
    files = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    found = {name.removesuffix(".__init__"): set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                whole = f"{getattr(node, 'module', '')}.{alias.name}".strip(".")
                assert "_src" not in whole.split("."), f"{path.name} imports from JAX's private modules"
                if whole.startswith("herdjax"):
                    found[name.removesuffix(".__init__")].add(whole if whole in found else node.module)
    return found


def test_each_layer_imports_only_from_those_below():
    level = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    pairs = {(a.split(".")[1], b.split(".")[1]) for a, used in imports().items() if a != "herdjax" for b in used}
    assert ("selection", "quadrature") in pairs
    assert not [(owner, used) for owner, used in pairs if used != owner and level[used] >= level[owner]]
    assert not pairs & {("rules", "integration"), ("rules", "inference"), ("rules", "runs")}
    assert not set(level) & set(hj.__all__)


def test_no_files_import_each_other_in_a_circle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())  # or it raises, and names the circle
    assert order.index("herdjax.measures.base") < order.index("herdjax.measures") < order.index("herdjax")


def test_one_module_holds_every_use_of_unstable_jax():
    unstable = re.compile(
        r"\bjax\.(core|extend|interpreters)\b|\bcompiler_options\b|\.(eqns|invars|manual_axis_type)\b"
    )
    users = set()
    for path in PACKAGE.rglob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        imported = [f"{node.module}.{alias.name}" for node in imports for alias in node.names]
        if any(map(unstable.search, [ast.unparse(tree), *imported])):
            users.add(path.relative_to(PACKAGE).as_posix())
    assert users == {"numerics/unstable.py"}


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")
def test_oversized_requests_are_refused_under_caps_on_memory_and_time():
    script = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
import numpy as np
import herdjax as hj

kernel, normal, rows = hj.RBF(), hj.Gaussian(0, 1), np.arange(1e6)
for request in (
    lambda: kernel.gram(rows),
    lambda: normal.sample(10**10),
    lambda: hj.bq(kernel, normal, rows, rows),
    lambda: hj.fit(kernel, rows, rows),
    lambda: hj.refine(kernel, normal, hj.Rule(rows)),
    lambda: hj.herd(kernel, normal, 10, search=hj.Pool(10**10)),
    lambda: hj.sbq(kernel, hj.Empirical(rows), 5000, search=hj.Pool()),
    lambda: hj.compress(rows, 10**5),
    lambda: hj.integrate(np.sum, normal, 10**6),
):
    try:
        request()
    except ValueError as error:
        print(error)
"""
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}  # a GPU's driver alone passes the cap
    output = subprocess.run(
        [sys.executable, "-c", script], check=True, capture_output=True, text=True, env=on_cpu
    ).stdout
    assert output.count("GiB, over the memory limit") == 9, output
