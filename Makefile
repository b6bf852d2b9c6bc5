PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint bench

run: .venv/.installed
	$(BIN)/python app.py

# Two processes whose torch each had all cores would spin, waiting for one another.
test: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/.installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -q -c requirements.txt -e ".[dev]"
	touch $@
