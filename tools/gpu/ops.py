"""What `cuda` answers to torch's own samples of each op: an error, or its results' layouts.

Each sample is also given under autocast, with a backward, with its operands in two dtypes, and on
two devices. The lines of output are JSON: a call, and its answer.
"""

import argparse
import itertools
import json
import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool)
SAMPLES, LOOKED_AT = 2, 12
#: A GPU compiles each of these for seconds, or their samples cannot be made on the CPU.
LEFT_OUT = ("special.", "jiterator", "sparse", "torch.", "_scaled_mm")
Change = Callable[[torch.Tensor, int], torch.Tensor]


def described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)}{value.stride()}"
    if isinstance(value, list | tuple):
        return [described(each) for each in value]
    if isinstance(value, dict):
        return {key: described(each) for key, each in value.items()}
    return type(value).__name__ if callable(value) else repr(value)


def layout(tensor: torch.Tensor) -> str:
    """Only the order of the strides is compared, and not that of dimensions of one element."""
    dims = [dim for dim in range(tensor.dim()) if tensor.size(dim) > 1]
    order = sorted(dims, key=lambda dim: -tensor.stride(dim)) if tensor.numel() else dims
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{tensor.device.type} {dtype} {list(tensor.shape)}" + f" {order}" * (order != dims)


def samples_of(op: Any) -> list[Any]:
    """Return the samples with the most operands, made on the CPU so that both sides get them."""
    takes = op.supported_dtypes("cpu")
    if (
        dtype := next((each for each in (torch.float32, torch.int64) if each in takes), None)
    ) is None:
        return []
    found = []
    for each in itertools.islice(op.sample_inputs("cpu", dtype), LOOKED_AT):
        given = (each.input, each.args, each.kwargs)
        tensors = [leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)]
        if tensors and all(t.layout is torch.strided and t.numel() for t in tensors):
            found.append((len(tensors), min(t.dim() for t in tensors), given, dtype))
    return [each[2:] for each in sorted(found, key=lambda each: each[:2])[-SAMPLES:]]


def variants(main: torch.dtype, tensors: list[torch.Tensor]) -> Iterator[tuple[str, Change]]:
    def cast(dtype: torch.dtype, applies: Callable[[int], bool] = lambda place: True) -> Change:
        return lambda t, place: (t.to(dtype) if t.dtype is main and applies(place) else t).cuda()

    for dtype in DTYPES:
        yield str(dtype).removeprefix("torch."), cast(dtype)
    yield "float8", cast(torch.float8_e4m3fn)
    for start in ("", "autocast ", "deterministic "):
        yield f"{start}backward", cast(torch.float32)
    yield "backward bfloat16", cast(torch.bfloat16)
    yield "autocast float32", cast(torch.float32)
    yield "autocast bfloat16", cast(torch.bfloat16)
    if sum(each.dtype is main for each in tensors) > 1:
        for start in ("", "autocast "):
            yield f"{start}first bfloat16", cast(torch.bfloat16, lambda place: place == 0)
            yield f"{start}others bfloat16", cast(torch.bfloat16, lambda place: place > 0)
        yield "others float64", cast(torch.float64, lambda place: place > 0)
        yield "others int64", cast(torch.int64, lambda place: place > 0)
    if main is not torch.int64 and any(each.dtype is torch.int64 for each in tensors):
        for name, dtype in (("int32", torch.int32), ("float32", torch.float32)):
            yield (
                f"indices {name}",
                lambda t, _, to=dtype: t.to("cuda", to if t.dtype is torch.int64 else None),
            )
    for only in range(min(len(tensors), 3)) if len(tensors) > 1 else ():
        yield (
            f"operand {only} on the cpu",
            lambda t, place, only=only: t.clone() if place == only else t.cuda(),
        )


def answer(op: Any, given: Any, name: str, change: Change, one: torch.Tensor | None) -> str:
    places = itertools.count()

    def prepared(tensor: torch.Tensor) -> torch.Tensor:
        tensor = change(tensor.detach(), next(places))
        if tensor.is_floating_point() and one is not None and tensor.itemsize > 1:
            tensor.mul_(one)
        return tensor.requires_grad_(tensor.is_floating_point() and "backward" in name)

    with torch.no_grad():
        first, args, kwargs = tree_map_only(torch.Tensor, prepared, given)
    if "device" in kwargs:
        kwargs["device"] = "cuda"
    torch.use_deterministic_algorithms(name.startswith("deterministic"))
    try:
        with torch.autocast("cuda", torch.bfloat16, enabled=name.startswith("autocast")):
            results = dense_in(op.op(first, *args, **kwargs))
        if learning := [each for each in results if each.requires_grad]:
            torch.autograd.backward(learning, [torch.ones_like(each) for each in learning])
    except Exception as error:
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:160]}"
    finally:
        torch.use_deterministic_algorithms(False)
    return "= " + ", ".join(map(layout, results))


def dense_in(result: object) -> list[torch.Tensor]:
    tensors = (each for each in tree_leaves(result) if isinstance(each, torch.Tensor))
    return [each for each in tensors if each.layout is torch.strided]


def calls(ops: list[Any]) -> Iterator[tuple[str, Callable[..., str]]]:
    for op in ops:
        for given, main in samples_of(op):
            sample = f"{zlib.crc32(json.dumps(described(given)).encode()):08x}"
            tensors = [each for each in tree_leaves(given) if isinstance(each, torch.Tensor)]
            for name, change in variants(main, tensors):
                yield (
                    f"{op.full_name} | {sample} | {name}",
                    partial(answer, op, given, name, change),
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=int, nargs=2, default=(0, 1), metavar=("THIS", "OF"))
    parser.add_argument("--skip", type=int, default=0, help="leave the first calls out")
    parser.add_argument("--only", nargs="+", metavar="OP")
    parser.add_argument("--weights", action="store_true", help="make floats blank in a trace")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    ops = [op for op in op_db if not options.only or op.full_name in options.only]
    ops = [op for op in ops if not op.name.startswith(LEFT_OUT)]
    one = torch.nn.Parameter(torch.ones(())) if options.weights else None
    for call, ask in itertools.islice(
        calls(ops[options.share[0] :: options.share[1]]), options.skip, None
    ):
        found = ask(one)
        torch.cuda.synchronize()  # It raises if a kernel has asserted, and CUDA is then lost.
        print(json.dumps([call, found]), flush=True)
    torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]).step()  # A trace wants a step.


if __name__ == "__main__":
    main()
