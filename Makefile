# `make demo` and `make test` set up all that they need in .venv.
PYTHON ?= python3
VENV ?= .venv
REPORT ?= gpu-report.json
STACKS ?= $(patsubst tests/stacks/%/requirements.txt,%,$(wildcard tests/stacks/*/requirements.txt))
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
SOURCES := pyproject.toml setup.py constraints.txt $(wildcard native/*.[ch] native/cuda/*)
INTEGRATIONS := $(addprefix tests/,integrations convert recipes demo bench gpu test_docs.py)
# More workers than a small machine has cores, since many tests wait for a timeout. So no thread may spin.
# By default files with few tests would go last, and those are the longest.
SUITE := PYTHONPATH=$(CURDIR)/tests/support/quick_start OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 \
	$(BIN)/python -m pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: bytecode demo test test-replicas test-integrations test-long test-stacks test-torches test-release
.PHONY: test-recipes test-gpu lint

demo: $(VENV)/installed
	$(BIN)/mithril demo

# Tests start thousands of processes, and under PYTHONDONTWRITEBYTECODE each would compile the package again.
bytecode: $(VENV)/installed-dev
	$(BIN)/python -m compileall -q mithril_ckpt benchmarks tests

# The engine and its commands.
test: bytecode
	$(SUITE) $(addprefix --ignore=,tests/recovery $(INTEGRATIONS))

# Replica groups: fencing, spares and their launcher.
test-replicas: bytecode
	$(SUITE) tests/recovery

# What is built on the engine: adapters, conversions, recipes and programs.
test-integrations: bytecode
	$(SUITE) $(INTEGRATIONS)

# The seeded fault tests at full length.
test-long: bytecode
	MITHRIL_LONG=1 $(BIN)/python -m pytest --numprocesses 2 --timeout 0 -m long

# Each training stack in an environment of its own. Needs micromamba. STACKS=deepspeed picks one.
test-stacks: $(addprefix test-stack-,$(STACKS))

test-stack-%: $(VENV)/installed
	PYTHON=$(PYTHON) tests/install tests/stacks/$* build/stacks/$*
	PYTHONPATH=$(CURDIR) build/stacks/$*/bin/python -m pytest tests/stacks/$*

# The core tests with the oldest and the newest torch that is supported. Needs micromamba.
test-torches: test-torch-newest test-torch-oldest

test-torch-%: $(VENV)/installed
	PYTHON=$(PYTHON) tests/install tests/torches/$* build/torches/$*
	build/torches/$*/bin/python -m compileall -q mithril_ckpt
	PYTHONPATH=$(CURDIR) build/torches/$*/bin/python -m pytest --numprocesses 2 --dist loadfile @tests/torches/core.txt

# The last release's examples, checkpoints and agents with this one. Needs the git history.
test-release: bytecode
	$(BIN)/python -m pytest --numprocesses 2 tests/releases

# The recipes under a real Slurm, and through a pod's eviction. Needs root and Debian's slurm-wlm.
test-recipes: $(VENV)/installed-dev
	MITHRIL_LONG=1 $(BIN)/python -m pytest -m long tests/recipes

# With PYTHON's own torch: no venv, no network, and nothing is installed. ARGS=--help lists the options.
test-gpu:
	$(PYTHON) -m tests.gpu.runner --report "$(REPORT)" $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(MAKE) -C native check PYTHON=$(abspath $(BIN))/python

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(SOURCES) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-dev: $(SOURCES) | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/installed
