# `make test TORCH=2.16.0` uses a virtual environment of its own for that torch.
PYTHON ?= python3
DEFAULT_TORCH := 2.13.0
TORCH ?= $(DEFAULT_TORCH)
VENV := $(if $(filter $(DEFAULT_TORCH),$(TORCH)),.venv,.venv-$(TORCH))
BIN := $(VENV)/bin
TESTS ?= tests

.PHONY: demo test lint goldens setup

demo: setup
	$(BIN)/meshtrace trace examples/basics.py::fsdp_and_tp
	$(BIN)/meshtrace check examples

test: setup
	$(BIN)/pytest -n 2 $(TESTS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

goldens: setup
	$(BIN)/meshtrace check examples --update --prune

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "torch==$(TORCH)" -e ".[dev]"
	touch $@
