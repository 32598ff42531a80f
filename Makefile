PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard loader/native/*/*)

.PHONY: demo test lint format

demo: .venv/.server
	$(BIN)/feedline bench --compare dali

test: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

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
	$(INSTALL) ".[$*]"
	touch $@
