PYTHON ?= python3
BIN := .venv/bin
# It lists failures one by one. tests/conftest.py sums up the skips.
PYTEST := $(BIN)/pytest -q -rfE

.PHONY: demo test test-long test-node test-packages lint packages deb image lock bench bench-bad-clients bench-connections bench-failover bench-fleet bench-handover bench-pages bench-pods soak screenshot

demo: .venv/.base
	@$(BIN)/lbservice demo

# Most tests wait on real timers, so they share the cores. API servers would starve them, and run afterwards.
test: .venv/.test
	$(PYTEST) -n 4 -m "not cluster and not long"
	$(PYTEST) -n 3 --dist loadfile -m "cluster and not long"
	@echo "No test failed. Any that were skipped are counted above. The slowest are left to: make test-long"

test-long: .venv/.test
	$(PYTEST) -n 4 -m "not cluster and long"
	$(PYTEST) -n 3 --dist loadfile -m "cluster and long"

# A real kubelet in a virtual machine. Needs root and `.ci/install-tools node`, and takes many minutes.
test-node: .venv/.test
	CI=true $(BIN)/pytest -x -v -s tests/node/scenario.py

# Installs the packages in throwaway roots. Needs root and `.ci/install-tools node`, and takes minutes.
test-packages: .venv/.test
	CI=true $(BIN)/pytest -v -s tests/deploy/packages.py

packages: | $(BIN)/python
	$(BIN)/python deploy/package/build.py dist

deb: | $(BIN)/python
	$(BIN)/python deploy/package/build.py dist --only deb

image: | $(BIN)/python
	rm -f dist/lbservice-*.tar.gz
	$(BIN)/python deploy/package/build.py dist --only tar
	buildah build -f deploy/Containerfile -t localhost/lbservice dist

# Keeps the versions that still fit. To move to the newest: make lock LOCK_FLAGS=--upgrade
lock: .venv/.test
	$(BIN)/uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --generate-hashes \
		--no-annotate --custom-compile-command 'make lock' --output-file deploy/requirements.lock $(LOCK_FLAGS)

lint: .venv/.test .venv/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/.test
	$(BIN)/python -m benchmarks.throughput $(THROUGHPUT_FLAGS)
	$(BIN)/python -m benchmarks.footprint $(FOOTPRINT_FLAGS)

bench-failover: .venv/.test
	$(BIN)/python -m benchmarks.failover

bench-bad-clients: .venv/.test
	$(BIN)/python -m benchmarks.bad_clients

bench-connections: .venv/.test
	$(BIN)/python -m benchmarks.connections

bench-fleet: .venv/.test
	$(BIN)/python -m benchmarks.fleet

bench-handover: .venv/.test
	$(BIN)/python -m benchmarks.handover

bench-pods: .venv/.test
	$(BIN)/python -m benchmarks.pods

bench-pages: .venv/.test
	$(BIN)/python -m benchmarks.pages

soak: .venv/.test
	$(BIN)/python -m tests.soak.steps
	$(BIN)/python -m tests.soak.chaos

screenshot: .venv/.test
	$(BIN)/python -m tests.browser.screenshots docs
	$(BIN)/python -m tests.support.fleet_scenes docs

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "lbservice needs Python 3.11 or newer; name one with make PYTHON=...")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/.base: pyproject.toml | $(BIN)/python
	@echo "Installing lbservice and its dependencies into .venv. This is needed only once."
	$(BIN)/python -m pip install -q -e .
	@touch $@

.venv/.test .venv/.lint: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]'
	@touch $@
