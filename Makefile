PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint benchmark api

demo: .venv/installed
	$(BIN)/pyro-sde demo

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

test-slow: .venv/installed
	$(BIN)/pytest -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

api: .venv/installed
	$(BIN)/python docs/write_api.py > docs/api.md

benchmark: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[benchmark]"
	$(BIN)/python benchmarks/training_step.py thesis
	$(BIN)/python benchmarks/training_step.py wide
	$(BIN)/python benchmarks/matrix.py
	$(BIN)/python benchmarks/scaling.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
