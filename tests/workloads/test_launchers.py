"""Commands other than torchrun's, each of which must come to the same ranks."""

import json
import os
import textwrap

import pytest

import meshtrace
from tests.builders import codes

TRAIN = """
import os, sys, torch, torch.distributed as dist

def train(gpu, width=4, bug=None, **place):
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", **place)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(width, 1, bias=False).cuda())
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(9):
        model(torch.ones(width).cuda()).backward()
        optimizer.step()
        if gpu == bug:
            dist.barrier()
"""
BY_TORCHRUN = "train(int(os.environ['LOCAL_RANK']), int(os.getenv('WIDTH', 4)))"
BY_SLURM = """
rank, world, gpu = (int(os.environ[f"SLURM_{name}"]) for name in ("PROCID", "NTASKS", "LOCALID"))
train(gpu, rank=rank, world_size=world)
"""


@pytest.fixture
def launch(tmp_path):
    """Traces a command in a folder that has train.py with this ending, and any other files."""

    def trace(command, ending=BY_TORCHRUN, **files):
        files = {name.replace("_", "."): text for name, text in files.items()}
        for name, text in {"train.py": TRAIN + textwrap.dedent(ending), **files}.items():
            (tmp_path / name).write_text(textwrap.dedent(text).lstrip("\n"))
            (tmp_path / name).chmod(0o755)
        before = sorted(os.listdir(tmp_path))
        result = meshtrace.trace(meshtrace.job(command, cwd=tmp_path))
        assert sorted(os.listdir(tmp_path)) == before
        return result

    return trace


def assert_is_ddp(trace, world, width=4):
    assert (trace.mesh, trace.findings) == ({"world": world}, ())
    assert [str(call) for call in trace.collectives()] == [
        f"all_reduce(sum) world  f32[{width}] -> f32[{width}]"
    ]


def test_a_shell_script_runs_up_to_its_ranks(launch):
    run = """
        #!/bin/bash -e
        uv venv && uv sync --extra gpu && source .venv/bin/activate
        module load cuda; eval "$(conda shell.bash hook)"; conda activate training
        gpus=$(python -c 'import torch; print(torch.cuda.device_count())')
        test "$gpus" = "$(nvidia-smi -L | wc -l)"
        mkdir copy && cp train.py copy/ && cd copy
        python - <<< 'open("width", "w").write("7")'
        export WIDTH=$(cat width) PYTHONPATH=/nowhere PATH=/usr/bin:/bin:$PATH
        torchrun --nnodes 2 --nproc-per-node "$gpus" train.py 2>&1 | tee log &
        wait
        echo never >> ../train.py
    """
    trace = launch("./run.sh", run_sh=run)
    assert_is_ddp(trace, 16, width=7)
    assert trace.program == "run"


@pytest.mark.parametrize(
    ("command", "world"),
    [
        ("uv run --no-sync --extra gpu torchrun --nproc-per-node 2 train.py", 2),
        ("./console --ranks 3", 3),
        ("torchrun --nnodes 3 --nproc-per-node 2 --no-python ./wrapper.sh", 6),
        ("bash loop.sh", 2),
        ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=5 python train.py", 5),
        ("pdsh -w 'a[1-3]' torchrun --nnodes 3 --node-rank %n --nproc-per-node 2 train.py", 6),
    ],
)
def test_other_ways_to_the_same_ranks(launch, command, world):
    console = """
        #!/some/other/bin/python3
        import sys
        from torch.distributed.run import main
        main(["--nproc-per-node", sys.argv[2], "train.py"])
    """
    loop = "for n in 0 1; do RANK=$n LOCAL_RANK=$n WORLD_SIZE=2 python train.py & sleep $((3 - 3 * n)); done; wait"
    wrapper = "#!/bin/sh\npython -c 'print(1)' && exec python -u train.py"
    assert_is_ddp(launch(command, console=console, loop_sh=loop, wrapper_sh=wrapper), world)


def test_sbatch_with_a_torchrun_on_each_host(launch):
    batch = """
        #!/bin/bash
        #SBATCH --nodes=12 --job-name "a job"  # twelve
        #SBATCH --gres=gpu:h100:4
        ##SBATCH --nodes=2
        head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
        #SBATCH --nodes=3
        export ADDRESS=$(srun --nodes=1 --ntasks=1 -w "$head" hostname --ip-address)
        srun --label bash -c 'torchrun --nnodes $SLURM_NNODES --node-rank $SLURM_NODEID \\
            --nproc-per-node gpu train.py $(hostname)'
    """
    ending = f"""
        host = int(os.environ["RANK"]) // 4
        assert sys.argv[1] == f"node{{host + 1:03}}" and int(os.environ["SLURM_NODEID"]) == host
        assert (os.environ["ADDRESS"], os.environ["SLURM_JOB_NAME"]) == ("127.0.0.1", "a job")
        {BY_TORCHRUN}
    """
    assert_is_ddp(launch("sbatch job.slurm", ending, job_slurm=batch), 48)


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "world"), [("-N 64 --ntasks-per-node 8", 512), ("-N3", 3), ("-n16 -G16", 16)]
)
def test_srun_with_a_task_for_each_rank(launch, options, world):
    assert_is_ddp(launch(f"srun {options} python train.py", BY_SLURM), world)


@pytest.mark.long
def test_a_rank_that_slurms_variables_set_apart_is_traced(launch):
    ending = BY_SLURM.replace("train(gpu,", "train(gpu, bug=gpu if rank == 21 else None,")
    trace = launch("srun -N 4 --ntasks-per-node 8 python train.py", ending)
    assert 21 in trace.traced_ranks and codes(trace) == ["rank-mismatch"]


SPAWNING = """
def work(gpu, world, width, results):
    torch.distributed.is_available() and results.put(gpu)
    assert open("made").read() == "once" and torch.initial_seed() == 5
    train(gpu, width, {bug}, rank=gpu, world_size=world)

torch.manual_seed(5)
if __name__ == "__main__":
    open("made", "x").write("once")
    huge = torch.nn.Linear(1 << 18, 1 << 18)
    mp = torch.multiprocessing
    args = (torch.cuda.device_count(), 6, mp.get_context("spawn").SimpleQueue())
    {start}
"""
BY_SPAWN = "mp.spawn(work, args, nprocs=args[0])"
BY_HAND = "[p.start() for p in [mp.Process(target=lambda n=n: work(n, *args)) for n in range(8)]]"


@pytest.mark.parametrize("start", [BY_SPAWN, BY_HAND], ids=["spawn", "fork"])
def test_a_script_that_starts_its_own_ranks(launch, start):
    assert_is_ddp(launch("python train.py", SPAWNING.format(start=start, bug=None)), 8, width=6)


def test_a_spawned_rank_that_its_argument_sets_apart_is_traced(launch):
    trace = launch("python train.py", SPAWNING.format(start=BY_SPAWN, bug=3))
    assert 3 in trace.traced_ranks and codes(trace) == ["rank-mismatch"]


def test_a_script_that_starts_the_others_and_is_the_first_rank(launch):
    """Lightning does so, also for one host of several."""
    ending = """
        import subprocess
        if "LOCAL_RANK" not in os.environ:
            os.environ.update(LOCAL_RANK="0", NODE_RANK="0", WORLD_SIZE="6")
            subprocess.Popen([sys.executable, __file__], env=os.environ | {"LOCAL_RANK": "1"})
        gpu = int(os.environ["LOCAL_RANK"])
        train(gpu, rank=2 * int(os.environ["NODE_RANK"]) + gpu, world_size=6)
    """
    assert_is_ddp(launch("python train.py", ending), 6)


def test_a_spawning_task_on_each_of_many_hosts(launch):
    ending = """
        def work(gpu, options):
            train(gpu, rank=2 * options["host"] + gpu, world_size=options["world"])
        if __name__ == "__main__":
            torch.nn.Linear(1, 1)(torch.ones(1)).backward()
            torch.multiprocessing.spawn(work, ({"host": int(sys.argv[1]), "world": 600},), 2)
    """
    assert_is_ddp(launch("srun -N 300 bash -c 'python train.py $SLURM_NODEID'", ending), 600)


@pytest.mark.extra
def test_steps_before_the_launch_are_run_and_not_traced(launch, capfd):
    batch = """
        #!/bin/bash -e
        #SBATCH --nodes=2 --gpus-per-node=2 --ntasks-per-gpu=1
        srun python download.py
        python embed.py
        srun python train.py
    """
    embed = "import torch\nmodel = torch.nn.Linear(1, 1)\n[model(torch.ones(1)) for _ in range(10)]"
    assert_is_ddp(
        launch("sbatch job.sh", BY_SLURM, job_sh=batch, download_py="", embed_py=embed), 4
    )
    assert "at its first launch: 4 ranks of train.py" in capfd.readouterr().err
    assert launch("sbatch -n 4 --wrap 'python embed.py'").mesh == {"world": 1}


def test_a_command_that_starts_no_ranks_is_one(launch):
    ending = """
        import multiprocessing
        with multiprocessing.Pool(2) as pool:
            assert pool.map(abs, [-1]) == [1]
        os.mkdir("runs")
        model = torch.nn.Linear(2, 1).to("cuda:2")
        optimizer = torch.optim.SGD(model.parameters())
        while True:
            model(torch.ones(2, device="cuda:2")).backward()
            optimizer.step()
    """
    trace = launch("python train.py", ending)
    assert (trace.mesh, trace.findings, trace.schedules[0].steps) == ({"world": 1}, (), 3)


@pytest.mark.parametrize(
    ("command", "ending", "said"),
    [
        (
            "python train.py",
            "{}['lr']",
            r"(?s)failed before it started its ranks: KeyError.*train.py",
        ),
        ("python train.py", "train(0, rank=0, world_size=4)", "waits for 4 ranks"),
        ("bash crlf.sh", "", "Windows line breaks"),
        (
            "python train.py",
            "import socket; socket.getaddrinfo('head.invalid', 1)",
            "the fence stopped",
        ),
    ],
)
def test_a_command_that_cannot_be_traced(launch, command, ending, said):
    with pytest.raises(meshtrace.UsageError, match=said):
        launch(command, ending, crlf_sh="torchrun train.py\r\n")


def test_an_installed_slurm_is_never_asked(launch, tmp_path):
    real = "#!/bin/sh\nexit 3"
    assert_is_ddp(launch(f"{tmp_path}/srun -n 2 python train.py", BY_SLURM, srun=real), 2)


@pytest.mark.stacks
def test_accelerate_takes_its_config_file(launch):
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP",
        "num_machines": 4,
        "num_processes": 8,
        "main_process_ip": "head",
        "main_process_port": 1,
        "machine_rank": 0,
        "fsdp_config": {"fsdp_version": 2},
    }
    ending = """
        from accelerate import Accelerator
        accelerator, model = Accelerator(), torch.nn.Linear(8, 8)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        while True:
            accelerator.backward(model(torch.ones(8).cuda()).sum())
            optimizer.step()
    """
    trace = launch(
        "accelerate launch --config_file a.json train.py", ending, a_json=json.dumps(config)
    )
    assert trace.world_size == 8 and not trace.errors
    assert [call.kind for call in trace.collectives()] == ["all_gather", "reduce_scatter"]


@pytest.mark.stacks
def test_deepspeed_takes_its_hostfile(launch):
    hosts = "".join(f"worker-{n} slots=2\n" for n in range(3))
    assert_is_ddp(launch("deepspeed --hostfile hosts train.py", hosts=hosts), 6)


@pytest.mark.stacks
def test_lightning_starts_its_ranks(launch):
    ending = """
        import lightning

        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1, bias=False)
            def training_step(self, batch):
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        trainer = lightning.Trainer(devices=2, num_nodes=2, barebones=True)
        trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(64, 4)))
    """
    trace = launch("python train.py", ending)
    assert (trace.mesh, trace.findings) == ({"world": 4}, ())
    assert [call.inputs[0].numel for call in trace.collectives(kind="all_reduce")] == [4]


def test_a_refused_argument_is_a_bare_status_without_the_patch():
    job = meshtrace.job("torchrun --nonsense", env={"MESHTRACE_SKIP_PATCHES": "launchers"})
    with pytest.raises(meshtrace.UsageError, match="has failed with status 2"):
        meshtrace.trace(job)
