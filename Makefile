PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check --constraint constraints.txt --editable
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard loader/native/*/*)

# The tests start hundreds of interpreters. Let them cache bytecode, and only for what they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick lint format

demo: .venv/.server
	$(BIN)/feedline bench --compare dali

test: .venv/.dev
	$(PYTEST) $(ARGS)

test-quick: .venv/.test
	$(PYTEST) --quick $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.%: $(BUILD_INPUTS) | $(BIN)/python
	@echo 'Installing ".[$*]" into .venv. The first time, this takes a few minutes.'
	@$(INSTALL) ".[$*]"
	@touch $@
