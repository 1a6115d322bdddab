"""Whose source is read: the user's own, and that of the packages in which a job may live."""

import sys
from collections.abc import Callable
from functools import cache
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType

from meshtrace._torch import frames

#: Their loops are so large, and have so many settings, that a reading would excuse any fault.
_TRAINERS = {
    *("accelerate", "composer", "deepspeed", "ignite", "lightning", "lightning_fabric"),
    *("megatron", "peft", "pytorch_lightning", "torchtitan", "transformers", "trl"),
}


def is_read(file: str) -> bool:
    if package := frames.package_of(file):
        return package not in _TRAINERS and _is_built_on_torch(package, len(sys.modules))
    return frames.is_own_file(file)


def is_read_class(kind: type) -> bool:
    return is_read(file) if (file := frames.file_of_class(kind)) else False


def running_frames() -> list[FrameType]:
    """Return those whose source is read, the innermost first."""
    return [each for each in frames.outwards() if is_read(frames.file_of(each))]


def files_of_the_loop() -> Callable[[str], bool]:
    """Return a test for the user's own files, and for those of the packages that are running."""
    packages = {frames.package_of(frames.file_of(each)) for each in running_frames()}
    return cache(lambda file: is_read(file) and frames.package_of(file) in {None, *packages})


@cache
def _is_built_on_torch(package: str, modules: int) -> bool:
    """That leaves out progress bars and the like. It is asked again if more modules are loaded."""
    scopes = (vars(each) for each in list(sys.modules.values()) if type(each) is ModuleType)
    own = (each for each in scopes if frames.package_of(each.get("__file__") or "") == package)
    return any(_is_torchs(value) for each in own for value in list(each.values()))


def _is_torchs(value: object) -> bool:
    if issubclass(type(value), ModuleType):
        name = vars(value).get("__name__")
    else:
        is_named = issubclass(type(value), type | FunctionType | BuiltinFunctionType)
        name = is_named and getattr(value, "__module__", None)
    return str(name).partition(".")[0] == "torch"
