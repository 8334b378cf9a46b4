# Each target sets up what it needs, in $(VENV). The machine needs Python 3.11 or later and a C++17 compiler.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
RELEASE ?= 3324d3c

export ORT_DISABLE_TELEMETRY := 1
export PATH := $(abspath $(VENV))/bin:$(PATH)

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
LIBRARY_SOURCES := CMakeLists.txt $(shell find graph_ops/cpu -type f)
CXX_SOURCES = $(shell git ls-files '*.cc' '*.h')

.PHONY: demo test test-slow lint bench bench-checkpoint

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile -m "not toolchain and not slow"

# Sanitizers, emulators, packaging and the manual's snippets. .ci/run installs the tools that they need.
# Each file goes to one worker, which builds its fixtures once. tests/conftest.py gives the order.
test-slow: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m "toolchain or slow"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

# OpenVINO is a peer in the benchmark; its only other dependency is its telemetry client.
bench: $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps openvino
	$(BIN)/python benchmarks/cpu.py
	$(BIN)/python benchmarks/cpu.py pytorch training token --width 2560
	$(BIN)/python benchmarks/cpu.py pytorch training token --width 7168
	$(BIN)/python benchmarks/cpu.py --earlier $(RELEASE)

# Full-size random checkpoints. It takes about half an hour, and 42 GiB of disk meanwhile.
bench-checkpoint: $(INSTALLED)
	$(BIN)/python benchmarks/checkpoint.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"

$(INSTALLED): pyproject.toml $(LIBRARY_SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[transformers,plot]" --group test --group lint
	touch $@
