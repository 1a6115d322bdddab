"""A rule about collectives or memory, written as a short sentence."""

import re
from collections.abc import Sequence
from typing import Literal

import msgspec

from meshtrace.errors import UsageError, require_one_of
from meshtrace.ir.collective import KINDS, PHASES
from meshtrace.ir.finding import ALLOWABLE_ERRORS, ERROR_CODES, WARNING_CODES
from meshtrace.ir.rules import Rule

_UNITS = {
    "B": 1,
    **{f"{prefix}iB": 1024**power for power, prefix in enumerate("KMGT", 1)},
    **{f"{prefix}B": 1000**power for power, prefix in enumerate("KMGT", 1)},
}
_RULE = re.compile(
    r"(?:no|(?P<bound>at most|at least|exactly) (?P<number>\d{1,18}(?:\.\d{1,9})?)"
    r" ?(?P<unit>[KMGT]?i?B\b)?)"
    r"(?: ?(?:of )?(?!(?:over|in)\b)(?P<kind>\w+))?(?P<filters>(?: (?:over|in each|in) \S+)*)"
)
#: The ``kind`` of a budget for what the caching allocator reserves.
MEMORY = "memory"
_EXAMPLES = (
    "'no all_gather over dp in forward', 'at most 2 GiB over tp' or "
    "'exactly 2 all_reduces in each layer'"
)


class Budget(msgspec.Struct, frozen=True, kw_only=True):
    text: str
    bound: Literal["at most", "at least", "exactly"]
    amount: int
    in_bytes: bool
    kind: str | None = None
    axis: str | None = None
    phase: str | None = None
    module: str | None = None
    #: A module pattern, or "layer": the rule holds for each module that it matches.
    each: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Budget":
        """
        >>> budget = Budget.parse("at most 1.5 KiB over tp in backward")
        >>> budget.amount, budget.axis, budget.phase
        (1536, 'tp', 'backward')
        """
        rule = _RULE.fullmatch(" ".join(text.split())) if isinstance(text, str) else None
        if not rule or ("." in (rule["number"] or "") and not rule["unit"]):
            raise UsageError(f"cannot read the budget {text!r}; write one like {_EXAMPLES}")
        require_one_of("unit", rule["unit"] or "B", _UNITS)
        kind = (rule["kind"] or "collective").removesuffix("s")
        require_one_of("kind", kind, (*KINDS, "collective", MEMORY))
        if kind == MEMORY and (rule["filters"] or not rule["unit"] or rule["bound"] != "at most"):
            raise UsageError(f"cannot read {text!r}; write one like 'at most 70 GiB of memory'")
        filters: dict[str, str] = {}
        for word, value in re.findall(r"(over|in each|in) (\S+)", rule["filters"]):
            field = {"over": "axis", "in each": "each"}.get(
                word, "phase" if value in PHASES else "module"
            )
            if filters.setdefault(field, value) != value:
                raise UsageError(f"the budget {text!r} has two of one filter; write two budgets")
        return cls(
            text=rule[0],
            bound=rule["bound"] or "at most",  # type: ignore[arg-type]
            amount=int(float(rule["number"] or 0) * _UNITS[rule["unit"] or "B"]),
            in_bytes=bool(rule["unit"]),
            kind=None if kind == "collective" else kind,
            **filters,
        )

    def allows(self, amount: int) -> bool:
        too_many = amount > self.amount and self.bound != "at least"
        return not too_many and not (amount < self.amount and self.bound != "at most")


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    """Which warnings to drop or to make errors, and the budgets to keep."""

    allow: tuple[str, ...] = ()
    forbid: tuple[str, ...] = ()
    budgets: tuple[str, ...] = ()

    @classmethod
    def of(cls, allow: Sequence[str], forbid: Sequence[str], budgets: Sequence[str]) -> "Policy":
        """A single rule may stand without its list."""
        given = {"allow": allow, "forbid": forbid, "budgets": budgets}
        return cls(**{k: (v,) if isinstance(v, str) else tuple(v) for k, v in given.items()})

    def check(self) -> "Policy":
        for text in (*self.allow, *(text for text in self.forbid if text not in ERROR_CODES)):
            require_one_of("warning", Rule.parse(text).code, (*WARNING_CODES, *ALLOWABLE_ERRORS))
        for text in self.budgets:
            Budget.parse(text)
        return self
