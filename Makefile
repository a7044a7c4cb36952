PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
NATIVE_SOURCES = $(shell git ls-files '*.h' '*.c' '*.cpp')

.PHONY: all test pytest test-slow lint format conformance bench

# Builds kernels/, installs its wheel and calls it. For example: make BUILD_FLAGS="--cuda none"
all: $(READY)
	rm -f wheels/aot_kernels-*.whl
	$(BIN)/aot build kernels -o wheels $(BUILD_FLAGS)
	$(PIP) --force-reinstall --no-deps wheels/aot_kernels-*.whl
	$(BIN)/python examples/first_call.py

# The type check would leave a core idle, so the tests start beside it.
test: $(READY)
	$(MAKE) --no-print-directory --jobs 2 lint pytest

# Spinning threads of one worker would starve the other.
pytest: $(READY)
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile --durations 10

test-slow: $(READY)
	$(BIN)/pytest -m slow

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

conformance: $(READY)
	$(BIN)/python -m tests.conformance --jobs $(shell nproc) --page docs/operations.md

bench: $(READY)
	$(PIP) --editable '.[bench]'
	mkdir -p build
	$(BIN)/aot bench kernels --plot build/kernels.png --json build/kernels.json
	$(BIN)/aot bench benchmarks/programs --plot build/programs.png --json build/programs.json
	$(BIN)/python benchmarks/peers.py
	$(BIN)/python benchmarks/loops/measure.py

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable '.[dev]'
	touch $@
