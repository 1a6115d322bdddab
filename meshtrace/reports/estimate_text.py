"""Estimates as plain lines: one in full, several as a table, and the change between two."""

from collections.abc import Iterator, Sequence

from meshtrace.estimating.problems import format_place, holder_lines, uses_line
from meshtrace.ir import Trace
from meshtrace.ir.cost import format_bytes
from meshtrace.ir.estimates import Estimate, RankEstimate, Share, fullest
from meshtrace.ir.words import format_mesh, name_ranks, one_line, plural
from meshtrace.reports.text import columns

_SHOWN = 5
#: A host that needs less is not worth a line.
_LEAST_ON_HOST = 1 << 30


def format_seconds(seconds: float, *, signed: bool = False) -> str:
    """
    >>> format_seconds(1.234), format_seconds(-0.0123, signed=True), format_seconds(4e-5)
    ('1.23 s', '-12.3 ms', '40 µs')
    """
    units = (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6))
    unit, scale = next((each for each in units if abs(seconds) >= each[1] * 0.9995), units[-1])
    number = abs(seconds) / scale
    sign = "-" if seconds < 0 else "+" if signed else ""
    return (
        f"{sign}{number:,.0f} {unit}" if number >= 999.5 else f"{sign}{round(number, 3):.3g} {unit}"
    )


def format_rate(estimate: Estimate) -> str:
    """Return the tokens or the samples that a GPU takes in a second, or "" if neither is known."""
    tokens, samples = estimate.tokens_per_second, estimate.samples_per_second
    if not (rate := tokens or samples):
        return ""
    return f"{rate:,.{0 if rate >= 100 else 2}f} {'tokens' if tokens else 'samples'}/s"


def headlines(trace: Trace) -> list[str]:
    estimate = trace.estimate
    assert estimate is not None
    size, kind = format_bytes, fullest(estimate.ranks)
    grows = any(each.code == "memory-grows" for each in trace.findings)
    is_partial = grows or trace.skipped_stages or estimate.uncounted or _may_need_more(trace)
    verdict = "fits so far" if is_partial else "fits"
    verdict = verdict if kind.needed_bytes <= estimate.capacity_bytes else "does not fit"
    times = {
        "of compute": estimate.compute_seconds - estimate.host_seconds,
        "waiting for communication": estimate.exposed_seconds,
        "waiting for the host": estimate.host_seconds,
    }
    lines = [
        f"memory  {verdict}: {size(kind.needed_bytes)} of {size(estimate.capacity_bytes)} "
        f"({size(kind.peak_bytes)} live, {size(kind.reserved_bytes)} reserved, "
        f"{size(kind.outside_bytes)} for CUDA and NCCL)",
        f"step    {format_seconds(estimate.step_seconds)}: "
        + ", ".join(f"{format_seconds(n)} {what}" for what, n in times.items()),
    ]
    if estimate.host_bytes >= _LEAST_ON_HOST:
        capacity = estimate.host_capacity_bytes
        verdict = "fits" if estimate.host_bytes <= (capacity or 0) else "does not fit"
        used = f"{size(estimate.host_bytes)}"
        lines.insert(
            1, f"host    {verdict}: {used} of {size(capacity)}" if capacity else f"host    {used}"
        )
    if why := estimate.uncounted:
        later = why.needed_bytes and f" Not counted: {size(why.needed_bytes)} in later training."
        line = f"        It may need more, since {why.reason}.{later or ''} {why.advice}"
        lines.insert(1, one_line(line))
    if estimate.mfu is not None:
        rate = format_rate(estimate)
        lines.append(f"speed   {rate and f'{rate} for each GPU, '}MFU {estimate.mfu:.1%}")
    return lines


def _may_need_more(trace: Trace) -> bool:
    """Return whether work was skipped that takes GPU memory. A save does if it must gather."""
    calls = (call for schedule in trace.schedules for call in schedule.of_step())
    is_sharded = any(call.kind == "all_gather" for call in calls)
    return any(each.what == "evaluation" or is_sharded for each in trace.unreached)


def _percentages(shares: Sequence[Share]) -> str:
    total = sum(each.amount for each in shares)
    large = (each for each in shares[:_SHOWN] if each.amount >= total / 100)
    return one_line(", ".join(f"{each.name} {each.amount / total:.0%}" for each in large))


def rank_lines(kind: RankEstimate, rows: int = _SHOWN) -> Iterator[str]:
    peak = kind.peak
    at = f" at {peak.source}" if peak.source else ""
    yield one_line(
        f"{name_ranks(kind.ranks)}: {format_bytes(peak.bytes)} live at the peak, {peak.when}{at}"
    )
    yield f"  {uses_line(kind)}"
    yield from holder_lines(kind.holders[:rows])
    others = (each for each in kind.peaks if each != peak and each.phase != "between steps")
    if text := ", ".join(f"{format_bytes(each.bytes)} {each.when}" for each in others):
        yield f"  other peaks: {text}"
    if kind.seconds_by_kernel:
        yield f"  compute by kernel: {_percentages(kind.seconds_by_kernel)}"
        yield f"  compute by module: {_percentages(kind.seconds_by_module)}"
    if not kind.communication_seconds:
        return
    bubble = f", and the pipeline's bubble is {format_seconds(kind.bubble_seconds)}"
    yield (
        f"  communication takes {format_seconds(kind.communication_seconds)}"
        + bubble * bool(kind.bubble_seconds)
        + ("; exposed:" if kind.exposures else ", and all of it is hidden")
    )
    for each in kind.exposures[:rows]:
        what = f"{each.phase} {each.call}, {plural(each.calls, 'wait')}"
        where = format_place(each.module, each.source)
        yield one_line(f"  {format_seconds(each.seconds):>11}  {what}  {where}".rstrip())


def doubt_lines(estimates: Sequence[Estimate]) -> Iterator[str]:
    yield from dict.fromkeys(one_line(each.accuracy) for each in estimates)
    if caveats := dict.fromkeys(text for each in estimates for text in each.caveats):
        yield "Bear in mind:"
        yield from (one_line(f"  - {text}") for text in caveats)


def estimate_lines(trace: Trace, *, is_full: bool) -> Iterator[str]:
    """Unless it ``is_full``, only the fullest and the busiest kind of rank are shown."""
    if (estimate := trace.estimate) is None:
        return
    yield from ("", *headlines(trace))
    worst = fullest(estimate.ranks)
    busiest = max(estimate.ranks, key=lambda each: each.compute_seconds)
    shown = [each for each in estimate.ranks if is_full or each is worst or each is busiest]
    for kind in shown:
        yield from ("", *rank_lines(kind, _SHOWN if is_full or len(shown) == 1 else 3))
    if more := len(estimate.ranks) - len(shown):
        yield from ("", f"--full shows {plural(more, 'more kind')} of rank.")
    yield from ("", *doubt_lines([estimate]))


def table_lines(traces: Sequence[Trace]) -> Iterator[str]:
    """Return a table of estimates.

    A workload that has no estimate, or does not fit, is a row with its reason.
    """
    names = list(traces[0].varied or ())
    estimates = [trace.estimate for trace in traces if trace.estimate]
    unit = "tokens" if any(each.tokens_per_second for each in estimates) else "samples"
    heads = ("step", "exposed", f"{unit}/s/GPU", "MFU", "live", "needs")
    rows: list[tuple[str, ...]] = [(*(names or ["workload"]), "mesh", *heads)]
    for trace in traces:
        cells: tuple[str, ...] = ("-",) * len(heads)
        if each := trace.estimate:
            needed = fullest(each.ranks).needed_bytes
            cells = (
                *map(format_seconds, (each.step_seconds, each.exposed_seconds)),
                format_rate(each).partition(" ")[0] or "-",
                "-" if each.mfu is None else f"{each.mfu:.1%}",
                *map(format_bytes, (each.peak_bytes, needed)),
            )
        first = (
            [value or "''" for value in trace.varied.values()] if trace.varied else [trace.program]
        )
        rows.append((*first, format_mesh(trace.mesh) if trace.traced_ranks else "-", *cells))
    largest = max((t for t in traces if names and not t.errors), key=_size, default=None)
    reasons = (
        _reason(each) + ", and is the largest that does" * (each is largest) for each in traces
    )
    gpus = dict.fromkeys(f"{e.hardware}, {format_bytes(e.capacity_bytes)}" for e in estimates)
    yield from (one_line(f"on {name}") for name in gpus)
    for line, reason in zip(columns(rows, len(heads)), ("", *reasons), strict=True):
        yield f"{line}  {one_line(reason)}".rstrip()


def _size(trace: Trace) -> tuple[int, int]:
    """Return the batch of a GPU in a step, and the memory."""
    if (each := trace.estimate) is None:
        return 0, 0
    rate = each.tokens_per_second or each.samples_per_second or 0
    return round(rate * each.step_seconds * 1000), each.peak_bytes


def _reason(trace: Trace) -> str:
    if not trace.errors:
        return "fits"
    return f"{trace.errors[0].code}: " + trace.errors[0].message.partition("\n")[0]


def change_lines(name: str, old: Estimate, new: Estimate) -> Iterator[str]:
    where = " -> ".join(dict.fromkeys((old.hardware, new.hardware)))
    yield f"estimated change of {name} on {where}:"
    rows = []
    for label, field in (
        ("live memory", "peak_bytes"),
        ("reserved memory", "reserved_bytes"),
        ("step time", "step_seconds"),
        ("exposed communication", "exposed_seconds"),
    ):
        before, after = getattr(old, field), getattr(new, field)
        show = format_bytes if field.endswith("bytes") else format_seconds
        share = f"{after / before - 1:+.1%}" if before else ""
        rows.append(
            (label, show(before), "->", show(after), show(after - before, signed=True), share)
        )
    yield from columns(rows, 5)
