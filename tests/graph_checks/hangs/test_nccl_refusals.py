"""What NCCL refuses by torch's source, each with a twin that it takes."""

import pytest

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
        ("transfer(x(4)[::2], 1 - rank)", "transfer(x(2, 3).t(), 1 - rank)", "strides [2]"),
    ],
)
def test_a_call_that_nccl_refuses(traced, refused, taken, words):
    error, *_ = traced(CALLS.format(call=refused)).findings
    assert (error.code, error.source) == ("invalid-call", "train.py:24") and words in error.message
    assert codes(traced(CALLS.format(call=taken))) == []


CROSSED = """
    {before}
    groups = [dist.new_group(), dist.new_group()]
    {warm_up}
    for work in [dist.all_reduce(torch.ones(4).cuda(), group=each, async_op=True) for each in groups[:: 1 - 2 * rank]]:
        work.wait()
    list(losses(steps=1))
"""
BOUND = (
    "dist.destroy_process_group(); dist.init_process_group('nccl', device_id=torch.device(rank))"
)


@pytest.mark.parametrize(
    ("before", "warm_up", "found"),
    [("", "", ["deadlock"]), (BOUND, "", []), ("", "[dist.barrier(each) for each in groups]", [])],
)
def test_only_the_call_that_makes_a_communicator_blocks(traced, before, warm_up, found):
    assert codes(traced(CROSSED.format(before=before, warm_up=warm_up))) == found
