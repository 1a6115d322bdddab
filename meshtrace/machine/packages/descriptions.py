"""Telling the user how to describe a kernel that we do not know. This loads no torch."""

import re
from collections.abc import Mapping, Sequence

#: These send tensors between GPUs by themselves, past torch's process groups.
SENDS_PAST_TORCH = re.compile(r"deep_ep\w*|pplx_kernels|nvshmem\w*|mscclpp|nixl|flux|uccl")
_FOR_A_KERNEL = "return torch.empty_like({0})  # the shapes and dtypes of its results are enough"
_FOR_TRAFFIC = (
    "received = torch.empty_like({0})  # what this rank receives",
    "torch.distributed.all_to_all_single(received, {0}, group=group)  # what the kernel sends",
    "return received",
)
_IN_A_CLASS = (
    "the same weights, and a forward that gives the right shapes",
    "each method calls torch.distributed.all_to_all_single on what the kernel sends",
)
_MOST_SHOWN = 4


def how_to_describe(module: str, functions: Sequence[str] | Mapping[str, Sequence[str]]) -> str:
    """Return the lines of a module that would stand in for some functions, and where it goes.

    ``functions`` may give each function's parameters.
    """
    is_traffic = SENDS_PAST_TORCH.fullmatch(module.partition(".")[0])
    lines = ["import torch"]
    for name in list(functions or ["the_function"])[:_MOST_SHOWN]:
        if name[0].isupper():
            lines += [
                f"class {name}{'' if is_traffic else '(torch.nn.Module)'}:",
                f"    ...  # {_IN_A_CLASS[bool(is_traffic)]}",
            ]
            continue
        known = functions.get(name) if isinstance(functions, Mapping) else None
        parameters = known or ["x", *["group=None"] * bool(is_traffic), "*args", "**kwargs"]
        body = _FOR_TRAFFIC if is_traffic else (_FOR_A_KERNEL,)
        lines += [f"def {name}({', '.join(parameters)}):"]
        lines += (f"    {line.format(parameters[0])}" for line in body)
    what = "Its traffic passes torch by. To describe that" if is_traffic else "To describe it"
    file = f"{module.replace('.', '/')}.py"
    code = "".join(f"\n      {line}" for line in lines)
    return f"{what}, put lines like these in {file}, in a folder that PYTHONPATH names:{code}"
