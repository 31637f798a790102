PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# The oldest supported release of torch and a later one. The `dev` extra pins the one between.
OLDEST_TORCH := 2.11.0
LATEST_TORCH := 2.14.1
# The oldest supported Trainer, and those of its dependencies that the `frameworks` extra has too new or lacks.
OLDEST_TRANSFORMERS := transformers==4.46.3 accelerate==1.1.1 "tokenizers<0.21" "huggingface_hub<1" \
	requests urllib3 idna certifi charset_normalizer
# Rules go by name, so each release's own list of ops has to check them.
BY_VERSION := tests/exactness tests/sharding/test_opinfo.py::test_the_rules_agree_with_one_device

.PHONY: demo test test-exactness test-others lint test-versions test-frameworks test-opinfo
.PHONY: test-oldest test-latest test-gpu test-pretend check-gpu check-pretend

demo: $(VENV)/.demo-installed
	$(BIN)/abreast demo

# The two halves take about as long as each other, and neither keeps two cores busy.
test: lint
	$(MAKE) --jobs 2 --output-sync test-exactness test-others

test-exactness: $(VENV)/.dev-installed
	$(BIN)/pytest -m "not frameworks and not pretend" tests/exactness

test-others: $(VENV)/.dev-installed
	$(BIN)/pytest -m "not frameworks and not pretend" --ignore tests/exactness

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-frameworks: $(VENV)/.frameworks-installed $(VENV)/oldest-transformers/.installed
	$(BIN)/pytest -m frameworks

# `make test` covers both transports, so each of these takes one. The oldest torch takes shared
# memory, which works differently there.
test-versions: .venv-$(OLDEST_TORCH)/.installed .venv-$(LATEST_TORCH)/.installed
	$(MAKE) --jobs 2 --output-sync test-oldest test-latest

test-oldest: .venv-$(OLDEST_TORCH)/.installed
	.venv-$(OLDEST_TORCH)/bin/pytest $(BY_VERSION) -k "not gloo"

test-latest: .venv-$(LATEST_TORCH)/.installed
	.venv-$(LATEST_TORCH)/bin/pytest $(BY_VERSION) -k "not shared- and not shared]"

test-opinfo: $(VENV)/.dev-installed
	$(BIN)/python -m tests.sharding.opinfo

test-gpu: $(VENV)/.dev-installed
	$(BIN)/pytest -m gpu

test-pretend: $(VENV)/.dev-installed
	$(BIN)/python -m tests.support.pretend -m pytest -m gpu

# With the Python and torch that are there, and without the network.
check-gpu:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m tests.gpu.check $(ARGS)

check-pretend: $(VENV)/.dev-installed
	$(BIN)/pytest -m pretend
	$(BIN)/python -m tests.support.pretend -m tests.gpu.check --jobs 2 --minutes 15

# abreast takes code outside a folder of this name for the user's own.
$(VENV)/oldest-transformers/.installed: | $(VENV)/.frameworks-installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D)/site-packages $(OLDEST_TRANSFORMERS)
	touch $@

.venv-%/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[tests]" torch==$*
	touch $@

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
