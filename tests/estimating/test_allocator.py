import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshtrace.estimating.allocator import reserved_for
from meshtrace.estimating.peaks import live_in
from meshtrace.estimating.taping.tape import EmptyCache, Free
from tests.estimating.tapes import allocating, tape_of

MIB = 1 << 20
GROWING = [allocating(0, 30 * MIB), Free(0), allocating(1, 40 * MIB)]


@pytest.mark.parametrize(
    ("entries", "plain", "expandable"),
    [
        ([allocating(0, 1)], 2, 2),
        ([allocating(n, MIB) for n in range(3)], 4, 4),
        ([allocating(0, MIB + 1), allocating(1, 18 * MIB)], 20, 20),
        ([allocating(0, 11 * MIB)], 12, 20),
        (GROWING, 70, 40),
        ([allocating(0, 40 * MIB), Free(0), allocating(1, 40 * MIB, stream=1)], 80, 80),
    ],
)
def test_segments_have_torchs_sizes_and_each_stream_its_own(entries, plain, expandable):
    sizes = [reserved_for(tape_of(entries, each)).bytes / MIB for each in (False, True)]
    assert sizes == [plain, expandable]


def test_the_cache_is_given_back_before_memory_runs_out():
    assert reserved_for(tape_of(GROWING), 50 * MIB)[:2] == (40 * MIB, True)
    assert reserved_for(tape_of(GROWING), 70 * MIB)[:2] == (70 * MIB, False)
    pinned = [*GROWING[:2], allocating(2, 2 * MIB), GROWING[2]]
    assert reserved_for(tape_of(pinned), 50 * MIB).bytes == 70 * MIB


def by_brute_force(entries):
    """Large blocks only, in MiB: a segment is a list of the owners of its MiBs."""
    segments = []
    for entry in entries:
        if isinstance(entry, Free):
            segments = [[None if x == entry.buffer else x for x in each] for each in segments]
            continue
        size, gaps = entry.bytes // MIB, []
        for number, segment in enumerate(segments):
            for owner, run in itertools.groupby(enumerate(segment), lambda pair: pair[1]):
                if owner is None and len(places := list(run)) >= size:
                    gaps.append((len(places), number, places[0][0]))
        if not gaps:
            segments.append([None] * (20 if size < 10 else size + size % 2))
            gaps = [(len(segments[-1]), len(segments) - 1, 0)]
        room, number, start = min(gaps)
        taken = size if room - size > 1 else room
        segments[number][start : start + taken] = [entry.buffer] * taken
    return sum(map(len, segments)) * MIB


@given(st.lists(st.tuples(st.integers(2, 40), st.none() | st.integers(0, 9)), max_size=30))
def test_any_history_agrees_with_brute_force(history):
    entries, alive = [], []
    for number, (size, freed) in enumerate(history):
        entries.append(allocating(number, size * MIB))
        alive.append(number)
        entries += [] if freed is None else [Free(alive.pop(freed % len(alive)))]
    assert reserved_for(tape_of(entries)).bytes == by_brute_force(entries)
    for tape in (tape_of(entries), tape_of(entries, expandable=True)):
        for capacity in (0, 64 * MIB, 1 << 40):
            assert reserved_for(tape, capacity).bytes >= live_in(tape).peak.bytes


@pytest.mark.parametrize(
    ("options", "entries", "expected"),
    [
        ("", [100, Free(0), 30, 30], 100),
        ("max_split_size_mb:64", [100, Free(0), 30, 30], 160),
        ("max_split_size_mb:64", [100, Free(0), 90], 100),
        ("roundup_power2_divisions:4", [65], 80),
        ("large_segment_size_mb:40", [2], 40),
        ("", [30, Free(0), 100], 130),
        ("", [30, Free(0), EmptyCache(), 100], 100),
    ],
)
def test_options_and_an_emptied_cache(options, entries, expected):
    made = (allocating(n, e << 20) if type(e) is int else e for n, e in enumerate(entries))
    assert reserved_for(tape_of(made, options=options)).bytes == expected << 20
