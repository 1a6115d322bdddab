"""All that is known about goldens of formats 1 and 2. We write only the newest format.

Format 1 has no waits, batches, tags, scales, own shares or bounds. Format 2 has those, and lacks
only the steps of a job. Both were written when a program's tensors had no values at all, so a size
that depends on data stands there as ``u0`` or ``?``.
"""

from collections.abc import Callable
from dataclasses import replace

import msgspec

from meshtrace.graph_checks.goldens.golden_format import HEADER, Golden, Section
from meshtrace.ir import Collective, TensorType
from meshtrace.ir.traces import GOLDEN_FORMAT


def comparable(old: Golden, new: Golden) -> tuple[Golden, Golden]:
    """Return both goldens with only the facts that both of their formats hold."""
    if min(old.format, new.format) == 1:
        old, new = _without_waits(old), _without_waits(new)
    return old, _as_vague_as(old, new) if old.format < GOLDEN_FORMAT <= new.format else new


def upgraded(old: str, fresh: str, *, passes: Callable[[str], bool]) -> str:
    """Return the text of a passing golden in the newest format, with its comment lines kept."""
    header, body = fresh.split("\n", 1)
    relabelled = HEADER.sub(header, old, count=1)
    if passes(relabelled):
        return relabelled
    comments = (line.strip() for line in old.split("\n") if line.lstrip().startswith("#"))
    return "\n".join([header, *(line for line in comments if not HEADER.match(line)), body])


def _without_waits(golden: Golden) -> Golden:
    def unbounded(tensors: tuple[TensorType, ...]) -> tuple[TensorType, ...]:
        return tuple(msgspec.structs.replace(tensor, bounds=None) for tensor in tensors)

    def plain(call: Collective) -> Collective:
        return msgspec.structs.replace(
            call,
            inputs=unbounded(call.inputs),
            outputs=unbounded(call.outputs),
            wait=0,
            asynchronous=False,
            batch=None,
            tag=0,
            scale=None,
            position=None,
        )

    # A golden's repeats unfold to the very same objects, each of which is converted once.
    distinct = {id(call): call for section in golden.sections for call in section.collectives}
    converted = {key: plain(call) for key, call in distinct.items()}
    sections = (
        replace(each, collectives=tuple(converted[id(call)] for call in each.collectives))
        for each in golden.sections
    )
    return replace(golden, sections=tuple(sections))


def _as_vague_as(old: Golden, new: Golden) -> Golden:
    """Return the new golden, with the old one's call wherever that only knew less about it."""
    sections: list[Section] = []
    for section in new.sections:
        # Ranks that now agree may have differed in what was not known of them.
        left = set(section.ranks or ())
        for before in old.sections:
            shared = left.intersection(left if before.ranks is None else before.ranks)
            calls = tuple(map(_vague_call, before.collectives, section.collectives))
            is_as_long = len(before.collectives) == len(section.collectives)
            if shared and is_as_long and calls != section.collectives:
                sections.append(replace(section, ranks=tuple(sorted(shared)), collectives=calls))
                left -= shared
        if left or section.ranks is None:
            sections.append(replace(section, ranks=tuple(sorted(left)) or None))
    return replace(new, sections=tuple(sections))


def _vague_call(old: Collective, new: Collective) -> Collective:
    if new.cause and new.cause.by == "DDP":  # Its waits in C++ were all put at the step's end.
        return msgspec.structs.replace(new, wait=old.wait)
    pairs = list(zip(old.inputs + old.outputs, new.inputs + new.outputs, strict=False))
    has_unknown = any(was.numel is None for was, _ in pairs) or None in sum(old.splits or (), ())
    same_count = (len(old.inputs), len(old.outputs)) == (len(new.inputs), len(new.outputs))
    if not (has_unknown and same_count and all(_could_be(*pair) for pair in pairs)):
        return new
    return msgspec.structs.replace(
        new, inputs=old.inputs, outputs=old.outputs, splits=old.splits, position=old.position
    )


def _could_be(old: TensorType, new: TensorType) -> bool:
    if (old.dtype, len(old.shape)) != (new.dtype, len(new.shape)):
        return False
    bounds = old.bounds or (None,) * len(old.shape)
    sizes = zip(old.values or old.shape, new.values or new.shape, bounds, strict=True)
    return all(
        was == now if was is not None else not (isinstance(now, int) and bound and now > bound)
        for was, now, bound in sizes
    )
