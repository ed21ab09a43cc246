PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs test test-servers test-lowest lint

demo: .venv/ready
	$(BIN)/bayesclick demo

docs: .venv/ready
	$(BIN)/mkdocs build

test: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2

test-servers: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/pytest -q tests/servers

test-lowest:
	.ci/lowest

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
