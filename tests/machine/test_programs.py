"""Our srun, nvidia-smi and the like. What the real ones do is taken from their manuals."""

import pytest

from meshtrace.machine.programs import gpu_tools, slurm
from meshtrace.machine.programs.hosts import host_names
from meshtrace.machine.specs import H100
from meshtrace.tracing.launches import Launch, Start, torchruns_variables
from meshtrace.workloads.launchers.commands import parse_command


@pytest.mark.parametrize(
    ("hostlist", "names"),
    [
        ("a", "a"),
        ("gpu[08-10,12],login", "gpu08 gpu09 gpu10 gpu12 login"),
        ("r[1-2]n[9-10]", "r1n9 r1n10 r2n9 r2n10"),
    ],
)
def test_host_lists(hostlist, names):
    assert host_names(hostlist) == names.split()


@pytest.mark.parametrize(
    ("allocation", "step", "shape"),
    [
        ("", "", (1, 1, 8)),
        ("-N 4 --gres=gpu:a100:2", "", (4, 4, 2)),
        ("-N4 --ntasks-per-node=8", "", (4, 32, 8)),
        ("-N4 --ntasks-per-node=8", "--ntasks-per-node 1", (4, 4, 8)),
        ("-N4 --ntasks-per-node=8", "-lu -N1 -n1", (1, 1, 8)),
        ("--nodes 2 --ntasks 2 --gpus-per-task=4 --exclusive", "", (2, 2, 4)),
        ("--ntasks 32 --gpus-per-node h100:4", "", (8, 32, 4)),
        ("--nodelist=x[1-3] --gres gpu", "--mpi pmix", (3, 3, 1)),
    ],
)
def test_what_a_task_is_told(allocation, step, shape, monkeypatch):
    monkeypatch.setattr("os.environ", environment := {})
    started = []
    monkeypatch.setattr(slurm, "run_tasks", lambda tasks: started.extend(tasks))
    slurm.salloc([*allocation.split(), "bash"])
    environment.update(started.pop()[1])
    slurm.srun([*step.split(), "python", "-n", "3"])
    command, own = started[0][0], environment | started[0][1]
    gpus = len(own["CUDA_VISIBLE_DEVICES"].split(","))
    assert (int(own["SLURM_STEP_NUM_NODES"]), int(own["SLURM_NTASKS"]), gpus) == shape
    assert command == ["python", "-n", "3"]


def test_later_hosts_go_on_from_the_first_two():
    launch = Launch.of_mesh({"dp": 120, "tp": 4})
    assert all(launch.start_of(n).variables == torchruns_variables(60, 8, n) for n in range(480))
    hosts = tuple(
        (
            Start(
                (f"--log=n{n:02}/v2", f"/tmp/{name}"),
            ),
        )
        for n, name in enumerate("ab")
    )
    assert Launch(nodes=200, hosts=hosts).start_of(123).arguments == ("--log=n123/v2", "/tmp/b")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("torchrun --log-dir a.py --standalone -m pkg.train x.py", "train"),
        ("A=1 accelerate launch --config_file=a.yaml src/sft.py", "sft"),
        ("sbatch -N 2 jobs/big.slurm", "big"),
        ("srun python -u -m apps.main config=a.py", "main"),
        ("litgpt pretrain pythia", "litgpt"),
    ],
)
def test_a_jobs_name(command, name):
    assert parse_command(command, cwd=".", env={}).name == name


@pytest.mark.parametrize(
    ("words", "lines"),
    [
        (
            "--query-gpu=index,memory.total --format=csv -i 1",
            ["index, memory.total [MiB]", "1, 81559 MiB"],
        ),
        (
            "--query-gpu name,memory.used --format csv,noheader,nounits",
            ["NVIDIA H100 80GB HBM3, 0"] * 2,
        ),
        ("--query-compute-apps=pid --format=csv,noheader", []),
    ],
)
def test_nvidia_smi_answers_queries(words, lines, monkeypatch, capsys):
    monkeypatch.setattr("os.environ", {})
    gpu_tools.show_to_programs(H100, 2, "13.0")
    assert (
        gpu_tools.nvidia_smi(words.split()) == 0 and capsys.readouterr().out.splitlines() == lines
    )


def test_a_rank_asks_its_host(traced):
    assert not traced("""
        import subprocess
        def ask(line): return subprocess.check_output(line, shell=True, text=True)
        gpu = torch.cuda.get_device_properties(1)
        assert ask("nvidia-smi -L").splitlines()[1:] == [f"GPU 1: {gpu.name} (UUID: GPU-{gpu.uuid})"]
        assert gpu.name in ask("nvidia-smi") and f"release {torch.version.cuda}," in ask("nvcc -V")
        assert ask("scontrol show hostnames 'a[1-2]'") == "a1\\na2\\n"
        assert ask("sbatch --parsable --wrap 'exit 3'").strip().isdecimal()
        list(losses())
    """).findings
