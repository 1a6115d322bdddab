import msgspec
import pytest
from pytest import approx

from meshtrace.estimating.durations import Durations
from meshtrace.estimating.hardware import known_hardware
from meshtrace.estimating.replay import replay
from meshtrace.estimating.taping.tape import HOST, Await, Kernel, Record, Start, Sync, Wait, Work
from meshtrace.ir.layout import Layout
from tests.builders import call
from tests.estimating.tapes import FLAT, HERE, PEAKS, ROUND, computing, tape_of

DURATIONS = Durations(ROUND, PEAKS, curves=FLAT)
#: 4 GB, which takes a second between two GPUs of one host.
SECOND = call(size=10**9)


def played(entries, mesh=None):
    tapes = entries if isinstance(entries, dict) else {0: entries}
    layout = Layout(mesh or {"tp": 2})
    return replay({rank: tape_of(each) for rank, each in tapes.items()}, layout, DURATIONS)


def seconds(*arguments):
    return approx(max(each.end - each.start for each in played(*arguments).values()), abs=1e-3)


def test_a_kernel_takes_the_time_of_its_arithmetic_and_of_its_bytes():
    works = [Work(10**12, 10**11), Work(10**11, 10**12), Work(0, 10**12, "tf32")]
    assert [DURATIONS.of_kernel(each) for each in works] == approx([1.1, 1.1, 2], abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "members", "expected"),
    [
        ("all_reduce", (0, 1), 1),
        ("all_reduce", (0, 2), 4),
        ("all_reduce", (0, 1, 2, 3), 3),
        ("all_gather", (0, 1, 2, 3), 6),
        ("reduce_scatter", (0, 2, 4, 6), 3),
        ("all_to_all", (0, 1, 2, 3), 2),
        ("send", (1, 2), 4),
        ("all_reduce", (0,), 0),
    ],
)
def test_a_call_goes_by_the_links_between_its_members(kind, members, expected):
    time = DURATIONS.of_call(call(kind, size=10**9), members, {"tp": len(members)})
    assert time == approx(expected, abs=1e-3)


def test_only_what_runs_before_the_wait_hides_a_call():
    start, wait = Start(0, 0, SECOND), Wait(0, 0)
    assert seconds([start, wait, computing(3)]) == 4
    assert seconds([start, computing(3), wait]) == 3
    (stall,) = played([start, computing(0.25), wait])[0].stalls
    assert (stall.seconds, stall.call) == (approx(0.75, abs=1e-3), SECOND)


def test_a_kernel_is_slower_while_a_call_runs_beside_it():
    durations = Durations(ROUND, msgspec.structs.replace(PEAKS, overlap=0.25), curves=FLAT)
    tape = tape_of([Start(0, 0, SECOND), computing(3), Wait(0, 0)])
    assert replay({0: tape}, Layout({"tp": 2}), durations)[0].end == approx(3.25, abs=1e-3)


def test_calls_of_one_group_take_turns_and_those_of_two_do_not():
    other = call(size=10**9, channel=1)
    assert seconds([Start(0, 0, SECOND), Start(0, 1, SECOND), Wait(0, 1)]) == 2
    assert seconds([Start(0, 0, SECOND), Start(0, 1, other), Wait(0, 1)]) == 1


def test_a_wait_on_another_stream_holds_up_only_who_awaits_that():
    prefetch = [Start(1, 0, SECOND), Wait(1, 0), Record(1, 7), computing(0.5)]
    assert seconds(prefetch) == 0.5
    assert seconds([*prefetch, Await(0, 7)]) == 1
    assert played([*prefetch, Await(0, 7)])[0].stalls[0].call == SECOND


def test_the_slowest_member_decides_and_a_missing_one_hangs_nothing():
    both = [Start(0, 0, SECOND), Wait(0, 0)]
    assert played({0: both, 1: [computing(2), *both]})[0].end == approx(3, abs=1e-3)
    assert seconds({0: both, 1: []}) == 1


@pytest.mark.parametrize(("stages", "microbatches"), [(2, 4), (4, 8)])
def test_a_pipeline_has_the_textbooks_bubble(stages, microbatches):
    def stage(rank):
        for way, cost in ((1, 1), (-1, 2)):
            for _ in range(microbatches):
                if 0 <= rank - way < stages:
                    yield from (Start(0, 0, call("recv", "pp", peer=rank - way)), Wait(0, 0))
                yield computing(cost)
                if 0 <= rank + way < stages:
                    yield Start(0, 1, call("send", "pp", peer=rank + way))

    first = played({rank: list(stage(rank)) for rank in range(stages)}, {"pp": stages})[0]
    assert first.end == approx(3 * (microbatches + stages - 1), abs=1e-2)
    assert sum(stall.bubble for stall in first.stalls) == approx(3 * (stages - 1), abs=1e-2)


def launched(host, gpu):
    return Kernel(0, Work(0, int(gpu * 1e12)), HERE, host * 1e6)


def test_a_kernel_starts_no_sooner_than_the_host_launches_it():
    assert seconds([launched(1, 0.25)] * 4) == 4.25
    assert seconds([launched(0.25, 1)] * 4) == 4.25
    assert played([launched(1, 0.25)] * 4)[0].idle == approx(3.25, abs=1e-3)


def test_a_read_costs_the_host_its_lead():
    long, short = launched(0, 2), launched(1, 0.5)
    assert seconds([long, short]) == 2.5
    assert seconds([long, Sync(0), short]) == seconds([long, Sync(), short]) == 3.5
    assert seconds([Record(0, 1), long, Sync(event=1), short]) == 2.5


def test_work_on_the_host_holds_up_the_launches_after_it():
    assert seconds([computing(3), Kernel(HOST, Work(2 * 10**10), HERE), computing(1)]) == 4
    assert seconds([Kernel(HOST, Work(2 * 10**10), HERE), computing(1)]) == 3


def on(name, **options):
    return Durations(known_hardware()[name], PEAKS, **options)


def matmul(size, precision="16-bit"):
    return Work(6 * size**2, 2 * size**3, precision, "matmul", size)


def test_the_curves_give_the_published_benchmarks():
    """These are from aiconfigurator's tables, in microseconds."""
    for name, size, measured in (
        ("a100-sxm", 4096, 549),
        ("h100-sxm", 2048, 24.7),
        ("b200", 8192, 700),
    ):
        assert on(name).of_kernel(matmul(size)) * 1e6 == approx(
            measured, rel=0.35 if size < 4096 else 0.1
        )
    for kind, size, measured in (("all_reduce", 1 << 27, 2111), ("all_gather", 1 << 24, 1401.5)):
        time = on("h100-sxm").of_call(call(kind, size=size), range(8), {"tp": 8})
        assert time * 1e6 == approx(measured, rel=0.1)


def test_newer_gpus_float8_nvls_and_a_larger_nvlink_are_faster():
    times = [
        on(name).of_kernel(matmul(8192)) for name in ("a100-40gb", "h100-sxm", "b200", "gb200")
    ]
    assert times == sorted(times, reverse=True)
    assert on("h100-sxm").of_kernel(matmul(8192, "8-bit")) < times[1] / 1.5

    def time(name, count, **options):
        return on(name, **options).of_call(call(size=1 << 28), range(count), {"tp": count})

    assert time("h100-sxm", 8) < 0.9 * time("h100-sxm", 8, has_nvls=False)
    assert time("gb200", 64) < 0.75 * time("b200", 64)
    assert time("mi300x", 2) > 2 * time("mi300x", 8)
