"""Code that only GPUs can run, so its calls are worked out by hand."""

from collections import Counter

import pytest

from tests.builders import codes


def calls(trace, **filters):
    return [f"{c.phase} {c.kind} {'+'.join(c.axes)}" for c in trace.collectives(**filters)]


def test_the_script_finds_its_gpu(traced):
    assert not traced("""
        device = torch.device("cuda", torch.cuda.current_device())
        assert device.index == rank and torch.cuda.is_bf16_supported() and torch.accelerator.is_available()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in "ab")
        noise = torch.Generator(device).manual_seed(rank)
        with torch.device(device):
            model = DDP(nn.Linear(4, 4), device_ids=[rank])
        def batch():
            with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda", torch.bfloat16):
                x = torch.ones(2, 4).pin_memory().to(rank) @ torch.randn(4, 4, device=device, generator=noise)
            assert x.is_cuda and x.dtype is torch.bfloat16
            return x.float()
        for loss in losses(model, batch=batch):
            start.record(), end.record(), torch.cuda.synchronize()
            print(start.elapsed_time(end), torch.cuda.max_memory_allocated())
    """).findings


FLEX = """
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention
    class Block(nn.Linear):
        def forward(self, x):
            q = super().forward(x)
            return attend(q, q, q, block_mask=mask)
    attend = {attend}
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 256, 256, device="cuda")
    list(losses(fully_shard(Block(16, 16).cuda()), batch=lambda: torch.randn(1, 2, 256, 16, device="cuda") + rank))
"""


@pytest.mark.parametrize("attend", ["flex_attention", "torch.compile(flex_attention)"])
def test_flex_attention_has_a_backward(traced, attend):
    trace = traced(FLEX.format(attend=attend))
    assert not trace.findings
    assert calls(trace) == ["forward all_gather world", "backward reduce_scatter world"]


RING = """
    from torch.distributed.tensor.experimental import context_parallel
    from torch.distributed.tensor.experimental._attention import set_rotate_method
    set_rotate_method("alltoall")
    mesh = init_device_mesh("cuda", (world,), mesh_dim_names=("cp",))
    model = nn.Linear(16, 16).cuda().bfloat16()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        x = torch.randn(1, 2, 64, 16, device="cuda", dtype=torch.bfloat16)
        with context_parallel(mesh, buffers=[x], buffer_seq_dims=[2]):
            q = model(x)
            F.scaled_dot_product_attention(q, q, q, is_causal=True).sum().backward()
        for p in model.parameters():
            dist.all_reduce(p.grad)
        optimizer.step()
"""


def test_context_parallelism_passes_keys_round_its_ring(traced):
    trace = traced(RING, "--nproc-per-node 4")
    # The keys take three hops, in backward again, and their gradients go all the way round.
    assert Counter(calls(trace, kind="all_to_all")) == {
        "forward all_to_all cp": 3,
        "backward all_to_all cp": 3 + 4,
    }
    assert not trace.findings


SYNC_NORM = """
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).cuda()
    list(losses(DDP(nn.SyncBatchNorm.convert_sync_batchnorm(net), broadcast_buffers=False)))
"""


def test_sync_batch_norm(traced):
    trace = traced(SYNC_NORM)
    assert not trace.findings
    assert calls(trace, module="1") == ["forward all_gather world", "backward all_reduce world"]


def test_a_cuda_graph_runs_its_calls_at_each_replay_alone(traced):
    trace = traced("""
        model, x = nn.Linear(4, 4).cuda(), torch.ones(2, 4, device="cuda")
        optimizer, graph = torch.optim.SGD(model.parameters()), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            model(x).sum().backward()
            for p in model.parameters():
                dist.all_reduce(p.grad)
        for _ in range(9):
            graph.replay()
            optimizer.step()
    """)
    assert not trace.findings and [call.step for call in trace.collectives(step="all")] == [
        1,
        1,
        2,
        2,
        3,
        3,
    ]


TRITON = """
    import triton
    import triton.language as tl
    @triton.autotune([triton.Config({"BLOCK": 8})], key=["n"])
    @triton.jit
    def double(x, n, BLOCK: tl.constexpr):
        tl.store(x, tl.load(x) * 2)
    for loss in losses():
        double[(triton.cdiv(9, 8),)](loss, 9)
"""


def test_a_triton_kernel_needs_no_triton(traced):
    assert not traced(TRITON).findings


def test_a_second_mesh_names_its_own_groups(traced):
    trace = traced(
        """
        dense = init_device_mesh("cuda", (2, 8), mesh_dim_names=("dp", "tp"))
        sparse = init_device_mesh("cuda", (4, 4), mesh_dim_names=("edp", "ep"))
        for loss in losses(fully_shard(nn.Linear(4, 4).cuda(), mesh=dense["dp"]), batch=lambda: torch.randn(2, 4).cuda() + rank // 8):
            dist.all_reduce(loss, group=sparse.get_group("ep"))
        """,
        "--nnodes 2 --nproc-per-node 8",
        budgets=["no all_reduce over ep"],
    )
    assert trace.mesh == {"dp": 2, "tp": 8} and codes(trace) == ["budget"]
    assert calls(trace) == [
        "forward all_gather dp",
        "backward reduce_scatter dp",
        "update all_reduce ep",
    ]


def test_transfers_on_split_groups_follow_the_parents_axis(traced):
    trace = traced(
        """
        group = init_device_mesh("cuda", (3,), mesh_dim_names=("pp",)).get_group()
        link = dist.split_group(group, [[2, 1]])
        for loss in losses():
            if rank:
                dist.send(loss, 1, link) if rank == 2 else dist.recv(loss, 2, link)
        """,
        "--nproc-per-node 3",
    )
    (send,) = trace.collectives("send", rank=2)
    assert (send.axes, send.peer, trace.findings) == (("pp",), 1, ())


CUDA_BUILD = """
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
    device: torch.device = torch.device(rank)
    assert type(device) is torch.device and str(device) == f"cuda:{rank}"
    assert int(torch.version.cuda.split(".")[0]) > 11 and torch.backends.cudnn.version() > 9000
    assert torch.cuda.LongTensor([1]).type(torch.cuda.FloatTensor).dtype is torch.float32
    model = DDP(nn.Linear(4, 4).to(device))
    model.register_comm_hook(None, bf16_compress_hook)
    list(losses(model))
"""


def test_what_a_build_with_cuda_answers(traced):
    trace = traced(CUDA_BUILD)
    assert [call.inputs[0].dtype for call in trace.collectives()] == ["bfloat16"]


def test_fsdp1(traced):
    trace = traced("""
        from torch.distributed.fsdp import FullStateDictConfig, StateDictType
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
        net = nn.Sequential(FSDP(nn.Linear(4, 4), device_id=rank), nn.Linear(4, 4))
        model = FSDP(net, device_id=rank, sync_module_states=True)
        with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, FullStateDictConfig(True, True)):
            torch.save(model.state_dict(), "weights.pt")
        list(losses(model))
    """)
    # The root stays gathered from its forward to its backward.
    assert not trace.findings and Counter(calls(trace)) == {
        "forward all_gather world": 2,
        "backward all_gather world": 1,
        "backward reduce_scatter world": 2,
    }


def test_a_stream_that_is_split_among_workers_and_sparse_gradients(traced):
    trace = traced("""
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                worker = torch.utils.data.get_worker_info()
                return iter(range(worker.id + rank, 99, worker.num_workers))
        batches = iter(torch.utils.data.DataLoader(Stream(), 2, num_workers=2))
        assert torch.utils.data.get_worker_info() is None
        table, group = nn.Embedding(99, 4, sparse=True).cuda(), dist.new_group(backend="gloo")
        list(losses(DDP(table, process_group=group), batch=lambda: next(batches).cuda()))
    """)
    assert not trace.findings and calls(trace) == ["backward all_reduce world"]
