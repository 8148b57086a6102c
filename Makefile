# make demo            builds for this machine's devices, and runs a model stock and patched
# make test            the C++ and the Python tests; names the libraries that it lacks
# make lint            formatting, clang-tidy, ruff and mypy
# make test-packages   installs a wheel, portable wheels, an sdist and a git URL afresh, and runs each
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
SOURCES = $(wildcard $(shell git ls-files --cached --others --exclude-standard))

# Without isolation the build folder lasts, so only what changed is built again. The demo and
# the tests have a folder each, since CMake keeps a folder's options.
EDITABLE := $(VENV)/bin/python -m pip install --no-build-isolation --no-compile \
  --config-settings=cmake.define.CMAKE_INSTALL_MESSAGE=NEVER
FOR_demo := --config-settings=build-dir=$(CURDIR)/build/demo \
  --config-settings=cmake.args=-C$(CURDIR)/cmake/PresentDevices.cmake
FOR_test := --config-settings=build-dir=$(BUILD) \
  --config-settings=cmake.define.TREADLE_BUILD_TESTS=ON
PIP_INDEX := $$($(VENV)/bin/python -m pip config list | \
  sed -n "s/^[^=]*\.index-url='\(.*\)'/\1/p" | head -n 1)

# Builds and installs Treadle with the extra $(1). uv unpacks PyTorch in seconds where pip takes
# minutes, but of pip's settings it is given only the index, so pip takes over if uv fails.
define install
@echo "==== Building Treadle"
@$(EDITABLE) $(FOR_$(1)) --verbose --no-deps --editable .
@echo "==== Installing PyTorch and the rest of treadle[$(1)]"
@UV_DEFAULT_INDEX=$${UV_DEFAULT_INDEX:-$(PIP_INDEX)} $(VENV)/bin/uv pip install \
  --python $(VENV) --requirement pyproject.toml --extra $(1) || \
  $(EDITABLE) $(FOR_$(1)) --editable ".[$(1)]"
endef

.PHONY: demo build test test-requirements test-cpp test-python test-install test-packages lint \
  fuzz clean
.NOTPARALLEL:

demo: $(VENV)/has-build-tools
	$(call install,demo)
	$(VENV)/bin/treadle demo

build: test-requirements
	$(call install,test)

# xargs splits CMAKE_ARGS as pip does, minding quotes.
test-requirements: $(VENV)/has-build-tools
	@errors=$$(echo "$$CMAKE_ARGS" | xargs $(VENV)/bin/cmake -S tests/install/requirements \
	  -B build/requirements -G Ninja --fresh 2>&1 > /dev/null) || { echo "$$errors" >&2; exit 1; }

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
	$(PIP) build
	$(PYTEST) tests/install/test_packages.py

lint: $(VENV)/has-linters
	@$(VENV)/bin/clang-format --dry-run --Werror $(filter %.c %.cc %.cu %.cuh %.h %.hpp,$(SOURCES))
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy python/treadle generators examples .ci
	tests/ascend/install_tools.sh $(TREADLE_ASCEND_TOOLS)
	$(VENV)/bin/python .ci/tidy.py

fuzz: test-requirements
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
	$(PIP) $(BUILD_REQUIREMENTS) "cmake>=3.24" ninja uv
	touch $@

$(VENV)/has-linters: .ci/linters.txt $(VENV)/has-build-tools
	$(PIP) --requirement $<
	touch $@
