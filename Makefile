PYTHON ?= python3
EXTRAS ?= dev
BIN := .venv/bin

.PHONY: install demo test test-gpu lint suite

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint suite

# Many tests start a process, and under PYTHONDONTWRITEBYTECODE each would compile the package again.
suite: install
	$(BIN)/python -m compileall -q tilewright
	$(BIN)/pytest -q -n auto --dist loadfile

test-gpu: install
	$(BIN)/pytest -q -n auto -m gpu
