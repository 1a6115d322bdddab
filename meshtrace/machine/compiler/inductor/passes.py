"""What a job can ask of Inductor that cannot run without its GPUs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import reduce

from meshtrace._torch.inductor import config, config_comms

_DISTRIBUTED = "aten_distributed_optimizations"
#: These change collectives. Each option comes with the name of its pass, and with what it needs.
_NEED_HARDWARE = {
    "_micro_pipeline_tp": ("async tensor parallelism", "the GPUs' symmetric memory"),
    f"{_DISTRIBUTED}.enable_overlap_scheduling": ("overlap scheduling", "the GPUs' run times"),
    f"{_DISTRIBUTED}.enable_low_contention_collectives": (
        "the pass for low-contention collectives",
        "the GPUs' symmetric memory",
    ),
}
_REORDERING = "reorder_for_compute_comm_overlap"
#: Of that option's passes, these go by the graph alone.
_UNTIMED = ("sink_waits", "raise_comms")
#: These only time, choose, cache or wrap kernels, or have the ranks compare their graphs.
_KERNELS_ONLY = (
    *("max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "coordinate_descent_tuning"),
    *("distributed_max_autotune_gemm", "benchmark_fusion", "benchmark_combo_kernel"),
    *("runtime_estimations_mms_benchmark", "fx_graph_cache", "fx_graph_remote_cache"),
    *("cpp_wrapper", "fx_wrapper", "freezing", "shape_padding", f"{_DISTRIBUTED}.spmd_check"),
)
_MESSAGE = "{} ({}) needs {}, so the schedule is that without it"
#: With more than one thread, a graph for a GPU starts a pool of processes to build its kernels.
WITHOUT_KERNELS = {**dict.fromkeys(_KERNELS_ONLY, False), "compile_threads": 1}


def _timed_passes() -> list[str]:
    """A function of the user's, and passes that get the user's own estimates, run as they are."""
    passes = getattr(config, f"{_REORDERING}_passes") if getattr(config, _REORDERING) else ()
    is_guessed = config.estimate_op_runtime == "default"
    return [
        name for name in passes if isinstance(name, str) and name not in _UNTIMED and is_guessed
    ]


def left_out() -> Iterator[str]:
    """Yield a message for each pass that the options in force ask for in vain."""
    for option, (name, need) in _NEED_HARDWARE.items():
        if reduce(getattr, option.split("."), config):
            yield _MESSAGE.format(name, option, need)
    for name in _timed_passes():
        yield _MESSAGE.format(name, _REORDERING, "the GPUs' run times")


def runnable_options() -> dict[str, object]:
    passes, timed = getattr(config, f"{_REORDERING}_passes"), _timed_passes()
    return {
        **dict.fromkeys(_NEED_HARDWARE, False),
        f"{_REORDERING}_passes": [each for each in passes if each not in timed],
    }


def without_peers() -> AbstractContextManager[object]:
    """Keep the compiler from averaging its estimates over the ranks, which takes a collective of
    its own.
    """
    return config_comms.patch(runtime_estimations_align_across_all_distributed_ranks=False)  # type: ignore[attr-defined]
