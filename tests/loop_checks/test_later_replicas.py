"""Weights that part, or come together again, only after the traced steps."""

import pytest
import torch

from tests.real_runs import for_the_cpu, on_gloo

LOOP = """
net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
{set_up}
optimizer, rows = torch.optim.SGD(net.parameters(), 0.01), torch.randn(24, world, 2, 4)
def average():
    for each in net.parameters():
        dist.all_reduce(each.data)
        each.data /= world
for step in range(24):
    {before}
    model(rows[step, rank].cuda()).square().sum().backward()
    {between}
    optimizer.step()
    optimizer.zero_grad()
    {after}
"""
FROZEN = {"set_up": "net[0].requires_grad_(False); model = DDP(net)"}
UNFREEZE = "if step == 12: net.requires_grad_(True)"
RESET = "if step == 12: torch.manual_seed({}); net[1].reset_parameters()"
BY_HAND = {"set_up": "model = net"}
REDUCE = "[dist.all_reduce(each.grad) for each in net.parameters()]"
AGAIN = "step % 16 == 15 and model(rows[step, rank].cuda()).sum().backward()"
#: Three batches to an update, and one in step 13.
TAIL = (
    "for _ in range(2 * (step != 12)):\n        with model.no_sync(): "
    "model(rows[step, rank].cuda()).square().sum().backward()\n    "
    "model.require_backward_grad_sync = step != 12 or {}"
)
SAVE = "step in (6, 12) and rank == 0 and torch.save(net.state_dict(), f'{__file__}.{step}')"
LOAD = "net.load_state_dict(torch.load(f'{__file__}.{STEP}'))"
KEEP = "if step == 6: best = {k: v.clone() for k, v in net.state_dict().items()}"
SEND = "[dist.broadcast(each.data, 0) for each in net.parameters()]"


def loading(who, step, then="pass"):
    load = LOAD.replace("STEP", str(step))
    return {"after": f"{SAVE}; dist.barrier()\n    if step == 12: {who} and {load}; {then}"}


def restoring(*states):
    loads = "; ".join(f"net.load_state_dict({each})" for each in states)
    now = "now = __import__('copy').deepcopy(net.state_dict())"
    return {"after": f"{KEEP}\n    if step == 12 and rank == 0: {now}; {loads}"}


def pointing(*states):
    moves = (
        f"[setattr(p, 'data', {each}[k]) for k, p in net.named_parameters()]" for each in states
    )
    now = "now = {k: p.data for k, p in net.named_parameters()}"
    return {"after": f"{KEEP}\n    if step == 12 and rank == 0: {now}; {'; '.join(moves)}"}


def momentum(who):
    keep = "if step == 6: old = __import__('copy').deepcopy(optimizer.state_dict())"
    after = f"{keep}\n    if step == 12 and {who}: optimizer.load_state_dict(old)"
    return {"before": "optimizer.param_groups[0]['momentum'] = 0.9", "after": after}


def moments(who, *lines):
    keep = "if step == 6: old = {p: s[M].clone() for p, s in optimizer.state.items()}"
    each = f"for p, s in optimizer.state.items() if step == 12 and {who} else (): "
    return momentum(True) | {
        "after": f"M = 'momentum_buffer'\n    {keep}\n    {each}{'; '.join(lines)}"
    }


PUT_BACK = "optimizer.load_state_dict(__import__('copy').deepcopy(optimizer.state_dict()))"
ZERO = "[each['momentum_buffer'].zero_() for each in optimizer.state.values()]"
AFTER_14 = "0.weight differs along world after step 14 (and 3 more weights)"
AFTER_13 = "0.weight differs along world after step 13 (and 3 more weights)"
#: Each fault, its twin, and the first line of the finding.
CASES = {
    "unfrozen": (
        FROZEN | {"before": UNFREEZE},
        FROZEN | {"before": f"{UNFREEZE}; model = DDP(net)"},
        "0.weight differs along world after step 13 (and 1 more weight)",
    ),
    "reset": (
        {"before": RESET.format("rank")},
        {"before": RESET.format(1)},
        "1.weight differs along world after step 12 (and 1 more weight)",
    ),
    "reset, and then sent out": (
        {"before": RESET.format("rank")},
        {"before": RESET.format("rank"), "after": "step == 14 and average()"},
        "1.weight differs along world after step 12 (and 1 more weight)",
    ),
    "a second backward": (
        BY_HAND | {"between": f"{REDUCE}; {AGAIN}"},
        BY_HAND | {"between": f"{AGAIN}; {REDUCE}"},
        "0.weight differs along world after step 16 (and 3 more weights)",
    ),
    "an update under no_sync": (
        {"before": "model.require_backward_grad_sync = True\n    " + TAIL.format(False)},
        {"before": "model.require_backward_grad_sync = True\n    " + TAIL.format(True)},
        AFTER_13,
    ),
    "loaded alone": (loading("rank == 0", 6), loading(True, 6), AFTER_13),
    "loaded, and sent out": (loading("rank == 1", 6), loading("rank == 0", 6, SEND), AFTER_13),
    "two checkpoints": (loading(True, "6 + 6 * rank"), loading("rank == 1", 12), AFTER_13),
    "not put back": (restoring("now", "best"), restoring("best", "now"), AFTER_13),
    "not pointed back": (pointing("best"), pointing("best", "now"), AFTER_13),
    "the optimizer's state": (momentum("rank == 0"), momentum(True), AFTER_14),
    "an emptied optimizer": (
        momentum("rank == 0") | {"after": "step == 12 and rank == 0 and optimizer.state.clear()"},
        momentum("rank == 0") | {"after": f"if step == 12 and rank == 0: {PUT_BACK}"},
        AFTER_14,
    ),
    "a zeroed moment": (
        momentum(True) | {"after": f"if step == 12 and rank == 0: {ZERO}"},
        momentum(True) | {"after": f"if step == 12: {ZERO}"},
        AFTER_14,
    ),
    "a replaced moment": (
        moments("rank == 0", "s[M] = torch.zeros_like(p)"),
        moments("rank == 0", "s[M] = s[M].cpu().clone()", "s[M] = s[M].cuda()"),
        AFTER_14,
    ),
    "a moment that points elsewhere": (
        moments("rank == 1", "s[M].data = s[M] / 2"),
        moments(True, "s[M].data = s[M] / 2"),
        AFTER_14,
    ),
    "an old moment": (
        moments("rank == 0", "s[M].copy_(old[p])"),
        moments("rank == 0", "now = s[M].clone()", "s[M].copy_(old[p])", "s[M].copy_(now)"),
        AFTER_14,
    ),
    "a rounded moment": (
        moments("rank == 0", "s[M] = s[M].bfloat16()", "s[M] = s[M].float()"),
        moments("rank == 0", "s[M] = torch.from_numpy(s[M].cpu().numpy()).cuda()"),
        AFTER_14,
    ),
    "moments that are pruned at random": (
        moments(True, "torch.manual_seed(rank)", "s[M] = s[M] * (torch.rand_like(p) > 0.5)"),
        moments(True, "torch.manual_seed(1)", "s[M] = s[M] * (torch.rand_like(p) > 0.5)"),
        AFTER_14,
    ),
    "a dropped moment": (
        moments("rank == 0", "del s[M]"),
        moments("rank == 0", "s[M] = s.pop(M)"),
        AFTER_14,
    ),
    "local SGD": (
        {"set_up": "model = net"},
        {"set_up": "model = net", "after": "step % 8 == 7 and average()"},
        "0.weight differs along world after step 1 (and 3 more weights)",
    ),
}


def loop(parts):
    plain = {"set_up": "model = DDP(net)", "before": "", "between": "", "after": ""}
    return LOOP.format(**plain | parts)


@pytest.mark.parametrize("name", CASES)
def test_weights_in_later_steps(traced, name):
    fault, twin, said = CASES[name]
    (finding,) = traced(loop(fault)).findings
    assert finding.code == "replicas-diverge" and finding.message.startswith(said)
    assert not traced(loop(twin)).findings


@pytest.mark.parametrize(("cast", "codes"), [("half", ["replicas-diverge"]), ("float", [])])
def test_a_cast_and_back_takes_ddps_hooks_off_the_weights(traced, cast, codes):
    trace = traced(loop({"after": f"step == 12 and net.{cast}().float()"}))
    assert [each.code for each in trace.findings] == codes


@pytest.mark.parametrize(
    "move", ["s[M] = s[M].cpu()", "s[M].data = s[M].data.to('cpu' if p is net[1].bias else 'cuda')"]
)
def test_a_moment_that_is_left_on_the_host_fails_the_next_update(traced, move):
    (finding,) = traced(loop(moments(True, move))).findings
    assert finding.code == "rank-failed" and "after step 13" in finding.message


@pytest.mark.extra
def test_real_ranks_part_only_with_the_fault(script):
    jobs = {}
    casts = [{"after": f"step == 12 and net.{each}().float()"} for each in ("half", "float")]
    for number, parts in enumerate(
        [*(each for case in CASES.values() for each in case[:2]), *casts]
    ):
        ending = "torch.save(nn.utils.parameters_to_vector(net.parameters()), f'{__file__}{rank}')"
        path = script(loop(parts) + ending, f"train{number}.py")
        jobs[str(path)] = (2, for_the_cpu(path))
    on_gloo(jobs)
    weights = ([torch.load(f"{path}{n}", weights_only=True) for n in (0, 1)] for path in jobs)
    assert [torch.equal(*both) for both in weights] == [False, True] * (len(CASES) + 1)
