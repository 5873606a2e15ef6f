# Every target sets up what it needs. docs/development.md describes them.

# The interpreter that .venv is made from: the first one that is new enough.
PYTHON ?= $(shell for python in python3 python3.11 python3.12 python3.13 python3.14; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& { echo $$python; break; }; done)
JOBS ?= $(shell tools/job_count.sh)
CMAKE_ARGS ?=
PYTEST_ARGS ?=
FUZZ_SECONDS ?= 60
WHEEL_PLATFORM ?= auto
CLANG ?= $(or $(shell command -v clang++-22),clang++)
CLANG_FORMAT ?= $(or $(shell command -v clang-format-14),clang-format)
CLANG_TIDY ?= $(or $(shell command -v clang-tidy-22),clang-tidy)

BIN := $(CURDIR)/.venv/bin
INSTALL := .venv/bin/python -m pip install --constraint requirements.lock
INSTALLED := .venv/installed
CAN_BUILD := .venv/can-build
CPP_FILES = $(shell find src tests examples benchmarks -regex '.*\.\(cpp\|h\|cu\|cuh\)')
export PATH := $(BIN):$(PATH)

.PHONY: build configure demo demo-images test test-gpu sanitize test-packaging lint tidy format wheel clean
.PHONY: build-address build-thread test-sanitizers fuzz lock stubs test-all test-slurm
.PHONY: test-cookbook test-libraries engine

build: configure
	"$(BIN)/cmake" --build build --parallel $(JOBS)

# The engine's types for mypy and editors, from the bindings themselves.
stubs: build
	.venv/bin/pybind11-stubgen inphase._engine --exit-code --output-dir python \
		--ignore-invalid-expressions '<inphase\..* object at .*>'

configure: $(INSTALLED)
	"$(BIN)/cmake" -S . -B build -G Ninja -DINPHASE_DEVELOP=ON \
		-DPython_EXECUTABLE="$(BIN)/python" $(CMAKE_ARGS)

# The least that runs: no tests or tools, and GPU code only for this machine's cards. A developer's
# own build takes its place, as both put their engine in python/inphase/.
ifneq ($(wildcard build/build.ninja),)
engine: build
else
engine: $(CAN_BUILD)
	"$(BIN)/cmake" -S . -B build-engine -G Ninja -DINPHASE_DEVELOP=ON -DINPHASE_GPU_CODE=native \
		-DPython_EXECUTABLE="$(BIN)/python" $(CMAKE_ARGS)
	"$(BIN)/cmake" --build build-engine --parallel $(JOBS) --target _engine
endif

demo: engine
	.venv/bin/inphase demo

demo-images: engine
	.venv/bin/python examples/demo_images.py

CTEST := "$(BIN)/ctest" --test-dir build --output-on-failure
PYTEST = OMP_NUM_THREADS=1 .venv/bin/python -m pytest --numprocesses $(JOBS) --dist loadfile

# Many tests start Python anew, and would each compile the package if no bytecode may be written.
test: build
	.venv/bin/python -m compileall -q python/inphase
	$(CTEST)
	$(PYTEST) -m 'not slow' $(PYTEST_ARGS)

test-all: test
	$(PYTEST) -m slow $(PYTEST_ARGS)

test-gpu: build
	$(CTEST)
	.venv/bin/python -m pytest --device cuda $(PYTEST_ARGS)

SANITIZE := compute-sanitizer --error-exitcode 1 --kernel-name kns=inphase --tool
sanitize: build
	$(SANITIZE) memcheck .venv/bin/python tools/exercise_steps.py
	$(SANITIZE) synccheck .venv/bin/python tools/exercise_steps.py
	$(SANITIZE) racecheck .venv/bin/python tools/exercise_kernels.py
	INPHASE_PORTABLE_KERNELS=1 $(SANITIZE) racecheck .venv/bin/python tools/exercise_kernels.py

build-address: SANITIZERS := address,undefined,fuzzer-no-link
build-address: TARGETS := unit_tests folder_fuzzer safetensors_fuzzer
build-thread: SANITIZERS := thread
build-thread: TARGETS := unit_tests
build-address build-thread: $(INSTALLED)
	"$(BIN)/cmake" -S . -B $@ -G Ninja -DINPHASE_DEVELOP=ON -DINPHASE_CUDA=OFF \
		-DPython_EXECUTABLE="$(BIN)/python" -DCMAKE_CXX_COMPILER=$(CLANG) \
		-DCMAKE_CXX_SCAN_FOR_MODULES=OFF -DINPHASE_SANITIZE=$(SANITIZERS)
	"$(BIN)/cmake" --build $@ --parallel $(JOBS) --target $(TARGETS)

# Torch's pool of threads is not instrumented, so TSan would take its hand-overs for races.
test-sanitizers fuzz: export OMP_NUM_THREADS := 1
test-sanitizers: build-address build-thread
	build-address/tests/cpp/unit_tests
	build-thread/tests/cpp/unit_tests --gtest_filter='Collect.*'

FUZZ = -max_total_time=$(FUZZ_SECONDS) -timeout=20 -rss_limit_mb=4096 -artifact_prefix=build-fuzz/
fuzz: export PYTHONPATH := tests/engine:tests/edge
fuzz: build build-address
	$(INSTALL) --quiet --group fuzz
	.venv/bin/python tests/fuzz/seeds.py build-fuzz
	build-address/tests/fuzz/safetensors_fuzzer $(FUZZ) build-fuzz/safetensors
	build-address/tests/fuzz/folder_fuzzer $(FUZZ) -max_len=65536 build-fuzz/folder
	.venv/bin/python tests/fuzz/text_fuzzer.py $(FUZZ) build-fuzz/text

test-packaging: $(INSTALLED) wheel
	.venv/bin/python -m pytest tests/packaging/check_installs.py $(PYTEST_ARGS)

test-slurm: build
	.venv/bin/python -m pytest tests/slurm/check_slurm.py $(PYTEST_ARGS)

# The cookbook and what it needs beyond .venv's packages are not in the lock, and so stay apart.
COOKBOOK := tinker-cookbook==0.8.1 blobfile chz cloudpickle lxml pycryptodomex termcolor tml-renderers
test-cookbook: export PYTHONPATH := $(CURDIR)/build-cookbook
test-cookbook: build
	.venv/bin/python -m pip install --quiet --upgrade --no-deps --target build-cookbook $(COOKBOOK)
	.venv/bin/python -m pytest tests/cookbook/check_cookbook.py $(PYTEST_ARGS)

# So do verifiers and OpenEnv, which need other versions of its packages, and of each other's.
# verifiers runs uv, and would otherwise download its installer.
test-libraries: build build-verifiers build-openenv
	.venv/bin/python -m pip install --quiet uv
	.venv/bin/python -m pytest tests/libraries/check_libraries.py $(PYTEST_ARGS)

build-verifiers: PACKAGE := verifiers==0.4.0
build-openenv: PACKAGE := openenv==0.10.0
build-verifiers build-openenv: | $(INSTALLED)
	.venv/bin/python -m pip install --quiet --target $@ $(PACKAGE)

lint: tidy stubs
	@$(CLANG_FORMAT) --dry-run --Werror $(CPP_FILES)
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/lint-imports --no-cache
	.venv/bin/mypy

tidy: configure
	.venv/bin/python tools/tidy.py --clang-tidy $(CLANG_TIDY) --jobs $(JOBS)

format: $(INSTALLED)
	@$(CLANG_FORMAT) -i $(CPP_FILES)
	.venv/bin/ruff check --select I --fix
	.venv/bin/ruff format

# Without nvcc this fails, unless CMAKE_ARGS has -DINPHASE_CUDA=OFF. Ada runs Ampere's code.
WHEEL_GPU_CODE := 80-real;90a-real;100-real;120-real;80-virtual
# Torch has loaded these before the engine is. A second copy of one would be a second runtime.
OF_TORCH := libtorch* libc10* libcudart.so* libcublasLt.so* libgomp.so*
wheel: $(CAN_BUILD)
	$(INSTALL) --quiet --group wheel
	rm -f dist/inphase-*.whl build-wheel/inphase-*.whl
	CMAKE_ARGS='-DINPHASE_CUDA=ON -DINPHASE_GPU_CODE=$(WHEEL_GPU_CODE) $(CMAKE_ARGS)' \
		CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) .venv/bin/python -m pip wheel . --verbose --no-deps \
		--no-build-isolation --config-settings build-dir=build-wheel --wheel-dir build-wheel
	.venv/bin/auditwheel repair $(OF_TORCH:%=--exclude '%') --plat $(WHEEL_PLATFORM) --strip \
		--wheel-dir dist build-wheel/inphase-*.whl

# Pins stay as they are where they still fit; LOCK_ARGS=--upgrade moves them.
lock: | .venv/bin/pip
	.venv/bin/python -m pip install --quiet uv
	.venv/bin/uv pip compile pyproject.toml --extra tinker --extra wandb --group dev --group fuzz --group wheel --universal \
		--python-version 3.11 --no-annotate --custom-compile-command 'make lock' --quiet \
		--output-file requirements.lock $(LOCK_ARGS)

clean:
	rm -rf build build-*/ dist python/inphase/*.so python/inphase/_build.json

# The editable install skips CMake: it brings the dependencies and the `inphase` command, and
# `build` puts the engine beside the Python source. Some of reasoning-gym's dependencies have no
# wheel, and need setuptools.
$(INSTALLED): GROUP := dev
$(CAN_BUILD): GROUP := build
$(INSTALLED) $(CAN_BUILD): pyproject.toml requirements.lock | .venv/bin/pip
	$(INSTALL) --quiet 'pip>=25.1' scikit-build-core setuptools
	$(INSTALL) --group $(GROUP) --editable . --no-build-isolation \
		--config-settings wheel.cmake=false --config-settings editable.mode=inplace
	touch $@

.venv/bin/pip:
	$(or $(PYTHON),$(error Python 3.11 or later was not found; name one with PYTHON=...)) -m venv .venv
