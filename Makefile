PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The tests find mpiexec there.
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test lint peers asv

demo: $(VENV)/installed
	$(BIN)/numbamm bench

test: $(VENV)/installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The first run compiles ggml, which takes several minutes.
peers: $(VENV)/installed-bench $(VENV)/installed-ggml
	$(BIN)/python -m asv_benchmarks.peers $(or $(ARGS),qmatmul)

asv: $(VENV)/installed-bench
	$(BIN)/asv machine --yes
	$(BIN)/asv run $(or $(ARGS),HEAD^!)

$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
