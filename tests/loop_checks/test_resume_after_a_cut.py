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
CASES = {
    "the next epoch": ([], False),
    "an epoch from the steps": ([BY_STEPS], False),
    "steps from the epoch": ([('saved["step"],', '(saved["epoch"] + 1) * len(loader),')], False),
    "a scheduler by epochs": ([BY_STEPS, BY_EPOCHS, COSINE], False),
    "no counts": ([('step, first = saved["step"], saved["epoch"] + 1', "pass")], True),
    "no optimizer": ([('optimizer.load_state_dict(saved["optimizer"])', "pass")], True),
    "no scheduler": ([COSINE, (LOAD, "pass")], True),
    "no scheduler by epochs": ([COSINE, BY_EPOCHS, (LOAD, "pass")], True),
}


@pytest.mark.every(1)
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
        assert ("are not compared" in capfd.readouterr().err) == (until == 10)
