"""Importing our stand-ins for packages that need CUDA, as if those were installed."""

import importlib
import importlib.metadata
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from meshtrace._torch.frames import package_of
from meshtrace.errors import NotSimulated
from meshtrace.machine.packages import catalog
from meshtrace.machine.packages.descriptions import how_to_describe


class _MissingName(NotSimulated, AttributeError):
    pass


def contents_of(package: str) -> Mapping[str, Mapping[str, object]]:
    """Return the names in each module of a stand-in."""
    return importlib.import_module(f"{__package__}.stand_ins.{package}").MODULES


def fill(module: ModuleType, names: Mapping[str, object]) -> ModuleType:
    def __getattr__(name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise _MissingName(f"{module.__name__}.{name}. {how_to_describe(module.__name__, [name])}")

    vars(module).update(names, __getattr__=__getattr__)
    return module


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, package: catalog.Package) -> None:
        self._files = {
            "METADATA": f"Name: {package.distribution}\nVersion: {package.version}\n",
            "top_level.txt": "\n".join(package.modules),
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: object) -> Path:
        return Path(str(path))


class _Finder(Loader):
    """A stand-in takes the place of an installed package, and of a missing one that is wanted.

    A module of the user's own with the same name comes first.
    """

    def __init__(self, wanted: Collection[str]) -> None:
        self._wanted = wanted

    def find_spec(
        self, name: str, path: Sequence[str] | None, _: object = None
    ) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if (package := catalog.OWNERS.get(top)) is None:
            return None
        real = PathFinder.find_spec(name, path)
        if name == top:
            if real and real.origin and not package_of(real.origin):
                return None
            if not (real and real.origin) and package not in self._wanted:
                catalog.missed.add(package)
                return None
        elif not isinstance(sys.modules[top].__loader__, _Finder):
            return None
        catalog.missed.discard(package)
        if not any(f"{each}.".startswith(f"{name}.") for each in contents_of(package)):
            return None
        spec = ModuleSpec(name, self, origin="meshtrace", is_package=True)
        # What the stand-in lacks may still come from the installed package.
        spec.submodule_search_locations = list((real and real.submodule_search_locations) or ())
        return spec

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        package = catalog.OWNERS[name.partition(".")[0]]
        contents = contents_of(package)
        fill(module, {"__version__": catalog.PACKAGES[package].version, **contents.get(name, {})})
        if "." not in name:
            for inner in (each for each in contents if each.startswith(f"{name}.")):
                importlib.import_module(inner)

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context
    ) -> Iterator[_Distribution]:
        name = context.name and context.name.lower().replace("_", "-")
        for package in map(catalog.PACKAGES.__getitem__, self._wanted):
            if name in (None, package.distribution):
                yield _Distribution(package)


@contextmanager
def standing_in(wanted: Collection[str]) -> Iterator[None]:
    sys.meta_path.insert(0, finder := _Finder(wanted))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
