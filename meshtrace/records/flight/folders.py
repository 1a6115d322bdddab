"""Finding the dumps in a folder, and reading them side by side."""

import gc
import multiprocessing
import os
import re
import resource
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from meshtrace.errors import FormatError, MeshtraceError, UsageError
from meshtrace.ir.trace_json import MAX_WORLD
from meshtrace.records.flight.dumps import members_in, read_dump
from meshtrace.records.flight.summaries import Summary, summarise

#: The rank is the number after "rank", or else the one that ends the name.
_NAMES = (
    re.compile(r"(.*rank[-_]?)([0-9]{1,9})(?![0-9])(.*)", re.IGNORECASE),
    re.compile(r"(.*?)([0-9]{1,9})((?:\.[A-Za-z]+)?)"),
)
_FILES_A_PROCESS, _MAX_PROCESSES = 16, 8
#: A few damaged bytes can make a pickle ask for any amount.
_MAX_PROCESS_BYTES = 3 << 30


@dataclass
class Folder:
    paths: dict[int, Path] = field(default_factory=dict)
    summaries: dict[int, Summary] = field(default_factory=dict)
    damaged: dict[int, FormatError] = field(default_factory=dict)


def read_folder(folder: Path, progress: Callable[[str], None]) -> Folder:
    """Read a folder's dumps.

    Files that are named alike belong together, and are dumps if one of them is.
    """
    found = [
        (path, int(name[2]), (name[1], re.sub(r"[0-9]+", "", name[3])))
        for path in sorted(folder.rglob("*"))
        if (name := next(filter(None, (each.fullmatch(path.name) for each in _NAMES)), None))
        if int(name[2]) < MAX_WORLD and path.is_file() and not path.name.startswith(".")
    ]
    families = defaultdict(list)
    results = _summaries([path for path, _, _ in found], progress)
    for (path, rank, family), result in zip(found, results, strict=True):
        families[family].append((path, rank, result))
    read = Folder()
    for files in families.values():
        for path, rank, result in files if any(isinstance(f[2], Summary) for f in files) else ():
            if isinstance(result, FormatError):
                read.damaged[rank] = result
                continue
            other = read.paths.setdefault(rank, path)
            if other.with_suffix("") != path.with_suffix(""):
                raise UsageError(
                    f"{other} and {path} are both of rank {rank}. Give a folder with the dumps of "
                    "one run, and of one backend."
                )
            # Of a dump in both forms only the pickle has frames.
            if other == path or other.suffix == ".json":
                read.paths[rank], read.summaries[rank] = path, result
    if not read.summaries:
        first = "".join(f" ({error})" for error in results[:1])
        raise UsageError(
            f"{folder} has no rank-*.jsonl file from meshtrace.record, no profile, and no "
            f"flight-recorder dump whose name ends in its rank{first}"
        )
    read.damaged = {rank: each for rank, each in read.damaged.items() if rank not in read.summaries}
    read.summaries = dict(sorted(read.summaries.items()))
    return read


def _summaries(paths: list[Path], progress: Callable[[str], None]) -> list[Summary | FormatError]:
    count = min(os.cpu_count() or 1, _MAX_PROCESSES, 1 + len(paths) // _FILES_A_PROCESS)
    results: list[Summary | FormatError] = []
    texts: dict[str, str] = {}
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _prepare) as pool:
        try:
            for result in pool.map(_summary, paths, chunksize=_FILES_A_PROCESS // 2):
                if isinstance(result, Summary):  # Every dump lists all ranks of the world.
                    for name, (about, members) in result.groups.items():
                        result.groups[name] = about, texts.setdefault(members, members)
                results.append(result)
                progress(f"read {len(results):,} of {len(paths):,} dumps")
        except BrokenProcessPool:
            raise MeshtraceError(f"a reader died at or after {paths[len(results)]}") from None
        finally:
            pool.shutdown(cancel_futures=True)
    return results


def _prepare() -> None:
    gc.disable()  # A dump is many small objects, with no cycle.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_PROCESS_BYTES, _MAX_PROCESS_BYTES))


def _summary(path: Path) -> Summary | FormatError:
    try:
        summary = summarise(read_dump(path))
        for _, members in summary.groups.values():
            members_in(members)
        return summary
    except FormatError as error:
        return error
    except (ValueError, RecursionError, MemoryError) as error:
        return FormatError(path, None, f"damaged: {error}")
