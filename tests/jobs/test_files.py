"""A trace leaves the user's files as they were, while the script reads back what it wrote."""

import os
import random
import subprocess
import sys

import pytest


def snapshot(folder):
    paths = (path for path in sorted(folder.rglob("*")) if path.name != "train.py")
    return {
        p: (
            p.lstat().st_mode,
            p.is_dir() or (p.lstat().st_mtime_ns, p.is_symlink() or p.read_bytes()),
        )
        for p in paths
    }


@pytest.fixture
def leaves_all_as_it_was(tmp_path):
    for name in ("runs/step-1/model.pt", "runs/step-2/model.pt", "log.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("precious")
    (tmp_path / "latest").symlink_to("runs/step-2")
    (tmp_path / "helper.py").write_text("")
    before = snapshot(tmp_path)
    yield
    assert snapshot(tmp_path) == before


CHECKPOINTS = """
    import glob, shutil, sqlite3, helper, numpy
    import torch.distributed.checkpoint as dcp
    from pathlib import Path
    from safetensors.torch import load_file, save_file
    model = DDP(nn.Sequential(nn.Linear(4, 2048), nn.Linear(2048, 1 << 18)).cuda())
    for step, loss in enumerate(losses(model), 2):
        folder = Path(f"runs/step-{step}")
        if rank == 0:
            folder.mkdir(exist_ok=True)
            torch.save({"step": step, **model.state_dict()}, folder / "model.tmp")
            os.replace(folder / "model.tmp", folder / "model.pt")
            save_file(model.state_dict(), folder / "model.safetensors")
            numpy.save(folder / "losses", [step])
            os.unlink("latest")
            os.symlink(folder, "latest")
            shutil.rmtree(sorted(glob.glob("runs/*"))[0])
            with open("log.txt", "a") as log, sqlite3.connect("runs.db") as base:
                log.write("!")
                base.execute(f"create table t{step} (x)")
        dist.barrier()
        assert os.listdir("runs") == [folder.name] and Path("log.txt").read_text() == "precious" + "!" * (step - 1)
        saved = torch.load("latest/model.pt")
        assert saved.pop("step") == step == numpy.load("latest/losses.npy")[0]
        model.load_state_dict(saved)
        model.load_state_dict(load_file("latest/model.safetensors"))
        dist.barrier()
"""
SHARDED = """
    import torch.distributed.checkpoint as dcp
    model, side = fully_shard(nn.Linear(4, 64).cuda()), dist.new_group(backend="gloo")
    for step, loss in enumerate(losses(model)):
        state = {"model": model.state_dict(), "step": step}
        dcp.save(state, checkpoint_id="runs/step-1")
        dcp.async_save(state, checkpoint_id="runs/step-2", process_group=side).result()
        state["step"] = None
        dcp.load(state, checkpoint_id="latest")
        assert state["step"] == step
"""


def test_checkpoints_are_written_rotated_and_read_back(traced, leaves_all_as_it_was):
    assert traced(CHECKPOINTS).findings == ()


def test_distributed_checkpoints_of_a_few_ranks_of_many(traced, leaves_all_as_it_was):
    assert traced(SHARDED, "--nnodes 2 --nproc-per-node 8", steps=2).findings == ()


def test_a_script_that_crashes_or_takes_another_branch_harms_nothing(traced, leaves_all_as_it_was):
    (error,) = traced("""
        for step, loss in enumerate(losses()):
            if loss.item() < 0.5:
                open("log.txt", "w").close()
            if step == 2 and rank:
                os.remove("log.txt")
                os.remove("log.txt")
    """).findings
    assert "FileNotFoundError" in error.message and error.source == "train.py:26"


def test_a_rank_that_polls_for_a_file_gets_it(traced, leaves_all_as_it_was):
    assert not traced(
        """
        import time
        if rank == 0:
            open("ready", "w").close()
        while not os.path.exists("ready"):
            time.sleep(0.01)
        list(losses())
    """,
        timeout=30,
    ).findings


def test_a_download_cache_fills(traced, tmp_path_factory):
    cache = tmp_path_factory.mktemp("hub")
    traced(
        "open(os.environ['HF_HUB_CACHE'] + '/blob', 'w')\nlist(losses())",
        env={"HF_HUB_CACHE": str(cache)},
    )
    assert os.listdir(cache) == ["blob"]


ACTIONS = [
    *(
        "os.mkdir({a})",
        "os.rmdir({a})",
        "os.remove({a})",
        "os.rename({a}, {b})",
        "os.symlink({a}, {b})",
    ),
    *(
        "Path({a}).write_text({b})",
        "open({a}, 'a').write('+')",
        "Path({a}).read_text()",
        "shutil.rmtree({a})",
    ),
    *(
        "sorted(os.listdir({a}))",
        "os.path.isdir({a})",
        "shutil.copyfile({a}, {b})",
        "os.makedirs({a})",
    ),
]
PLAY = """
import os, shutil
from pathlib import Path
for action in {actions!r}:
    try:
        result = action()
    except OSError:
        result = "refused"
    print("did", result, sorted((d, sorted(f)) for d, _, f in os.walk("runs")))
"""


def test_random_changes_act_as_on_a_real_folder(
    cli, script, tmp_path, tmp_path_factory, leaves_all_as_it_was
):
    rng = random.Random(0)
    names = [
        f"runs/{a}{b}" for a in ("step-1", "step-2", "new") for b in ("", "/model.pt", "/x")
    ] + ["latest/x"]
    actions = [
        rng.choice(ACTIONS).format(a=repr(rng.choice(names)), b=repr(rng.choice(names)))
        for _ in range(600)
    ]
    path = script(
        PLAY.replace("{actions!r}", f"[{', '.join(f'lambda: {each}' for each in actions)}]"),
        header="",
    )
    subprocess.check_call(["cp", "-a", f"{tmp_path}/.", real := tmp_path_factory.mktemp("real")])
    expected = subprocess.check_output([sys.executable, path], cwd=real, text=True).splitlines()
    assert cli("trace", "--", "torchrun", "train.py").err.splitlines()[:600] == expected
    assert 100 < sum("refused" not in line for line in expected) < 550
