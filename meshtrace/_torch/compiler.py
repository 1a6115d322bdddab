"""Private names of Dynamo and AOTAutograd."""

from types import CodeType
from typing import Any

import torch
from torch._dynamo import disable as never_compiled
from torch._dynamo import reset, reset_code_caches
from torch._dynamo.backends.debugging import aot_eager
from torch._dynamo.backends.registry import lookup_backend
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import GetItemSource
from torch._dynamo.variables import UserFunctionVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache, BypassAOTAutogradCache
from torch._functorch._aot_autograd.schemas import AOTConfig
from torch._guards import Guard, TracingContext, detect_fake_mode
from torch._logging import _internal as logs
from torch.fx._lazy_graph_module import _use_lazy_graph_module as use_lazy_graph_module
from torch.fx.experimental.symbolic_shapes import guard_or_false

__all__ = [
    "AOTAutogradCache",
    "AOTConfig",
    "BypassAOTAutogradCache",
    "GetItemSource",
    "Guard",
    "GuardBuilder",
    "OutputGraph",
    "TracingContext",
    "UserFunctionVariable",
    "VariableBuilder",
    "aot_config",
    "aot_eager",
    "detect_fake_mode",
    "guard_or_false",
    "install_guard",
    "lookup_backend",
    "never_compiled",
    "reset",
    "reset_code_caches",
    "use_lazy_graph_module",
]


def is_compiling() -> bool:
    return TracingContext.try_get() is not None


def backend_holder(output: OutputGraph) -> tuple[object, str]:
    """Return where the user's backend is.

    Under DDP it gets the graph in parts, one for each bucket.
    """
    splitter = getattr(output.compiler_fn, "__self__", None)
    is_split = hasattr(splitter, "backend_compile_fn")
    return (splitter, "backend_compile_fn") if is_split else (output, "compiler_fn")


def asked_backend(wrapper: Any) -> tuple[str, dict[str, Any]]:
    """Return the name of Dynamo's backend and, for Inductor, its mode and options."""
    while (inner := getattr(wrapper, "_torchdynamo_orig_backend", None)) is not None:
        wrapper = inner
    name = getattr(wrapper, "compiler_name", None) or getattr(wrapper, "__name__", "")
    return str(name), dict(getattr(wrapper, "config", {})) if name == "inductor" else {}


def any_log_is_on() -> bool:
    return bool(logs.log_state.artifact_names or logs.log_state.log_qname_to_level)


def never_compile_alone(code: CodeType) -> None:
    """Keep Dynamo from compiling a function as a frame of its own."""
    torch._dynamo.eval_frame.skip_code(code)


def never_compile_at_all(code: CodeType) -> None:
    """Keep Dynamo from compiling a function, and all that it calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def remember_random_functions() -> None:
    """Have Dynamo list the random functions that it can trace, before they are patched."""
    torch._dynamo.variables.misc.get_np_to_tnp_map()
    torch._dynamo.trace_rules._numpy_function_ids()
    torch._dynamo.variables.UserDefinedObjectVariable._supported_random_functions()


def recompile_limit() -> int:
    return int(torch._dynamo.config.recompile_limit)
