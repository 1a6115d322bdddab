"""Which module and which line of the user's a collective belongs to.

Outside graphs this is read from the Python stack, which needs no hooks that Dynamo would see.
In backward there is no such stack, so each autograd node remembers where it was made.
"""

import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch
import torch.fx.traceback as fx_traceback
from torch import nn
from torch._guards import TracingContext
from torch.utils import checkpoint

from meshtrace._compat.patching import patch
from meshtrace.tracing.user_code import is_user_file, source_name

_CALL_MODULE = nn.Module._call_impl.__code__
_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
_GENERATED = re.compile("eval_with_key|torchinductor|_inductor/output_code")
_WRAPPER = re.compile(r"(^|\.)(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(?=\.|$)")


@dataclass(frozen=True, slots=True)
class Site:
    module: str | None = None
    source: str | None = None
    #: At a call of a compiled region: the modules that the paths in its graphs stand for now.
    region_modules: Mapping[str, str] = field(default_factory=dict)
    #: And the groups in its graphs that belong to other meshes than this call's.
    stale_groups: frozenset[str] = frozenset()


class _Stack(list[str]):
    """What anomaly mode keeps on an autograd node, with the site attached."""

    site: Site


class _Current(threading.local):
    #: The call of a compiled region that is under way.
    region: Site | None = None


class Sites:
    def __init__(self, fallback_source: str | None) -> None:
        self.fallback_source = fallback_source
        self.current = _Current()
        self._names: dict[nn.Module, str] = {}
        self._fsdp_sources: dict[str | None, str | None] = {}

    def name_modules(self, roots: Mapping[str, nn.Module]) -> None:
        for prefix, root in roots.items():
            for name, module in root.named_modules(prefix=prefix):
                self._names.setdefault(module, clean_name(name))

    @property
    def modules(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._names.values()))

    def name_of(self, module: nn.Module, outermost: nn.Module | None = None) -> str:
        for root in (outermost, module):
            if module not in self._names and root is not None:
                self.name_modules({type(root).__name__ if self._names else "": root})
        return self._names[module]

    def here(self) -> Site:
        """The site of the code that is running now."""
        source, fsdp_module = None, None
        modules: list[nn.Module] = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code is not _RUN_BACKWARD:
            code = frame.f_code
            if code is _CALL_MODULE:
                running = frame.f_locals["self"]
                if running in self._names or not isinstance(running, torch.fx.GraphModule):
                    modules.append(running)
                if source and modules and modules[0] in self._names:
                    break
            elif source is None and _is_user_frame(frame):
                source = source_name(code.co_filename, frame.f_lineno)
                if modules and modules[0] in self._names:
                    break
            elif not (fsdp_module or modules) and code.co_qualname.startswith("FSDPParam"):
                # FSDP prefetches, so the module that is running is not the one being gathered.
                owner = frame.f_locals.get("self")
                info = getattr(owner, "_module_info", None)
                fsdp_module = info.module if info else getattr(owner, "modules", [None])[0]
            frame = frame.f_back

        owner = fsdp_module if fsdp_module is not None else next(iter(modules), None)
        module = None if owner is None else self.name_of(owner, modules[-1] if modules else None)
        if not in_backward():
            source = source or self.fallback_source
            if fsdp_module is not None:
                self._fsdp_sources[module] = source
            return Site(module, source)
        if fsdp_module is not None:
            parts = (module or "").split(".")
            around = (".".join(parts[:length]) for length in range(len(parts), -1, -1))
            return Site(
                module,
                next(filter(None, map(self._fsdp_sources.get, around)), self.fallback_source),
            )
        made = self.of_autograd_node()
        return replace(
            made,
            module=made.module if module is None else module,
            source=source or made.source or self.fallback_source,
        )

    def of_autograd_node(self) -> Site:
        node = torch._C._current_autograd_node()
        stack = None if node is None else node.metadata.get("traceback_")
        return stack.site if isinstance(stack, _Stack) else Site()

    @contextmanager
    def marking_autograd_nodes(self) -> Iterator[None]:
        """Anomaly mode calls ``format_stack`` for each new node, and keeps what that returns."""

        def wrap(original: Callable[[], list[str]]) -> Callable[[], list[str]]:
            @torch._disable_dynamo
            def format_stack() -> Any:
                if fx_traceback.has_preserved_node_meta():
                    return original()
                if TracingContext.try_get() is not None:
                    return []
                site = self.current.region or self.here()
                stack = _Stack([f"  {site.source}\n"])
                stack.site = site
                return stack

            return format_stack

        check_nan = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
        with (
            patch("autograd-sites", fx_traceback, "format_stack", wrap),
            torch.autograd.set_detect_anomaly(True, check_nan=check_nan),
        ):
            yield


def clean_name(name: str) -> str:
    """A module's or parameter's name without the wrappers that torch puts in."""
    return _WRAPPER.sub("", name).lstrip(".")


def in_compiled_code() -> bool:
    """For a job that we only watch, whose graphs another backend runs."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        if _GENERATED.search(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False


def is_recomputing() -> bool:
    """Whether eager activation checkpointing is running a forward again."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _RUN_BACKWARD:
        code = frame.f_code
        if code.co_filename == checkpoint.__file__ and code.co_name in ("recompute_fn", "backward"):
            return True
        frame = frame.f_back
    return False


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _is_user_frame(frame: FrameType) -> bool:
    """A module's own ``__call__`` only passes the call on; its caller says more."""
    code = frame.f_code
    if not is_user_file(code.co_filename):
        return False
    return code.co_name != "__call__" or not isinstance(frame.f_locals.get("self"), nn.Module)
