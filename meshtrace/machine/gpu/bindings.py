"""What a build of torch with CUDA binds from the driver. ``torch.cuda`` itself runs on top.

Every caller gets the same answers: the script, a library, and torch.
"""

import inspect
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from meshtrace._torch import cuda, patches
from meshtrace._torch.dispatch import suggest_memory_format
from meshtrace.errors import NotSimulated
from meshtrace.machine.gpu import attention, graphs, native, streams
from meshtrace.machine.programs.gpu_tools import show_to_programs, uuid_of
from meshtrace.machine.specs import H100, Gpu

_CUDNN_VERSION, _NCCL_VERSION = 92000, (2, 28, 0)
_TENSOR_TYPES = (
    *("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"),
)
#: These change nothing that a script could see.
_IDLE = """
    ipc_collect sleep clearCublasWorkspaces setMemoryFraction set_sync_debug_mode
    record_memory_history record_memory_history_legacy setMemoryMetadata
    resetAccumulatedMemoryStats resetAccumulatedHostMemoryStats resetPeakHostMemoryStats
    cudaCachingAllocator_set_allocator_settings set_cudnn_benchmark_limit releasePool
    attach_out_of_memory_observer beginAllocateCurrentThreadToPool endAllocateToPool
"""
_OF_DATA_PARALLEL = ("_scatter", "_gather", "_broadcast", "_broadcast_coalesced")
_CONSTANTS = {
    "isInBadFork": False,
    "isHistoryEnabled": False,
    "hasPrimaryContext": True,
    "canDeviceAccessPeer": True,
    "cudaCachingAllocator_is_enabled": True,
    "getAllocatorBackend": "native",
    "getMemoryFraction": 1.0,
    "getMemoryMetadata": "",
    "get_sync_debug_mode": 0,
    "get_cudnn_benchmark_limit": 10,
    "getCurrentBlasHandle": 0,
    "getArchFlags": None,
    "getCompiledVersion": 13000,
}


def cuda_version() -> str:
    return torch.version.cuda or "13.0"


class Host:
    """The GPUs of the rank's host, of which CUDA_VISIBLE_DEVICES may show it only some."""

    gpu: Gpu = H100

    def set_up(self, gpu: Gpu, count: int, seed: int) -> None:
        self.gpu, self._count, self._seed = gpu, count, seed
        self._fixed: list[object] | None = None
        cuda.forget_device_count()
        show_to_programs(gpu, count, cuda_version())
        native.set_gpus(len(self.visible()), gpu.memory)
        if torch.cuda.is_initialized():
            self.start()

    def visible(self) -> list[object]:
        """Return the host's names of the GPUs that the rank sees. The first use fixes them."""
        if self._fixed is not None:
            return self._fixed
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            return list(cuda.visible_devices())
        return list(range(self._count))

    def start(self) -> None:
        if not (visible := self.visible()):
            raise RuntimeError("No CUDA GPUs are available")
        self._fixed = visible
        native.set_gpus(len(visible), self.gpu.memory)
        torch.cuda.default_generators = tuple(  # type: ignore[assignment]
            native.default_generator(index).manual_seed(self._seed + (index << 32))
            for index in range(len(visible))
        )

    def properties(self, index: int) -> object:
        gpu, number = self.gpu, self.visible()[index]
        return Properties(
            name=gpu.name,
            gcnArchName=gpu.name,
            major=gpu.capability[0],
            minor=gpu.capability[1],
            total_memory=gpu.memory,
            multi_processor_count=gpu.multiprocessors,
            L2_cache_size=gpu.cache,
            uuid=uuid_of(number),
            pci_bus_id=number,
        )


class Properties(SimpleNamespace):
    """The attributes that are here are an H100's, and mostly alike on other data-centre GPUs."""

    warp_size, max_threads_per_block, max_threads_per_multi_processor = 32, 1024, 2048
    regs_per_multiprocessor, shared_memory_per_block = 1 << 16, 48 << 10
    clock_rate, memory_clock_rate, memory_bus_width = 1_980_000, 2_619_000, 5120
    is_integrated = is_multi_gpu_board = pci_device_id = pci_domain_id = 0

    @property
    def shared_memory_per_multiprocessor(self) -> int:
        return (164 if self.major < 9 else 228) << 10

    @property
    def shared_memory_per_block_optin(self) -> int:
        return self.shared_memory_per_multiprocessor - 1024


class MemPool:
    """All memory comes from one place, whichever pool is asked for."""

    id, allocator_device = (0, 0), None

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass


host = Host()


def _giving(value: object) -> Callable[..., object]:
    """Return a new function each time, since Dynamo tells torch's functions apart by identity."""
    return lambda *args, **kwargs: value


class _MissingBinding(NotSimulated, AttributeError):
    pass


def _refuse(name: str, *args: object, **kwargs: object) -> NoReturn:
    if name.startswith("_cuda_") or name in _OF_DATA_PARALLEL:
        raise _MissingBinding(f"torch._C.{name}")
    raise AttributeError(f"module 'torch._C' has no attribute {name!r}")


def _set_device(index: int) -> None:
    if index >= 0:
        torch.cuda.init()
        cuda.set_device(index)


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    before = torch.cuda.current_device()
    cuda.set_device(index)
    return before


def _ids_of(stream: torch.Stream) -> tuple[int, int, int]:
    return stream.stream_id, stream.device_index, stream.device_type


def _zeros(*_: object) -> dict[str, Any]:
    return defaultdict(lambda: defaultdict(int))


def _functions() -> dict[str, object]:
    """Return the bindings whose names start with ``_cuda_``."""
    return {
        **{name: _giving(None) for name in _IDLE.split()},
        **{name: _giving(value) for name, value in _CONSTANTS.items()},
        "init": host.start,
        "emptyCache": lambda: native.send(native.Signal.EMPTY_CACHE),
        "synchronize": lambda: native.send(native.Signal.HOST_AWAITS_ALL),
        "getDeviceCount": lambda: len(host.visible()),
        "getDevice": lambda: cuda.current_device(),
        "setDevice": _set_device,
        "exchangeDevice": _exchange_device,
        "maybeExchangeDevice": partial(_exchange_device),
        "getCurrentStream": lambda index: _ids_of(cuda.current_stream(index)),
        "getDefaultStream": lambda index: (0, *_ids_of(cuda.current_stream(index))[1:]),
        "getCurrentRawStream": lambda index: cuda.current_stream(index).stream_id,
        "setStream": lambda **ids: cuda.set_stream(torch.Stream(**ids)),
        "isCurrentStreamCapturing": lambda: bool(graphs.CUDAGraph.under_way),
        "memoryStats": lambda index: cuda.memory_stats(index),
        "resetPeakMemoryStats": lambda index: cuda.reset_peak_memory(index),
        "hostMemoryStats": _zeros,
        "memorySnapshot": lambda *_: {"segments": [], "device_traces": []},
    }


def _runtime() -> SimpleNamespace:
    """Return what ``torch.cuda.cudart()`` gives."""
    calls = ("ProfilerStart", "ProfilerStop", "HostRegister", "HostUnregister")
    return SimpleNamespace(
        **{f"cuda{name}": _giving(0) for name in calls},
        cudaError=SimpleNamespace(success=0),
        cudaMemGetInfo=lambda index: cuda.memory_info(index),
    )


def _tensor_type(name: str, real: Any) -> type:
    """Return ``torch.cuda.FloatTensor`` or its like. A build without CUDA refuses to call them."""

    class TensorType(type):
        def __call__(cls, *args: object, device: object = None) -> torch.Tensor:
            like = torch.empty(0, dtype=real.dtype, device=device or "cuda")  # type: ignore[call-overload]
            return like.new(*args)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real)

    # Tensor.type() goes by the name of the class.
    facts = {"dtype": real.dtype, "is_cuda": True, "is_sparse": False, "layout": torch.strided}
    return TensorType(f"torch.cuda.{name}", (), facts)


def _set_tensor_type(original: Callable[[Any], None], kind: Any) -> None:
    if kind.is_cuda:
        torch.set_default_dtype(kind.dtype)
    else:
        original(kind)
    torch.set_default_device("cuda" if kind.is_cuda else None)


def _as_cudnn_lays_out(original: Callable[..., Any], x: Any, weight: Any, backend: object) -> Any:
    """Return the memory format of a convolution's result. cuDNN keeps the channels last."""
    if x.is_cuda and torch.backends.cudnn.enabled and x.dtype is not torch.float64:
        formats = {suggest_memory_format(each) for each in (x, weight)}
        return next(iter(formats - {torch.contiguous_format}), torch.contiguous_format)
    return original(x, weight, backend)


def _replacements() -> Iterator[tuple[object, str, object]]:
    functions, ranges = _functions(), ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA")
    major, minor, patch = _NCCL_VERSION
    # A build with CUDA has more, and they would call the driver.
    others = (name for name, value in vars(cuda.BINDINGS).items() if inspect.isbuiltin(value))
    in_c = {
        **{name: partial(_refuse, name) for name in others if name.startswith("_cuda_")},
        **{f"_cuda_{name}": function for name, function in functions.items()},
        "__getattr__": _refuse,
        "_has_cuda": True,
        "_has_cudnn": True,
        **{name: partial(_refuse, name) for name in _OF_DATA_PARALLEL},
        "_cuda_CUDAAllocator_AllocatorState": type("AllocatorState", (), {}),
        "_set_cached_tensors_enabled": _giving(None),
        "_host_emptyCache": _giving(None),
        "_accelerator_emptyHostCache": _giving(None),
        "_set_default_tensor_type": partial(_set_tensor_type, cuda.set_tensor_type),
        "_conv_determine_backend_memory_format": partial(
            _as_cudnn_lays_out, cuda.convolution_format
        ),
        "_nccl_version": _giving(major << 32 | minor << 16 | patch),
        "_nccl_version_suffix": _giving(b""),
        "_is_flash_attention_available": _giving(True),
        "_can_use_flash_attention": lambda call, debug=False: attention.can_use_flash(call),
        "_can_use_mem_efficient_attention": lambda call, _=False: attention.can_use_efficient(call),
        "_can_use_cudnn_attention": lambda call, debug=False: attention.can_use_cudnn(call),
    }
    yield from ((cuda.BINDINGS, name, value) for name, value in in_c.items())
    # These modules have taken their names from the bindings when they were imported.
    copies = {
        "_is_in_bad_fork": functions["isInBadFork"],
        "_exchange_device": functions["exchangeDevice"],
        "_maybe_exchange_device": functions["maybeExchangeDevice"],
        "_get_device_properties": host.properties,
        "_CudaDeviceProperties": Properties,
        "_cudart": _runtime(),
        "_device_count_nvml": _giving(-1),
        **{name: _giving(0) for name in ("utilization", "temperature", "power_draw", "clock_rate")},
    }
    yield from ((torch.cuda, name, value) for name, value in copies.items())
    for ours, theirs, names in (
        (streams, torch.cuda.streams, ("Stream", "ExternalStream", "Event")),
        (graphs, torch.cuda.graphs, ("CUDAGraph", "graph")),
    ):
        yield from ((owner, n, getattr(ours, n)) for n in names for owner in (torch.cuda, theirs))
    yield from ((owner, "MemPool", MemPool) for owner in (torch.cuda, torch.cuda.memory))
    for name in (f"{kind}Tensor" for kind in _TENSOR_TYPES):
        yield torch.cuda, name, _tensor_type(name, getattr(torch.cuda, name))
    yield torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", functions["isCurrentStreamCapturing"]
    yield torch.cuda.graphs, "_graph_pool_handle", graphs.new_pool
    yield torch.cuda.nvtx, "_nvtx", SimpleNamespace(**{name: _giving(0) for name in ranges})
    yield torch.version, "cuda", cuda_version()
    yield cuda.cudnn_module(), "_init", _giving(True)
    yield cuda.cudnn_module(), "__cudnn_version", _CUDNN_VERSION
    for name in ("beginAllocateCurrentThreadToPool", "endAllocateToPool", "releasePool"):
        yield torch.cuda.memory, f"_cuda_{name}", functions[name]
    classes = {"Stream": streams.Stream, "Event": streams.Event}
    yield from ((owner, name, (functions | classes)[key]) for owner, name, key in cuda.IN_DYNAMO)
    # No such kernel is ever run, so another FlashAttention can be activated without its package.
    versions, handle = cuda.flash_attention_versions(), SimpleNamespace(remove=_giving(None))
    yield *versions, dict.fromkeys(getattr(*versions), _giving(handle))


@contextmanager
def installed() -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, value in list(_replacements()):
            stack.enter_context(patches.CUDA_BINDINGS.applied_to(owner, name, _giving(value)))
        cuda.tell_dynamo(__package__, Properties)
        yield
