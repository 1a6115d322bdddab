# `make test TORCH=2.16.0` uses a virtual environment of its own for that torch.
PYTHON ?= python3
DEFAULT_TORCH := 2.13.0
TORCH ?= $(DEFAULT_TORCH)
VENV := $(if $(filter $(DEFAULT_TORCH),$(TORCH)),.venv,.venv-$(TORCH))
BIN := $(VENV)/bin
TESTS ?= tests
MARKS ?= not stacks and not sweep and not long and not extra
QUICK := $(addprefix tests/,ir test_architecture.py records/test_simulated_hangs.py \
  reports/test_output.py $(addprefix estimating/test_,allocator.py hardware.py output.py replay.py) \
  $(addprefix graph_checks/,hangs/test_agreement.py hangs/test_nccl_rules.py budgets/test_budgets.py \
  goldens/test_diff.py goldens/test_golden_format.py goldens/test_store.py))
# Between them, these use every runtime dependency.
LOWEST := $(addprefix tests/,cli/test_help.py cli/test_jobs.py::test_check_diff_and_report \
  cli/test_watch.py::test_goldens_and_settings_are_watched_too \
  ir/test_data.py::test_a_damaged_trace_is_refused \
  pytest_plugin/test_plugin.py::test_inline_is_rewritten_on_request \
  reports/test_output.py::test_colour_only_where_it_is_wanted \
  verifying/test_scratch.py::test_a_dtensor_must_be_right)
# uv installs no bytecode, and without it every import of torch takes ten seconds.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test quick lint goldens docs benchmarks setup stacks trainers titan lowest

demo: setup
	$(BIN)/meshtrace trace -- torchrun --nnodes 64 --nproc-per-node 8 examples/jobs/fsdp_tp.py
	$(BIN)/meshtrace check examples/basics.py

check: setup
	$(BIN)/meshtrace check $(addprefix examples/,basics.py exported.py remedies.py training.py)

test: setup
	$(BIN)/pytest -n 2 --dist worksteal -m "$(MARKS)" $(TESTS)

quick: setup
	$(BIN)/pytest -n 2 --dist worksteal -p tests.without_torch -m "not stacks and not traces and not extra" $(QUICK)

trainers: $(VENV)/.stacks
	$(BIN)/meshtrace check examples/hugging_face.py examples/jobs \
	  $(addprefix examples/stacks/stacks.py::,sft_fsdp zero2_offload megatron)

$(VENV)/.stacks: $(VENV)/.installed
	$(BIN)/pip install --quiet -c constraints.txt "torch==$(TORCH)" -e ".[stacks]"
	touch $@

stacks: trainers
	$(BIN)/meshtrace check examples/stacks
	$(BIN)/pytest -n 2 --dist worksteal -m "stacks or long or extra" $(TESTS)

# torchtitan needs the newest torch, and its other packages clash with the development tools.
RESUME_TITAN := cd examples/_optional && ../../.venv-titan/bin/meshtrace resume -- \
  torchrun --nproc-per-node 4 -m torchtitan.train --module recipes --config
titan: .venv-titan/.installed
	.venv-titan/bin/meshtrace check examples/_optional/titan.py $(FLAGS)
	$(RESUME_TITAN) saving
	$(RESUME_TITAN) forgetting_its_data | grep "wrong-resume.*data starts over"

.venv-titan/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-titan
	.venv-titan/bin/pip install --quiet -c constraints.txt uv
	.venv-titan/bin/uv pip install --quiet --python .venv-titan/bin/python \
	  torch==2.16.0 torchtitan==0.4.0 "tokenizers<1" -e .
	touch $@

lowest: .venv-lowest/.installed
	.venv-lowest/bin/pytest $(LOWEST)

# pip installs torch, since it finds a CPU build where it is set up to, and uv then keeps that.
.venv-lowest/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/pip install --quiet --no-deps --no-compile -c constraints.txt uv torch==$(DEFAULT_TORCH)
	.venv-lowest/bin/uv pip install --quiet --python .venv-lowest/bin/python --resolution lowest-direct -e .
	.venv-lowest/bin/uv pip install --quiet --python .venv-lowest/bin/python -c constraints.txt hypothesis
	touch $@

# Each benchmark at a tiny size, only to see that it runs.
BENCHMARKS := $(patsubst tools/%.py,%,$(wildcard tools/bench_*.py))
benchmarks: $(BENCHMARKS)
bench_%: setup
	$(BIN)/python tools/$@.py --tiny

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

goldens: $(VENV)/.stacks
	$(BIN)/meshtrace check examples --update --prune
	$(BIN)/meshtrace check examples/exported.py examples/basics.py::mesh_input \
	  examples/hugging_face.py::qwen3_exported --update --graphs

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
	$(BIN)/uv pip install --quiet -c constraints.txt --python $(BIN)/python "torch==$(TORCH)" -e ".[dev]" \
	  liger-kernel peft
endif
	touch $@
