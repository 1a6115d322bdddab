"""What to do about errors whose own message does not say."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from meshtrace._torch.frames import DTENSOR_DECOMPOSITIONS


class Diagnosis(NamedTuple):
    """What went wrong in the user's terms, if torch's message does not say, and what to do."""

    cause: str | None
    fix: str | None


_READS_A_VALUE = (
    r"DataDependentOutputException|DynamicOutputShapeException|GuardOnDataDependentSymNode"
    r"|\.numpy\(\) is not supported for tensor subclasses|data pointer of .*FakeTensor"
    r"|unsupported format string passed to (Sym|FakeTensor)|valid indices \(got Sym"
)
_NEEDS_A_GPU = (
    r"Torch not compiled with CUDA|No CUDA GPUs|no NVIDIA driver|no attribute '_cuda_"
    r"|Cannot re-initialize CUDA"
)
_ADVICE: dict[str, str | Diagnosis] = {
    _READS_A_VALUE: Diagnosis(
        "this code reads a tensor's value, and a compiler's fake tensors have none",
        "Pass in what the value decides, or {real tensors}. "
        "If the value comes from a collective, trace with --real.",
    ),
    r"got mixed torch.Tensor and DTensor": Diagnosis(
        "an op got both a DTensor and a plain tensor",
        "If the plain one is the same on every rank, wrap it with DTensor.from_local(x, mesh).",
    ),
    r"Cannot unflatten unevenly sharded": Diagnosis(
        "a view splits a sharded dimension, and its first part does not divide by the mesh axis",
        "Choose a number of heads or groups that the axis divides, or redistribute first.",
    ),
    r"cannot reserve addresses for": (
        "Weights take virtual address space, though no memory. If the size is right, lift the "
        "limit of `ulimit -v`, and see that the sysctl vm.overcommit_memory is not 2."
    ),
    r"Mixing fake modes": (
        "torch cannot carry a fake tensor from one compiled region to the next here, as happens "
        "after a graph break that follows a row-parallel embedding. Remove the break, or "
        "redistribute the embedding's partial result before it."
    ),
    r"Tensor' object has no attribute '_local_tensor'": (
        "If a compiled region is given the pending result of a collective, as after a row-parallel "
        "embedding, torch hands back a gradient of the wrong type. Pass x.clone(), which "
        "waits{or whole}."
    ),
    r"Node tangents_\d+ was invalid, but is output": (
        "torch fails so when an op has run eagerly on one slice of a mesh and is then compiled on "
        'an equal one. Slice once, as in tp = mesh["tp"], and use that everywhere.'
    ),
    r"_scaled_dot_product_flash_attention_for_cpu": (
        "DTensor has no rule for the CPU's attention kernel, so {a GPU}."
    ),
    _NEEDS_A_GPU: "{where GPUs are}",
    r"does not have a sharding strategy": "meshtrace.sharding.register_rule can give the op one.",
    r"InternalTorchDynamoError.*A view was created in no_grad mode": (
        "This torch fails so on GPUs too, where Dynamo meets a slice of a weight after a graph "
        "break. Slice weight.detach() instead, or do not compile this function."
    ),
    r"PREMUL_SUM with Gloo": (
        "gloo has no such reduction. On FSDP modules, set_force_sum_reduction_for_comms(True) "
        "avoids it; or {no replicas}."
    ),
    r"Trying to backward through the graph a second time": ("{own backward}"),
}


def _text_of(errors: Iterable[BaseException]) -> str:
    return "\n".join(f"{type(error).__name__}: {error}" for error in errors)


def advice_for(errors: Iterable[BaseException]) -> Diagnosis:
    """Return the advice for an exception and its causes.

    torch tells its faults apart by text alone.
    """
    text = _text_of(errors)
    found = next((advice for sign, advice in _ADVICE.items() if re.search(sign, text)), None)
    return found if isinstance(found, Diagnosis) else Diagnosis(None, found)


def advice_for_stack(files: Iterable[str]) -> str | None:
    """Return the advice for a rank that was stopped in these files."""
    if not any(map(DTENSOR_DECOMPOSITIONS.holds, files)):
        return None
    return (
        "DTensor has no rule for this op, and is trying every placement of its parts. For "
        "attention, {a GPU}; otherwise see sharding.register_rule."
    )
