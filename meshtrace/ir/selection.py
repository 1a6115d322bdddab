"""A filtered run of collectives."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from meshtrace.errors import UsageError, require_one_of
from meshtrace.ir.budget import MEMORY, Budget
from meshtrace.ir.collective import KINDS, PHASES, Collective
from meshtrace.ir.cost import Costs, format_bytes
from meshtrace.ir.modules import module_matcher, module_pattern
from meshtrace.ir.notation import explain_schedule

#: A layer is the outermost module whose name ends in a number.
_LAYER = re.compile(r"(?:[^.]+\.)*?\d+(?=\.|$)")
_MAX_LINES = 60


class Selection(list[Collective]):
    """A list of collectives that prints them, so that a failed assertion shows what ran.

    Example:
        >>> calls = trace.collectives()
        >>> len(calls), calls.bytes, calls.costs.by("axis")
        (2, 256, {('tp',): Cost(calls=2, bytes=256)})
    """

    def __init__(
        self,
        collectives: Iterable[Collective],
        mesh: Mapping[str, int],
        modules: Sequence[str] = (),
    ) -> None:
        super().__init__(collectives)
        self.mesh, self.modules = mesh, modules

    def where(
        self,
        kind: str | None = None,
        axis: str | None = None,
        phase: str | None = None,
        module: str | None = None,
    ) -> "Selection":
        """Filter further.

        Args:
            kind: Such as ``"all_gather"``.
            axis: A mesh axis that the group spans.
            phase: ``"forward"``, ``"backward"`` or ``"update"``.
            module: A module and all below it; ``*`` stands for one part of a name.

        Raises:
            UsageError: If a filter is misspelt, since it would match nothing.

        Example:
            >>> len(trace.collectives().where(phase="backward"))
            1
        """
        for what, value, valid in (
            ("kind", kind, KINDS),
            ("mesh axis", axis, self.mesh),
            ("phase", phase, PHASES),
        ):
            if value is not None:
                require_one_of(what, value, valid)
        inside = module_matcher(module or "")
        known = (*self.modules, *(call.module or "" for call in self))
        if module and self.modules and not any(map(inside.match, known)):
            require_one_of("module", module, dict.fromkeys(map(module_pattern, self.modules)))
        return Selection(
            (
                call
                for call in self
                if kind in (None, call.kind)
                and phase in (None, call.phase)
                and (axis is None or axis in call.axes)
                and inside.match(call.module or "")
            ),
            self.mesh,
            [name for name in self.modules if inside.match(name)],
        )

    @property
    def costs(self) -> Costs:
        """The calls and bytes: in ``total``, and ``by()`` axis, kind, phase or module."""
        return Costs(self, self.mesh)

    @property
    def bytes(self) -> int:
        """What this rank sends in these collectives."""
        return self.costs.total.bytes

    def assert_budget(self, rule: str) -> None:
        """Assert that these collectives keep to a budget.

        Args:
            rule: Such as ``"at most 2 GiB"`` or ``"exactly 2 in each layer"``.

        Raises:
            AssertionError: If they do not. It lists the collectives.

        Example:
            >>> trace.collectives(axis="tp").assert_budget("at most 1 KiB")
        """
        __tracebackhide__ = True
        if breaches := [text for text, _ in self.breaches(Budget.parse(rule))]:
            raise AssertionError("\n".join(breaches))

    def assert_none(self) -> None:
        """Assert that there are no collectives, and list them if there are.

        Example:
            >>> trace.collectives(axis="dp").assert_none()
        """
        __tracebackhide__ = True
        self.assert_budget("no collectives")

    def breaches(self, budget: Budget) -> Iterator[tuple[str, str | None]]:
        """Return find the ways in which these collectives break a budget."""
        if budget.kind == MEMORY:
            raise UsageError(f'"{budget.text}" is not about collectives; put it in budgets=[...]')
        known = (*self.modules, *dict.fromkeys(call.module or "" for call in self))
        for what, name, fits in (
            ("mesh axis", budget.axis, budget.axis in self.mesh),
            ("module", budget.module, any(map(module_matcher(budget.module or "").match, known))),
        ):
            if name is not None and not fits:
                yield f'"{budget.text}" cannot be checked: there is no {what} {name!r}', None
                return
        chosen = self.where(budget.kind, budget.axis, budget.phase, budget.module)
        parts = {"": chosen} if budget.each is None else chosen._split(budget.each, known)
        if not parts:
            yield f'"{budget.text}" cannot be checked: no module is a {budget.each!r}', None
        wrong: dict[str, list[str]] = {}
        for name, part in parts.items():
            amount = part.bytes if budget.in_bytes else len(part)
            if budget.in_bytes and part.costs.incomplete:
                wrong.setdefault("a size that depends on data", []).append(name)
            elif not budget.allows(amount):
                found = (
                    f"{format_bytes(amount)} ({amount:,} bytes)"
                    if budget.in_bytes
                    else f"{amount:,}"
                )
                wrong.setdefault(found, []).append(name)
        for found, names in wrong.items():
            part = parts[names[0]]
            more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
            where = f" in {names[0]}{more}" if names[0] else ""
            listed = explain_schedule(part) if part else []
            listed[_MAX_LINES:] = ["  and more"] if len(listed) > _MAX_LINES else []
            lines = [
                f'"{budget.text}" does not hold: found {found}{where}',
                *(f"  {x}" for x in listed),
            ]
            yield "\n".join(lines), part[0].source if part else None

    def _split(self, each: str, known: Iterable[str]) -> dict[str, "Selection"]:
        """Split the calls by module.

        One with no collective gets a part too, which "exactly 2" must see.
        """
        matcher = _LAYER if each == "layer" else module_matcher(each)
        names = (found[0] for name in known if (found := matcher.match(name)))
        parts = {name: Selection((), self.mesh) for name in names}
        for call in self:
            if found := matcher.match(call.module or ""):
                parts[found[0]].append(call)
        return parts

    def __repr__(self) -> str:
        return "\n".join(explain_schedule(self))
