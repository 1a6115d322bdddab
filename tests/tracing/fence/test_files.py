"""A trace leaves the user's files as they were, while the script reads back what it wrote."""

import os
import random
import subprocess
import sys

import pytest

from meshtrace.machine.files.copying import LARGE_BYTES
from meshtrace.tracing.processes.servers import warm_server
from tests.tracing.fence.systems import system

CHECKPOINTS = """
    import glob, shutil, sqlite3, helper, numpy
    import torch.distributed.checkpoint as dcp
    from pathlib import Path
    from safetensors.torch import load_file, save_file
    model = DDP(nn.Sequential(nn.Linear(4, 2048), nn.Linear(2048, 1 << 18)).cuda())
    for step, loss in enumerate(losses(model, 5), 2):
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


@pytest.mark.extra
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


def test_a_shell_that_polls_gets_all_that_was_written_before(traced, leaves_all_as_it_was):
    assert not traced(
        """
        if rank == 0:
            os.system("mkdir data; echo 1 > data/shard; touch ready")
        else:
            os.system("until [ -f ready ]; do sleep 0.05; done")
        assert open("data/shard").read() == "1\\n"
        list(losses())
    """,
        timeout=30,
    ).findings


def test_a_slow_or_late_rank_finds_no_checkpoint_of_a_peer_that_ran_ahead(traced, tmp_path):
    trace = traced(
        """
        import subprocess, time
        for _ in range(3 * (rank == 1)):
            time.sleep(0.5)
        assert not os.path.exists("saved")
        if rank == 5:
            print("late")
        for _ in losses():
            if rank == 0:
                subprocess.run(["touch", "saved"])
    """,
        "--nnodes 4 --nproc-per-node 2",
    )
    assert {1, 5} < set(trace.traced_ranks) and not trace.findings


def test_ranks_append_to_one_file(traced, leaves_all_as_it_was):
    assert not traced("""
        for name in ("log.txt", "new.txt"):
            with open(name, "a") as file:
                file.write("!")
        dist.barrier()
        assert (open("log.txt").read(), open("new.txt").read()) == ("precious!!", "!!")
        list(losses())
    """).findings


def test_output_that_goes_to_a_file_is_kept(cli, script):
    script("print('first', flush=True); os.system('echo second > /dev/stderr')")
    assert cli("trace", "--", "torchrun", "train.py").err.startswith("first\n")


def test_signals_from_children_interrupt_no_call(traced):
    """This needs the patch "restarted-calls"."""
    assert not traced("""
        import signal, subprocess
        signal.signal(signal.SIGCHLD, lambda *_: None)
        sender = subprocess.Popen(f"for i in $(seq 20000); do kill -CHLD {os.getpid()}; done", shell=True)
        while sender.poll() is None:
            os.stat("train.py")
        list(losses())
    """).findings


MEMMAP = """
    import numpy, pathlib, resource
    from meshtrace.tracing.fence.kernel.filters import VIEW_LIMIT
    def copies():
        run = next(pathlib.Path(os.environ["ROOT"]).glob(f"*/{resource.getrlimit(VIEW_LIMIT)[0]}.view")).parent
        return len(list(run.glob("*/*/tokens.bin")))
    tokens, other = numpy.memmap("tokens.bin"), numpy.memmap("tokens.bin", offset=5000)
    assert tokens[:2].tolist() == [7, 7] and tokens.mode == "r+" and copies() == 0
    dist.barrier()
    if rank == 0:
        torch.from_numpy(tokens)[5000] = 1
        WRITE
    dist.barrier()
    assert other[0] == numpy.fromfile("tokens.bin", "u1", 1, offset=5000)[0] == 1
    other[1 + rank] = 2
    dist.barrier()
    assert numpy.fromfile("tokens.bin", "u1", 4, offset=5000).tolist() == [1, 2, 2, 7]
    assert copies() == 1
    list(losses())
"""


@pytest.mark.parametrize("write", ["tokens.flush()", "tokens[9] = 9", "del tokens"])
def test_a_large_memmap_is_copied_once_and_only_for_a_write(traced, tmp_path, write):
    """This needs the patch "lazy-memmaps"."""
    (tmp_path / "tokens.bin").write_bytes(data := b"\7" * LARGE_BYTES)
    assert not traced(MEMMAP.replace("WRITE", write), env={"ROOT": warm_server().root}).findings
    assert (tmp_path / "tokens.bin").read_bytes() == data


def test_a_memmap_may_be_larger_than_memory(traced, tmp_path):
    with open(tmp_path / "tokens.bin", "wb") as file:
        file.truncate(1 << 40)
    assert not traced(
        "import numpy; assert numpy.memmap('tokens.bin')[-1] == 0; list(losses())"
    ).findings


IN_PYTHON = [
    *("os.mkdir({a})", "os.rmdir({a})", "os.remove({a})", "os.rename({a}, {b})"),
    *("os.symlink({a}, {b})", "Path({a}).write_text({b})", "open({a}, 'a').write('+')"),
    *("Path({a}).read_text()", "shutil.rmtree({a})", "sorted(os.listdir({a}))"),
    *("os.path.isdir({a})", "shutil.copyfile({a}, {b})", "os.makedirs({a})"),
    *("os.truncate({a}, 3)", "os.readlink({a})", "Path({a}).resolve().name"),
]
IN_A_SHELL = [
    *("mkdir -p {a}", "mv {a} {b}", "rm -r {a}", "cp -a {a} {b}", "ln -s ../step-1 {a}"),
    *("echo + >> {a}", "cat {a}", "ls {a}", "sed -i s/e/E/ {a}", "find {a} -name x -delete"),
    "cd {a} && touch here && ls .. && basename $(/bin/pwd)",
    "test -f {a} && chmod 750 {a} && touch -d @9 {a} && stat -Lc %a.%Y {a}",
    "mkdir -p {b} && tar -cf all.tar {a} && tar -xf all.tar -C {b}",
    "echo echo ran > {a} && chmod +x {a} && ./{a}",
    "mkfifo {a} && (echo through > {a} & cat {a}; rm {a})",
]
PLAY = """
import os, shutil, subprocess
from pathlib import Path
def shell(line):
    return subprocess.run(line, shell=True, stdout=-1, stderr=-3, timeout=20).stdout
for text, action in ACTIONS:
    try:
        result = action()
    except OSError as error:
        result = f"refused {error.errno}"
    print("did", text, result, sorted((d, sorted(f)) for d, _, f in os.walk("runs")))
"""


@pytest.mark.long
@pytest.mark.parametrize("name", ["container, ordinary user", "no fence"])
def test_random_changes_act_as_on_a_real_folder(
    name, script, tmp_path, tmp_path_factory, leaves_all_as_it_was
):
    rng = random.Random(int(os.getenv("SEED", 0)))
    names = [f"runs/{a}{b}" for a in ("step-1", "step-2", "new") for b in ("", "/model.pt", "/x")]
    names.append("latest/x")

    def action():
        a, b = rng.choice(names), rng.choice(names)
        # What a copy of a folder into itself leaves depends on the order of its listing.
        if name != "no fence" and rng.random() < 0.4 and not (b + "/").startswith(a + "/"):
            return f"shell({rng.choice(IN_A_SHELL).format(a=a, b=b)!r})"
        return rng.choice(IN_PYTHON).format(a=repr(a), b=repr(b))

    actions = ", ".join(f"({each!r}, lambda: {each})" for each in (action() for _ in range(400)))
    path = script(PLAY.replace("ACTIONS", f"[{actions}]"), header="")
    subprocess.check_call(["cp", "-a", f"{tmp_path}/.", real := tmp_path_factory.mktemp("real")])
    expected = subprocess.check_output([sys.executable, path], cwd=real, text=True).splitlines()
    with system(name) as run:
        printed = run(tmp_path, "trace", "--", "torchrun", "train.py")[2].splitlines()
    assert [line for line in printed if line.startswith("did")] == expected
    assert 100 < sum("refused" not in line for line in expected) < 380


def test_git_and_a_folder_of_thousands(traced, tmp_path, leaves_all_as_it_was):
    assert not traced(
        """
        import shutil, subprocess, tempfile
        git = "git -c user.name=a -c user.email=a@b.invalid"
        line = f"{git} init -q . && {git} add runs && {git} commit -qm 1 && {git} rev-parse HEAD"
        assert len(subprocess.check_output(line, shell=True)) == 41
        for number in range(2000):
            open(f"runs/{number:060}", "w").close()
        assert len(os.listdir("runs")) == 2002 and next(os.scandir("runs"))
        shutil.rmtree("runs")
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile(dir=".") as file:
            open(f"{folder}/made.py", "w").write("VALUE = 1")
            sys.path.append(folder)
            assert __import__("made").VALUE == file.write(b"1")
        list(losses())
    """,
        "--nproc-per-node 1",
    ).findings


def test_each_way_to_write_to_a_large_memmap_reaches_the_file(traced, tmp_path):
    for name in ("counts", "whole", "moved"):
        (tmp_path / name).write_bytes(bytes(LARGE_BYTES))
    trace = traced("""
        import numpy
        counts, whole, moved = map(numpy.memmap, ("counts", "whole", "moved"))
        counts[rank : rank + 1] += 1
        if rank == 0:
            whole += 3
            os.rename("moved", "there")
            moved[0] = 7
        dist.barrier()
        firsts = [numpy.fromfile(name, "u1", 2).tolist() for name in ("counts", "whole", "there")]
        assert firsts == [[1, 1], [3, 3], [7, 0]], firsts
        list(losses())
    """)
    assert not trace.findings
    assert not any(any((tmp_path / name).read_bytes()) for name in ("counts", "whole", "moved"))


def test_a_deleted_file_cannot_be_written_through_its_descriptor(traced, leaves_all_as_it_was):
    assert not traced("""
        import contextlib
        with open("log.txt") as file, contextlib.suppress(FileNotFoundError):
            os.remove("log.txt")
            open(f"/proc/self/fd/{file.fileno()}", "w")
            assert False
        list(losses())
    """).findings


def test_inductors_cache_gains_only_inductors_files(traced, tmp_path):
    kernel = f"cache-and-runs/ab/c{'a' * 51}.py"
    trace = traced(
        f"""
        for name in ("cache-and-runs/run1/best.pt", "{kernel}"):
            os.makedirs(os.path.dirname(name), exist_ok=True)
            open(name, "w").close()
        list(losses())
        """,
        env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache-and-runs")},
    )
    assert not trace.findings
    assert list(tmp_path.glob("cache-and-runs/*/*")) == [tmp_path / kernel]


def test_files_open_while_orphans_end(traced):
    """The gatekeeper adopts them, and so gets a signal for each."""
    trace = traced(
        """
        import subprocess
        orphans = "for i in $(seq 1500); do (true &); done"
        with subprocess.Popen(["sh", "-c", orphans]) as shell:
            while shell.poll() is None:
                with open("log.txt", "w") as file:
                    assert file.fileno() > 2
        list(losses())
        """,
        "--nproc-per-node 1",
    )
    assert not trace.findings
