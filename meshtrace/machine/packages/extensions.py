"""CUDA code that a job would compile or download as it runs. None of it is compiled here."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from meshtrace._torch import patches
from meshtrace._torch.frames import file_of, is_own_file, outwards
from meshtrace._torch.patching import after_import, together
from meshtrace.errors import NotSimulated
from meshtrace.machine.packages.cpp_sources import Function, Sources
from meshtrace.machine.packages.descriptions import how_to_describe
from meshtrace.machine.packages.finder import contents_of, fill
from meshtrace.machine.packages.launches import launch
from meshtrace.machine.programs.gpu_tools import toolkit

#: torch forgets a library's ops along with it.
_libraries: list[torch.library.Library] = []


def never_compiling() -> AbstractContextManager[None]:
    patch = patches.CUDA_EXTENSIONS

    def builds(module: ModuleType) -> AbstractContextManager[None]:
        home = patch.applied_to(module, "CUDA_HOME", lambda known: toolkit() or known)
        return together(home, patch.applied_at("_jit_compile", _building))

    def hub_kernels(module: ModuleType) -> AbstractContextManager[None]:
        return together(
            patch.applied_to(module, "get_kernel", lambda _: _hub_kernel),
            patch.applied_to(module, "has_kernel", lambda _: _has_hub_kernel),
        )

    return together(
        after_import("torch.utils.cpp_extension", builds),
        after_import("kernels", hub_kernels),
        patch.applied_at("_compile_kernel", lambda _: _compile_kernel),
    )


def _described_by_the_user(name: str) -> ModuleType | None:
    """Return the user's module of this name, unless it is the one that asks for the extension."""
    spec = (
        importlib.util.find_spec(name) if name.isidentifier() and name not in sys.modules else None
    )
    if spec and spec.origin and spec.origin.endswith(".py") and is_own_file(spec.origin):
        is_asking = any(file_of(frame) == spec.origin for frame in outwards())
        if not is_asking and spec.loader:
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            return module
    return None


def _building(original: Callable[..., object]) -> Callable[..., object]:
    def _jit_compile(*args: Any, **kwargs: Any) -> object:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        name, files = given["name"], given["sources"]
        files = [files] if isinstance(files, str) else list(map(str, files))
        if known := contents_of("optimizers").get(name):
            return fill(ModuleType(name), known)
        if not (given.get("with_cuda") or any(each.endswith((".cu", ".cuh")) for each in files)):
            return original(*args, **kwargs)
        sources = Sources("\n".join(Path(each).read_text(errors="replace") for each in files))
        for namespace, schema in sources.schemas():
            namespace = name if namespace == "TORCH_EXTENSION_NAME" else namespace
            if not hasattr(getattr(torch.ops, namespace), re.split(r"[.(]", schema)[0]):
                _libraries.append(torch.library.Library(namespace, "FRAGMENT"))
                _libraries[-1].define(schema)
        theirs = _described_by_the_user(name)
        ours = {own: partial(_call, name, own, each) for own, each in sources.functions().items()}
        described = {n: v for n, v in vars(theirs).items() if n[:2] != "__"} if theirs else {}
        return fill(ModuleType(name), ours | described)

    return _jit_compile


def _call(module: str, name: str, function: Function, *args: Any, **kwargs: Any) -> object:
    given: list[Any] = [*args, *(kwargs.get(each) for each in function.parameters[len(args) :])]
    if function.results is None:
        how = how_to_describe(module, {name: function.parameters})
        raise NotSimulated(f"the results of the CUDA kernel {module}.{name}. {how}")
    if function.results == ():
        # A tensor that autograd follows is an input, whatever the signature allows.
        writable = (given[n] for n in function.writable if n < len(given))
        written = [each for each in writable if not getattr(each, "requires_grad", False)]
        launch("CUDA kernel", written, [v for v in given if not any(v is w for w in written)])
        return None
    positions = [function.results] if isinstance(function.results, int) else function.results
    results = [torch.empty_like(given[n]) for n in positions]
    launch("CUDA kernel", results, given)
    return results[0] if isinstance(function.results, int) else results


def _compile_kernel(
    kernel_source: str, kernel_name: str, *args: object, **kwargs: object
) -> object:
    return _Compiled(Sources(kernel_source).function(kernel_name))


class _Compiled:
    """A kernel that NVRTC would compile."""

    def __init__(self, function: Function) -> None:
        self._writable = function.writable

    def __call__(
        self,
        grid: object = None,
        block: object = None,
        args: Sequence[object] = (),
        *_: object,
        **__: object,
    ) -> None:
        written = [each for n, each in enumerate(args) if n in self._writable]
        launch("CUDA kernel", written, [v for n, v in enumerate(args) if n not in self._writable])

    def set_shared_memory_config(self, size: int) -> None:
        pass


def _flash_attention_in(repository: str) -> Mapping[str, object] | None:
    if not (found := re.search(r"flash.?att(?:n|ention).?(\d?)", repository, re.IGNORECASE)):
        return None
    if found[1] in ("", "2"):
        return contents_of("flash_attn")["flash_attn.flash_attn_interface"]
    return contents_of("flash_attn_3")["flash_attn_interface"]


def _has_hub_kernel(repo_id: str, *args: object, **kwargs: object) -> bool:
    return _flash_attention_in(repo_id) is not None


def _hub_kernel(repo_id: str, *args: object, **kwargs: object) -> ModuleType:
    name = re.sub(r"\W", "_", os.path.basename(repo_id))
    if (names := _flash_attention_in(repo_id)) is None:
        return _described_by_the_user(name) or fill(ModuleType(name), {})
    inner = fill(ModuleType(f"{name}.flash_attn_interface"), names)
    return fill(ModuleType(name), {**names, "flash_attn_interface": inner})
