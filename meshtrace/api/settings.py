"""The settings of one command: what the caller gave, or else ``[tool.meshtrace]``, or a default."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast, get_args

import msgspec

from meshtrace.errors import FormatError, UsageError, require_one_of
from meshtrace.estimating.calibrating import hardware_for
from meshtrace.estimating.hardware import Hardware, find_hardware
from meshtrace.graph_checks.budgets.named_files import Project
from meshtrace.graph_checks.budgets.policies import Policies
from meshtrace.ir.budget import Policy
from meshtrace.ir.profiles import Profile
from meshtrace.machine.specs import CompilerBackend
from meshtrace.records.profiles.merging import profiles_in
from meshtrace.records.profiles.reading import read_profile
from meshtrace.tracing.choosing.chooser import RankChoice
from meshtrace.verifying.quantities import Tolerance
from meshtrace.workloads.programs import check_tolerance

Format = Literal["text", "json", "github"]
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Given:
    """What a caller asked for. None leaves a setting to the file."""

    golden_dir: str | Path | None = None
    format: str | None = None
    graphs: bool | None = None
    ranks: RankChoice | None = None
    real: bool = False
    verbose: bool = False
    is_full: bool = False
    timeout: float | None = None
    backend: str | None = None
    rtol: float | None = None
    atol: float | None = None
    hardware: str | os.PathLike[str] | None = None
    #: The profile to take an estimate's rates from.
    calibrate: str | os.PathLike[str] | None = None
    #: Whether only an estimate is wanted, so that no other values need be tried.
    only_estimates: bool = False
    policy: Policy = field(default_factory=Policy)
    #: Options of every workload that are to be replaced, such as ``mesh``.
    overrides: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Settings:
    given: Given
    golden_dir: Path
    format: Format
    graphs: bool
    ranks: RankChoice
    #: None leaves it to the kind of ranks.
    timeout: float | None
    backend: CompilerBackend
    tolerance: Tolerance
    file_policy: Policy
    project: Project
    #: What to make an estimate for, if anything.
    hardware: Hardware | None
    profile: Profile | None = None

    def policies_for(self, own: Policy) -> Policies:
        """Return the rules for a workload.

        The caller's rules override a workload's own, and those override the file's.
        """
        return Policies(self.given.policy, own, self.file_policy)


def resolve(given: Given) -> Settings:
    file, project = _read_file(Path.cwd())
    given.policy.check()
    on_github = os.environ.get("GITHUB_ACTIONS") == "true"
    format = given.format or file.format or ("github" if on_github else "text")
    require_one_of("format", format, get_args(Format))
    backend = _first(given.backend, file.backend)
    require_one_of("backend", backend, get_args(CompilerBackend))
    check_tolerance(given.rtol, given.atol)
    check_timeout(given.timeout)
    if given.real and given.ranks not in (None, "auto", "all"):
        raise UsageError("a real run needs all its ranks, so it takes no list of them")
    if given.real and given.hardware is not None:
        raise UsageError("an estimate is made on fake ranks, so it does not go with --real")
    hardware = None if given.hardware is None else find_hardware(given.hardware)
    profile = None if given.calibrate is None else _profile_at(Path(given.calibrate))
    return Settings(
        given=given,
        golden_dir=Path(given.golden_dir or file.golden_dir),
        format=cast(Format, format),
        graphs=_first(given.graphs, file.graphs),
        ranks=file.ranks if given.ranks is None else given.ranks,
        timeout=_first(given.timeout, file.timeout),
        backend=cast(CompilerBackend, backend),
        tolerance=Tolerance(given.rtol, given.atol),
        file_policy=file.policy,
        project=project,
        hardware=hardware_for(profile, hardware) if profile else hardware,
        profile=profile,
    )


def _profile_at(path: Path) -> Profile:
    """Of a folder, this reads the first profile."""
    if not (profiles := profiles_in(path) if path.is_dir() else [path]):
        raise UsageError(f"{path} has no profile (.json or .json.gz) to calibrate with")
    return read_profile(profiles[0])


def check_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
        raise UsageError(f"the timeout must be a number of seconds above 0; got {timeout!r}")


def _first(given: T | None, otherwise: T) -> T:
    return otherwise if given is None else given


class _Table(msgspec.Struct, frozen=True, kw_only=True, rename="kebab"):
    #: In the file it is relative to the file; here, to the working folder.
    golden_dir: str = "golden_graphs"
    format: Format | None = None
    graphs: bool = False
    ranks: Literal["auto", "all"] | list[int] = "auto"
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None
    backend: CompilerBackend = "aot_eager"
    forbid: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    budgets: tuple[str, ...] = ()

    @property
    def policy(self) -> Policy:
        return Policy(allow=self.allow, forbid=self.forbid, budgets=self.budgets)


def settings_file(start: Path) -> Path | None:
    files = (folder / "pyproject.toml" for folder in (start, *start.parents))
    return next((file for file in files if file.is_file()), None)


def _read_file(start: Path) -> tuple[_Table, Project]:
    """Return ``[tool.meshtrace]`` of the nearest pyproject.toml, and the project that it is of."""
    if (path := settings_file(start)) is None:
        return _Table(), Project(start)
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise FormatError(path, None, f"cannot read it: {error}") from None
    lists = (document.get("project"), document.get("dependency-groups"))
    return _table_in(document, path), Project(path.parent, set(_packages_in(lists)))


def _packages_in(value: object) -> Iterator[str]:
    """Yield the name in each requirement of a table's lists, as it would be imported."""
    if isinstance(value, dict):
        for name in value.keys() - {"classifiers", "keywords", "dynamic", "license-files"}:
            yield from _packages_in(value[name])
    for each in value if isinstance(value, list | tuple) else ():
        if isinstance(each, str):
            yield re.split(r"[^\w-]", each)[0].lower().replace("-", "_")
        else:
            yield from _packages_in(each)


def _table_in(document: Mapping[str, Any], path: Path) -> _Table:
    try:
        table = dict(document.get("tool", {}).get("meshtrace", {}))
        table = {key.replace("_", "-"): value for key, value in table.items()}
        for key in table:
            require_one_of("setting", key, _Table.__struct_encode_fields__)
        values = msgspec.convert(table, _Table)
        values.policy.check()
    except (ValueError, TypeError, AttributeError) as error:
        raise FormatError(path, None, f"[tool.meshtrace]: {error}") from None
    if "golden-dir" not in table:
        return values
    golden_dir = os.path.relpath(path.parent / values.golden_dir)
    return msgspec.structs.replace(values, golden_dir=golden_dir)
