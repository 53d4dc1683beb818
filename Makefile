PYTHON ?= python3
VENV ?= .venv
# Further requirements for the environment, such as PINS=torch==2.11.0
PINS ?=
TESTS ?= tests

BIN := $(VENV)/bin
READY := $(VENV)/.installed
PYTEST := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal

.PHONY: environment quickstart test test-slow test-all lint benchmark

environment: $(READY)

quickstart: $(READY)
	$(BIN)/python examples/quickstart.py

test: $(READY)
	$(PYTEST) -m "not slow and not exhaustive" $(TESTS)

test-slow: $(READY)
	$(PYTEST) -m "slow and not exhaustive" $(TESTS)

test-all: $(READY)
	$(PYTEST) $(TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(READY)
	$(BIN)/python -m benchmarks

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[triton,test,lint]" $(PINS)
	touch $@
