"""A job gets the backend, the mode and the options that each of its ranks asks for."""

import pytest
import torch

import meshtrace
from tests.builders import codes
from tests.machine.test_gpu_code import FLEX
from tests.real_runs import job_of

SUMS = """
    import torch._inductor.config as config
    from torch.distributed._functional_collectives import all_reduce
    {setting}
    @torch.compile({arguments})
    def means(x, y):
        return [all_reduce(each, "sum", dist.group.WORLD) / world for each in (x, y)]
    model = nn.Linear(2, 2).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.ones(2).cuda()).sum().backward()
    model.weight.grad, model.bias.grad = means(model.weight.grad, model.bias.grad)
    optimizer.step()
"""
BUCKETING = 'options={"bucket_all_reduces_fx": "all"}'


def sums(arguments="", setting=""):
    return SUMS.format(arguments=arguments, setting=setting)


def test_the_scripts_own_options_hold_unless_another_backend_is_given(traced):
    own, plain = traced(sums(BUCKETING)), traced(sums(BUCKETING), backend="aot_eager")
    assert (own.backend, len(own.collectives()), own.findings) == ("inductor", 1, ())
    assert (plain.backend, len(plain.collectives())) == ("aot_eager", 2)


def test_each_rank_keeps_its_own_config(traced):
    trace = traced(sums(setting='config.bucket_all_reduces_fx = ["all", "none"][rank]'))
    assert codes(trace) == ["rank-mismatch"]


def test_a_backend_of_the_users_is_said_not_to_have_run(traced):
    trace = traced(sums("backend=mine", "def mine(graph, inputs): return graph"))
    assert trace.backend == "aot_eager" and "the backend mine" in trace.findings[0].message
    assert not traced(sums('backend="aot_eager"')).findings


@pytest.mark.stacks
def test_verify_passes_the_scripts_options_on(script):
    trace = meshtrace.verify(job_of(2, script(sums(BUCKETING))), "inductor")
    assert (len(trace.collectives()), trace.findings) == (1, ())


def test_flex_attention_cannot_be_lowered_without_its_patch(traced, monkeypatch):
    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", "inductor-kernels")
    text = FLEX.format(attend="torch.compile(flex_attention)")
    assert codes(traced(text, "--nproc-per-node 1", steps=1)) == ["rank-failed"]


def test_the_commands_variables_reach_inductors_config(script):
    path = script("import torch._inductor.config as c\nassert c.max_autotune\nlist(losses())")
    assert not meshtrace.trace(
        meshtrace.job(f"TORCHINDUCTOR_MAX_AUTOTUNE=1 torchrun {path}")
    ).errors


def test_ddp_compiles_a_part_for_each_bucket(traced):
    text = """
        class Net(nn.Sequential):
            def forward(self, x):
                return self[2](self[1](self[0](x)))
        net = Net(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 600)).cuda()
        list(losses(nn.Sequential(torch.compile(DDP(net, bucket_cap_mb=1)))))
    """
    trace = traced(text)
    assert (trace.backend, trace.findings) == ("inductor", ())
    assert len({graph.region for graph in trace.graphs}) > 1 and len(trace.collectives()) > 1


@pytest.mark.parametrize("compiled", ["net.compile() or net", "torch.compile(net)"])
def test_the_modules_of_a_model_that_is_compiled_whole_keep_their_names(compiled, traced):
    text = f"""
        from torch.distributed.tensor.parallel import *
        class Net(nn.Sequential):
            def forward(self, x):
                return self[1](self[0](x))
        plan = {{"0": ColwiseParallel(), "1": RowwiseParallel()}}
        mesh = init_device_mesh("cuda", (2,))
        net = parallelize_module(Net(nn.Linear(4, 4), nn.Linear(4, 4)).cuda(), mesh, plan)
        model, optimizer = {compiled}, torch.optim.SGD(net.parameters())
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    """
    assert [call.module for call in traced(text, ranks=[0]).collectives()] == ["1"]


@pytest.mark.parametrize("skipped", ["", "no-graph-cache"])
def test_verify_keeps_out_of_the_graph_cache_that_a_script_turns_on(skipped, monkeypatch):
    @meshtrace.program({"tp": 2}, compile="manual")
    def program(mesh):
        def step(x):
            torch._functorch.config.enable_autograd_cache = True
            torch._functorch.config.force_autograd_cache = True
            y = torch.compile(torch.sin, backend="aot_eager")(x)
            assert not any("cache" in key for key in torch._dynamo.utils.counters["aot_autograd"])
            return y

        return step, (torch.ones(2),)

    monkeypatch.setenv("MESHTRACE_SKIP_PATCHES", skipped)
    assert bool(meshtrace.verify(program).errors) == bool(skipped)
