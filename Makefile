PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint pins.txt $(PIP_FLAGS)

.PHONY: quickstart test test-slow test-lowest gpu docs lint format benchmark

quickstart: .venv/installed
	$(BIN)/tilt-hf quickstart

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile

test-slow: .venv/installed-deepspeed
	$(BIN)/pytest -m slow -n 2 --dist loadfile --no-loadscope-reorder

# The tests at the lowest release of each dependency that pyproject.toml allows.
test-lowest: .venv/installed-dev
	$(BIN)/python .ci/lowest.py > .venv/lowest.txt
	$(PYTHON) -m venv .venv/lowest
	.venv/lowest/bin/pip install --quiet --constraint .venv/lowest.txt --editable '.[dev]'
	.venv/lowest/bin/pytest -n 2

# With the machine's own Python and torch: it installs nothing, so it runs on a bare GPU image.
gpu:
	$(PYTHON) -m benchmarks.gpu $(GPU_FLAGS)

# It fails on a broken link.
docs: .venv/installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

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

.venv/installed-deepspeed: .venv/installed-dev
	$(INSTALL) --editable '.[deepspeed]'
	@touch $@
