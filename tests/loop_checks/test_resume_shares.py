"""Resumes of jobs whose ranks each hold a share of the optimizer or of the model."""

import pytest

import meshtrace
from tests.loop_checks.test_resume import assert_errors

ZERO = """
from torch.distributed.optim import ZeroRedundancyOptimizer
model, done = DDP(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).cuda()), 0
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
if os.path.exists("last.pt"):
    done, weights, state = torch.load("last.pt", "cpu")
    model.load_state_dict(weights)
    LOAD
for step in range(done + 1, 9):
    model(torch.full((2, 4), step + rank / 8).cuda()).sum().backward()
    optimizer.step()
    if step == 4:
        SAVE
"""
WHOLE = "optimizer.consolidate_state_dict(); rank or torch.save((step, model.state_dict(), optimizer.state_dict()), 'last.pt')"
OWN = "rank or torch.save((step, model.state_dict(), optimizer.optim.state_dict()), 'last.pt')"


@pytest.mark.long
@pytest.mark.parametrize(
    ("save", "load", "then", "errors"),
    [
        (WHOLE, "optimizer.load_state_dict(state)", 3, []),
        (WHOLE, "pass", 3, ["is saved, but not loaded"]),
        (OWN, "rank or optimizer.optim.load_state_dict(state)", 2, ["only rank 0's share"]),
    ],
)
def test_an_optimizer_whose_state_is_shared_out(script, tmp_path, save, load, then, errors):
    script(ZERO.replace("SAVE", save).replace("LOAD", load))
    job = meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=tmp_path)
    assert_errors(meshtrace.resume(job, f"torchrun --nproc-per-node {then} train.py"), errors)


@pytest.mark.long
@pytest.mark.parametrize(("key", "errors"), [("f'{rank}'", []), ("'model'", ["alone, although"])])
def test_stages_that_save_under_one_key(script, tmp_path, key, errors):
    script(f"""
        import torch.distributed.checkpoint as dcp
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        model = nn.Linear(4, 4, bias=False).cuda()
        optimizer, state = torch.optim.SGD(model.parameters()), {{{key}: model.state_dict(), "step": 0}}
        schedule = ScheduleGPipe(PipelineStage(model, rank, 2, torch.device("cuda", rank)), 2, F.mse_loss)
        if os.path.exists("last"):
            dcp.load(state, checkpoint_id="last")
        for step in range(state["step"] + 1, 9):
            x = torch.full((2, 4), float(step)).cuda()
            schedule.step(target=x) if rank else schedule.step(x)
            optimizer.step()
            step != 4 or dcp.save(state | {{"step": step}}, checkpoint_id="last")
        """)
    job = meshtrace.job("torchrun --nproc-per-node 2 train.py", cwd=tmp_path)
    assert_errors(meshtrace.resume(job), errors)
