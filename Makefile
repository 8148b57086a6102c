# make demo            builds Treadle into .venv, and runs a model stock and patched
# make test            the C++ and the Python tests; needs GoogleTest and GoogleMock
# make lint            formatting, clang-tidy, ruff and mypy
# make test-packages   installs a wheel, an sdist and a git URL afresh, and runs each
# make fuzz            libFuzzer on each parser; needs clang
#
# CMAKE_ARGS adds CMake options, as it does for pip.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
BUILD := $(CURDIR)/build/release
JOBS ?= $(shell nproc)
FUZZ_SECONDS ?= 60

export PATH := $(VENV)/bin:$(PATH)
export TREADLE_ASCEND_TOOLS ?= $(CURDIR)/build/ascend-tools

PIP := $(VENV)/bin/python -m pip install --quiet
PYTEST := $(VENV)/bin/python -m pytest -q
BUILD_REQUIREMENTS := $(shell sed -n 's/^requires = \[\(.*\)\]/\1/p' pyproject.toml | tr -d ,)
# Without isolation the build folder lasts, so only what changed is built again.
EDITABLE := $(PIP) --no-build-isolation --config-settings=build-dir=$(BUILD)
WITH_TESTS := --config-settings=cmake.define.TREADLE_BUILD_TESTS
SOURCES = $(wildcard $(shell git ls-files --cached --others --exclude-standard))

.PHONY: demo build test test-cpp test-python test-install test-packages lint fuzz clean
.NOTPARALLEL:

demo: $(VENV)/has-build-tools
	@echo "Building Treadle and installing PyTorch. The first time takes some minutes."
	$(EDITABLE) $(WITH_TESTS)=OFF --editable ".[demo]"
	$(VENV)/bin/treadle demo

build: $(VENV)/has-build-tools
	$(EDITABLE) $(WITH_TESTS)=ON --editable ".[test]"

test: test-cpp test-python test-install

test-cpp: build
	$(VENV)/bin/ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error

test-python: build
	$(PYTEST) tests/python

# These use the installed package from other programs, or change the process for good.
test-install: build
	$(PYTEST) tests/install --ignore tests/install/test_packages.py
	$(PYTEST) tests/generators

test-packages: build
	$(PIP) build uv
	$(PYTEST) tests/install/test_packages.py

lint: $(VENV)/has-linters
	@$(VENV)/bin/clang-format --dry-run --Werror $(filter %.c %.cc %.cu %.cuh %.h %.hpp,$(SOURCES))
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy python/treadle generators examples .ci
	tests/ascend/install_tools.sh $(TREADLE_ASCEND_TOOLS)
	$(VENV)/bin/python .ci/tidy.py

fuzz: $(VENV)/has-build-tools
	CC=clang CXX=clang++ $(VENV)/bin/cmake -S . -B build/fuzz -G Ninja -DTREADLE_BUILD_TESTS=ON \
	  -DWITH_CPU=OFF -DWITH_NVIDIA=OFF -DWITH_ASCEND=OFF \
	  -DTREADLE_SANITIZE=fuzzer-no-link,address,undefined -DTREADLE_FUZZ_SECONDS=$(FUZZ_SECONDS)
	$(VENV)/bin/cmake --build build/fuzz --target fuzzers
	$(VENV)/bin/ctest --test-dir build/fuzz --tests-regex '^fuzz\.' --output-on-failure

clean:
	rm -rf build $(VENV)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-build-tools: pyproject.toml | $(VENV)/bin/python
	$(PIP) $(BUILD_REQUIREMENTS) "cmake>=3.24" ninja
	touch $@

$(VENV)/has-linters: .ci/linters.txt $(VENV)/has-build-tools
	$(PIP) --requirement $<
	touch $@
