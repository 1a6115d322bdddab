"""How many tokens and samples a step takes in, for each GPU of the job."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from meshtrace.estimating.taping.tape import Start, Tape, TapeEntry, Tokens
from meshtrace.ir.layout import Layout


def batch_per_gpu(tapes: Mapping[int, Tape], layout: Layout) -> tuple[float | None, float | None]:
    """Return the tokens and the samples. Ranks that work on one batch together share it."""
    steps = {rank: tape.step(len(tape.boundaries) - 1) for rank, tape in sorted(tapes.items())}
    rank = max(steps, key=lambda each: _tokens(steps[each]))
    tokens, samples = _tokens(steps[rank])[1], tapes[rank].samples
    if tokens <= (samples or 0):  # One look-up for each sample, as of its class.
        tokens = 0
    sharing = _tensor_parallel(rank, steps[rank], layout, tokens or samples or 1)
    sharing *= _stages(rank, steps, layout)
    return tokens / sharing or None, (samples or 0) / sharing or None


def _tokens(step: Sequence[TapeEntry]) -> tuple[int, int]:
    """Return the rows of the largest embedding, and how many tokens the step looks up in it."""
    found = [each for each in step if type(each) is Tokens and each.place.phase == "forward"]
    counts = Counter[tuple[int, object]]()
    for each in [each for each in found if each.has_gradient] or found:
        counts[each.rows, each.place] += each.count
    return max(((rows, count) for (rows, _), count in counts.items()), default=(0, 0))


def _tensor_parallel(rank: int, step: Sequence[TapeEntry], layout: Layout, batch: int) -> int:
    """Return how many ranks add their activations up in the forward, and so have the same batch."""
    summed = Counter[tuple[int, ...]]()
    for call in (each.call for each in step if type(each) is Start):
        is_a_sum = call.kind in ("all_reduce", "reduce_scatter") and call.phase == "forward"
        if is_a_sum and call.module is not None and layout.knows(call):
            sizes = (each.numel or 0 for each in call.inputs if len(each.shape) > 1)
            summed[layout.members(call, rank)] += sum(sizes)
    groups = {members for members, size in summed.items() if size > batch}
    return math.prod(len(a) for a in groups if not any(set(a) < set(b) for b in groups))


def _stages(rank: int, steps: Mapping[int, Sequence[TapeEntry]], layout: Layout) -> int:
    """Return how many ranks pass the batch on to each other between their models' calls."""
    found, world = [rank], math.prod(layout.mesh.values())
    for own in found:
        for call in {each.call for each in steps.get(own, ()) if type(each) is Start}:
            is_between_models = not call.module or (call.cause and call.cause.by == "pipelining")
            if call.peer is None or not (is_between_models and layout.knows(call)):
                continue
            if len(members := layout.members(call, own)) < world:
                return len(members)
            if members[call.peer] not in found:
                found.append(members[call.peer])
    return len(found)
