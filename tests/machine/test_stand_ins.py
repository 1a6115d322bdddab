"""Code that must run among stand-ins as it does in the real job."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
)
from torch.distributed.tensor import Shard
from torch.nn.attention import SDPBackend, sdpa_kernel

import meshtrace
from tests.builders import codes
from tests.silent import put


@pytest.mark.parametrize(("save", "load"), [(torch.save, torch.load), (save_file, load_file)])
def test_loaded_weights_are_blank_and_small_numbers_keep_their_value(tmp_path, save, load):
    path = tmp_path / "weights"
    save({"weight": torch.ones(3, 1 << 19), "steps": torch.tensor(7)}, path)

    @meshtrace.program({"tp": 2}, compile="manual")
    def program(mesh):
        state = load(path)
        assert (state["weight"] * 2)[0, 0] == 1  # That is the stand-in.
        return torch.distributed.all_reduce, (state["weight"].repeat(int(state["steps"]), 1),)

    assert meshtrace.trace(program).collectives()[0].inputs[0].shape == (21, 1 << 19)


@pytest.mark.stacks
def test_from_pretrained_with_its_own_plan(tmp_path):
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=4, use_cache=False, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)

    @meshtrace.program({"tp": 2}, compile="manual")
    def program(mesh):
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(tmp_path, tp_plan="auto")
        return model, (torch.randint(64, (2, 8)),)

    fake, real = meshtrace.trace(program), meshtrace.verify(program, "eager")
    assert not fake.errors and not real.errors
    assert list(map(str, fake.collectives())) == list(map(str, real.collectives())) != []


@pytest.mark.stacks
def test_from_pretrained_onto_a_gpu_fetches_no_kernel(traced):
    assert not traced("""
        from transformers import AutoModelForCausalLM, LlamaConfig
        sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64, "num_hidden_layers": 1}
        AutoModelForCausalLM.from_config(LlamaConfig(num_attention_heads=4, **sizes)).save_pretrained("saved")
        dist.barrier()
        model = AutoModelForCausalLM.from_pretrained("saved", device_map={"": rank})
        assert model.device == torch.device(rank) and not model.use_kernels
        list(losses())
    """).errors


def attention(unfused, dropout=0.0):
    def step(*qkv):
        with sdpa_kernel(SDPBackend.MATH if unfused else SDPBackend.EFFICIENT_ATTENTION):
            return nn.functional.scaled_dot_product_attention(*qkv, None, dropout, is_causal=True)

    @meshtrace.program({"tp": 2}, compile="manual", device="cpu" if unfused else "cuda")
    def program(mesh):
        return step, tuple(put(x, mesh, Shard(1), grad=True) for x in torch.randn(3, 1, 2, 4, 8))

    return program


@pytest.mark.parametrize("unfused", [False, True])
@pytest.mark.parametrize("compile", ["manual", "whole"])
def test_causal_attention_on_real_ranks(unfused, compile):
    trace = meshtrace.verify(attention(unfused).with_options(compile=compile))
    assert (codes(trace), len(trace.collectives())) == ([], 0)


def test_causal_attention_with_dropout():
    assert not meshtrace.trace(attention(False, 0.1)).errors


@pytest.mark.parametrize("kind", [ScheduleGPipe, Schedule1F1B, ScheduleInterleaved1F1B])
def test_torchs_pipelines_are_right_by_nccls_rules(kind):
    @meshtrace.program({"pp": 4}, compile="manual", backward=False, device="cuda")
    def program(mesh):
        rank, each = mesh.get_local_rank(), 2 if kind is ScheduleInterleaved1F1B else 1
        shapes = {
            name: torch.ones(1, 4, requires_grad=True) for name in ("input_args", "output_args")
        }
        stages = [
            PipelineStage(nn.Linear(4, 4), rank + 4 * n, 4 * each, torch.device("cuda"), **shapes)
            for n in range(each)
        ]
        schedule = kind(stages if each > 1 else stages[0], 8, loss_fn=nn.MSELoss())
        x = torch.ones(8, 4, requires_grad=True)
        return (lambda: schedule.step(*[x] * (rank == 0), target=x.detach())), ()

    trace = meshtrace.trace(program)
    assert codes(trace) == [] and len(trace.collectives(kind="send", rank=1)) >= 16, str(trace)
