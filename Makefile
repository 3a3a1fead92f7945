PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench bench-failover bench-fleet soak screenshot

demo: .venv/.base
	@$(BIN)/lbservice demo

# Most tests wait on real timers, so they share the cores. API servers would starve them, and run afterwards.
test: .venv/.test
	$(BIN)/pytest -q -n 4 -m "not cluster"
	$(BIN)/pytest -q -m cluster

lint: .venv/.test .venv/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/.test
	$(BIN)/python -m benchmarks.throughput
	$(BIN)/python -m benchmarks.footprint

bench-failover: .venv/.test
	$(BIN)/python -m benchmarks.failover

bench-fleet: .venv/.test
	$(BIN)/python -m benchmarks.fleet

soak: .venv/.test
	$(BIN)/python -m tests.soak.steps
	$(BIN)/python -m tests.soak.chaos

screenshot: .venv/.test
	$(BIN)/python -m tests.browser.screenshots docs

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "lbservice needs Python 3.11 or newer; name one with make PYTHON=...")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

.venv/.test .venv/.lint: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]'
	@touch $@
