PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?

BIN := .venv/bin

# Without a GPU, hold PyTorch to one release, so that pip takes its CPU build wherever one is on offer.
# `make CONSTRAINTS= install` lifts that.
GPU := $(shell command -v nvidia-smi || command -v rocm-smi)
CONSTRAINTS ?= $(if $(GPU),,constraints-cpu.txt)
INSTALL := $(BIN)/python -m pip install --no-compile $(addprefix --constraint ,$(CONSTRAINTS))
# pip compiles bytecode on one core, and this uses all. Like pip, it passes over files for newer Pythons.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
# Bytecode spares each process that the tests start from compiling the source again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist worksteal

.PHONY: run install test sampled-targets targets lower-bounds fuzz lint

run: .venv/installed
	$(BIN)/ringlet run "$(MODEL)" "$(PROMPT)" --temp 0 -n 128 </dev/null

install: .venv/installed

test: .venv/installed-dev
	$(PYTEST)

# This is the part of `targets` that CI runs. It starts Ray and split models, runs the slowest kernel cases,
# and compiles every kernel for Arm and for one GPU of each family.
sampled-targets: .venv/installed-dev
	$(PYTEST) -m 'targets and not exhaustive'

# Run this when a kernel changes. It adds every weight type and every instruction set, and compiles for
# every GPU, on the installed Triton and on the newest.
targets: .venv/installed-dev
	$(PYTEST) -m targets
	$(BIN)/ringlet check --targets --quick
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/newest-triton triton
	PYTHONPATH=.venv/newest-triton $(BIN)/ringlet check --targets --quick

# Installs the oldest release of each dependency that pyproject.toml allows, and runs the tests that need no
# `transformers`, whose own bounds are higher. `KEEP=torch` takes any release of the packages that it names.
LOWEST ?= .venv/lowest
LOWEST_TESTS ?= tests/cli/test_help.py tests/cli/test_run.py tests/cli/test_serve_command.py tests/gguf tests/hub \
	tests/quant tests/server/test_dialects.py tests/server/test_guards.py tests/server/test_tools.py \
	tests/text/test_tokenizer.py tests/backends/test_kernel_caches.py
lower-bounds:
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install --quiet --no-compile $$($(PYTHON) tests/lower_bounds.py $(KEEP)) --editable . \
		anthropic httpx hypothesis openai pytest 'triton==3.6.0; sys_platform == "linux"'
	$(LOWEST)/bin/pytest $(LOWEST_TESTS)

# Each fuzzer runs for this long, and caps its own memory and its time for one input.
FUZZ_SECONDS ?= 60
fuzz: .venv/installed-dev
	$(BIN)/python -m tests.fuzz.gguf_files $(FUZZ_SECONDS)
	$(BIN)/python -m tests.fuzz.replies $(FUZZ_SECONDS)
	$(BIN)/python -m tests.fuzz.gbnf $(FUZZ_SECONDS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("Ringlet needs Python 3.11 or newer: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	$(INSTALL) --editable .
	$(COMPILE)
	@touch $@

# The CPU build of PyTorch brings no Triton. Tests then use the oldest one that Ringlet supports.
.venv/installed-dev: .venv/installed
	$(BIN)/python -c 'import triton' 2>/dev/null || $(INSTALL) 'triton==3.6.0; sys_platform == "linux"'
	$(INSTALL) --editable '.[dev]'
	$(COMPILE)
	@touch $@
