PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The tests find mpiexec there.
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test test-quick docs test-arm test-windows test-oldest gpu-check lint peers asv bench-compare

demo: $(VENV)/installed
	$(BIN)/numbamm bench
	$(BIN)/numbamm run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --quantize q8_0 --max-tokens 100 --timings

test: $(VENV)/installed-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-quick: ARGS += -m "not slow and not download"
test-quick: test

docs: $(VENV)/installed-test
	$(BIN)/python tools/reference.py

# NEON, without i8mm and with it, under QEMU, which is ten times slower than the host.
test-arm:
	NUMBAMM_TEST_EXPECTED_ISA=neon tools/arm-python -m pytest -q $(or $(ARGS),tests/cpu/test_short_form.py)
	NUMBAMM_TEST_EXPECTED_ISA=neon-i8mm QEMU_CPU=max,sve=off tools/arm-python -m pytest -q $(or $(ARGS),tests/cpu/test_short_form.py -k product)

# Windows' Python under wine: files, the command line, threads, the cache and each kind of kernel.
WINDOWS_TESTS = tests/io tests/formats/test_storage.py tests/cli/test_inspect.py \
	tests/cli/test_quantize.py tests/cpu/test_repack.py tests/cpu/test_pool.py \
	tests/cpu/test_short_form.py tests/mimi/test_audio.py
test-windows:
	tools/windows-python -m pytest -q $(or $(ARGS),-m "not slow and not download" $(WINDOWS_TESTS))

# The other targets get the newest releases.
test-oldest:
	$(PYTHON) -m venv $(VENV)-oldest
	$(VENV)-oldest/bin/pip install -q -c tools/oldest.txt -e . hypothesis pytest
	$(VENV)-oldest/bin/pytest -q $(or $(ARGS),tests/cpu/test_short_form.py tests/io tests/formats)

# With the packages that $(PYTHON) already has.
gpu-check:
	PYTHON=$(PYTHON) tools/gpu-check $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The first run compiles ggml, which takes several minutes.
$(VENV)/installed-ggml: export CXXFLAGS += -include $(CURDIR)/asv_benchmarks/peers/gcc12_amx.h
peers: $(VENV)/installed-bench $(VENV)/installed-ggml
	$(BIN)/python -m asv_benchmarks.peers $(or $(ARGS),qmatmul)

asv: $(VENV)/installed-bench
	$(BIN)/asv machine --yes
	$(BIN)/asv run $(or $(ARGS),HEAD^!)
	$(BIN)/asv publish

OLD ?= HEAD^
NEW ?= HEAD
bench-compare: $(VENV)/installed-bench
	$(BIN)/asv machine --yes
	$(BIN)/asv continuous --factor 1.1 --split $(ARGS) $(OLD) $(NEW)

$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
