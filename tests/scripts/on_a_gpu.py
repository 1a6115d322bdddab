"""What holds on a host of two GPUs, by torch's documentation. Each argument names a function."""

import copy
import io
import os
import sys
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

rank = int(os.environ["LOCAL_RANK"])
own, other = torch.device("cuda", rank), torch.device("cuda", 1 - rank)


def ops_of(function):
    names = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op._opname)
            return op(*args, **(kwargs or {}))

    with Noting():
        function()
    return names


def names():
    weight = nn.Linear(4, 4).cuda().weight
    for x in (weight, weight * 2, torch.tensor([1.0]).cuda(), torch.ones(1 << 30, device=rank)):
        assert (x.device, x.is_cuda, x.is_cpu, x.get_device()) == (own, True, False, rank)
        assert x.type() == "torch.cuda.FloatTensor" and isinstance(x, torch.cuda.FloatTensor)
        assert x.untyped_storage().device == own and x.data_ptr() and f"'{own}'" in repr(x)
    assert type(weight) is nn.Parameter and type(weight * 2) is torch.Tensor
    assert type(weight)(weight.data, requires_grad=False).device == own
    assert torch.device(rank) == own and torch.accelerator.current_accelerator().type == "cuda"
    assert torch.cuda.LongTensor([1, 2]).tolist() == [1, 2] and torch.cuda.HalfTensor(3).is_cuda
    assert torch.ones(1).type(torch.cuda.IntTensor).device == own
    assert torch.cuda.device_count() == 2 and torch.get_device_module() is torch.cuda


def moves_copy():
    here = torch.arange(4)
    there = here.cuda()
    back, beside = there.cpu(), there.to(other)
    there += 1
    assert here.tolist() == back.tolist() == beside.tolist() == [0, 1, 2, 3]
    assert there.tolist() == [1, 2, 3, 4] and beside.device == other and there.cuda() is there
    assert here.pin_memory().is_pinned() and not here.is_pinned()
    assert torch.empty(1 << 28, pin_memory=True).is_pinned()
    assert nn.Linear(2, 2).weight.pin_memory().is_pinned()


def threads():
    seen, model = [], nn.Linear(4, 4).cuda()

    def work():
        model(torch.ones(4, device=own)).sum().backward()
        seen.extend([torch.cuda.current_device(), model.weight.grad.device])

    thread = threading.Thread(target=work)
    thread.start(), thread.join()
    assert seen == [0, own]  # The current device is per thread.


def dynamo():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def function(x):
        assert x.is_cuda and x.device.type == "cuda" and torch.cuda.is_available()
        return x + torch.ones(4, device="cuda"), x.cpu()

    assert [each.device.type for each in function(torch.ones(4, device=own))] == ["cuda", "cpu"]


def without_modes():
    large = torch.empty(1 << 18, 1 << 18, device="cuda") if "--real" not in sys.argv else None
    with _disable_current_modes():
        assert (torch.arange(3, device="cuda") * 2).tolist() == [0, 2, 4]
        assert large is None or (large @ large).device == own


def generators():
    def draw(**options):
        return torch.randint(1 << 30, (4,), **{"device": "cuda", **options}).tolist()

    torch.manual_seed(5)
    first, state, on_cpu = draw(), torch.cuda.get_rng_state(), torch.get_rng_state()
    second = draw()
    assert first != second and torch.equal(on_cpu, torch.get_rng_state())
    assert draw(device=other) == first and state.numel() == 16
    torch.cuda.set_rng_state(state)
    assert draw() == second
    assert draw(generator=torch.Generator("cuda").manual_seed(5)) == first
    with torch.random.fork_rng([rank]):
        inside = draw()
    assert draw() == inside and torch.cuda.initial_seed() == 5
    assert sorted(torch.randperm(5, device="cuda").tolist()) == [0, 1, 2, 3, 4]
    assert torch.multinomial(torch.tensor([0.0, 1.0]).cuda(), 1).item() == 1


def streams():
    side, default = torch.cuda.Stream(), torch.cuda.current_stream()
    assert side != default == torch.cuda.default_stream() and side.device == own
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side == torch.accelerator.current_stream()
        torch.ones(2, device="cuda").record_stream(side)
        done = side.record_event()
    assert torch.cuda.current_stream() == default and isinstance(done, torch.cuda.Event)
    default.wait_event(done), default.wait_stream(side), done.synchronize()
    with torch.cuda.device(other):
        assert torch.empty(1, device="cuda").device == other
    with pytest.raises((RuntimeError, ValueError), match=r"enable_timing|recorded"):
        done.elapsed_time(done)


def runtime():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    x = torch.empty(1 << 20, device="cuda")
    assert torch.cuda.memory_allocated() - before == x.nbytes
    del x
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() >= 4 << 20
    free, total = torch.cuda.mem_get_info()
    assert free <= total == torch.cuda.get_device_properties(0).total_memory
    assert "allocated" in torch.cuda.memory_summary().lower() and torch.cuda.nccl.version() > (2,)
    assert torch.backends.cuda.is_built() and torch.backends.cudnn.is_available()
    with torch.cuda.nvtx.range("a"), torch.cuda.profiler.profile():
        torch.cuda.empty_cache()
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.ones(2, device="cuda").sum()
    assert profile.key_averages()


def storages():
    x = torch.arange(4, device="cuda")
    x.untyped_storage().resize_(64)
    assert x.tolist() == [0, 1, 2, 3] and x.resize_(9)[:4].tolist() == [0, 1, 2, 3]
    norm = copy.deepcopy(nn.BatchNorm1d(4).cuda())
    assert norm.running_mean.device == norm.weight.device == own
    for is_zipped in (True, False):
        torch.save(
            [x[:4], norm.weight], file := io.BytesIO(), _use_new_zipfile_serialization=is_zipped
        )
        for place in (None, "cpu", other):
            file.seek(0)
            numbers, weight = torch.load(file, map_location=place, weights_only=is_zipped)
            assert numbers.tolist() == [0, 1, 2, 3]
            assert numbers.device == weight.device == torch.device(place or own)
    out = torch.empty(0, dtype=torch.long, device="cuda")
    assert torch.cat([x[:2], x[:1]], out=out) is out and out.tolist() == [0, 1, 0]
    assert x.set_().device == own and x.numel() == 0


def refusals():
    layer, known = nn.Linear(4, 4).cuda(), torch.ones(4, device="cuda")
    for x in (known, layer.bias.detach()):
        for mixed in (
            lambda x: x + torch.ones(4),
            lambda x: x + x.to(other),
            lambda x: torch.cat([x, x.cpu()]),
            lambda x: torch.zeros(()).add_(x.sum()),
            lambda x: layer(x.cpu()),
            lambda x: x.index_select(0, torch.tensor([1])),
            lambda x: torch._foreach_add([x], [x.cpu()]),
            lambda x: torch._foreach_add([x, x.cpu()], [x.cpu(), x]),
        ):
            with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
                mixed(x)
        with pytest.raises(TypeError, match=f"can't convert {own} device type tensor to numpy"):
            x.numpy()
        with pytest.raises(RuntimeError, match="indices should be either on cpu"):
            x.cpu()[torch.tensor([0]).cuda()]
        with pytest.raises(RuntimeError, match="device type for generator"):
            x.clone().normal_(generator=torch.Generator())
        with pytest.raises(RuntimeError, match="zero-dimensional tensor"):
            torch.cat([nn.Linear(1, 1).cuda().bias.sum()])
        with pytest.raises(RuntimeError, match="must have the same dtype"):
            layer(x.bfloat16())
        with pytest.raises(RuntimeError, match="not implemented for"):
            x.long() @ x.long()
        with pytest.raises(RuntimeError, match="only dense CPU tensors can be pinned"):
            x.pin_memory()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:2")
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(2)


def allowed_mixtures():
    for x in (torch.ones(4, device="cuda"), nn.Linear(4, 4).cuda().bias.detach()):
        results = [
            x * torch.tensor(2.0),
            torch.tensor(2.0) * x,
            x[torch.tensor([0, 1])],
            x[torch.tensor([True, False, True, False])],
            x.clone().index_put_([torch.tensor([0])], torch.tensor(1.0)),
            x.clone().copy_(torch.ones(4)),
            torch.where(x > 0, x, torch.tensor(0.0)),
            x.masked_fill(x > 0, torch.tensor(0.0)),
            torch.ones(4).type_as(x),
        ]
        assert {each.device for each in results} == {own}
        assert [each.is_cuda for each in torch._foreach_norm([x.cpu(), x])] == [False, True]
        assert x.cpu().numpy().shape == x.numpy(force=True).shape == (4,)
    matrix = nn.Linear(4, 4).cuda().weight.detach()
    assert torch.linalg.lstsq(matrix, matrix).solution.device == own
    rows = torch.ones(3, 2, 4, device="cuda")
    packed = nn.utils.rnn.pack_padded_sequence(rows, torch.tensor([3, 1]))
    assert nn.utils.rnn.pad_packed_sequence(nn.GRU(4, 4).cuda()(packed)[0])[0].device == own
    scores = nn.Linear(4, 4).cuda()(rows).log_softmax(-1)
    labels, lengths = torch.ones(2, 1, dtype=torch.long).cuda(), ((3, 3), (1, 1))
    both = F.ctc_loss(scores, labels, *lengths), F.ctc_loss(scores, labels, *torch.tensor(lengths))
    sum(both).backward()


def autocast():
    layer, x = nn.Linear(8, 8).cuda(), torch.ones(2, 8, device="cuda")
    with torch.autocast("cuda"):
        y = layer(x)
        assert y.dtype is torch.float16 and nn.Linear(8, 8)(x.cpu()).dtype is torch.float32
        wide = [y.softmax(-1), y.sum(), y.pow(2), F.layer_norm(y, (8,)), y.norm(), y.exp()]
        assert {each.dtype for each in wide} == {torch.float32}
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(y.sigmoid(), y.detach())
    scaler, optimizer = torch.amp.GradScaler(), torch.optim.SGD(layer.parameters())
    scaler.scale(wide[0].sum()).backward()
    scaler.unscale_(optimizer), scaler.update()
    assert scaler.is_enabled()


def attention_choice():
    def kernel(width=64, dtype=torch.bfloat16, keys=16, **options):
        query, key = (torch.ones(1, 2, n, width, device="cuda", dtype=dtype) for n in (16, keys))
        ops = ops_of(lambda: F.scaled_dot_product_attention(query, key, key, **options))
        return next((op.split("_")[4] for op in ops if "attention" in op), "math")

    mask = torch.ones(16, 16, dtype=torch.bool, device="cuda")
    assert kernel() == kernel(attn_mask=mask) == "cudnn"
    assert kernel(width=256) == kernel(width=20) == "flash"
    assert kernel(dtype=torch.float32) == kernel(width=512) == "efficient"
    assert kernel(dtype=torch.float64) == kernel(width=6, dtype=torch.float32) == "math"
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        assert kernel(is_causal=True) == "flash"
        assert kernel(attn_mask=mask) == kernel(keys=8, is_causal=True) == "efficient"
        with pytest.raises(RuntimeError, match="No available kernel"):
            kernel(dtype=torch.float64)


def optimizers():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.RMSNorm(4)).cuda()
    ops = ops_of(lambda: model(torch.ones(2, 4, device="cuda")).sum().backward())
    assert {"native_dropout", "_fused_rms_norm"} <= set(ops)
    assert "_foreach_norm" in ops_of(lambda: nn.utils.clip_grad_norm_(model.parameters(), 1))
    for options, op in [
        ({}, "_foreach_lerp_"),
        ({"fused": True}, "_fused_adamw_"),
        ({"capturable": True}, "_foreach_pow"),
    ]:
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        assert op in ops_of(optimizer.step)
        assert optimizer.state[model[0].bias]["step"].is_cuda == bool(options)


def sparse_gradients():
    table = nn.Embedding(9, 4, sparse=True).cuda()
    for _ in range(2):
        table(torch.tensor([1, 1, 3]).cuda()).sum().backward()
    assert table.weight.grad.is_sparse and table.weight.grad.to_dense().device == own
    torch.optim.SparseAdam(table.parameters()).step()


def collectives():
    x = torch.tensor([rank + 1], device="cuda")
    (result,) = dist.all_reduce(x, async_op=True).get_future().wait()
    assert result.device == own and result.item() == x.item() == 3
    dist.all_gather_object(ranks := [None, None], rank)
    assert ranks == [0, 1] and dist.group.WORLD._device_types == [torch.device("cuda")]
    dist.all_reduce(x := torch.ones(()), group=dist.new_group(backend="gloo"))
    assert x.item() == 2


def old_habits():
    torch.set_default_tensor_type("torch.cuda.HalfTensor")
    assert (torch.ones(1).device, torch.ones(1).dtype) == (own, torch.float16)
    torch.set_default_tensor_type(torch.FloatTensor)
    assert (torch.ones(1).is_cpu, torch.ones(1).dtype) == (True, torch.float32)
    torch.compiler.cudagraph_mark_step_begin(), torch.compiler.reset()
    torch.accelerator.empty_host_cache(), torch.__config__.show()
    torch.backends.cuda.preferred_blas_library("cublaslt")
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        assert torch.ones(1, device="cuda").item() == 1


def channels_last():
    layer = nn.Conv2d(4, 8, 3).to("cuda", memory_format=torch.channels_last)
    x = torch.ones(2, 4, 8, 8, device="cuda")
    assert layer(x).is_contiguous(memory_format=torch.channels_last)
    assert nn.Conv2d(4, 8, 3).cuda()(x).is_contiguous()


def higher_derivatives():
    x = torch.tensor([1.0, -2.0], device="cuda", requires_grad=True)
    (slope,) = torch.autograd.grad((x.abs() * x).sum(), x, create_graph=True)
    slope.square().sum().backward()
    _, along = torch.func.jvp(lambda y: y * torch.ones(2).cuda(), (x.detach(),), (x.detach(),))
    assert x.grad.device == along.device == own
    assert "--real" not in sys.argv or (x.grad.tolist(), along.tolist()) == ([8, -16], [1, -2])


def custom_ops():
    @torch.library.custom_op("ours::double", mutates_args=(), device_types="cuda")
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * torch.full_like(x, 2, device="cuda")

    double.register_fake(torch.empty_like)
    assert double(torch.ones(2, device="cuda")).tolist() == [2, 2]


def graph_values():
    x, count, graph = torch.zeros(1).cuda(), torch.zeros(1).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        count += 1
        dist.all_reduce(y := (x * 2).view(1, 1))
        with pytest.raises(RuntimeError, match="when stream is capturing"):
            y.item()
    assert count.item() == 0
    for number in (1, 2):
        x.fill_(number), graph.replay()
        assert (y.item(), count.item()) == (4 * number, number)
    layer = nn.Linear(4, 4).cuda()
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(layer), (torch.zeros(2, 4).cuda(),))
    batch = torch.randn(2, 4).cuda()
    for each in (layer, graphed):
        each(batch).square().sum().backward()
    torch.testing.assert_close(graphed.weight.grad, layer.weight.grad)


def matches_the_cpu(function, *tensors, tolerance=1e-5):
    """Holds a function's values and gradients against the CPU's, in double precision."""
    sides = []
    for place in ("cuda", torch.float64):
        inputs = [each.to(place).requires_grad_() for each in tensors]
        out = function(*inputs)
        weights = torch.linspace(-1, 1, out.numel()).view(out.shape).to(out)
        sides.append([out, *torch.autograd.grad(out, inputs, weights)])
    for ours, theirs in zip(*sides, strict=True):
        assert ours.is_cuda
        torch.testing.assert_close(ours.cpu().double(), theirs, atol=tolerance, rtol=tolerance)


def values():
    query, key, value = (torch.randn(2, heads, 9, 8).bfloat16() for heads in (4, 2, 2))
    bias = torch.randn(9, 9).bfloat16()
    attend = F.scaled_dot_product_attention
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel([backend, SDPBackend.MATH]):
            matches_the_cpu(
                lambda *qkv: attend(*qkv, is_causal=True, enable_gqa=True),
                *(query, key, value),
                tolerance=0.03,
            )
    matches_the_cpu(
        lambda *qkv: attend(*qkv, bias.to(qkv[0]), enable_gqa=True),
        query,
        key,
        value,
        tolerance=0.03,
    )
    matches_the_cpu(attend, *(each.float() for each in (query[:, :2], key, value, bias)))
    matches_the_cpu(lambda x, w: F.rms_norm(x, (8,), w, 1e-3), torch.randn(3, 8), torch.randn(8))
    for layer in (nn.LSTM(4, 4), nn.GRU(4, 4)):
        matches_the_cpu(lambda x, m=layer: copy.deepcopy(m).to(x)(x)[0], torch.randn(3, 2, 4))
    image, filters = torch.randn(1, 4, 5, 5), torch.randn(4, 1, 3, 3)
    matches_the_cpu(lambda x, w: F.conv2d(x, w, groups=4), image, filters)
    matches_the_cpu(
        lambda x: x.softmax(-1, dtype=torch.promote_types(x.dtype, torch.float32)),
        torch.randn(3, 4).half(),
        tolerance=1e-3,
    )
    # With dropout the output is linear in the value, so the backward must drop the same scores.
    value = value.float().cuda().requires_grad_()
    out = attend(*[key.float().cuda()] * 2, value, dropout_p=0.5)
    (gradient,) = torch.autograd.grad(out.sum(), value)
    torch.testing.assert_close((gradient * value).sum(), out.sum(), atol=1e-3, rtol=1e-3)
    for function in (
        lambda x: F.avg_pool3d(x, 2),
        lambda x: F.interpolate(x, (3, 3), mode="bicubic", antialias=True),
        lambda x: torch.fft.irfft(torch.fft.rfft(x)),
    ):
        matches_the_cpu(function, torch.randn(1, 2, 4, 4).half(), tolerance=5e-3)
    assert torch.histc(torch.tensor([0, 1, 1]).cuda(), 2, 0, 1).tolist() == [1, 2]


if __name__ == "__main__":
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    for name in (each for each in sys.argv[1:] if each != "--real"):
        globals()[name]()
    torch.manual_seed(0)
    last = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).cuda())
    last(torch.ones(2, device="cuda")).sum().backward()
    torch.optim.SGD(last.parameters()).step()
