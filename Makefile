PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13
CUDA ?= cuda12
TIER ?= full
WORKERS ?= 2
PAGES ?= README.md $(wildcard docs/*.md docs/reference/*.md)
PYTEST = -m pytest -n 2 --dist loadfile $(TESTS)

.PHONY: demo test test-slow test-newest test-oldest check record lint examples docs docs-output bench accelerator

demo: .venv-demo/ready
	.venv-demo/bin/python -m benchmarks.core.paper

test: .venv-test/ready
	.venv-test/bin/python $(PYTEST)

test-slow: .venv-test/ready
	.venv-test/bin/python $(PYTEST) -m slow

# Each starts afresh, since what is newest changes with no change here.
test-newest:
	$(NEWEST_PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/python -m pip install --quiet --editable ".[test]"
	.venv-newest/bin/python $(PYTEST)

test-oldest:
	$(OLDEST_PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet uv
	.venv-oldest/bin/python -m uv pip install --quiet --resolution lowest-direct --editable ".[test]"
	.venv-oldest/bin/python $(PYTEST)

check: .venv-test/ready
	.venv-test/bin/python -m benchmarks.check --tier $(TIER) --workers $(WORKERS) $(JOBS)

record: .venv-test/ready
	.venv-test/bin/python -m benchmarks.check --record --workers $(WORKERS) $(JOBS)

lint: .venv-dev/ready
	.venv-dev/bin/ruff check
	.venv-dev/bin/ruff format --check
	.venv-dev/bin/mypy

examples: .venv-dev/ready
	.venv-dev/bin/python -m pytest -n 2 -m examples tests/test_examples.py

# Any warning fails the build. The site goes to site/. The variable hides the theme's notice of its successor.
docs: .venv-dev/ready
	NO_MKDOCS_2_WARNING=1 .venv-dev/bin/mkdocs build

# Rewrites the output and the pictures that follow the code in the pages.
docs-output: .venv-dev/ready
	for page in $(PAGES); do .venv-dev/bin/python docs/tools/run_page.py $$page --write || exit; done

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
