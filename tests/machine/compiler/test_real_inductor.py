"""Traces against real Inductor on gloo ranks, which builds every kernel with a C++ compiler."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import meshtrace
from examples.hugging_face import SIZES
from tests.machine.compiler import programs
from tests.machine.compiler.against_real import assert_equals_real_inductor, random_program
from tests.silent import put, ramp

pytestmark = pytest.mark.stacks


@pytest.mark.parametrize(
    "name", ["gather_of_a_clone", "inference_keeps_every_gather", "bucketed_weights"]
)
def test_the_measured_programs(name):
    sums_its_gradients_twice = name == "bucketed_weights"
    assert_equals_real_inductor(
        getattr(programs, name), ["wrong-gradient"] * sums_its_gradients_twice
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_programs(seed):
    assert_equals_real_inductor(random_program(seed))


def test_a_small_llama_with_fsdp_and_tensor_parallelism():
    def build(mesh):
        config = LlamaConfig(**SIZES, attn_implementation="eager")
        plan = {
            "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
            "model.layers.*.self_attn.o_proj": RowwiseParallel(),
            "model.layers.*.mlp.[gu]*_proj": ColwiseParallel(),
            "model.layers.*.mlp.down_proj": RowwiseParallel(),
        }
        model = parallelize_module(LlamaForCausalLM(config), mesh["tp"], plan)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh["dp"])
        return model, (torch.randint(64, (2, 8)),)

    program = meshtrace.program({"dp": 2, "tp": 2}, compile="blocks")(build)
    assert_equals_real_inductor(program)


def test_gpus_get_real_kernels_only_with_their_patch(monkeypatch):
    program = programs.gather_of_a_clone.with_options(device="cuda")
    assert_equals_real_inductor(program)
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "inductor-cpp")
    assert meshtrace.verify(program, "inductor").errors


def test_a_second_verify_loads_no_other_ranks_graph(tmp_path, monkeypatch):
    @meshtrace.program({"tp": 2})
    def program(mesh):
        return torch.add, (put(torch.zeros(4), mesh, Shard(0)), put(ramp(4), mesh, Replicate()))

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_AUTOGRAD_CACHE", "1")
    assert [meshtrace.verify(program, "inductor").errors for _ in range(2)] == [(), ()]
    assert (tmp_path / "fxgraph").exists() and not (tmp_path / "aotautograd").exists()
