"""Try a rule's rows on sample inputs, in one process: split, run each part, join, compare."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from meshtrace._torch.dispatch import OpOverload, pytree
from meshtrace.errors import UsageError
from meshtrace.sharding.rows import Row, RowItem
from meshtrace.sharding.rules import Op, Rows, Rule, TensorInfo, active, is_foreach, overload_of

_REPLICATE = RowItem("R")
_PARTIALS = [RowItem("P", reduction=name) for name in ("sum", "avg", "max", "min")]
_REDUCERS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "avg": lambda a, b: (a + b) / 2,
    "max": torch.maximum,
    "min": torch.minimum,
    "product": torch.mul,
}
_MAX_CANDIDATES = 5000
#: For each way to split the inputs and for each output, the results of the two halves.
_Trials = list[list[tuple[torch.Tensor, ...]]]


@dataclass(frozen=True, slots=True)
class RuleReport:
    """What ``check_rule`` found. It is true if there are rows and each was tried and is right.

    Attributes:
        op: The op's name.
        right: The rows that hold.
        wrong: Each wrong row, and what went wrong.
        untried: The rows that these samples are too small to try.
        missing: The rows that hold for these samples, and that the rule lacks.

    Example:
        >>> x = torch.arange(1.0, 5.0)
        >>> report = meshtrace.sharding.check_rule(torch.ops.aten.sum, x, rows=["S(0) -> R"])
        >>> bool(report), report.wrong
        (False, {'S(0) -> R': 'output 0 is P, not R'})
    """

    op: str
    right: list[str]
    wrong: dict[str, str]
    untried: list[str]
    missing: list[str]

    def __bool__(self) -> bool:
        return bool(self.right) and not self.wrong and not self.untried

    def __repr__(self) -> str:
        lines = [f"{self.op}: {len(self.right)} right, {len(self.wrong)} wrong"]
        lines += [f"  wrong    {row}: {why}" for row, why in self.wrong.items()]
        lines += [
            f"  untried  {row}: a sharded dimension needs a size of 2 or more"
            for row in self.untried
        ]
        return "\n".join(lines + [f"  missing  {row}" for row in self.missing])


def _split(tensor: torch.Tensor, entry: RowItem, noise: torch.Generator) -> Sequence[torch.Tensor]:
    if entry.kind == "R":
        return tensor, tensor
    if entry.kind == "S":
        return tensor.chunk(2, entry.dim)
    shift = torch.randint(1, 4, tensor.shape, generator=noise).to(tensor.dtype)
    if tensor.is_floating_point() and tensor.numel():
        shift = shift * (tensor.abs().mean().nan_to_num(0, 0, 0) or 1)
    if entry.reduction == "product":
        return tensor * 2, tensor / 2
    if entry.reduction in ("sum", "avg"):
        return tensor - shift, shift if entry.reduction == "sum" else tensor + shift
    losing = tensor - shift if entry.reduction == "max" else tensor + shift
    first = torch.rand(tensor.shape, generator=noise) < 0.5
    return torch.where(first, tensor, losing), torch.where(first, losing, tensor)


def _close(got: torch.Tensor, expected: torch.Tensor) -> bool:
    tolerance = 1e-4 if expected.dtype.to_real().itemsize >= 4 else 3e-2
    if got.shape != expected.shape:
        return False
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return bool((got == expected).all())
    scale = float(expected.abs().nan_to_num(0, 0, 0).mean())
    return bool(
        torch.allclose(
            got, expected, rtol=tolerance, atol=tolerance * scale + 1e-30, equal_nan=True
        )
    )


def _joins_to(parts: Sequence[torch.Tensor], entry: RowItem, expected: torch.Tensor | None) -> bool:
    if expected is None or entry.kind == "_":
        return expected is None and entry.kind == "_"
    if entry.kind == "S":
        fits = entry.dim < expected.ndim and expected.shape[entry.dim] > 1
        return fits and all(map(_close, parts, expected.chunk(2, entry.dim)))
    if entry.kind == "R":
        return all(_close(part, expected) for part in parts)
    if expected.is_complex() and entry.reduction in ("max", "min"):
        return False
    same_shape = parts[0].shape == parts[1].shape
    return same_shape and _close(_REDUCERS[entry.reduction](*parts), expected)


class _Experiment:
    def __init__(self, op: OpOverload, args: Sequence[object], kwargs: dict[str, object]) -> None:
        self.op = op
        self.leaves, self.structure = pytree.tree_flatten((tuple(args), kwargs))
        self.tensors = [leaf.detach() for leaf in self.leaves if torch.is_tensor(leaf)]
        if op.namespace == "aten":  # Rounding in 16 bits would blur right and wrong.
            self.tensors = [
                t.float() if t.is_floating_point() and t.itemsize < 4 else t for t in self.tensors
            ]
        #: An op that returns nothing is judged by what becomes of its inputs.
        self.only_mutates = not op._schema.returns and not is_foreach(op)
        self.expected = self.call(self.tensors)

    def call(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        copies = [tensor.clone() for tensor in tensors]
        fresh = iter(copies)
        leaves = [next(fresh) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        result = self.op(*args, **kwargs)
        if result is None:
            return copies if self.only_mutates else copies[:1]
        return list(result) if isinstance(result, list | tuple) else [result]

    def can_split(self, inputs: Sequence[RowItem]) -> bool:
        pairs = zip(self.tensors, inputs, strict=True)
        return all(entry.kind != "S" or tensor.shape[entry.dim] > 1 for tensor, entry in pairs)

    def outputs(self, inputs: Sequence[RowItem]) -> _Trials:
        """For each of a few ways to split, each output's two parts."""
        noise = torch.Generator().manual_seed(0)
        trials = []
        for _ in range(4 if any(entry.kind == "P" for entry in inputs) else 1):
            halves = [
                _split(t, entry, noise) for t, entry in zip(self.tensors, inputs, strict=True)
            ]
            trials.append(list(zip(*map(self.call, zip(*halves, strict=True)), strict=True)))
        return trials

    def holds(self, trials: _Trials, index: int, entry: RowItem) -> bool:
        return all(_joins_to(trial[index], entry, self.expected[index]) for trial in trials)

    def fault(self, row: Row) -> str | None:
        try:
            trials = self.outputs(row.inputs)
        except Exception as error:
            return f"the op fails on the shards: {str(error).splitlines()[0]}"
        for index, entry in enumerate(row.inputs if self.only_mutates else row.outputs):
            if not self.holds(trials, index, entry):
                truth = self.placement_of(trials, index)
                what = f"{truth}, not {entry}" if truth else f"not {entry}, nor any other placement"
                return f"output {index} is {what}"
        return None

    def placement_of(self, trials: _Trials, index: int) -> RowItem | None:
        dims = range(getattr(self.expected[index], "ndim", 0))
        candidates = (RowItem("_"), _REPLICATE, *(RowItem("S", dim) for dim in dims), *_PARTIALS)
        return next((entry for entry in candidates if self.holds(trials, index, entry)), None)

    def valid_rows(self) -> Iterator[Row]:
        choices = [
            [
                _REPLICATE,
                *(RowItem("S", d) for d in range(t.ndim)),
                *_PARTIALS * t.is_floating_point(),
            ]
            for t in self.tensors
        ]
        # Where there are too many to try, those that treat all inputs alike come first.
        alike = [
            (entry,) * len(choices) for entry in choices[0] if all(entry in c for c in choices)
        ]
        others = itertools.islice(itertools.product(*choices), _MAX_CANDIDATES)
        for inputs in dict.fromkeys([*alike, *others]):
            if set(inputs) == {_REPLICATE} or not self.can_split(inputs):
                continue
            try:
                trials = self.outputs(inputs)
            except Exception:
                continue
            outputs = [self.placement_of(trials, index) for index in range(len(self.expected))]
            if self.only_mutates:
                yield from [Row(inputs, ())] * (tuple(outputs) == inputs)
            elif None not in outputs:
                yield Row(inputs, tuple(filter(None, outputs)))


def check_rule(
    op: Op, *sample_args: object, rows: Rows | None = None, **sample_kwargs: object
) -> RuleReport:
    """Try a rule in this process: split the samples, run the op on each part, and compare.

    Args:
        op: An ATen op or a custom op.
        *sample_args: The op's arguments, with plain tensors of varied values.
        rows: The rows to check; by default those from ``register_rule``.
        **sample_kwargs: The op's keyword arguments.

    Returns:
        A report, which can be asserted.

    Example:
        >>> a, b = torch.randn(4, 6), torch.randn(6, 8)
        >>> assert meshtrace.sharding.check_rule(torch.ops.aten.mm, a, b, rows=["S(1), S(0) -> P"])
    """
    op = overload_of(op)
    rule = active.get(op) or Rule(op, ()) if rows is None else Rule(op, rows)
    args, kwargs = sample_args, sample_kwargs
    if not any(map(torch.is_tensor, pytree.tree_leaves((args, kwargs)))):
        raise UsageError(f"check_rule needs sample arguments for {op}, with plain tensors")
    described = args
    if is_foreach(op):
        args = tuple(arg[:1] if isinstance(arg, list | tuple) else arg for arg in args)
        described = tuple(arg[0] if isinstance(arg, list | tuple) else arg for arg in args)
    rule_rows = rule.rows_for(
        *pytree.tree_map_only(
            torch.Tensor, lambda t: TensorInfo(t.shape, t.dtype), (described, kwargs)
        )
    )
    experiment = _Experiment(op, args, kwargs)
    faults = {row: experiment.fault(row) for row in rule_rows if experiment.can_split(row.inputs)}
    covered = {row.inputs for row, fault in faults.items() if fault is None}
    return RuleReport(
        str(op),
        right=[str(row) for row, fault in faults.items() if fault is None],
        wrong={str(row): fault for row, fault in faults.items() if fault},
        untried=[str(row) for row in rule_rows if row not in faults],
        missing=[str(row) for row in experiment.valid_rows() if row.inputs not in covered],
    )
