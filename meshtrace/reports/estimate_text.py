"""Estimates as plain lines: one in full, several as a table, and the change between two."""

from collections.abc import Iterator, Sequence

from meshtrace.estimating.problems import format_place, holder_lines, uses_line
from meshtrace.ir import Trace
from meshtrace.ir.cost import format_bytes
from meshtrace.ir.estimates import Estimate, RankEstimate
from meshtrace.ir.words import format_mesh, name_ranks, one_line, plural
from meshtrace.reports.text import columns, traced_ranks

_SHOWN = 5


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


def headlines(estimate: Estimate) -> list[str]:
    verdict = "fits" if estimate.fits else "does not fit"
    return [
        f"memory  {format_bytes(estimate.reserved_bytes)} reserved of "
        f"{format_bytes(estimate.capacity_bytes)}, {format_bytes(estimate.peak_bytes)} live: "
        + verdict,
        f"step    {format_seconds(estimate.step_seconds)}: "
        f"{format_seconds(estimate.compute_seconds)} of compute, "
        f"{format_seconds(estimate.exposed_seconds)} waiting for communication",
    ]


def rank_lines(kind: RankEstimate) -> Iterator[str]:
    yield (
        f"{name_ranks(kind.ranks)}: {format_bytes(kind.peak_bytes)} live at the peak, in "
        f"{kind.peak_phase}; {format_bytes(kind.reserved_bytes)} reserved"
    )
    yield f"  {uses_line(kind)}"
    yield from holder_lines(kind.holders[:_SHOWN])
    if not kind.communication_seconds:
        return
    bubble = f", and the pipeline's bubble is {format_seconds(kind.bubble_seconds)}"
    yield (
        f"  communication takes {format_seconds(kind.communication_seconds)}"
        + bubble * bool(kind.bubble_seconds)
        + ("; exposed:" if kind.exposures else ", and all of it is hidden")
    )
    for each in kind.exposures[:_SHOWN]:
        what = f"{each.phase} {each.call}, {plural(each.calls, 'wait')}"
        where = format_place(each.module, each.source)
        yield one_line(f"  {format_seconds(each.seconds):>11}  {what}  {where}".rstrip())


def doubt_lines(estimates: Sequence[Estimate]) -> Iterator[str]:
    yield from dict.fromkeys(one_line(each.accuracy) for each in estimates)
    if caveats := dict.fromkeys(text for each in estimates for text in each.caveats):
        yield "Outside what was checked:"
        yield from (one_line(f"  - {text}") for text in caveats)


def estimate_lines(trace: Trace, estimate: Estimate) -> Iterator[str]:
    about = f"mesh {format_mesh(trace.mesh)}, {traced_ranks(trace)}"
    yield one_line(f"{trace.program} on {estimate.hardware}  {about}")
    yield from ("", *headlines(estimate))
    for kind in estimate.ranks:
        yield from ("", *rank_lines(kind))
    yield from ("", *doubt_lines([estimate]))


def table_lines(traces: Sequence[Trace]) -> Iterator[str]:
    """Return a table of estimates.

    A workload that has no estimate, or does not fit, is a row with its reason.
    """
    rows: list[tuple[str, ...]] = [
        ("workload", "mesh", "step", "exposed", "TFLOP/s", "live", "reserved")
    ]
    for trace in traces:
        cells: tuple[str, ...] = ("-",) * 5
        if each := trace.estimate:
            flops = max(kind.flops for kind in each.ranks)
            cells = (
                *map(format_seconds, (each.step_seconds, each.exposed_seconds)),
                f"{flops / (each.step_seconds or 1) / 1e12:,.0f}",
                *map(format_bytes, (each.peak_bytes, each.reserved_bytes)),
            )
        rows.append((trace.program, format_mesh(trace.mesh), *cells))
    reasons = (str(each.errors[0]).partition("\n")[0] if each.errors else "fits" for each in traces)
    estimates = [trace.estimate for trace in traces if trace.estimate]
    names = dict.fromkeys(f"{e.hardware}, {format_bytes(e.capacity_bytes)}" for e in estimates)
    yield from (one_line(f"on {name}") for name in names)
    for line, reason in zip(columns(rows, 5), ("", *reasons), strict=True):
        yield f"{line}  {one_line(reason)}".rstrip()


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
