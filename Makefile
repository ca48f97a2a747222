PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo web serve test test-live lint bench faults

demo: $(READY)
	$(BIN)/adk run agents/export_agent "Export my data to CSV"

web: $(READY)
	$(BIN)/adk web agents

serve: $(READY)
	$(BIN)/adk-longrun serve agents

test: $(READY)
	$(BIN)/pytest -n 3 --dist worksteal

test-live: $(READY)
	$(BIN)/pytest -m live

faults: $(READY)
	FAULT_JOBS=200 FAULT_KILLS=20 FAULT_FROZEN_SECONDS=30 $(BIN)/pytest -s --timeout 1200 tests/test_faults.py
	FAULT_SESSIONS=200 FAULT_KILLS=20 $(BIN)/pytest -s --timeout 1200 tests/test_replica_faults.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/pip install --quiet -c constraints.txt matplotlib
	$(BIN)/python -m benchmarks

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	@touch $@
