"""The one place that decides whose code a frame runs, and how its line is named.

Everything goes by the module that a file belongs to, never by a function's bare name, which a
user may have chosen too. Files are enough for that, so it also works for a stack that another
process printed, and loads no torch.
"""

import contextlib
import ctypes
import enum
import importlib.util
import inspect
import itertools
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from traceback import FrameSummary
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

_STDLIB = sysconfig.get_path("stdlib") + os.sep
_PACKAGES = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
#: A frame as traceback, FX and faulthandler print it.
_PRINTED_FRAME = re.compile(r'File "([^"\n]+)", line (\d+),? in (\S+)')
#: Inductor names a file by a hash of its code, in a folder named by two of the hash's letters.
_INDUCTOR_FILE = re.compile(r"[/\\](\w\w)[/\\]c\1[a-z2-7]{49}\.py$")
_TYPED_IN = ("<stdin", "<ipython", "<doctest")
_FIXED_FOLDER: list[str] = []
_IN_PACKAGES: set[str] = set()


class CodeOwner(enum.Enum):
    #: Libraries other than torch count as the user's, since a model often lives in one.
    USER = enum.auto()
    TORCH = enum.auto()
    MESHTRACE = enum.auto()
    #: Code that FX or Inductor wrote.
    GENERATED = enum.auto()
    PYTHON = enum.auto()


@cache
def _folder_of(package: str) -> str:
    spec = importlib.util.find_spec(package)
    return os.path.dirname(spec.origin) + os.sep if spec and spec.origin else os.devnull


@cache
def owner_of(file: str) -> CodeOwner:
    if file.startswith(_folder_of("torch")):
        return CodeOwner.TORCH
    if file.startswith(_folder_of("meshtrace")):
        return CodeOwner.MESHTRACE
    if file.startswith(("<eval_with_key>", "fx_generated_")) or _INDUCTOR_FILE.search(file):
        return CodeOwner.GENERATED
    if file.startswith("<"):
        return CodeOwner.USER if file.startswith(_TYPED_IN) else CodeOwner.PYTHON
    if packages := _PACKAGES.match(file):
        # This backport of the standard library wraps torch's deprecated functions.
        return (
            CodeOwner.PYTHON if file[packages.end() :] == "typing_extensions.py" else CodeOwner.USER
        )
    return CodeOwner.PYTHON if file.startswith(_STDLIB) else CodeOwner.USER


@cache
def is_user_file(file: str) -> bool:
    return owner_of(file) is CodeOwner.USER


@cache
def torch_module(file: str) -> str:
    """Return the name of the module of torch's that a file holds, or "" for any other file."""
    if owner_of(file) is not CodeOwner.TORCH:
        return ""
    parts = Path("torch", file.removeprefix(_folder_of("torch"))).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


@cache
def package_of(file: str) -> str | None:
    """Return the installed package that a file belongs to, unless that is torch."""
    packages = _PACKAGES.match(file) if is_user_file(file) else None
    return Path(file[packages.end() :]).parts[0].removesuffix(".py") if packages else None


@cache
def is_own_file(file: str) -> bool:
    """Return whether a file is the user's, and in no installed package."""
    return is_user_file(file) and not package_of(file)


def file_of_class(kind: type) -> str | None:
    home = sys.modules.get(str(getattr(kind, "__module__", None)))
    return vars(home).get("__file__") if home else None


def is_own_class(kind: type) -> bool:
    return is_own_file(file) if (file := file_of_class(kind)) else False


def is_user_class(kind: type) -> bool:
    return is_user_file(file) if (file := file_of_class(kind)) else False


def file_of(frame: FrameType) -> str:
    return frame.f_code.co_filename


class Part(NamedTuple):
    """A part of torch that we must know on the stack: modules, or a function in them.

    ``module`` stands for every module whose name starts with it. So does ``qualname`` for
    functions, if ``is_prefix`` is set.
    """

    module: str
    qualname: str | None = None
    is_prefix: bool = False

    def holds(self, file: str) -> bool:
        return torch_module(file).startswith(self.module)

    def runs(self, frame: FrameType) -> bool:
        name = frame.f_code.co_qualname
        if self.qualname is None or name == self.qualname:
            return self.holds(frame.f_code.co_filename)
        return self.is_prefix and name.startswith(self.qualname) and self.holds(file_of(frame))


_TENSOR = "torch.distributed.tensor"
DISTRIBUTED = Part("torch.distributed.")
C10D = Part("torch.distributed.distributed_c10d")
C10D_API = (C10D, Part("torch.distributed.c10d_logger"))
DTENSOR = Part(_TENSOR)
DTENSOR_DECOMPOSITIONS = Part(f"{_TENSOR}._decompositions")
SHARD_OFFSETS = Part(f"{_TENSOR}._utils")
DYNAMO = Part("torch._dynamo")
DYNAMO_VARIABLES = Part("torch._dynamo.variables")
INDUCTOR = Part("torch._inductor")
INDUCTOR_OUTPUT = Part("torch._inductor.output_code")
NN = Part("torch.nn.")
TENSOR_METHODS = Part("torch._tensor")
TORCH_FUNCTION = Part("torch.overrides")

CALL_MODULE = Part("torch.nn.modules.module", "Module._call_impl")
RUN_GRAPH = Part("torch.fx.interpreter", "Interpreter.run")
RUN_BACKWARD = Part("torch.autograd.graph", "_engine_run_backward")
#: The second argument of each is the node.
RUN_NODE = (
    Part("torch.fx.interpreter", "Interpreter.run_node"),
    Part("torch._dynamo.utils", "run_node"),
)
#: FSDPParam and FSDPParamGroup.
FSDP = Part("torch.distributed.fsdp")
#: FSDP1 turns gradients on in here, in an evaluation too.
FLAT_PARAMETER = Part("torch.distributed.fsdp._flat_param")
FSDP_PARAMETERS = Part(
    "torch.distributed.fsdp._fully_shard._fsdp_param", "FSDPParam", is_prefix=True
)
RECOMPUTATION = (
    Part("torch.utils.checkpoint", "CheckpointFunction.backward"),
    Part("torch.utils.checkpoint", "_checkpoint_without_reentrant_generator", is_prefix=True),
)
FSDP_REDUCTION = Part("torch.distributed.fsdp._fully_shard._fsdp_collectives", "foreach_reduce")
BLOCKING_CALLS = (Part(C10D.module, "send"), Part(C10D.module, "recv"))
BATCH = Part(C10D.module, "batch_isend_irecv")
OBJECT_CALLS = tuple(
    Part(C10D.module, name)
    for name in (
        *("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"),
        *("send_object_list", "recv_object_list"),
    )
)
PIPELINING = Part("torch.distributed.pipelining")
PIPELINE_SCHEDULES = Part("torch.distributed.pipelining.schedules")
JOIN = Part("torch.distributed.algorithms.join", "Join.__exit__")
CHECKPOINT_LOADING = (
    Part("torch.serialization", "load"),
    Part("torch.distributed.checkpoint.state_dict_loader"),
    Part("torch.distributed.checkpoint.state_dict", "set_", is_prefix=True),
    Part("torch.nn.modules.module", "Module.load_state_dict"),
    Part("torch.optim.optimizer", "Optimizer.load_state_dict"),
)
SCHEDULERS = Part("torch.optim.lr_scheduler")
LOADER = Part("torch.utils.data.dataloader")
DDP_HOOKS = Part("torch.distributed.algorithms.ddp_comm_hooks")
SHARDED_OPTIMIZERS = Part("torch.distributed.optim")
INDEXED_FETCH = Part("torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch")
DISTRIBUTED_SAMPLER = Part("torch.utils.data.distributed")
DATA = Part("torch.utils.data")
#: The wrapper that ``@torch.no_grad()`` and its like put around a function.
GRADIENT_MODES = Part("torch.utils._contextlib")
FUTURES = Part("torch.futures")
CLIPPING = Part("torch.nn.utils.clip_grad")
REDISTRIBUTE_SHARD = Part(f"{_TENSOR}._redistribute", "redistribute_local_tensor")
REDISTRIBUTE_ARGUMENTS = Part(f"{_TENSOR}._dispatch", "OpDispatcher.redistribute_local_args")
SHARD_TO_SHARD = Part(f"{_TENSOR}._collective_utils", "shard_dim_alltoall")
#: The calls by which a user asks for another placement.
EXPLICIT_CALLS = tuple(
    Part(f"{_TENSOR}._api", name)
    for name in (
        "DTensor.redistribute",
        "DTensor.full_tensor",
        "DTensor.from_local",
        "distribute_tensor",
    )
)
#: The functions that move a gradient, each with what it is the backward of.
GRADIENT_MOVES = {
    Part(f"{_TENSOR}._redistribute", "_redistribute_backward"): "redistribute",
    Part(f"{_TENSOR}._api", "_FromTorchTensor.backward"): "from_local",
    Part(f"{_TENSOR}._api", "DTensor.__coerce_", is_prefix=True): "a compiled region",
}
#: The parts that call collectives for reasons of their own, each with the name that we give it.
LIBRARIES = {
    Part("torch.distributed.fsdp"): "FSDP",
    Part("torch.distributed._composable.replicate"): "DDP",
    Part("torch.nn.parallel"): "DDP",
    PIPELINING: "pipelining",
    Part(f"{_TENSOR}.parallel.loss"): "loss_parallel",
    Part(f"{_TENSOR}.experimental._context_parallel"): "context_parallel",
    Part(f"{_TENSOR}._random"): "DTensor's random numbers",
    Part("torch.distributed.checkpoint"): "checkpoint",
    Part("torch.distributed.optim"): "distributed optimizer",
    Part("torch.nn.modules._functions"): "SyncBatchNorm",
}
#: The functions that pass a question about the rank on to a lower one.
RANK_ACCESSORS = (
    Part(C10D.module, "get_rank"),
    Part(C10D.module, "get_node_local_rank"),
    Part("torch.distributed.device_mesh", "DeviceMesh.mesh"),
    Part("torch.distributed.device_mesh", "DeviceMesh._get_mesh_tensor_from_full_mesh"),
    Part("torch.distributed._local_tensor", "maybe_run_for_local_tensor", is_prefix=True),
    Part("torch.distributed.device_mesh", "DeviceMesh.get_rank"),
    Part("torch.distributed.device_mesh", "DeviceMesh.get_local_rank"),
    SHARD_OFFSETS,
)
#: The parts that ask for the rank, and still communicate alike on all. Any other may not.
ALIKE_ON_ALL_RANKS = (
    *(Part(f"torch.{name}") for name in ("_", "compiler", "export", "fx", "nn", "utils._")),
    *(Part(f"torch.distributed.{name}") for name in ("_", "c10d_logger", "device_mesh", "fsdp")),
    C10D,
    DTENSOR,
)
#: Code that only hands an op on, from its caller to a dispatch mode or a kernel.
PLUMBING = (
    Part("torch._compile"),
    Part("torch._dynamo.eval_frame"),
    Part("torch._library"),
    Part("torch._ops"),
    TENSOR_METHODS,
    Part("torch.fx.interpreter"),
    TORCH_FUNCTION,
    Part("torch.utils"),
)
#: Code that blocks only while a peer is missing. Compiled graphs end by themselves otherwise.
COMMUNICATION = (DISTRIBUTED, Part("torch._functorch._aot_autograd"))


@cache
def library_of(file: str) -> str | None:
    return next((name for part, name in LIBRARIES.items() if part.holds(file)), None)


@cache
def is_plumbing(file: str) -> bool:
    """Return whether a file's code only passes calls on.

    All of our own code counts, since it only ever runs on behalf of its caller.
    """
    return owner_of(file) is CodeOwner.MESHTRACE or any(part.holds(file) for part in PLUMBING)


def outwards(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Yield the frames from this one, or from the caller's, to the outermost."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_calls() -> list[FrameType]:
    """Return the running calls of modules and of a pipeline's schedule, the innermost first.

    This runs for most ops, so it looks only at the names of most frames.
    """
    found, frame = [], sys._getframe(1)
    while frame := frame.f_back:  # type: ignore[assignment]
        name = frame.f_code.co_name
        if (name == "_call_impl" and CALL_MODULE.runs(frame)) or (
            name == "step" and PIPELINE_SCHEDULES.runs(frame)
        ):
            found.append(frame)
    return found


def is_in_compiled_function() -> bool:
    """Return whether Dynamo is at work outside the outermost call of a module."""
    return any(map(DYNAMO.runs, outwards(calls[-1]))) if (calls := module_calls()) else False


def is_in_a_graph() -> bool:
    """Return whether the op that is being dispatched is a node of a compiled graph."""
    return any(map(RUN_GRAPH.runs, outwards()))


def is_running(wanted: FrameType | None) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is not None


def torchs_callers() -> Iterator[FrameType]:
    """Return the frames between the op that is being dispatched and the user's code."""
    return itertools.takewhile(lambda frame: not is_user_file(file_of(frame)), outwards())


def sends_objects() -> bool:
    """Whether the call that is being dispatched carries pickles, or their sizes."""
    return any(part.runs(frame) for frame in torchs_callers() for part in OBJECT_CALLS)


def is_called_by_torch() -> bool:
    """Return whether torch has called the stand-in that is running."""
    files = (file_of(frame) for frame in outwards())
    owners = (owner_of(file) for file in files if not file.startswith("<frozen"))
    return next(each for each in owners if each is not CodeOwner.MESHTRACE) is CodeOwner.TORCH


def is_called_by_inductor() -> bool:
    return any(map(INDUCTOR.runs, torchs_callers()))


def is_called_by_importlib() -> bool:
    """Return whether importlib is the caller, as when it lists the folders of the import path."""
    names = (each.f_globals.get("__name__") or "" for each in torchs_callers())
    return any(name.startswith(("importlib", "_frozen_importlib")) for name in names)


def user_line() -> str | None:
    """Return the innermost line of the user's that is running."""
    frame = next((each for each in outwards() if is_user_file(file_of(each))), None)
    return frame and source_name(file_of(frame), frame.f_lineno)


def own_line_of_main_thread() -> str | None:
    stack = outwards(sys._current_frames()[threading.main_thread().ident or 0])
    frame = next((each for each in stack if is_own_file(file_of(each))), None)
    return frame and source_name(file_of(frame), frame.f_lineno)


def own_line(is_own: Callable[[str], bool] = is_own_file) -> str | None:
    """Return the innermost running line of the user's own files, or else of a package of theirs."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_own(frame.f_code.co_filename):
        frame = frame.f_back
    return source_name(file_of(frame), frame.f_lineno) if frame else user_line()


def caller_past_modes(frame: FrameType) -> FrameType:
    """Return the first frame that is no ``__torch_function__`` and no method of Tensor."""
    return next(
        each
        for each in outwards(frame)
        if each.f_code.co_name != "__torch_function__" and not TENSOR_METHODS.runs(each)
        if not TORCH_FUNCTION.runs(each)
    )


def rewrites_a_collective(frame: FrameType) -> bool:
    """Whether it runs what export puts in the place of a call such as ``dist.all_reduce``."""
    is_functional = torch_module(file_of(frame)) == "torch.distributed._functional_collectives"
    return is_functional and frame.f_code.co_name.endswith("_inplace")


def passes_a_poll_on(file: str) -> bool:
    return is_plumbing(file) or FUTURES.holds(file)


def lists_a_mapping(frame: FrameType) -> bool:
    """Whether this is the standard library going through all items of a mapping."""
    is_pythons = owner_of(file_of(frame)) is CodeOwner.PYTHON
    return is_pythons and frame.f_code.co_name in ("__iter__", "copy", "__or__")


def caller_of_op() -> FrameType | None:
    """Return the frame that called the op that is being dispatched."""
    return next((frame for frame in outwards() if not is_plumbing(file_of(frame))), None)


def is_loading() -> bool:
    """Whether a DataLoader is choosing or fetching a batch."""
    return any(map(LOADER.runs, outwards()))


def is_called_by_autograd() -> bool:
    """Whether no Python code stands between the engine and the op that is being dispatched."""
    return (caller := caller_of_op()) is not None and RUN_BACKWARD.runs(caller)


def frame_running(code: CodeType) -> FrameType | None:
    """Return the innermost call of a function. Dynamo runs a rewritten copy of its code object."""
    wanted = (code.co_filename, code.co_name)
    return next((f for f in outwards() if (file_of(f), f.f_code.co_name) == wanted), None)


@cache
def _short_path(file: str, cwd: str) -> str:
    if packages := _PACKAGES.match(file):
        _IN_PACKAGES.add(short := file[packages.end() :])
        return short
    path = Path(cwd, file)
    roots = (Path(cwd), *sorted((Path(cwd, entry) for entry in sys.path), reverse=True))
    return next((str(path.relative_to(root)) for root in roots if root in path.parents), file)


def name_sources_from(folder: str) -> None:
    """From now on, show paths as seen from this folder. A job may change the working folder."""
    _FIXED_FOLDER[:] = [folder]


def source_name(file: str, line: int | None) -> str:
    """Return ``model.py:41``, with the path as seen from the working folder or the import path."""
    return f"{_short_path(file, *_FIXED_FOLDER or [os.getcwd()])}:{line or 1}"


def is_library_line(source: str | None) -> bool:
    """Return whether a result of ``source_name`` lies in an installed package."""
    return source is not None and source.rpartition(":")[0] in _IN_PACKAGES


def printed_frames(text: str) -> list[FrameSummary]:
    return [
        FrameSummary(file, int(line), name, lookup_line=False)
        for file, line, name in _PRINTED_FRAME.findall(text)
    ]


def last_user_line(frames: Iterable[FrameSummary]) -> str | None:
    for frame in reversed(list(frames)):
        if is_user_file(frame.filename):
            return source_name(frame.filename, frame.lineno)
    return None


def asker_of(frame: FrameType) -> FrameType | None:
    """Return the frame that has called this one, past the standard library and our own code."""
    passing = (CodeOwner.PYTHON, CodeOwner.MESHTRACE)
    callers = itertools.islice(outwards(frame), 1, None)
    return next((each for each in callers if owner_of(file_of(each)) not in passing), None)


def variables_of(frame: FrameType) -> Mapping[str, Any]:
    """Return a frame's variables, and leave no trace in it.

    Before Python 3.13, ``f_locals`` is a copy that the frame keeps. It would keep tensors alive,
    and it is the very dictionary that ``locals()`` returns. From 3.13 on it is a proxy, whose
    ``keys()`` is a list.
    """
    if sys.version_info >= (3, 13) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return own if type(own := frame.f_locals) is dict else dict(own)
    if "locals" in frame.f_code.co_names:
        return {}
    variables = dict(kept := frame.f_locals)
    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    kept.clear()
    return variables


def set_variable(frame: FrameType, name: str, value: object) -> None:
    (kept := frame.f_locals)[name] = value
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        kept.clear()


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Return the variables that a function has captured, without those that are not set yet."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            values[name] = cell.cell_contents
    return values


def is_raised_by_torch(error: BaseException) -> bool:
    last = traceback.extract_tb(error.__traceback__)[-1:]
    return any(not is_user_file(each.filename) for each in last)
