"""``torch.cuda`` and ``torch.accelerator``, as on a host of idle H100s.

torch itself is told the truth about whether there is a GPU, so that it keeps to its CPU paths.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.cuda.nccl

from meshtrace._torch import frames, patches

_MEMORY = 80 << 30
_NCCL_VERSION = (2, 28, 0)
_PROPERTIES = {
    "name": "NVIDIA H100 80GB HBM3",
    "gcnArchName": "NVIDIA H100 80GB HBM3",
    "major": 9,
    "minor": 0,
    "total_memory": _MEMORY,
    "multi_processor_count": 132,
    "max_threads_per_multi_processor": 2048,
    "warp_size": 32,
    "uuid": "00000000-0000-0000-0000-000000000000",
}


#: A block that takes its collectives out of the schedule, and gives a function that puts them in.
Capturing = Callable[[], contextlib.AbstractContextManager[Callable[[], None]]]


def _nothing(*args: object, **kwargs: object) -> None:
    pass


def _answer(value: object) -> Callable[..., object]:
    return lambda *args, **kwargs: value


class _Idle:
    """A block in which nothing changes, and all of whose work is done."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    __exit__ = synchronize = record = wait = wait_stream = wait_event = _nothing

    def query(self) -> bool:
        return True


class Event(_Idle):
    def elapsed_time(self, end: "Event") -> float:
        return 1.0


class Stream(_Idle):
    cuda_stream = stream_id = priority = 0
    device = torch.device("cuda")

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


def _graph_class(capturing: Capturing) -> type:
    class CUDAGraph(_Idle):
        under_way = 0

        def capture_begin(self, *args: object, **kwargs: object) -> None:
            CUDAGraph.under_way += 1
            self._block = contextlib.ExitStack()
            self._replay = self._block.enter_context(capturing())

        def capture_end(self) -> None:
            CUDAGraph.under_way -= 1
            self._block.close()

        def replay(self) -> None:
            self._replay()

        reset = pool = instantiate = enable_debug_mode = register_generator_state = _nothing

    return CUDAGraph


@contextlib.contextmanager
def _capturing(cuda_graph: Any, *args: object, **kwargs: object) -> Iterator[None]:
    cuda_graph.capture_begin()
    yield
    cuda_graph.capture_end()


def _in_place_of(answer: Any, original: Any) -> object:
    """Return a stand-in for one of torch's functions.

    Dynamo tells torch's functions apart by identity, so no two may share a stand-in.
    """
    if isinstance(answer, type):
        return type(original.__name__, (answer,), {}) if answer is _Idle else answer
    return functools.wraps(original, updated=())(lambda *args, **kwargs: answer(*args, **kwargs))


def _truthful_to_torch(answer: Callable[..., object]) -> Callable[[Any], object]:
    def wrap(original: Callable[..., object]) -> object:
        @functools.wraps(original)
        def ask(*args: object, **kwargs: object) -> object:
            return (original if frames.is_called_by_torch() else answer)(*args, **kwargs)

        return ask

    return wrap


@contextlib.contextmanager
def cuda_runtime(gpus: int, capturing: Capturing) -> Iterator[None]:
    state, graph, stream = SimpleNamespace(index=0), _graph_class(capturing), Stream()

    def select(device: Any) -> None:
        index = device if isinstance(device, int) else torch.device(device).index or 0
        if index >= gpus:
            raise RuntimeError(
                f"CUDA error: invalid device ordinal {index}; a host has {gpus} GPUs"
            )
        state.index = index

    def statistics(*args: object, **kwargs: object) -> dict[str, int]:
        return defaultdict(int)

    found = {
        "is_available": _answer(True),
        "is_initialized": _answer(True),
        "device_count": _answer(gpus),
        "current_accelerator": _answer(torch.device("cuda")),
    }
    answers: dict[str, object] = {
        "set_device set_device_index set_device_idx": select,
        "current_device current_device_index current_device_idx": lambda: state.index,
        "get_device_name": _answer(_PROPERTIES["name"]),
        "get_device_capability": _answer((_PROPERTIES["major"], _PROPERTIES["minor"])),
        "get_device_properties": _answer(SimpleNamespace(**_PROPERTIES)),
        "is_bf16_supported is_tf32_supported": _answer(True),
        "mem_get_info get_memory_info": _answer((_MEMORY, _MEMORY)),
        "memory_stats": statistics,
        "memory_allocated memory_reserved max_memory_allocated max_memory_reserved "
        "utilization temperature power_draw": _answer(0),
        "memory_summary": _answer(""),
        "current_stream default_stream": _answer(stream),
        "Stream": Stream,
        "Event": Event,
        "stream device device_index device_of range": _Idle,
        "CUDAGraph": graph,
        "graph": _capturing,
        "graph_pool_handle": _answer((0, 0)),
        "is_current_stream_capturing": lambda: bool(graph.under_way),  # type: ignore[attr-defined]
        "get_rng_state": lambda *args, **kwargs: torch.zeros(16, dtype=torch.uint8),
        "get_rng_state_all": lambda: [torch.zeros(16, dtype=torch.uint8)] * gpus,
        "initial_seed": torch.initial_seed,
        "init synchronize set_stream empty_cache reset_peak_memory_stats set_rng_state "
        "reset_max_memory_allocated reset_accumulated_memory_stats set_rng_state_all "
        "set_per_process_memory_fraction set_sync_debug_mode range_push range_pop mark": _nothing,
    }
    wraps = {name: _truthful_to_torch(answer) for name, answer in found.items()}
    for names, answer in answers.items():
        wraps |= dict.fromkeys(names.split(), functools.partial(_in_place_of, answer))
    cuda = torch.cuda
    with contextlib.ExitStack() as stack:
        version = functools.partial(_in_place_of, _answer(_NCCL_VERSION))
        stack.enter_context(patches.CUDA_RUNTIME.applied_to(cuda.nccl, "version", version))
        for module in (cuda, cuda.memory, cuda.random, cuda.nvtx, torch.accelerator):
            for name in wraps.keys() & vars(module).keys() & {*getattr(module, "__all__", wraps)}:
                stack.enter_context(patches.CUDA_RUNTIME.applied_to(module, name, wraps[name]))
        yield
