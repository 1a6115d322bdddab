"""Saved traces: one JSON object a line, one line a program."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from meshtrace.errors import FormatError
from meshtrace.ir.collective import Collective, unbucketed
from meshtrace.ir.cost import Costs
from meshtrace.ir.files import read_text, write_files
from meshtrace.ir.traces import TRACE_FORMAT, Trace

MAX_TRACE_BYTES = 1 << 30
MAX_WORLD = 1 << 20
MAX_STEPS = 10_000
#: Words that a golden writes unquoted.
WORD = r"[a-z][a-z0-9_]{0,39}"
SYMBOL = r"[A-Za-z0-9_*+/%()?;.-]{1,200}"


def encode(trace: Trace) -> str:
    document = msgspec.structs.asdict(trace)
    for name in ("estimate", "varied"):
        if document[name] is None:
            del document[name]
    document["axes"] = list(trace.mesh)  # A tool that sorts keys would lose their order.
    document["schedules"] = [
        {**msgspec.structs.asdict(schedule), "cost": _cost(Costs(schedule.of_step(), trace.mesh))}
        for schedule in trace.schedules
    ]
    return msgspec.json.encode(document).decode()


def _cost(costs: Costs) -> dict[str, object]:
    """Return the costs, for readers of the JSON. We work them out afresh."""
    keys = ("axis", "kind", "phase", "module")
    sums = {key: {name: cost.bytes for (name,), cost in costs.by(key).items()} for key in keys}
    return {"bytes": costs.total.bytes, **sums}


def write_traces(traces: Iterable[Trace], path: Path) -> None:
    write_files({path: "".join(encode(trace) + "\n" for trace in traces)})


def read_traces(path: str | Path) -> list[Trace]:
    """Read the traces that ``meshtrace trace -o`` or ``meshtrace merge -o`` saved.

    Args:
        path: A file of JSON objects, one a line or spread over lines as a formatter leaves them.

    Returns:
        The traces, in the file's order.

    Raises:
        FormatError: If the file is missing, damaged or of a newer format.

    Example:
        >>> import msgspec, pathlib
        >>> path = pathlib.Path("step.json")
        >>> _ = path.write_bytes(msgspec.json.encode(trace))
        >>> meshtrace.read_traces(path) == [trace]
        True
    """
    path, traces = Path(path), []
    for line, value in _objects(read_text(path, MAX_TRACE_BYTES), path):
        if not isinstance(value, dict) or not isinstance(version := value.get("format"), int):
            raise FormatError(path, line, 'not a meshtrace trace: it has no "format" number')
        if version != TRACE_FORMAT:
            raise FormatError(path, line, newer_format("trace", version, TRACE_FORMAT))
        try:
            trace = msgspec.convert({"golden_format": 1} | with_ordered_mesh(value), Trace)
            _validate(trace)
        except ValueError as error:
            raise FormatError(path, line, f"not a valid trace: {error}") from None
        traces.append(trace)
    if not traces:
        raise FormatError(path, None, "it is empty; save a trace with `meshtrace trace -o`")
    return traces


def with_ordered_mesh(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a trace or a record's header, with ``mesh`` in the order of ``axes``."""
    axes, mesh = msgspec.convert(fields.get("axes"), list[str] | None), fields.get("mesh")
    if axes is None or not isinstance(mesh, dict):
        return fields
    if sorted(axes) != sorted(mesh):
        raise ValueError('"axes" must list each axis of "mesh" once')
    return fields | {"mesh": {axis: mesh[axis] for axis in axes}}


def newer_format(what: str, version: int, known: int) -> str:
    return (
        f"{what} format {version} is {'newer than' if version > known else 'unknown to'} this "
        f"meshtrace, which reads up to format {known}; upgrade meshtrace"
    )


def _objects(text: str, path: Path) -> Iterator[tuple[int, object]]:
    decoder, start = json.JSONDecoder(), re.compile(r"\S")
    position, counted, line = 0, 0, 1
    while found := start.search(text, position):
        line += text.count("\n", counted, found.start())
        counted = found.start()
        try:
            value, position = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            raise FormatError(path, error.lineno, f"not valid JSON: {error.msg}") from None
        except (RecursionError, ValueError):
            raise FormatError(path, line, "JSON nested too deeply, or a huge number") from None
        yield line, value


def validate_mesh(mesh: Mapping[str, int], order: Sequence[int] | None = None) -> None:
    if not mesh or "" in mesh or min(mesh.values()) < 1 or math.prod(mesh.values()) > MAX_WORLD:
        raise ValueError(
            f"a mesh needs named axes of size 1 or more, and at most {MAX_WORLD:,} ranks"
        )
    if order is not None and sorted(order) != list(range(math.prod(mesh.values()))):
        raise ValueError("mesh_ranks must list each rank of the mesh once")


def validate_collective(call: Collective, mesh: Mapping[str, int]) -> None:
    """Raise ValueError for what later steps could not make sense of, or write as text."""
    if call.layout is not None:
        size, stride = call.layout
        if (
            len(call.axes) != 1
            or min(size, stride) < 1
            or math.prod(mesh.values()) % (size * stride)
        ):
            raise ValueError("an axis of a second mesh must have one name, and divide the ranks")
    elif unknown := [axis for axis in call.axes if axis not in mesh]:
        raise ValueError(f"axis {unknown[0]!r} is not in the mesh ({', '.join(mesh)})")
    if not call.group or len(set(call.group)) != len(call.group):
        raise ValueError("a collective needs distinct axes or distinct ranks")
    if call.ranks and not 0 <= min(call.ranks) <= max(call.ranks) < math.prod(mesh.values()):
        raise ValueError("a group has a rank outside the mesh")
    for position in (call.root, call.peer, call.position):
        if position is not None and not 0 <= position < call.group_size(mesh):
            raise ValueError(f"root or peer {position} is outside its group")
    if not math.isfinite(call.scale or 0):
        raise ValueError("a scale must be a finite number")
    if not 0 <= call.step <= MAX_STEPS + 1:
        raise ValueError(f"a step must be from 0 to {MAX_STEPS:,}")
    if (call.wait or 0) < 0:
        raise ValueError("a collective cannot be waited for before it starts")
    tensors = [t for each in {call, *unbucketed(call)} for t in (*each.inputs, *each.outputs)]
    for word in (call.reduce or "sum", *(tensor.dtype for tensor in tensors)):
        if not re.fullmatch(WORD, word):
            raise ValueError(f"{word!r} is not a dtype or a reduction")
    for tensor in tensors:
        bounds = tensor.bounds or tensor.sizes
        if not len(tensor.sizes) == len(bounds) == len(tensor.shape) or not all(
            0 <= size < 1 << 63 if isinstance(size, int) else re.fullmatch(SYMBOL, size)
            for size in tensor.shape
        ):
            raise ValueError(f"{list(tensor.shape)} is not a shape")


def _validate(trace: Trace) -> None:
    validate_mesh(trace.mesh, trace.mesh_ranks)
    trace.policy.check()
    ranks = [rank for schedule in trace.schedules for rank in schedule.ranks]
    if len(set(ranks)) != len(ranks) or not all(schedule.ranks for schedule in trace.schedules):
        raise ValueError("each schedule needs ranks of its own")
    if not all(0 <= rank < trace.world_size for rank in (*ranks, *trace.traced_ranks)):
        raise ValueError("a rank is outside the mesh")
    for schedule in trace.schedules:
        steps = [call.step for call in schedule.collectives]
        if not 0 <= (schedule.steps or 0) <= MAX_STEPS or steps != sorted(steps):
            raise ValueError(f"a schedule's steps must be in order, and at most {MAX_STEPS:,}")
    if not ranks and not trace.errors:
        raise ValueError("it has no schedule, and no finding that says why")
    for call in {call for schedule in trace.schedules for call in schedule.collectives}:
        validate_collective(call, trace.mesh)
