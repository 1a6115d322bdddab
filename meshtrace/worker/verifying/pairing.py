"""Which of the reference's tensors each of a rank's is, by what they hold when training starts.

Names alone would not do: a stage of a pipeline numbers its layers from 0, and a reference may wrap
its model otherwise.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch

from meshtrace.worker.verifying.job_rank import History


class Whole(NamedTuple):
    """A ``History`` of all of the reference's ranks together."""

    kind: Literal["weight", "buffer"]
    module: str | None
    values: dict[int, torch.Tensor]
    gradients: dict[int, torch.Tensor | None]


def pair_tensors(ours: Mapping[str, History], theirs: Mapping[str, Whole]) -> dict[str, str]:
    weights = [name for name, each in ours.items() if each.kind == "weight"]
    pairs = {name: name for name in weights if _start_equal(ours[name], theirs.get(name))}
    if any(name not in pairs and ours[name].module is not None for name in weights):
        pairs = _by_content([(name, ours[name]) for name in weights], theirs)
    modules = {ours[name].module: theirs[other].module for name, other in pairs.items()}
    for name, history in ours.items():
        if history.kind == "buffer":
            module = modules.get(history.module, history.module)
            other = f"{module}.{name.rpartition('.')[2]}".lstrip(".")
            # One that starts otherwise is a rank's own by design, as are its positions in a text.
            pairs |= {name: other} if _start_equal(history, theirs.get(other)) else {}
    return pairs


def _start_equal(ours: History, theirs: Whole | None) -> bool:
    if theirs is None or ours.kind != theirs.kind:
        return False
    part, whole = ours.values[0], theirs.values[0]
    if (part.shape, part.values.dtype) != (whole.shape, whole.dtype):
        return False
    return torch.equal(part.values, part.cut_from(whole))


def _by_content(ours: list[tuple[str, History]], theirs: Mapping[str, Whole]) -> dict[str, str]:
    """A weight of zeros is like many, so it keeps its distance from the nearest unique one."""
    names = list(theirs)
    alike = [
        [place for place, name in enumerate(names) if _start_equal(history, theirs[name])]
        for _, history in ours
    ]
    sure = {place: found[0] for place, found in enumerate(alike) if len(found) == 1} or {0: 0}
    pairs = {}
    for place, found in enumerate(alike):
        anchor = min(sure, key=lambda each: abs(each - place))
        if found:
            due = sure[anchor] + place - anchor
            pairs[ours[place][0]] = names[min(found, key=lambda each: abs(each - due))]
    return pairs
