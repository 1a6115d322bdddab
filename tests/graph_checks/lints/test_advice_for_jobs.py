"""A job is warned only of what its author can change, in words that fit a job."""

import pytest

from tests.builders import codes

LOOP = """
class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x) * len(self.mode)
net = Net(4, 4).cuda()
net.mode = "a"
net.compile(backend="aot_eager")
rows = iter({rows})
for step, _ in enumerate(losses(DDP(net), 4, lambda: torch.randn(next(rows), 4, device="cuda") + rank)):
    {change}
"""


def test_a_recompile_in_every_step_is_told(traced):
    trace = traced(LOOP.format(rows=[2] * 4, change="net.mode += 'a'"), until=0)
    (finding,) = trace.findings
    assert finding.code == "recompile" and "in every step" in finding.message


@pytest.mark.parametrize(("rows", "change"), [([2, 3, 5, 7], "pass"), ([2] * 4, "net.mode = 'bb'")])
def test_the_recompiles_of_a_warm_up_are_not(traced, rows, change):
    assert codes(traced(LOOP.format(rows=rows, change=change), until=0)) == []


def test_a_job_is_not_told_to_set_a_programs_option(cli, script):
    script(
        """
        import torch, torch.distributed as dist
        from torch.distributed.tensor import Shard, distribute_tensor
        mesh = dist.init_device_mesh("cpu", (2,))
        weight = distribute_tensor(torch.ones(4, 4), mesh, [Shard(0)]).requires_grad_()
        optimizer = torch.optim.SGD([weight])
        for _ in range(3):
            weight.redistribute(mesh, [Shard(1)]).to_local().sum().backward()
            optimizer.step()
        """,
        header="",
    )
    text = cli("trace", "--device=cpu", "--", "torchrun", "--nproc-per-node=2", "train.py").out
    assert "cpu-fallback" in text and "without --device cpu" in text and "program" not in text


@pytest.mark.parametrize("is_dead", [False, True])
def test_a_fused_optimizer_reads_its_gradients(traced, is_dead):
    trace = traced(f"""
        model = nn.Linear(4, 8192).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(4):
            model(torch.randn(2, 4).cuda() + rank).square().sum().backward()
            for each in model.parameters():
                dist.all_reduce(each.grad)
                {is_dead} and dist.all_reduce(each.data * 2)
            optimizer.step()
            model.zero_grad()
        """)
    assert {each.code for each in trace.findings} == ({"dead-collective"} if is_dead else set())
