PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
# One worker for each core. A file's tests stay together, because they share models and servers.
# Files keep their order: sorted by their number of tests, the slowest would come last and run alone.
WORKERS := --numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder
# The tests start hundreds of processes, and each would compile the sources anew.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/python -m pytest $(WORKERS)

.PHONY: run quick test together lowest lint notebooks

run: .venv/.runtime
	$(BIN)/python -m runtime $(ARGS)

quick: lint
	$(PYTEST) -m 'not slow and not real_model' $(ARGS)

test: lint
	$(PYTEST) $(ARGS)

# Every pair of features, of which `make test` runs a sample. The cases share little, so any worker may take any.
together: .venv/.dev
	TOGETHER=all $(PYTEST) --dist load tests/together $(ARGS)

# The tests on the oldest versions that pyproject.toml allows. This needs uv, and downloads a CUDA build of torch.
lowest:
	uv venv --clear --python $(PYTHON) .venv-lowest
	uv pip install --python .venv-lowest --resolution lowest-direct --requirements pyproject.toml --all-extras --editable .
	.venv-lowest/bin/python -m pytest $(WORKERS) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: .venv/.dev
	REFRESH_NOTEBOOKS=1 $(BIN)/python -m pytest tests/test_notebooks.py $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev,notebook,cluster,vision]'
	@touch $@ .venv/.runtime
