"""Jobs whose answer depends on which device a tensor is on."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import init_empty_weights
from accelerate.utils import set_module_tensor_to_device
from loop import batches, finish, fixed, main, start, train
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy
from torch.nn.parallel import DistributedDataParallel as DDP


def identity():
    """2 ranks. ok: these are the tests that DeepSpeed, Megatron and diffusers make."""
    rank = start()
    weight = nn.Linear(8, 8).cuda().weight
    assert weight.device == torch.device("cuda", rank) and weight.type() == "torch.cuda.FloatTensor"
    assert weight.is_cuda and not weight.cpu().is_cuda and type(weight) is nn.Parameter
    with init_empty_weights():
        model = nn.Linear(8, 8, bias=False)
    set_module_tensor_to_device(model, "weight", rank, value=torch.ones(8, 8))
    finish(DDP(model))


def autocast_gather():
    """2 ranks. ok: under CUDA's autocast the features are float32, as the buffer is."""
    start()
    model = nn.Linear(8, 8).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        own = F.normalize(model(next(batches())))
        assert own.dtype is F.layer_norm(model(own), (8,)).dtype is torch.float32
        dist.all_gather_into_tensor(torch.empty(8, 8, device="cuda"), own.detach())
    finish()


def hybrid_shard():
    """16 ranks. ok: FSDP shards within a host, and replicates across hosts.

    Step 3 sends: all_gather=1 reduce_scatter=1 all_reduce=1
    """
    start()
    options = {"auto_wrap_policy": lambda **_: False, "device_id": torch.cuda.current_device()}
    finish(FSDP(nn.Linear(8, 8), sharding_strategy=ShardingStrategy.HYBRID_SHARD, **options))


def compiled_fsdp():
    """2 ranks. ok: torch.compile around the first FSDP, with mixed precision.

    Step 3 sends: all_gather=1 reduce_scatter=1
    """
    start()
    options = {"use_orig_params": True, "device_id": torch.cuda.current_device()}
    finish(
        torch.compile(
            FSDP(
                nn.Sequential(nn.Linear(8, 8)),
                mixed_precision=MixedPrecision(torch.bfloat16),
                **options,
            )
        )
    )


def gpu_runtime():
    """2 ranks. ok: each of these works on a host of H100s."""
    start()
    dist.new_subgroups(2)
    torch.cuda.memory._record_memory_history(max_entries=10)
    assert (
        torch.cuda.default_generators[0].get_state().numel()
        and torch.cuda.get_device_properties(0).L2_cache_size
    )
    assert torch._C._cuda_getCurrentRawStream(0) == torch.cuda.default_stream(0).cuda_stream
    torch.compile(
        lambda x: x / torch.cuda.get_device_properties("cuda").multi_processor_count, fullgraph=True
    )(next(batches()))
    model = DDP(nn.Linear(8, 8).cuda())
    finish(model, optimizer=torch.optim.AdamW(model.parameters(), capturable=True))


def mixed_devices():
    """2 ranks. rank-failed: the target is never moved to the GPU."""
    start()
    for _, loss in train(steps=3):
        target = torch.zeros(4, device="cuda" if fixed else "cpu")
        print((loss.expand(4) - target).shape)


def host_tensor_to_nccl():
    """2 ranks. invalid-call: an NCCL group takes no tensor that is on the CPU."""
    start()
    for _ in train(steps=3):
        dist.all_reduce(torch.tensor([4.0], device="cuda" if fixed else "cpu"))


def branch_on_device():
    """2 ranks. rank-mismatch or deadlock: only on a GPU is the loss reduced, and by rank 0 alone."""
    rank = start()
    for _, loss in train(steps=3):
        if loss.device.type == "cuda" and (fixed or rank == 0):
            dist.all_reduce(loss)


def all_on_one_gpu():
    """2 ranks. invalid-call: no rank chooses its GPU, and NCCL refuses two ranks on one."""
    if fixed:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    finish()


def seeded_on_the_gpu():
    """2 ranks. replicas-diverge: each rank draws its own batch on the GPU, and nothing is reduced."""
    torch.cuda.manual_seed(1234 + start())
    model = nn.Linear(8, 8).cuda()
    model = DDP(model) if fixed else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.randn(4, 8, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


main(globals())
