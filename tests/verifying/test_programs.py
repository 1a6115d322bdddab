import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Shard

import meshtrace
from examples import basics
from meshtrace.ir import ERROR_CODES
from tests import faults
from tests.builders import line_of
from tests.tracing.test_run import FAULTS, hang


def programs(module):
    found = [value for value in vars(module).values() if isinstance(value, meshtrace.Program)]
    return pytest.mark.parametrize("program", found, ids=lambda program: program.name)


def errors(trace):
    return [finding.code for finding in trace.errors]


#: From the docstrings in faults.py: the first wrong element, and its right value.
VALUES = {
    "uneven_gather_on_flattened_mesh": "ranks 0-3: at [3] it is 0; the reference has 4",
    "write_into_sharded_slice": "rank 0: at [0] it is 1; the reference has 0",
    "flatten_then_split": "ranks 0,1: at [0, 1] it is 7; the reference has 2",
    "shared_scale_on_local_rows": "rank 1: at [0] it is 3; the reference has 4",
}


@programs(faults)
def test_each_fault_gets_its_error(program):
    code = next(code for code in ERROR_CODES if program.build.__doc__.startswith(code))
    assert errors(meshtrace.trace(program)) == ([] if code.startswith("wrong") else [code])
    trace = meshtrace.verify(program)
    assert errors(trace) == [code]
    if code.startswith("wrong"):
        assert VALUES[program.name] in str(trace) and "eager distributed run is wrong too" in str(
            trace
        )


@programs(basics)
def test_right_programs_pass(program):
    assert errors(meshtrace.verify(program)) == []


@pytest.mark.long
@programs(basics)
def test_fake_and_real_schedules_agree_with_the_groups_own_counters(program):
    def counting(mesh):
        from meshtrace.tracing.rank import Rank

        step = program.build(mesh)
        groups = {axis: mesh.get_group(axis) for axis in mesh.mesh_dim_names}
        before = {axis: group._get_sequence_number_for_group() for axis, group in groups.items()}
        result = Rank._own_result

        def counted(rank):
            counts = [g._get_sequence_number_for_group() - before[a] for a, g in groups.items()]
            assert counts == expected[dist.get_rank()]
            return result(rank)

        Rank._own_result = counted
        return step

    fake = meshtrace.trace(program, "all")
    expected = [
        [len(fake.collectives(axis=axis, rank=rank)) for axis in fake.mesh]
        for rank in fake.traced_ranks
    ]
    real = meshtrace.trace(program.with_options(build=counting), real=True)
    assert real.schedules == fake.schedules and not real.errors


def test_real_ranks_see_communication_that_depends_on_values():
    @meshtrace.program({"tp": 2}, compile="manual")
    def program(mesh):
        def step(count):
            dist.all_reduce(count)
            for _ in range(int(count)):
                dist.barrier()

        return step, (torch.tensor(1 + dist.get_rank()),)

    assert len(meshtrace.trace(program, real=True).collectives(kind="barrier")) == 3


def test_a_size_mismatch_is_reported_as_such_and_not_as_gloos_abort():
    @meshtrace.program({"tp": 2}, compile="manual")
    def program(mesh):
        return dist.all_reduce, (torch.ones(2 + 40 * dist.get_rank()),)

    assert errors(meshtrace.trace(program, real=True)) == ["rank-mismatch"]


def test_the_compiler_is_blamed_when_eager_is_right():
    @meshtrace.program({"tp": 2})
    def program(mesh):
        return (lambda x: x + torch.compiler.is_compiling()), (torch.ones(2),)

    assert "the fault is the compiler's (aot_eager)" in str(meshtrace.verify(program))
    assert errors(meshtrace.verify(program, "eager")) == []
    assert errors(meshtrace.verify(program, atol=1.5)) == []


@pytest.mark.stacks
def test_inductor():
    assert errors(meshtrace.verify(basics.mesh_input, "inductor")) == []


def test_missing_gradients_shapes_and_partial_results():
    @meshtrace.program({"tp": 2}, compile="manual")
    def program(mesh):
        model = nn.Linear(2, 2)

        def step(x):
            bias = model.bias.detach() if mesh.size() > 1 else model.bias
            partial = DTensor.from_local(torch.ones(2) / mesh.size(), mesh, [Partial()])
            longer = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
            return {"y": x @ model.weight + bias, "partial": partial, "longer": longer}

        return step, (torch.ones(2),)

    assert [finding.message.split("\n")[:2] for finding in meshtrace.verify(program).errors] == [
        [
            "output['longer'] is wrong on ranks 0,1",
            "  ranks 0,1: it is float32[4]; the reference has float32[2]",
        ],
        [
            "the gradient of bias is wrong on ranks 0,1",
            "  ranks 0,1: it is missing; the reference has float32[2]",
        ],
    ]


def test_tolerances_follow_the_dtype():
    def off_by_a_percent(dtype):
        def build(mesh):
            return (
                (lambda x: x * (1 + mesh.size() // 2 / 100)),
                (torch.ones(2, dtype=dtype),),
            )

        return errors(meshtrace.verify(meshtrace.program({"tp": 2})(build), "eager"))

    assert (off_by_a_percent(torch.float32), off_by_a_percent(torch.bfloat16)) == (
        ["wrong-value"],
        [],
    )


def test_a_failing_reference_is_named():
    trace = meshtrace.verify(basics.implicit_gather.with_options(reference=lambda: 1 / 0))
    assert trace.errors[0].message.startswith("the reference raised ZeroDivisionError")


def test_a_model_too_large_is_refused():
    program = meshtrace.program({"tp": 2})(lambda mesh: (nn.Linear(1 << 20, 1 << 20), ()))
    with pytest.raises(meshtrace.UsageError, match=r"its weights take more than .* --mesh"):
        meshtrace.verify(program)


@pytest.mark.parametrize("how", [meshtrace.trace, meshtrace.verify])
@pytest.mark.parametrize(("fault", "code", "words", "line"), FAULTS)
def test_only_the_culprit_is_named(how, fault, code, words, line):
    @meshtrace.program({"tp": 2}, compile="manual")
    def program(mesh):
        def step(x):
            if dist.get_rank() == 1:
                fault()
            return x.full_tensor()

        return step, (basics.put(torch.ones(2), mesh, Shard(0)),)

    trace = how(program, timeout=4 if fault is hang else 60)
    assert len(trace.errors) == 1, str(trace)
    (finding,) = trace.errors
    assert (finding.code, finding.ranks) == (code, (1,)) and words in finding.message
    assert line is None or line_of(finding.source) == line


def test_concurrent_runs_do_not_collide():
    from concurrent.futures import ThreadPoolExecutor

    def total(number):
        def on_rank(mesh):
            time.sleep(0.2)
            dist.all_reduce(value := torch.tensor(number))
            return int(value)

        return meshtrace.run(on_rank, {"tp": 2})

    assert list(ThreadPoolExecutor(3).map(total, [1, 2, 3])) == [[2, 2], [4, 4], [6, 6]]


class Flipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + 0)
    backward = staticmethod(lambda ctx, gradient: gradient.flip(0))


def update(layer, x, scale):
    (layer(x).sum() * scale).backward()
    torch.optim.SGD(layer.parameters(), 1).step()
    layer.zero_grad()


@pytest.mark.parametrize(
    ("step", "backward", "code"),
    [
        (
            lambda layer, x, n: Flipped.apply(layer(x)) if n > 1 else layer(x),
            True,
            "wrong-gradient",
        ),
        (
            lambda layer, x, n: (x * n).masked_fill(torch.tensor([True, False]), -1e9),
            True,
            "wrong-value",
        ),
        (lambda layer, x, n: (x, (x * n).numpy()), True, "wrong-value"),
        (lambda layer, x, n: layer.requires_grad_(dist.get_rank() == 0)(x), True, "wrong-gradient"),
        (update, False, "wrong-gradient"),
    ],
)
def test_faults_that_a_loose_comparison_would_hide(step, backward, code):
    @meshtrace.program({"tp": 2}, compile="manual", backward=backward)
    def program(mesh):
        return step, (nn.Linear(2, 2), torch.tensor([1.0, 2.0]), mesh.size())

    assert errors(meshtrace.verify(program, "eager"))[0] == code


def test_a_wait_while_compiling_counts():
    @meshtrace.program({"tp": 2}, compile="manual")
    def program(mesh):
        block = torch.compile(lambda x: x + 1, backend="aot_eager")
        return (lambda x: block(funcol.all_reduce(x, "max", mesh))), (torch.ones(2),)

    assert not meshtrace.verify(program).findings


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_is_suggested_only_where_there_is_some(dtype):
    @meshtrace.program({"tp": 2}, compile="manual", reference=lambda: (torch.ones, (2,)))
    def program(mesh):
        return (lambda: torch.full((2,), 1.01, dtype=dtype).float()), ()

    (error,) = meshtrace.verify(program).errors
    assert ("16-bit rounding" in error.message) == (dtype is torch.bfloat16)
