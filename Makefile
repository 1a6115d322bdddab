# `make test TORCH=2.16.0` uses a virtual environment of its own for that torch.
PYTHON ?= python3
DEFAULT_TORCH := 2.13.0
TORCH ?= $(DEFAULT_TORCH)
VENV := $(if $(filter $(DEFAULT_TORCH),$(TORCH)),.venv,.venv-$(TORCH))
BIN := $(VENV)/bin
TESTS ?= tests
# uv installs no bytecode, and without it every import of torch takes ten seconds.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test lint goldens docs setup

demo: setup
	$(BIN)/meshtrace trace examples/basics.py::fsdp_and_tp
	$(BIN)/meshtrace check examples

check: setup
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
	$(BIN)/meshtrace check examples/exported.py examples/basics.py::mesh_input --update --graphs

docs: setup
	$(BIN)/python tools/write_patches.py
	$(BIN)/python tools/write_reference.py

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
ifeq ($(TORCH),$(DEFAULT_TORCH))
	$(BIN)/pip install --quiet -c constraints.txt "torch==$(TORCH)" -e ".[dev]"
else
	# uv links torch's several GB of CUDA libraries from its cache, and takes seconds the next time.
	$(BIN)/pip install --quiet -c constraints.txt uv
	$(BIN)/uv pip install --quiet -c constraints.txt --python $(BIN)/python "torch==$(TORCH)" -e ".[dev]"
endif
	touch $@
