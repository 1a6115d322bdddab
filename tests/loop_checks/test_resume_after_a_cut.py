"""A job whose first save comes only once its loop is cut short gets the verdict of a whole run."""

import pytest

import meshtrace

JOB = """
data = torch.utils.data.TensorDataset(torch.arange(400.0).view(100, 4))
sampler = torch.utils.data.DistributedSampler(data)
loader = torch.utils.data.DataLoader(data, 2, sampler=sampler)
model = nn.Linear(4, 4).cuda()
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
step = first = 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    step, first = saved["step"], saved["epoch"] + 1
for epoch in range(first, 5):
    sampler.set_epoch(epoch)
    for (x,) in loader:
        model(x.cuda()).sum().backward()
        optimizer.step()
        scheduler.step()
        step += 1
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    torch.save({k: e.state_dict() for k, e in parts.items()} | {"step": step, "epoch": epoch}, "last.pt")
"""
BY_STEPS = ('saved["epoch"] + 1', 'saved["step"] // len(loader)')
BY_EPOCHS = (
    "        scheduler.step()\n        step += 1\n",
    "        step += 1\n    scheduler.step()\n",
)
LOAD = 'scheduler.load_state_dict(saved["scheduler"])'
NEW = "scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 999)"
COSINE = ("scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)", NEW)
BY_HAND = (
    "optimizer.step()\n        scheduler.step()",
    "optimizer.param_groups[0]['lr'] = (step + 1) / 999\n        optimizer.step()",
)
CASES = {
    "the next epoch": ([], False),
    "an epoch from the steps": ([BY_STEPS], False),
    "steps from the epoch": ([('saved["step"],', '(saved["epoch"] + 1) * len(loader),')], False),
    "a scheduler by epochs": ([BY_STEPS, BY_EPOCHS, COSINE], False),
    "no counts": ([('step, first = saved["step"], saved["epoch"] + 1', "pass")], True),
    "both from the steps": (
        [BY_STEPS, ("for epoch in", "step = first * len(loader)\nfor epoch in")],
        False,
    ),
    "a rate by hand": ([BY_HAND], False),
    "no step for that rate": ([BY_HAND, ('saved["step"],', "0,")], True),
    "warm restarts": (
        [
            ("ExponentialLR(optimizer, 0.99)", "CosineAnnealingWarmRestarts(optimizer, 1)"),
            ("for (x,) in loader", "for i, (x,) in enumerate(loader)"),
            ("scheduler.step()", "scheduler.step(epoch + i / len(loader))"),
        ],
        False,
    ),
    "no epoch": ([('saved["epoch"] + 1', "0")], True),
    "the saved epoch again": ([('saved["epoch"] + 1', 'saved["epoch"]')], True),
    "no optimizer": ([('optimizer.load_state_dict(saved["optimizer"])', "pass")], True),
    "no scheduler": ([COSINE, (LOAD, "pass")], True),
    "no scheduler by epochs": ([COSINE, BY_EPOCHS, (LOAD, "pass")], True),
}


@pytest.mark.every(2)
@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_the_job_that_is_not_cut(script, capfd, name):
    text, (changes, is_wrong) = JOB, CASES[name]
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    folder = script(text).parent
    for until in (99, 10):
        trace = meshtrace.resume(meshtrace.job("torchrun train.py", cwd=folder, until=until))
        assert (trace.resumed.step, bool(trace.findings)) == (min(until, 50), is_wrong)
        assert ("only checked for starting over" in capfd.readouterr().err) == (until == 10)


def test_a_save_that_comes_only_in_the_last_round_is_explained(script):
    folder = script(
        JOB.replace("    torch.save(", "    if epoch % 2 == 0 and epoch: torch.save(")
    ).parent
    with pytest.raises(
        meshtrace.UsageError, match="had not saved by step 10, so its loop was taken"
    ):
        meshtrace.resume(meshtrace.job("torchrun train.py", cwd=folder, until=10))
