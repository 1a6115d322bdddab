"""Join the per-rank files of ``meshtrace.record`` into one trace."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec

from meshtrace._torch.gloo_errors import says_a_peer_is_gone
from meshtrace.errors import FormatError, UsageError
from meshtrace.ir import Collective, Finding, Schedule, Trace
from meshtrace.ir.finding import Problem, merge_findings
from meshtrace.ir.journal import Journal, JournalEntry, decode_entry
from meshtrace.ir.trace_json import (
    newer_format,
    validate_collective,
    validate_mesh,
    with_ordered_mesh,
)
from meshtrace.records.attempts import attempts
from meshtrace.records.headers import RECORD_FORMAT, Header
from meshtrace.records.problems import CutShort, NoRecord


def merge_records(folder: Path) -> tuple[Trace, tuple[Problem, ...]]:
    """Return the trace of a folder of records, and its problems.

    Of a job that was restarted this takes the first attempt, which is the one that failed.
    """
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder; give the one with the records or the dumps")
    paths = next(iter(attempts(folder).values()), [])
    first: tuple[Path, Header] | None = None
    seen: dict[int, Path] = {}
    #: Most ranks write the very same bytes, which are read once.
    bodies: dict[bytes, list[int]] = defaultdict(list)
    for path in paths:
        try:
            head, complete, body = path.read_bytes().partition(b"\n")
        except OSError as error:
            raise FormatError(path, None, f"cannot read it: {error.strerror}") from None
        if not complete:
            continue  # The rank died before its first line was out, so it counts as missing.
        header = _read_header(head, path)
        first = first or (path, header)
        if msgspec.structs.replace(header, rank=0) != msgspec.structs.replace(first[1], rank=0):
            raise UsageError(
                f"{first[0]} and {path} are from different runs. Record each run in its own folder."
            )
        if seen.setdefault(header.rank, path) != path:
            raise UsageError(f"{seen[header.rank]} and {path} are both of rank {header.rank}")
        bodies[body].append(header.rank)
    if first is None:
        raise UsageError(f"{folder} has no whole rank-*.jsonl file from meshtrace.record")

    header = first[1]
    entries: dict[bytes, JournalEntry] = {}
    journals = [
        (sorted(ranks), _read_journal(body, seen[ranks[0]], header, entries))
        for body, ranks in bodies.items()
    ]
    merged: dict[tuple[tuple[Collective, ...], bool], list[int]] = defaultdict(list)
    for ranks, journal in journals:
        merged[tuple(journal.collectives), journal.finished] += ranks
    schedules = sorted(
        (Schedule(tuple(sorted(ranks)), *key) for key, ranks in merged.items()),
        key=lambda schedule: schedule.ranks,
    )
    findings = [
        msgspec.structs.replace(finding, ranks=tuple(ranks))
        for ranks, journal in journals
        for finding in journal.findings
    ]
    missing = tuple(rank for rank in range(math.prod(header.mesh.values())) if rank not in seen)
    problems = (*[NoRecord(missing, folder)] * bool(missing), *_cut_short(schedules, findings))
    # A record keeps an exception as gloo's own text, and that is all that tells a victim.
    raised = [finding for finding in findings if finding.code == "rank-failed"]
    victims = [finding for finding in raised if says_a_peer_is_gone(finding.message)]
    if problems or len(victims) < len(raised):
        findings = [finding for finding in findings if finding not in victims]
    trace = Trace(
        golden_format=header.golden_format,
        recorded=True,
        program=header.program,
        origin=header.origin,
        torch=header.torch,
        mesh=header.mesh,
        mesh_ranks=header.mesh_ranks,
        traced_ranks=tuple(sorted(seen)),
        schedules=tuple(schedules),
        findings=merge_findings(findings),
    )
    return trace, problems


def _read_header(line: bytes, path: Path) -> Header:
    try:
        fields = msgspec.json.decode(line.removeprefix(b"\xef\xbb\xbf"), type=dict)
        if isinstance(version := fields.get("format"), int) and version != RECORD_FORMAT:
            raise ValueError(newer_format("record", version, RECORD_FORMAT))
        header = msgspec.convert(with_ordered_mesh(fields), Header)
        validate_mesh(header.mesh, header.mesh_ranks)
        if not 0 <= header.rank < math.prod(header.mesh.values()):
            raise ValueError(f"rank {header.rank} is outside the mesh")
        return header
    except ValueError as error:
        raise FormatError(path, 1, str(error)) from None


def _read_journal(
    body: bytes, path: Path, header: Header, entries: dict[bytes, JournalEntry]
) -> Journal:
    journal = Journal()
    *lines, rest = body.split(b"\n")
    # A crash may have torn the last line; if it is whole, it only lacks its line end.
    for number, line in enumerate([*lines, rest] if rest.endswith(b"true}") else lines, 2):
        try:
            if line not in entries:
                entries[line] = entry = decode_entry(line) if line.strip() else JournalEntry()
                if entry.call is not None:
                    validate_collective(entry.call, header.mesh)
            journal.add(entries[line])
        except ValueError as error:
            raise FormatError(path, number, f"damaged: {error}") from None
    return journal


def _cut_short(schedules: list[Schedule], known: list[Finding]) -> Iterator[CutShort]:
    """Report the ranks whose records end early, starting with those that got least far."""
    explained = {rank for f in known if f.code == "rank-failed" for rank in f.ranks}
    for schedule in sorted(schedules, key=lambda schedule: len(schedule.collectives)):
        calls = schedule.collectives
        ranks = tuple(rank for rank in schedule.ranks if rank not in explained)
        if ranks and not schedule.finished:
            yield CutShort(ranks, len(calls), calls[-1] if calls else None)
