PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint test-frameworks test-gpu test-pretend
.PHONY: demo test lint test-gpu test-pretend check-gpu

demo: $(VENV)/.demo-installed
	$(BIN)/abreast demo

test: lint
	$(BIN)/pytest -m "not frameworks"

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-frameworks: $(VENV)/.frameworks-installed
	$(BIN)/pytest -m frameworks

test-gpu: $(VENV)/.dev-installed
	$(BIN)/pytest -m gpu

test-pretend: $(VENV)/.dev-installed
	$(BIN)/python -m tests.support.pretend -m pytest -m gpu

# With the Python and torch that are there, and without the network.
check-gpu:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m tests.gpu.check $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable . torch==2.13.0
	touch $@

$(VENV)/.dev-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

$(VENV)/.frameworks-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[frameworks]"
	touch $@
