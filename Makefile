PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
NATIVE := CMakeLists.txt $(shell find csrc -type f)

.PHONY: setup demo test lint

setup: $(INSTALLED)

# Python files are used in place; a change to the kernels or the dependencies installs again.
$(INSTALLED): pyproject.toml $(NATIVE)
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/hpu-runner generate --config configs/cpu.yaml --chat --input examples/prompts.jsonl

test: setup
	$(BIN)/pytest -q

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
