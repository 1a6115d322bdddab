"""Which module and which line of the user's a collective belongs to.

Outside graphs this is read from the Python stack, which needs no hooks that Dynamo would see.
In backward there is no such stack, so each autograd node remembers where it was made.
"""

import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from types import CodeType, FrameType

import torch
import torch.fx.traceback as fx_traceback
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from meshtrace._torch import frames, patches, wrappers
from meshtrace._torch.compiler import is_compiling
from meshtrace._torch.dispatch import current_autograd_node, disable_dynamo, in_backward
from meshtrace._torch.frames import CodeOwner, file_of, is_user_file, owner_of, source_name

_WRAPPER = re.compile(r"(^|\.)(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(?=\.|$)")


@dataclass(eq=False)
class Region:
    """One frame's worth of compiled code."""

    #: The function that it was compiled from; None for an exported graph.
    code: CodeType | None
    #: For each input, the mesh that it was on when the region was compiled.
    meshes: Sequence[DeviceMesh | None] = ()
    #: The paths of modules that its graphs name, such as ``L['self'].mlp``.
    paths: set[str] = field(default_factory=set)


@dataclass(frozen=True, eq=False)
class RegionCall:
    region: Region
    #: The name of the module that each of the region's paths stands for in this call.
    modules: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Site:
    module: str | None = None
    source: str | None = None
    #: The call of a compiled region that this lies in, or that it is the backward of.
    region: RegionCall | None = None
    #: Where ``source`` lies in an installed package: the user's own line that has led there.
    caller: str | None = None

    @property
    def lines(self) -> tuple[str | None, str | None]:
        """A call's ``source`` and ``library``."""
        has_both = frames.is_library_line(self.source) and not frames.is_library_line(self.caller)
        return (self.caller, self.source) if has_both and self.caller else (self.source, None)


class _Stack(list[str]):
    """What anomaly mode keeps on an autograd node, with the site attached."""

    site: Site


class _Current(threading.local):
    #: The call of a compiled region that is under way.
    region: Site | None = None


class Sites:
    def __init__(self, fallback_source: str | None, *, finds_models: bool = False) -> None:
        """With ``finds_models``, a model is named after the script's variable that holds it."""
        self.fallback_source, self._finds_models = fallback_source, finds_models
        self.current = _Current()
        #: A module that the script has dropped must be freed, as a copy made in each step is.
        self._names = weakref.WeakKeyDictionary[nn.Module, str]()
        #: How many modules have been given a name, and those names. Both count the dropped ones.
        self.named, self._paths = 0, dict[str, None]()
        #: One names all that it wraps, even where the script calls only a part of that.
        self.wrappers: weakref.WeakSet[nn.parallel.DistributedDataParallel] = weakref.WeakSet()
        #: The parameters that a program's step is given, and that no module may hold.
        self.parameters: dict[str, nn.Parameter] = {}
        self._fsdp_sources: dict[str | None, Site] = {}

    def name_step(
        self, modules: Mapping[str, nn.Module], parameters: Mapping[str, nn.Parameter]
    ) -> None:
        self._name_modules(modules)
        self.parameters.update(parameters)

    def _name_modules(self, roots: Mapping[str, nn.Module]) -> None:
        for prefix, root in roots.items():
            for name, module in root.named_modules(prefix=prefix):
                self.named += module not in self._names
                self._paths[self._names.setdefault(module, clean_name(name))] = None

    @property
    def has_joins(self) -> bool:
        """Whether DDP's ``join()`` lets the ranks take different numbers of steps."""
        return any(map(wrappers.is_joined, self.wrappers))

    @property
    def names(self) -> Mapping[nn.Module, str]:
        return self._names

    @property
    def modules(self) -> tuple[str, ...]:
        return tuple(self._paths)

    def name_of(self, module: nn.Module, outermost: nn.Module | None = None) -> str:
        for root in (outermost, module):
            if module not in self._names and root is not None:
                self._name_modules(self._as_root(root))
        return self._names[module]

    def forget_names(self) -> None:
        """Forget all modules' names.

        A job's set-up handles the parts of a model before the whole is there.
        """
        self._names.clear()
        self._paths.clear()

    def _as_root(self, root: nn.Module) -> dict[str, nn.Module]:
        """Return a model under its name: none for the first and for a pipeline's stage, and else
        its variable's.
        """
        if not self._finds_models:
            return {type(root).__name__ if self._names else "": root}
        root = next((each for each in self.wrappers if root in each.modules()), root)
        # With this frame in it, the list would keep the script's frames alive in a cycle.
        stack = list(frames.outwards(sys._getframe(1)))
        is_first = "" not in self._names.values() and next(root.parameters(), None) is not None
        variables = (
            name
            for frame in stack
            if frames.is_own_file(file_of(frame))
            for name, value in {**frame.f_globals, **frames.variables_of(frame)}.items()
            if value is root and name != "self"
        )
        is_nameless = is_first or any(map(frames.PIPELINING.runs, stack))
        name = "" if is_nameless else next(variables, type(root).__name__.removeprefix("FSDP"))
        for wrapper in root.modules():
            if isinstance(wrapper, nn.parallel.DistributedDataParallel):
                inner = next(path for path, each in root.named_modules() if each is wrapper)
                self._name_modules({".".join(filter(None, (name, inner))): wrapper.module})
        return {name: root}

    def definition(self, code: CodeType | None) -> str | None:
        """Return the line that defines a function of the user's, or else the running line."""
        if code and is_user_file(code.co_filename):
            return source_name(code.co_filename, code.co_firstlineno)
        return self.here().source

    def here(self) -> Site:
        """Return the site of the code that is running now."""
        source, fsdp_module = None, None
        modules: list[nn.Module] = []
        frame = sys._getframe()
        while frame := frame.f_back:  # type: ignore[assignment]
            code = frame.f_code
            if not _may_matter(code.co_filename):
                continue
            if frames.RUN_BACKWARD.runs(frame):
                break
            if frames.CALL_MODULE.runs(frame):
                running = frame.f_locals["self"]
                if running in self._names or not isinstance(running, torch.fx.GraphModule):
                    modules.append(running)
            elif source is None and _is_user_frame(frame):
                source = source_name(file_of(frame), frame.f_lineno)
            elif not (fsdp_module or modules) and frames.FSDP_PARAMETERS.runs(frame):
                # FSDP prefetches, so the module that is running is not the one being gathered.
                parameters = frame.f_locals.get("self")
                info = getattr(parameters, "_module_info", None)
                fsdp_module = info.module if info else getattr(parameters, "modules", [None])[0]
            if source and modules and modules[0] in self._names:
                break
        caller = frames.own_line() if frames.is_library_line(source) else source

        owner = fsdp_module if fsdp_module is not None else next(iter(modules), None)
        module = None if owner is None else self.name_of(owner, modules[-1] if modules else None)
        if not in_backward():
            site = Site(module, source or self.fallback_source, caller=caller)
            if fsdp_module is not None:
                self._fsdp_sources[module] = site
            return site
        if fsdp_module is not None:
            parts = (module or "").split(".")
            around = (".".join(parts[:length]) for length in range(len(parts), -1, -1))
            found = next(filter(None, map(self._fsdp_sources.get, around)), Site())
            return Site(module, found.source or self.fallback_source, caller=found.caller)
        made = self.of_autograd_node()
        return replace(
            made,
            module=made.module if module is None else module,
            source=source or made.source or self.fallback_source,
            caller=caller or made.caller,
        )

    def of_autograd_node(self) -> Site:
        node = current_autograd_node()
        stack = None if node is None else node.metadata.get("traceback_")  # type: ignore[attr-defined]
        return stack.site if isinstance(stack, _Stack) else Site()

    @contextmanager
    def marking_autograd_nodes(self) -> Iterator[None]:
        """Let each autograd node remember its site.

        Anomaly mode calls ``format_stack`` for each new node, and keeps what that returns.
        """

        def wrap(original: Callable[[], list[str]]) -> Callable[[], list[str]]:
            @disable_dynamo
            def format_stack() -> list[str]:
                if fx_traceback.has_preserved_node_meta():
                    return original()
                if is_compiling():
                    return []
                site = self.current.region or self.here()
                stack = _Stack([f"  {site.source}\n"])
                stack.site = site
                return stack

            return format_stack

        check_nan = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
        with (
            patches.AUTOGRAD_SITES.applied(wrap),
            torch.autograd.set_detect_anomaly(True, check_nan=check_nan),
        ):
            yield


def clean_name(name: str) -> str:
    """Return a module's or parameter's name without the wrappers that torch puts in."""
    return _WRAPPER.sub("", name).lstrip(".")


@cache
def _may_matter(file: str) -> bool:
    """Return whether a file's frames can tell anything of a site. Most of a stack's cannot."""
    parts = (frames.RUN_BACKWARD, frames.CALL_MODULE, frames.FSDP_PARAMETERS)
    return is_user_file(file) or any(part.holds(file) for part in parts)


def _frames_of_this_phase() -> Iterator[FrameType]:
    """Yield the frames of the running forward or backward.

    In backward, the frames beyond autograd's engine belong to whoever called ``backward``.
    """
    for frame in frames.outwards():
        if frames.RUN_BACKWARD.runs(frame):
            return
        yield frame


def in_compiled_code() -> bool:
    """Return whether generated code is running, as in a recorded job, whose graphs another backend
    runs.
    """
    for frame in frames.outwards():
        owner = owner_of(file_of(frame))
        if owner is CodeOwner.GENERATED or frames.INDUCTOR_OUTPUT.runs(frame):
            return True
        if owner is CodeOwner.USER:
            break
    return False


def is_recomputing() -> bool:
    """Whether eager activation checkpointing is running a forward again."""
    return any(part.runs(f) for f in _frames_of_this_phase() for part in frames.RECOMPUTATION)


def _is_user_frame(frame: FrameType) -> bool:
    """Return whether a frame is the user's.

    A module's own ``__call__`` only passes the call on; its caller says more.
    """
    code = frame.f_code
    if not is_user_file(code.co_filename):
        return False
    return code.co_name != "__call__" or not isinstance(frame.f_locals.get("self"), nn.Module)
