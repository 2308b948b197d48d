# `make run` and `make test` each set up all that they need, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --no-compile --no-build-isolation --editable
unexport PYTHONDONTWRITEBYTECODE  # Modules are compiled as they are used, which most never are.
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= Explain in three sentences why the sky is blue.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard src/forerun/layout*.py) \
  $(shell find csrc -type f -not -path 'csrc/gpu/*')
CPP_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp')

.PHONY: run test test-full test-peer test-agents test-lowest test-newest gpu lint \
  wheels test-windows test-arm

run: .venv/base-installed
	$(BIN)/forerun generate "$(MODEL)" "$(PROMPT)" --chat -q q8_0 --temperature 0 --max-tokens 256

test: .venv/dev-installed
	$(BIN)/pytest -q -n 2 --dist loadfile --durations 15

test-full: .venv/full-installed
	$(BIN)/pytest -q -n 2 --dist loadfile --full

# Compiles llama.cpp for this CPU, and checks tokenizers, files and perplexity against it.
test-peer: .venv/dev-installed
	CMAKE_ARGS=-DLLAVA_BUILD=OFF $(BIN)/pip install --quiet 'llama-cpp-python>=0.3.38'
	$(BIN)/pytest -q -s tests/test_llama_cpp.py

# Installs four agent frameworks, and has each finish a tool loop against the server.
test-agents: .venv/dev-installed
	$(BIN)/pip install --quiet openai-agents 'pydantic-ai-slim[openai,anthropic]' langchain langchain-openai langchain-anthropic \
	  langchain-ollama llama-index-llms-ollama
	$(BIN)/pytest -q tests/test_agent_frameworks.py tests/server/test_ollama.py

# Each builds and tests in an environment of its own, at one end of the versions that are allowed.
test-lowest test-newest: test-%:
	PYTHON=$(PYTHON) .ci/versions $* --full -n 2 --dist loadfile

# These three need x86-64 Linux and micromamba. TARGETS may name some systems; see packaging/cross.py.
wheels:
	$(PYTHON) packaging/wheels.py $(TARGETS)

# Each builds its wheels, and tests them under Wine or under qemu.
test-windows: .venv/dev-installed
	$(PYTHON) packaging/wheels.py windows
	$(BIN)/python packaging/try_wheel.py windows

test-arm: .venv/dev-installed
	$(PYTHON) packaging/wheels.py linux-arm
	$(BIN)/python packaging/try_wheel.py arm

# On a machine with a GPU and the packages that docs/contributing.md lists. It fetches nothing, and
# builds the native core only if that is missing. STAGE may name some of the stages there.
GPU_PYTHON = PYTHONPATH="$(CURDIR)/build/gpu/site:$$PYTHONPATH" $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu:
	$(GPU_PYTHON) -c 'import forerun._core' 2>/dev/null || FORERUN_BUILD_ISAS=native $(GPU_PYTHON) \
	  -m pip install --quiet --no-index --no-deps --no-build-isolation --target build/gpu/site .
	$(GPU_PYTHON) benchmarks/gpu.py $(STAGE) --backend $(or $(BACKEND),cuda) --device $(or $(DEVICE),cuda)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

# With the build tools in .venv, a later install compiles only what has changed.
$(BIN)/ninja:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet scikit-build-core nanobind cmake ninja

# Each target compiles only the kernels that it needs.
.venv/base-installed: $(BUILD_INPUTS) | $(BIN)/ninja
	FORERUN_BUILD_ISAS=native $(INSTALL) .
	touch $@

.venv/dev-installed: $(BUILD_INPUTS) | $(BIN)/ninja
	FORERUN_BUILD_ISAS=native,avx2,scalar $(INSTALL) '.[dev]'
	$(BIN)/pip install --quiet --no-deps --editable examples/plugin
	@# The tests check drafters against these two's models, which need few of their requirements.
	$(BIN)/pip install --quiet --no-deps dflash==0.1.0 speculators==0.9.0
	touch $@ .venv/base-installed

.venv/full-installed: .venv/dev-installed
	FORERUN_BUILD_ISAS=all $(INSTALL) .
	touch $@
