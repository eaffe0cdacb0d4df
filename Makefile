PYTHON ?= python3
NEWEST ?= python3.15
BIN := .venv/bin

.PHONY: lab test test-slow test-newest lint docs peers clients bench test-gpu bench-gpu

lab: .venv/installed
	$(BIN)/collective-lab

test: .venv/installed
	$(BIN)/python -m compileall -q simulators lab # once, and not in every kernel and host
	$(BIN)/python -m pytest -n 2 --dist loadfile -m 'not slow'

test-slow: clients
	$(BIN)/python -m pytest -n 2 --dist loadfile -m slow

# The library without its views, on the newest Python and the newest packages.
test-newest: .venv/installed
	test -x .venv/newest/bin/pip || $(NEWEST) -m venv .venv/newest
	.venv/newest/bin/python -m pip install --quiet --prefer-binary -e '.[test]'
	.venv/newest/bin/python -m pytest -n 2 --dist loadfile -m 'not slow' tests --ignore tests/lab

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	for platform in linux darwin win32; do \
		$(BIN)/mypy --platform $$platform --cache-dir .mypy_cache/$$platform || exit; \
	done
	$(BIN)/lint-imports
	$(BIN)/python tools/check_docstrings.py

docs: .venv/installed
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs/site . build/docs
	@echo "Open build/docs/index.html"

# Tests that need these skip without them.
peers: .venv/installed
	$(BIN)/python -m pip install --quiet -c constraints.txt torch==2.13.0 mpi4py mpich pytest-mpi

# The libraries that the tests run on simulated ranks. torchtitan imports Triton, which is kept
# apart, since PyTorch would notice it in all the other tests. So is nbgrader, which JupyterLab would.
clients: peers
	$(BIN)/python -m pip install --quiet -c constraints.txt accelerate transformers lightning torchtitan
	test -d .venv/triton || test "$$(uname)" != Linux || \
		$(BIN)/python -m pip install --quiet --no-deps --target .venv/triton triton==3.9.0
	test -d .venv/nbgrader || $(BIN)/python -m pip install --quiet --no-deps --target .venv/nbgrader \
		nbgrader==0.9.6 alembic==1.20.1 Mako==1.4.3 rapidfuzz==4.0.1

bench: peers
	for name in accuracy speed tensors parallel planning asynchrony rpc bugs grading backends pytorch sweeps lessons_and_views; do \
		$(BIN)/python benchmarks/$$name.py || exit; \
	done

# These two use the Python that has CuPy, and set nothing up.
test-gpu:
	$(PYTHON) -m pytest --require-gpu

bench-gpu:
	PYTHONPATH=. $(PYTHON) benchmarks/gpu.py

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Collective Lab needs Python 3.11 or newer. Name one: make PYTHON=python3.12 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[test,lint,docs]'
	touch $@
