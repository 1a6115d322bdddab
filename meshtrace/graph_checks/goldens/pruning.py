"""Which goldens may be deleted: only those whose program or test is known to be gone."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from meshtrace.graph_checks.goldens.owners import OwnerKind, read_owner
from meshtrace.graph_checks.goldens.store import SUFFIX, Slot
from meshtrace.ir.files import safe_name


@dataclass
class Unused:
    gone: list[Path] = field(default_factory=list)
    #: Goldens that name no file, and for which none was found. It could lie anywhere.
    doubtful: list[Path] = field(default_factory=list)


@dataclass(frozen=True)
class Survey:
    """What one run has learnt about the users of a folder of goldens."""

    golden_dir: Path
    kind: OwnerKind
    #: The files all of whose programs or tests were run, and the folders that were searched.
    whole_files: Sequence[Path]
    folders: Sequence[Path]
    #: Gives the other files that could use these goldens. It is called only if that matters.
    other_files: Callable[[], Iterable[Path]]
    is_in_use: Callable[[Slot], bool]

    def unused(self) -> Unused:
        slots: dict[Slot, list[Path]] = defaultdict(list)
        for path in sorted(self.golden_dir.glob(f"*/*{SUFFIX}")):
            if path.is_file() and (self.folders or path.parent.name in self._stems_run):
                slots[Slot.owning(path)].append(path)
        unused = Unused()
        for slot, paths in slots.items():
            if self.is_in_use(slot):
                continue
            owner = next(filter(None, map(read_owner, paths)), None)
            if owner is None:
                is_gone = slot.folder.name in self._stems_run
            elif owner.kind == self.kind and self._lacks_it(owner.file):
                is_gone = True
            else:
                continue
            # Files of one name share their goldens, so the program may have moved to another.
            if slot.folder.name not in self._stems_not_run:
                (unused.gone if is_gone else unused.doubtful).extend(paths)
        return unused

    def _lacks_it(self, file: Path) -> bool:
        if os.path.realpath(file) in self._real_paths_run:
            return True
        is_inside = any(Path(os.path.abspath(folder)) in file.parents for folder in self.folders)
        return is_inside and _is_deleted(file)

    @cached_property
    def _real_paths_run(self) -> set[str]:
        return set(map(os.path.realpath, self.whole_files))

    @cached_property
    def _stems_run(self) -> set[str]:
        return {safe_name(file.stem) for file in self.whole_files}

    @cached_property
    def _stems_not_run(self) -> set[str]:
        return {
            safe_name(file.stem)
            for file in self.other_files()
            if safe_name(file.stem) not in self._stems_run
            or os.path.realpath(file) not in self._real_paths_run
        }


def _is_deleted(file: Path) -> bool:
    """Return whether a file is surely gone.

    Behind a broken link or an unreadable folder, it may come back.
    """
    for path in (file, *file.parents):
        try:
            path.lstat()
        except FileNotFoundError:
            continue
        except (OSError, ValueError):
            return False
        return path != file and path.is_dir()
    return False


def python_files(roots: Iterable[Path]) -> Iterator[Path]:
    """Find the Python files, in hidden and linked folders too, but not in virtual environments or
    git's own.
    """
    seen: set[str] = set()
    for root in roots:
        for folder, children, names in os.walk(root, followlinks=True):
            real = os.path.realpath(folder)
            if real in seen or "pyvenv.cfg" in names or os.path.basename(folder) == ".git":
                children.clear()
                continue
            seen.add(real)
            yield from (Path(folder, name) for name in names if name.endswith(".py"))
