PYTHON ?= python3
BIN := .venv/bin
LINKS := .venv/links/veribench
SOURCES := $(wildcard *.py) py.typed benchmarks core data utils

# The tests start hundreds of interpreters, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup run test test-fast lint

setup: .venv/installed
	@mkdir -p $(LINKS)
	@ln -sf $(addprefix ../../../,$(SOURCES)) $(LINKS)

.venv/installed: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

run: setup
	$(BIN)/python benchmark.py --preset quick

test: setup
	$(BIN)/python -m pytest -n 2 --dist loadgroup

test-fast: setup
	$(BIN)/python -m pytest -n 3 -m "not model and not server and not slurm and not gpu"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cd .venv/links && ../bin/lint-imports --config ../../pyproject.toml --no-cache --no-logo
