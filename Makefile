PYTHON ?= python3
CUDA ?= cuda12

.PHONY: demo test lint examples bench accelerator

demo: .venv-demo/ready
	.venv-demo/bin/python -m benchmarks.core.paper

test: .venv-test/ready
	.venv-test/bin/python -m pytest -n 2 --dist loadfile

lint: .venv-dev/ready
	.venv-dev/bin/ruff check
	.venv-dev/bin/ruff format --check
	.venv-dev/bin/mypy

examples: .venv-dev/ready
	.venv-dev/bin/python -m pytest -m examples

bench: .venv-demo/ready
	.venv-demo/bin/python -m benchmarks.core.suite

# The tests compare the accelerator's results with the CPU's; the benchmarks then run on each.
accelerator: .venv-test/ready
	.venv-test/bin/python -m pip install --quiet --editable ".[$(CUDA)]"
	.venv-test/bin/python -m pytest
	.venv-test/bin/python -m benchmarks.core.suite
	JAX_PLATFORMS=cpu HERDJAX_RESULTS=results/cpu .venv-test/bin/python -m benchmarks.core.suite

.PRECIOUS: .venv-%/ready
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
