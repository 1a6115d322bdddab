"""The errors that meshtrace raises on purpose. Their messages are written for the user."""

import difflib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshtrace.ir import Finding


class MeshtraceError(Exception):
    """meshtrace could not do what was asked. The command line exits with status 2.

    Example:
        >>> issubclass(meshtrace.UsageError, meshtrace.MeshtraceError)
        True
    """


class UsageError(MeshtraceError, ValueError):
    """A bad argument, option or program definition. It is also a ValueError.

    Example:
        >>> trace.collectives(axis="tpp")
        Traceback (most recent call last):
        meshtrace.errors.UsageError: unknown mesh axis 'tpp'; choose from dp, tp. Did you mean 'tp'?
    """


class StoppedByFence(UsageError):
    """The user's code failed because the fence refused it something."""


class NotSimulated(MeshtraceError, NotImplementedError):
    """The job needs something of a GPU that ours lacks. That is no fault of the job's."""


class SimulationFailed(UsageError):
    """meshtrace could not run the job as a cluster would. That is no fault of the job's."""

    def __init__(self, message: str, internals: str | None = None) -> None:
        super().__init__(message)
        #: The whole traceback, with our own frames.
        self.internals = internals


class LacksPackage(UsageError):
    """The job needs a package that is not installed, and is to be run again with our stand-in."""

    def __init__(self, package: str) -> None:
        super().__init__(package)
        self.package = package


class NoRoom(UsageError):
    """A real rank needs more memory than this machine has for it."""


class RefusedOp(UsageError, RuntimeError):
    """A UsageError where stock torch raises a RuntimeError, which its callers may be catching."""


class FormatError(MeshtraceError, ValueError):
    """A golden, trace or saved program that cannot be read. It is also a ValueError.

    Attributes:
        path: The file.
        line: The line at fault, or None if it is the file as a whole.
        cause: What is wrong.

    Example:
        >>> print(meshtrace.FormatError("step.json", 3, "not UTF-8 text"))
        step.json:3: not UTF-8 text
    """

    def __init__(self, path: object, line: int | None, cause: str) -> None:
        super().__init__(path, line, cause)
        self.path, self.line, self.cause = str(path), line, cause

    def __str__(self) -> str:
        where = self.path if self.line is None else f"{self.path}:{self.line}"
        return f"{where}: {self.cause}"


def not_one_of(what: str, value: object, valid: Iterable[str]) -> str:
    """A message that names a bad value, lists the valid ones and suggests the nearest."""
    choices = list(valid)
    near = difflib.get_close_matches(str(value), choices, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return f"unknown {what} {value!r}; choose from {', '.join(choices) or '(none)'}.{hint}"


def require_one_of(what: str, value: object, valid: Iterable[str]) -> None:
    choices = list(valid)
    if value not in choices:
        raise UsageError(not_one_of(what, value, choices))


def require_bool(what: str, value: object) -> None:
    if not isinstance(value, bool):
        raise UsageError(f"{what} must be True or False; got {value!r}")


class RankError(MeshtraceError, RuntimeError):
    """A rank of ``meshtrace.run`` failed or hung. It is also a RuntimeError.

    Attributes:
        findings: One for each failure. They name the ranks at fault, and not their waiting peers.

    Example:
        >>> try:
        ...     meshtrace.run(lambda mesh: 1 / mesh.get_rank(), {"tp": 2})
        ... except meshtrace.RankError as error:
        ...     print([(finding.code, finding.ranks) for finding in error.findings])
        [('rank-failed', (0,))]
    """

    def __init__(self, findings: Sequence["Finding"]) -> None:
        super().__init__(findings)
        self.findings = tuple(findings)

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))
