"""What NCCL refuses by torch's source, each with a twin that it takes."""

import pytest

from meshtrace._torch.version import torch_version
from tests.builders import codes

pytestmark = pytest.mark.traces

CALLS = """
    def x(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, device="cuda")
    transfer = [dist.send, dist.recv][rank]
    {call}
    list(losses(steps=1))
"""


@pytest.mark.parametrize(
    ("refused", "taken", "words"),
    [
        (
            "dist.broadcast(x(2, dtype=torch.int16), 0)",
            "dist.broadcast(x(2, dtype=torch.int8), 0)",
            "int16",
        ),
        (
            "dist.all_reduce(x(2).bool(), dist.ReduceOp.AVG)",
            "dist.all_reduce(x(2).bool())",
            "bool with avg",
        ),
        (
            "dist.all_reduce(x(2).long(), dist.ReduceOp.BXOR)",
            "dist.all_reduce(x(2).long(), dist.ReduceOp.BXOR, dist.new_group(backend='gloo'))",
            "bitwise",
        ),
        (
            "dist.all_reduce(x(2, 3).t())",
            "dist.all_reduce(x(2, 3, 4, 5).contiguous(memory_format=torch.channels_last))",
            "strides [1, 3]",
        ),
        (
            "dist.all_gather([x(2), x(2)], x(2, 2)[:, 0])",
            "dist.all_gather(list(x(2, 2).t()), x(2))",
            "strides [2]",
        ),
        ("transfer(x(4)[::2], 1 - rank)", "transfer(x(4)[2:], 1 - rank)", "strides [2]"),
    ],
)
@pytest.mark.every(2)
def test_a_call_that_nccl_refuses(traced, refused, taken, words):
    error, *_ = traced(CALLS.format(call=refused)).findings
    assert (error.code, error.source) == ("invalid-call", "train.py:24") and words in error.message
    assert codes(traced(CALLS.format(call=taken))) == []


def test_sparse_gradients_need_gloo(traced):
    table, rows = "nn.Embedding(9, 4, sparse=True).cuda()", "lambda: torch.arange(2).cuda()"
    (error,) = traced(f"list(losses(DDP({table}), 1, {rows}))").findings
    assert error.code == "invalid-call" and "sparse" in error.message


NEWER = """
    group = dist.new_group(backend="nccl2" if {has_both} else "nccl")
    def x(*shape):
        return torch.ones(shape, device="cuda")
    [dist.send, dist.recv][rank](x(2, 3).t(), 1 - rank, group)
    dist.all_to_all([x(2), x(2)], list(x(2, 2).t()), group)
    dist.all_gather(list(x(2, 2).t()), x(2), group)
    list(losses(steps=1))
"""


def test_only_the_newer_backend_refuses_a_transposed_transfer_and_strided_lists(traced):
    has_both = torch_version() >= (2, 14)
    found = traced(NEWER.format(has_both=has_both)).findings
    refused = [("invalid-call", "train.py:24"), ("invalid-call", "train.py:25")]
    assert sorted({(each.code, each.source) for each in found}) == (refused if has_both else [])


SWAPPED = """
    dist.destroy_process_group()
    torch.cuda.set_device(1 - rank)
    dist.init_process_group("nccl", device_id={device})
    list(losses(steps=1))
"""


@pytest.mark.parametrize(
    ("device", "is_refused"),
    [("rank", True), ("1 - rank", False), ("None", torch_version() >= (2, 15))],
)
def test_a_bound_group_takes_tensors_of_its_own_gpu_only(traced, device, is_refused):
    found = traced(SWAPPED.format(device=device)).findings
    assert {"is bound to cuda:" in each.message for each in found} == (
        {True} if is_refused else set()
    )


SAVING = """
    import torch.distributed.checkpoint as dcp
    dist.destroy_process_group()
    dist.init_process_group({backend})
    dcp.async_save({{"w": torch.ones(2).cuda()}}, checkpoint_id="saved").result()
    list(losses(steps=1))
"""


def test_an_asynchronous_save_needs_a_backend_for_the_cpu(traced):
    (error,) = traced(SAVING.format(backend="")).findings
    assert error.code == "rank-failed" and "A CPU backend must be enabled" in error.message
    assert codes(traced(SAVING.format(backend='"cpu:gloo,cuda:nccl"'))) == []
