PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
NATIVE := CMakeLists.txt $(shell find csrc -type f)
NEWEST_VLLM := 0.36.0
VLLM := $(NEWEST_VLLM)
VLLM_VENV := .venv-vllm$(if $(filter $(NEWEST_VLLM),$(VLLM)),,-$(VLLM))

.PHONY: setup demo test lint sanitize test-lm-eval test-clang setup-vllm test-vllm

setup: $(INSTALLED)

# Python files are used in place; a change to the kernels or the dependencies installs again.
$(INSTALLED): pyproject.toml $(NATIVE)
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	@echo "Installing the dependencies and compiling the kernels, which takes a few minutes."
	$(BIN)/pip install --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/hpu-runner generate --config configs/cpu.yaml --chat --input examples/prompts.jsonl

test: setup
	$(BIN)/pytest -q --numprocesses 2 --dist loadgroup

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

sanitize: setup
	$(BIN)/pip install --quiet nanobind cmake
	PATH="$(CURDIR)/$(BIN):$$PATH" sh tests/cpu/sanitize.sh $(BIN)/python

test-lm-eval: setup
	$(BIN)/pip install --quiet --editable ".[lm-eval]"
	$(BIN)/pytest -q tests/harness

test-clang:
	CXX=clang++ SKBUILD_BUILD_DIR=build/clang $(MAKE) test VENV=.venv-clang

setup-vllm: $(VLLM_VENV)/.installed

# vLLM comes first, as in an environment that already has it.
$(VLLM_VENV)/.installed: pyproject.toml scripts/install_vllm.py $(NATIVE)
	test -d $(VLLM_VENV) || $(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/python scripts/install_vllm.py $(VLLM)
	$(VLLM_VENV)/bin/pip install --quiet --no-compile --no-warn-conflicts --editable . pytest pytest-timeout
	touch $@

# Without cached bytecode, each of vLLM's processes takes several times as long to start.
test-vllm: setup-vllm
	PYTHONDONTWRITEBYTECODE= $(VLLM_VENV)/bin/pytest -q tests/vllm
