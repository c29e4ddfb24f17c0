PYTHON ?= python3
PROMPT ?= Explain how a hash table works, with a short example in Python.
FLAGS ?= --temperature 0 --max-tokens 256
TIMES ?= 20
SANITIZED ?= tests/test_kernels.py tests/test_quantized.py tests/test_shapes.py tests/test_ranking.py tests/test_weight_layout.py \
	tests/test_experts.py \
	tests/test_corpus.py::test_positions_are_sorted_by_the_tokens_before_them \
	tests/test_corpus.py::test_the_sort_refuses_arrays_that_do_not_fit
GPU_TESTS := tests/gpu/test_gpu_kernels.py tests/gpu/test_gpu_engine.py
BIN := .venv/bin
NATIVE := CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.*)

# The prompt reaches the command through the environment, so that quotes and dollar signs in it mean nothing.
override PROMPT := $(value PROMPT)
export PROMPT

# Packages are installed without bytecode. Few of their modules are used, and each is compiled on its first import.
unexport PYTHONDONTWRITEBYTECODE

# Tests another build. -S keeps the editable install out of the way.
pytest_on = OMP_NUM_THREADS=1 PYTHONPATH=$(1):$$($(BIN)/python -c "import site; print(*site.getsitepackages(), sep=':')") \
	$(BIN)/python -S -m pytest -q

# Each of the two workers takes a run of neighbouring tests, so that a file's fixtures are seldom built twice.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal --durations 10

.PHONY: run test test-slow test-thorough lint format check-neon check-avx512 check-sanitizers check-pool check-gpu fuzz emulated sanitized

run: .venv/ready
	@$(BIN)/drafttree generate $(FLAGS) -- "$$PROMPT"

test: .venv/built .venv/tools
	$(PYTEST) -m "not slow"

test-slow: .venv/built .venv/tools
	$(PYTEST) -m slow

# Also the cases that would take CI past half an hour.
test-thorough: .venv/built .venv/tools
	$(PYTEST) --thorough

lint: .venv/built .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(filter csrc/%,$(NATIVE))
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/tools
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(filter csrc/%,$(NATIVE))

# Needs cmake, g++-aarch64-linux-gnu and qemu-user.
check-neon:
	cmake -S . -B build/neon -DDRAFTTREE_PYTHON=OFF -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static -DCMAKE_CXX_FLAGS_RELEASE=-Og
	cmake --build build/neon -j2 -- -s
	qemu-aarch64 -cpu max build/neon/check_kernels

# Runs the kernel and model tests on emulated AVX-512 and VNNI. Needs libsimde-dev and a processor with AVX2.
# The types that it leaves out share the kernels of IQ4_XS and IQ2_S.
check-avx512: emulated .venv/built .venv/tools
	$(call pytest_on,build/emulated) -k "(avx512 or vnni) and not (iq1 or iq2_x or iq3)" \
		tests/test_kernels.py tests/test_quantized.py tests/test_models.py \
		tests/test_weight_layout.py::test_12_bits_hold_any_value_in_three_quarters_of_the_bytes

# Runs the kernel, model and corpus tests under AddressSanitizer and UBSan. Python's own leaks are not ours to find.
check-sanitizers: sanitized .venv/built .venv/tools
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		$(call pytest_on,build/sanitized) --capture=sys -W "ignore:This build lacks" -m "not slow" $(SANITIZED)

# Stresses the thread pool under ThreadSanitizer. Needs cmake.
check-pool:
	cmake -S . -B build/pool -DDRAFTTREE_PYTHON=OFF
	cmake --build build/pool --target check_pool
	TSAN_OPTIONS=halt_on_error=1 build/pool/check_pool

# With an NVIDIA GPU, runs the Triton kernels' tests and the benchmark. Without, runs them under Triton's interpreter.
check-gpu: .venv/built .venv/tools
	$(BIN)/pytest -q tests/gpu/test_gpu_compiles.py
ifeq ($(wildcard /dev/nvidiactl),)
	OMP_NUM_THREADS=1 TRITON_INTERPRET=1 $(BIN)/pytest -q $(GPU_TESTS)
else
	$(PYTEST) --gpu $(GPU_TESTS) tests/test_faults.py
	$(BIN)/python benchmarks/gpu.py
endif

# The property tests and the parsers' fuzzing, with this many times their usual examples.
fuzz: .venv/built .venv/tools
	DRAFTTREE_FUZZ=$(TIMES) $(PYTEST) tests/test_fuzz.py tests/test_traffic.py

emulated: | $(BIN)/pip
	DRAFTTREE_SETS=all $(BIN)/pip install -q --no-deps --upgrade --target build/emulated \
		-Ccmake.define.DRAFTTREE_EMULATE=ON -Ccmake.define.CMAKE_CXX_FLAGS_RELEASE=-O1 .

# The other sets of x86-64 have the same source as AVX2, and each takes minutes to instrument.
sanitized: | $(BIN)/pip
	DRAFTTREE_SETS=$(if $(filter x86_64,$(shell uname -m)),avx2,runnable) \
		$(BIN)/pip install -q --no-deps --no-compile --upgrade --target build/sanitized \
		-Ccmake.define.DRAFTTREE_SANITIZE=ON -Ccmake.define.CMAKE_CXX_FLAGS_RELEASE=-O1 .

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Running needs the fastest kernels, and testing needs all that this processor can run.
.venv/ready: SETS := fastest
.venv/built: SETS := runnable
.venv/ready .venv/built: pyproject.toml $(NATIVE) | $(BIN)/pip
	@echo "Installing drafttree into .venv and compiling its kernels..." >&2
	DRAFTTREE_SETS=$${DRAFTTREE_SETS:-$(SETS)} $(BIN)/pip install -q --no-compile -e .
	@touch .venv/ready $@

# `--group` needs pip 25.1.
.venv/tools: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q "pip>=25.1"
	$(BIN)/pip install -q --no-compile --group dev
	@touch $@
