# Every target sets up what it needs. docs/development.md describes them.

# The interpreter that .venv is made from: the first one that is new enough.
PYTHON ?= $(shell for python in python3 python3.11 python3.12 python3.13 python3.14; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& { echo $$python; break; }; done)
JOBS ?= $(shell tools/job_count.sh)
CMAKE_ARGS ?=
PYTEST_ARGS ?=
CLANG_FORMAT ?= $(or $(shell command -v clang-format-14),clang-format)
CLANG_TIDY ?= $(or $(shell command -v clang-tidy-22),clang-tidy)

BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/installed
CPP_FILES = $(shell find src tests examples benchmarks -regex '.*\.\(cpp\|h\|cu\|cuh\)')
export PATH := $(BIN):$(PATH)

.PHONY: build configure demo test test-gpu sanitize test-packaging lint tidy format wheel clean

build: configure
	"$(BIN)/cmake" --build build --parallel $(JOBS)

configure: $(INSTALLED)
	"$(BIN)/cmake" -S . -B build -G Ninja -DINPHASE_DEVELOP=ON \
		-DPython_EXECUTABLE="$(BIN)/python" $(CMAKE_ARGS)

demo: build
	.venv/bin/python examples/demo.py

test: DEVICE := cpu
test-gpu: DEVICE := cuda
test test-gpu: build
	"$(BIN)/ctest" --test-dir build --output-on-failure
	.venv/bin/python -m pytest --device $(DEVICE) $(PYTEST_ARGS)

SANITIZE := compute-sanitizer --error-exitcode 1 --kernel-name kns=inphase --tool
sanitize: build
	$(SANITIZE) memcheck .venv/bin/python tools/exercise_steps.py
	$(SANITIZE) synccheck .venv/bin/python tools/exercise_steps.py
	$(SANITIZE) racecheck .venv/bin/python tools/exercise_kernels.py
	INPHASE_PORTABLE_KERNELS=1 $(SANITIZE) racecheck .venv/bin/python tools/exercise_kernels.py

test-packaging: wheel
	.venv/bin/python -m pytest tests/packaging/check_installs.py $(PYTEST_ARGS)

lint: tidy
	@$(CLANG_FORMAT) --dry-run --Werror $(CPP_FILES)
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

tidy: configure
	.venv/bin/python tools/tidy.py --clang-tidy $(CLANG_TIDY) --jobs $(JOBS)

format: $(INSTALLED)
	@$(CLANG_FORMAT) -i $(CPP_FILES)
	.venv/bin/ruff check --select I --fix
	.venv/bin/ruff format

wheel: $(INSTALLED)
	rm -f dist/inphase-*.whl
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) .venv/bin/python -m pip wheel . --verbose --no-deps \
		--no-build-isolation --config-settings build-dir=build-wheel --wheel-dir dist

clean:
	rm -rf build build-wheel dist python/inphase/_engine*.so

# The editable install skips CMake: it brings the dependencies and the `inphase` command, and
# `build` puts the engine beside the Python source.
$(INSTALLED): pyproject.toml | .venv/bin/pip
	.venv/bin/python -m pip install --quiet 'pip>=25.1' 'scikit-build-core>=0.11'
	.venv/bin/python -m pip install --group dev --editable . --no-build-isolation \
		--config-settings wheel.cmake=false --config-settings editable.mode=inplace
	touch $@

.venv/bin/pip:
	$(or $(PYTHON),$(error Python 3.11 or later was not found; name one with PYTHON=...)) -m venv .venv
