"""A loaded graph, as a list of calls that is run in plain Python, which Dynamo can trace."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Value:
    """Stands for an input, or for the result of an earlier call. Inputs are numbered first."""

    number: int


Call = tuple[Callable[..., object], list[object], Mapping[str, object]]


def as_function(calls: Sequence[Call], output: object, inputs: int) -> Callable[..., Any]:
    last_use = {
        number: index
        for index, (_, args, kwargs) in enumerate(calls)
        for number in _numbers([*args, *kwargs.values()])
    }
    spent: list[list[int]] = [[] for _ in calls]
    for number in last_use.keys() - _numbers(output):
        spent[last_use[number]].append(number)

    def run(*given: object) -> object:
        values = list(given)
        for (op, args, kwargs), numbers in zip(calls, spent, strict=True):
            named = {name: _filled(each, values) for name, each in kwargs.items()}
            values.append(op(*_filled(args, values), **named))
            for number in numbers:
                values[number] = None
        return _filled(output, values)

    vars(run).update(inputs=inputs, results=output)
    return run


def _numbers(argument: object) -> Iterator[int]:
    if isinstance(argument, Value):
        yield argument.number
    elif isinstance(argument, list | tuple):
        for item in argument:
            yield from _numbers(item)


def _filled(argument: Any, values: list[object]) -> Any:
    if isinstance(argument, Value):
        return values[argument.number]
    if type(argument) in (list, tuple):
        return type(argument)([_filled(item, values) for item in argument])
    return argument
