PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
SOURCES := setup.cfg setup.py constraints.txt $(wildcard stiefel/_kernel/*.cpp stiefel/_kernel/*.inc)

.PHONY: demo test lint install

demo: $(BIN)/stiefel
	$(BIN)/stiefel run procrustes

# make test ARGS="--device cuda" runs the suite on a GPU.
test: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4 $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(READY)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# The demo needs the package and its plots, and none of the tools for development.
$(BIN)/stiefel: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e ".[plot]"

$(READY): $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install -q $(PIP_FLAGS) -c constraints.txt -e ".[dev]"
	touch $@
