PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
SCRATCH := .venv/scratch
EVAL := $(SCRATCH)/eval
# What users install beside the wheel. The floor keeps the resolver from settling on an old SDK.
NEIGHBOURS := google-adk[eval] google-adk[extensions] google-adk[gcp] \
	google-cloud-aiplatform[agent_engines]>=2.2
# The lowest that we allow. Those neighbours hold the last two below the versions in constraints.txt.
LOWEST = $(shell sed -nE 's/^ *"(google-adk|google-genai|filelock)>=([0-9.]+).*/\1==\2/p' pyproject.toml)
# Many tests mostly wait for other processes, so there are more workers than a small machine's cores.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 4 --dist worksteal
# The tests that touch ADK. The last two are here for google-genai and filelock.
TOUCH_ADK := tests/delivery tests/oracle tests/harness tests/hosts tests/kit \
	$(patsubst %,tests/adapters/test_%.py,a2a ask_agent background_mcp inner_agents mcp) \
	$(patsubst %,tests/front_ends/test_%.py,browser router site) \
	--ignore tests/harness/test_replica_faults.py \
	'tests/project/test_docs.py::test_a_sample_runs[gemini_batch.py]' \
	'tests/bodies/test_unruly_bodies.py::test_a_child_that_a_body_has_left_behind_does_not_keep_its_dead_worker_alive[sqlite]'

.PHONY: demo web serve test test-adk eval resolve lint bench faults

demo: $(READY)
	$(BIN)/adk run agents/export_agent "Export my data to CSV"

web: $(READY)
	$(BIN)/adk web agents

serve: $(READY)
	$(BIN)/adk-longrun serve agents

test: $(READY)
	$(PYTEST)

# `make test-adk ADK=2.16.1` puts that release ahead of the environment's own, with what it needs.
# uv keeps each version that is already in its output file, if it can.
test-adk: $(READY)
	rm -rf $(SCRATCH)/adk
	mkdir -p $(SCRATCH)/adk
	cp constraints.txt $(SCRATCH)/adk/requirements.txt
	printf '%s\n' $(if $(ADK),google-adk==$(ADK),$(LOWEST)) \
		| $(BIN)/uv pip compile --quiet --python $(BIN)/python -o $(SCRATCH)/adk/requirements.txt -
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(SCRATCH)/adk \
		-r $(SCRATCH)/adk/requirements.txt
	grep -E '^google-(adk|genai)==' $(SCRATCH)/adk/requirements.txt
	PYTHONPATH="$(abspath $(SCRATCH))/adk$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTEST) $(TOUCH_ADK)

resolve: $(READY)
	rm -rf $(SCRATCH)/wheel
	$(BIN)/python -m build --wheel --no-isolation --outdir $(SCRATCH)/wheel
	for each in $(NEIGHBOURS:%='%'); do \
		echo "Resolving beside $$each"; \
		printf '%s\n' "$$each" "$$(ls $(SCRATCH)/wheel/*.whl)[a2a,mcp,test]" \
			| $(BIN)/uv pip compile --quiet --python $(BIN)/python - >/dev/null || exit; \
	done

eval: $(EVAL)/.ready
	$(EVAL)/bin/python tests/run_evals.py $(ARGS)

faults: $(READY)
	REAL_TIMING=1 FAULT_JOBS=200 FAULT_KILLS=20 $(BIN)/pytest -s --timeout 1200 tests/store/test_faults.py
	REAL_TIMING=1 FAULT_SESSIONS=200 FAULT_KILLS=20 $(BIN)/pytest -s --timeout 1200 tests/harness/test_replica_faults.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32

bench: $(READY)
	$(BIN)/python -m benchmarks

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	@touch $@

# ADK's eval extra needs other versions of two packages, so it has an environment of its own.
# The import leaves bytecode, which uv does not, and without which each `adk eval` is slow to start.
$(EVAL)/.ready: $(READY)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(EVAL)
	grep -vE '^(google-genai|litellm)==' constraints.txt > $(EVAL)/constraints.txt
	$(BIN)/uv pip install --quiet --python $(EVAL) -c $(EVAL)/constraints.txt -e . 'google-adk[eval]'
	PYTHONDONTWRITEBYTECODE= $(EVAL)/bin/python -c \
		'import dbos, google.adk.cli.cli_eval, google.adk.evaluation.local_eval_service'
	@touch $@
