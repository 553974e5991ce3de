PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
FLOOR ?= .venv-floor
# Fewer seeds for SAC's long runs in `make scores`, such as 1,2.
SEEDS ?=
BIN := $(abspath $(VENV))/bin
# pip compiles byte-code as it installs, which more than halves TensorFlow's import time.
INSTALL := "$(BIN)/python" -m pip install --constraint constraints.txt --editable

.PHONY: run test test-long test-quick test-floor lint install dev tf-agents bench scores

# Trains on Pendulum. Runs are never overwritten, so a repeat goes to runs/pendulum-2, and so on.
run: install
	@out=runs/pendulum; n=1; \
	while [ -e "$$out" ]; do n=$$((n + 1)); out=runs/pendulum-$$n; done; \
	echo "tfpolicies train --env Pendulum-v1 --out $$out $(TRAIN_FLAGS)"; \
	"$(BIN)/tfpolicies" train --env Pendulum-v1 --out "$$out" $(TRAIN_FLAGS)

test: dev
	PATH="$(BIN):$$PATH" tools/run_tests.sh $(BAZEL_FLAGS)

# The same, and what is too slow for every change: see tools/suite.py.
test-long: dev
	TEST_LONG=1 PATH="$(BIN):$$PATH" tools/run_tests.sh --test_timeout=3600 $(BAZEL_FLAGS)

test-quick: dev
	"$(BIN)/python" -m pytest --quiet --disable-warnings @tools/quick_tests.txt

# The quick tests beside the oldest TensorFlow, which has no wheels for Python 3.13.
test-floor: $(FLOOR)/.installed
	$(FLOOR)/bin/python -m pytest --quiet --disable-warnings @tools/quick_tests.txt

$(FLOOR)/.installed: pyproject.toml constraints-floor.txt tools/install_tf_agents.sh
	$(PYTHON) -m venv $(FLOOR)
	$(FLOOR)/bin/python -m pip install --quiet --constraint constraints-floor.txt --editable ".[test]"
	tools/install_tf_agents.sh $(FLOOR)/bin/python
	@touch $@

lint: dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

# Run these while nothing else does.
bench: dev $(PEERS)/.installed
	"$(BIN)/python" benchmarks/speed.py --peers_python $(PEERS)/bin/python
	"$(BIN)/python" benchmarks/scaling.py
	"$(BIN)/python" benchmarks/pool_costs.py
	"$(BIN)/python" benchmarks/startup.py

scores: dev $(PEERS)/.installed
	"$(BIN)/python" benchmarks/scores.py
	"$(BIN)/python" benchmarks/offline.py --peers_python $(PEERS)/bin/python
	TF_USE_LEGACY_KERAS=1 "$(BIN)/python" benchmarks/logs.py
	"$(BIN)/python" benchmarks/off_policy.py $(if $(SEEDS),--seeds $(SEEDS))
	"$(BIN)/python" benchmarks/returns.py $(if $(SEEDS),--seeds $(SEEDS))

$(PEERS)/.installed: benchmarks/peers.txt | $(VENV)/.installed
	$(INSTALL) ".[mujoco]" gymnasium-robotics --quiet
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --requirement $<
	@touch $@

install: $(VENV)/.installed
dev: $(VENV)/.dev tf-agents
tf-agents: $(VENV)/.tf-agents

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.installed: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	@echo "Installing TensorFlow and the rest; the first time takes a few minutes."
	$(INSTALL) . --quiet
	@touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(INSTALL) ".[dev]" --quiet
	@touch $@

$(VENV)/.tf-agents: tools/install_tf_agents.sh | $(VENV)/.installed
	tools/install_tf_agents.sh "$(BIN)/python"
	@touch $@
