PYTHON ?= python3
BIN := .venv/bin
ENV := .venv/installed
# The tests' tensors are tiny, so two processes of one thread beat one of two.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

.PHONY: demo test test-all lint

demo: $(ENV)
	$(BIN)/python -m hf_state.recipes.demo

test: $(ENV)
	$(PYTEST) -m "not slow"

test-all: $(ENV)
	$(PYTEST)

lint: $(ENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(ENV): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[cuda,dev]"
	touch $@
