"""What the page shows and the terminal cannot, as a browser has it."""

from tests.pages import Dom, as_chromium_has_it

LOOP = """
model = DDP(nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 4)).cuda())
batch = lambda: torch.randn(64, 512, device="cuda") + rank
for step, loss in enumerate(losses(model, 30, batch), 1):
    dist.all_reduce(loss)
    if step == 10:
        with torch.no_grad():
            model.eval()(batch())
        model.train()
    if step == 20 and rank == 0:
        torch.save(model.state_dict(), "last.pt")
    if step == {hang} and rank == 1:
        dist.barrier()
"""
LAUNCH = ("--", "torchrun", "--nproc-per-node", "2", "train.py")


def classes(dom, tag):
    return [
        name for each, found in dom.tags if each == tag for name in found.get("class", "").split()
    ]


def test_the_whole_run_and_the_modules(cli, script, tmp_path):
    script(LOOP.format(hang=None))
    assert cli("report", "-o", "page.html", "--hardware", "h100-sxm", *LAUNCH).code == 0
    dom = Dom(as_chromium_has_it(tmp_path / "page.html"))
    for words in ("steps 4 to 30", "evaluation at step 10", "save at step 20", "script's ending"):
        assert words in dom.text
    assert "by module" in dom.text and "hang" not in classes(dom, "table")


def test_the_ranks_of_a_hang_stand_side_by_side(cli, script, tmp_path):
    script(LOOP.format(hang=2))
    assert cli("report", "-o", "page.html", *LAUNCH).code == 1
    page = as_chromium_has_it(tmp_path / "page.html")
    assert "hang" in classes(Dom(page), "table") and classes(Dom(page), "tr").count("stuck") == 1
    row = page.partition('<tr class="stuck">')[2].partition("</tr>")[0]
    first, second = (Dom(cell).text for cell in row.split("<td")[-2:])
    assert "barrier" not in first and "barrier" in second and "train.py:32" in second
