"""The values that ``--vary`` tries, and which of them need not be run."""

import itertools
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from meshtrace.errors import UsageError
from meshtrace.ir.estimates import Estimate

MAX_VARIANTS = 256
#: A smaller rise in memory from one value to the next is no trend.
_LEAST_RISE = 1.02
Values = dict[str, str]


def parse_choices(flags: Sequence[str]) -> dict[str, list[str]]:
    """
    >>> parse_choices(["B=8, 1,8", "AC=,--checkpoint"])
    {'B': ['1', '8'], 'AC': ['', '--checkpoint']}
    """
    choices: dict[str, list[str]] = {}
    for flag in flags:
        if not (pair := re.fullmatch(r"\s*(\w+)\s*=(.+)", flag, re.DOTALL)):
            raise UsageError(f"--vary takes NAME=A,B,..., such as BATCH=1,2,4; got {flag!r}")
        if pair[1] in choices:
            raise UsageError(f"--vary {pair[1]} is given twice; list all its values at once")
        values = list(dict.fromkeys(each.strip() for each in pair[2].split(",")))
        choices[pair[1]] = sorted(values, key=int) if all(map(_is_a_count, values)) else values
    if (count := math.prod(map(len, choices.values()))) > MAX_VARIANTS:
        raise UsageError(f"--vary gives {count:,} runs, and the limit is {MAX_VARIANTS}")
    return choices


def _is_a_count(text: str) -> bool:
    return re.fullmatch(r"[0-9]{1,18}", text) is not None


def variants_of(choices: Mapping[str, Sequence[str]], command: Sequence[str]) -> list[Values]:
    for name in choices:
        if not any(f"{{{name}}}" in word for word in command):
            raise UsageError(
                f"--vary {name} has nothing to fill in: write {{{name}}} in the command"
            )
    if unfilled := [w for w in command if re.fullmatch(r"\{\w+\}", w) and w[1:-1] not in choices]:
        raise UsageError(
            f"{unfilled[0]} in the command has no values: add --vary {unfilled[0][1:-1]}=A,B"
        )
    return [dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())]


def filled(command: Sequence[str], values: Values) -> tuple[str, ...]:
    """Return the command with the values in it. A whole word may become several words, or none.

    >>> filled(["run", "--n={N}", "{AC}", "{X}", "${HOME}"], {"N": "2", "AC": "--ac full", "X": ""})
    ('run', '--n=2', '--ac', 'full', '${HOME}')
    """
    words: list[str] = []
    for word in command:
        text = re.sub(r"\{(\w+)\}", lambda name: values.get(name[1], name[0]), word)
        try:
            words += shlex.split(text) if word in (f"{{{n}}}" for n in values) else [text]
        except ValueError as error:
            raise UsageError(f"cannot read the value {text!r} of --vary: {error}") from None
    return tuple(words)


class Hopeless(NamedTuple):
    """A smaller value of this name has not fitted, and took more memory than the one before it."""

    name: str
    value: str
    estimate: Estimate


def why_hopeless(values: Values, measured: Sequence[tuple[Values, Estimate]]) -> Hopeless | None:
    for name in (name for name, value in values.items() if _is_a_count(value)):
        line = [
            (int(theirs[name]), estimate)
            for theirs, estimate in measured
            if theirs | {name: values[name]} == values and _is_a_count(theirs[name])
            if int(theirs[name]) < int(values[name])
        ]
        if len(line) > 1:
            (_, before), (value, last) = sorted(line, key=lambda each: each[0])[-2:]
            is_too_much = any(each.needed_bytes > last.capacity_bytes for each in last.ranks)
            if is_too_much and last.peak_bytes > before.peak_bytes * _LEAST_RISE:
                return Hopeless(name, str(value), last)
    return None
