PYTHON ?= python3
PROMPT ?= Explain how a hash table works, with a short example in Python.
FLAGS ?= --temperature 0 --max-tokens 256
BIN := .venv/bin
NATIVE := CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.*)

# The prompt reaches the command through the environment, so that quotes and dollar signs in it mean nothing.
override PROMPT := $(value PROMPT)
export PROMPT

# The tools are installed without bytecode. Few of their modules are used, and each is compiled on its first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint format check-neon check-avx512 emulated

run: .venv/built
	@$(BIN)/drafttree generate $(FLAGS) -- "$$PROMPT"

test: .venv/built .venv/tools
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2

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
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static -DCMAKE_CXX_FLAGS_RELEASE=-O1
	cmake --build build/neon -j2 -- -s
	qemu-aarch64 -cpu max build/neon/check_kernels

# Runs the kernel and model tests on emulated AVX-512 and VNNI. Needs libsimde-dev and a processor with AVX2.
# -S keeps the editable install out of the way.
check-avx512: emulated .venv/built .venv/tools
	OMP_NUM_THREADS=1 PYTHONPATH=build/emulated:$$($(BIN)/python -c "import site; print(*site.getsitepackages(), sep=':')") \
		$(BIN)/python -S -m pytest -q -k "avx512 or vnni" tests/test_kernels.py tests/test_quantized.py tests/test_models.py

emulated: | $(BIN)/pip
	$(BIN)/pip install -q --no-deps --upgrade --target build/emulated -Ccmake.define.DRAFTTREE_EMULATE=ON \
		-Ccmake.define.CMAKE_CXX_FLAGS_RELEASE=-O1 .

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --upgrade pip

.venv/built: pyproject.toml $(NATIVE) | $(BIN)/pip
	@echo "Installing drafttree into .venv and compiling its kernels..." >&2
	$(BIN)/pip install -q -e .
	@touch $@

.venv/tools: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --no-compile --group dev
	@touch $@
