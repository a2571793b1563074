import ast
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
    {"compression", "integration"},
    {"inference", "rules"},
    {"plot"},
]


def test_each_layer_imports_only_from_those_below():
    level = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    imports = set()
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                    assert "_src" not in parts, f"{path.name} imports from JAX's private modules"
                    if parts[0] == "herdjax":
                        imports.add((path.relative_to(PACKAGE).parts[0].removesuffix(".py"), parts[1]))
    assert ("selection", "quadrature") in imports
    assert not [(owner, used) for owner, used in imports if used != owner and level[used] >= level[owner]]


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
