PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint pins.txt

.PHONY: quickstart test test-slow lint format benchmark

quickstart: .venv/installed
	$(BIN)/tilt-hf quickstart

test: .venv/installed-dev
	$(BIN)/pytest -n 2

test-slow: .venv/installed-dev
	$(BIN)/pytest -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks

# The pinned torch goes in first and alone, so that pip takes its CPU build where one is offered.
.venv/installed: pyproject.toml pins.txt
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("tilt_hf needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	@touch $@
