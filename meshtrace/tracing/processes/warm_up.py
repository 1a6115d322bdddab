"""What the server does once, so that no rank has to: imports, and a first compile."""

import importlib
import sys
import types
import warnings
from collections.abc import Callable

from meshtrace._torch import patches
from meshtrace._torch.version import check_version
from meshtrace.errors import MeshtraceError
from meshtrace.tracing.fence.inside import fence_support
from meshtrace.tracing.plans import LAZY_MODULES

_MODULES = (
    "cloudpickle",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "torch.distributed.tensor.experimental",  # Dynamo imports it on its first DTensor.
    "torch.distributed.tensor.parallel",
    "meshtrace.api.running",  # It names, in LAZY_MODULES, all of ours that a rank may need.
)
#: All that Inductor's pattern matcher takes from its two slowest imports.
_DEFERRED = {
    "torch._inductor.decomposition": "select_decomp_table",
    "torch._inductor.lowering": "fallback_node_due_to_unsupported_type",
}


def warm_up() -> None:
    import torch

    if warning := check_version(torch.__version__):
        print(f"meshtrace: warning: {warning}", file=sys.stderr)
    if not torch.distributed.is_available():
        raise MeshtraceError("this build of torch has no torch.distributed")
    # A thread pool does not survive a fork, and ranks already use the cores.
    torch.set_num_threads(1)
    for module in _MODULES:
        importlib.import_module(module)
    for module in list(LAZY_MODULES):
        importlib.import_module(module)
    _import_pattern_matcher()
    fence_support()

    from meshtrace._torch import compiler
    from meshtrace.machine.compiler.shortcuts import shortcuts

    # No process group or DTensor here: their caches would hand one rank's graph to the next.
    # The first backward starts a thread for each device that torch knows of by then, and such
    # threads break backward in a fork. It knows of none until a fake mode has pretended to some.
    torch.ones(1, requires_grad=True).backward()
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    with warnings.catch_warnings(), shortcuts():
        warnings.simplefilter("ignore")
        torch.compile(model, backend="aot_eager")(torch.ones(2, 2))
    compiler.reset()


def _import_pattern_matcher() -> None:
    """Import Inductor's pattern matcher without its kernels.

    AOT's partitioner needs only two helpers of it.
    """
    deferred = [name for name in _DEFERRED if name not in sys.modules]
    if patches.LATE_INDUCTOR.is_skipped:
        deferred = []
    for name in deferred:
        sys.modules[name] = _deferred_module(name, _DEFERRED[name])
    try:
        importlib.import_module("torch._inductor.pattern_matcher")
    except ImportError:
        pass  # This torch needs more of them. The first partition imports it the slow way.
    finally:
        for name in deferred:
            del sys.modules[name]


def _deferred_module(name: str, function: str) -> types.ModuleType:
    """Return a module of one function, which imports the real module when it is called."""

    def call(*args: object, **kwargs: object) -> object:
        real: Callable[..., object] = getattr(importlib.import_module(name), function)
        return real(*args, **kwargs)

    module = types.ModuleType(name)
    setattr(module, function, call)
    return module
