"""Joining the profiles of a job's ranks into one trace."""

from collections.abc import Callable, Sequence
from pathlib import Path

from meshtrace.errors import UsageError
from meshtrace.ir import Collective, Trace
from meshtrace.ir.layout import WORLD_AXIS
from meshtrace.ir.traces import merge_schedules
from meshtrace.records.profiles.files import is_a_profile
from meshtrace.records.profiles.reading import read_profile


def profiles_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*.json*")) if is_a_profile(path)]


def merge_profiles(folder: Path, paths: Sequence[Path], progress: Callable[[str], None]) -> Trace:
    """Ranks may be missing, since many jobs profile only one."""
    calls: dict[int, tuple[Collective, ...]] = {}
    steps: dict[int, int] = {}
    seen: dict[int, Path] = {}
    world = None
    for number, path in enumerate(paths):
        progress(f"read {number:,} of {len(paths):,} profiles")
        profile = read_profile(path)
        if (world := world or profile.world_size) != profile.world_size:
            raise UsageError(f"{paths[0]} and {path} are from jobs of different sizes")
        if (other := seen.setdefault(profile.rank, path)) != path:
            raise UsageError(
                f"{other} and {path} are both of rank {profile.rank}. Give a folder with one "
                "profile for each rank."
            )
        calls[profile.rank] = tuple(each.call for each in profile.calls)
        steps[profile.rank] = len(profile.steps)
    return Trace(
        from_profiles=True,
        program=folder.resolve().name or "profiles",
        mesh={WORLD_AXIS: world or 1},
        traced_ranks=tuple(sorted(calls)),
        schedules=merge_schedules(calls, steps=steps),
    )
