"""Every change that meshtrace makes to torch. docs/reference/patches.md is made from this.

Targets are named, not imported, so this module loads no torch. The code of each change lies with
the feature that needs it.
"""

from meshtrace._torch.patching import Patch, PatchTarget, Scope

REGISTRY: dict[str, Patch] = {}

_TENSOR = "torch.distributed.tensor"
_DTENSOR = f"{_TENSOR}:DTensor"
_PROPAGATOR = f"{_DTENSOR}._op_dispatcher.sharding_propagator"
_MESH = "torch.distributed.device_mesh:DeviceMesh"
_C10D = "torch.distributed.distributed_c10d"
_WORK = "torch.distributed:Work"
_PIPELINING = "torch.distributed.pipelining"
_CHECKPOINT = "torch.distributed.checkpoint"
_AOT = "torch._functorch._aot_autograd"
_OPAQUE_TYPES = PatchTarget("torch._library.opaque_object", "_OPAQUE_TYPES")


def _declare(name: str, scope: Scope, targets: list[PatchTarget], reason: str) -> Patch:
    REGISTRY[name] = Patch(name, scope, tuple(targets), reason)
    return REGISTRY[name]


def _each(owner: str, *attributes: str) -> list[PatchTarget]:
    return [PatchTarget(owner, attribute) for attribute in attributes]


def _added(attribute: str, *owners: str) -> list[PatchTarget]:
    return [PatchTarget(owner, attribute, addition=True) for owner in owners]


LATE_INDUCTOR = _declare(
    "late-inductor",
    Scope.SERVER,
    _each("torch._inductor.pattern_matcher", "select_decomp_table"),
    "AOT's partitioner imports Inductor's pattern matcher, and that would load all of Inductor's "
    "kernels, which takes a second. They load when first used instead.",
)

AUTOGRAD_SITES = _declare(
    "autograd-sites",
    Scope.WATCHING,
    _each("torch.fx.traceback", "format_stack"),
    "Under anomaly mode, gives each autograd node the module and line that made it.",
)
REDISTRIBUTES = _declare(
    "redistributes",
    Scope.WATCHING,
    [
        PatchTarget(f"{_TENSOR}.{module}", "redistribute_local_tensor")
        for module in ("_api", "_dispatch", "_redistribute")
    ],
    "Tells which tensor and which change of placement a collective serves.",
)
MESH_IDENTITY = _declare(
    "mesh-identity",
    Scope.WATCHING,
    _each(_MESH, "__init__", "__setstate__"),
    "Finds a job's meshes, copies of meshes, and equal meshes with other groups.",
)
TENSOR_SWAPS = _declare(
    "tensor-swaps",
    Scope.WATCHING,
    _each("torch.utils", "weakref"),
    "`Module.to` swaps DTensor weights, which torch refuses if anything has a weak reference to "
    "them. meshtrace has such references, so torch's check is skipped.",
)
WORK_WAITS = _declare(
    "work-waits",
    Scope.WATCHING,
    [
        PatchTarget("torch._C._distributed_c10d:FakeWork", "wait"),
        *_each(_WORK, "wait", "synchronize", "block_current_stream", "is_completed"),
        *_each(_WORK, "get_future", "get_future_result"),
        *_each("torch._C:Future", "wait", "done", "then", "add_done_callback", "set_result"),
        *_each("torch._C", "_collect_all", "wait"),
        *_each("threading:Event", "set", "wait"),
        *_each("torch.distributed:ProcessGroup", "_start_coalescing", "_end_coalescing"),
        PatchTarget(
            "torch.distributed._functional_collectives:AsyncCollectiveTensor", "trigger_wait"
        ),
    ],
    "Tells when an asynchronous call is waited for.",
)
BENEATH_MODES = _declare(
    "beneath-modes",
    Scope.WATCHING,
    _each("torch._C:DispatchKey", "BackendSelect"),
    "Gives each communication op a kernel that sees it where dispatch modes are off: under "
    "`no_dispatch`, in a custom op's kernel, and on other threads.",
)

CAPTURE_BACKEND = _declare(
    "capture-backend",
    Scope.TRACING,
    _each("torch._dynamo.output_graph:OutputGraph", "call_user_compiler"),
    "Hands each graph to our backend. `set_stance(force_backend=...)` would forget "
    "`fullgraph=True`, and would force AOT on helpers that torch compiles with `eager`.",
)
INDUCTOR_SCHEDULE = _declare(
    "inductor-schedule",
    Scope.TRACING,
    [
        *_each("torch._inductor.graph:GraphLowering", "compile_to_module", "run"),
        PatchTarget("torch._inductor.scheduler", "has_triton"),
    ],
    "Leaves Inductor once its scheduler has ordered a graph. It would go on to write and build "
    "kernels, which needs Triton or takes long, and they cannot run on blank tensors. A graph "
    "with no collective is lowered by one rank only.",
)
INDUCTOR_KERNELS = _declare(
    "inductor-kernels",
    Scope.TRACING,
    [
        PatchTarget("torch._inductor.lowering", "lowerings"),
        PatchTarget("torch._inductor.pattern_matcher:LoweringPatternEntry", "apply"),
    ],
    "Makes FlexAttention one opaque kernel, since its template for CPUs has no backward. Skips the "
    "patterns that only choose a kernel, since they leave nodes that Python cannot run.",
)
GRAPH_BREAKS = _declare(
    "graph-breaks",
    Scope.TRACING,
    _each("torch._dynamo.symbolic_convert:InstructionTranslatorBase", "log_graph_break"),
    "Dynamo reports breaks only as log text.",
)
RECOMPILES = _declare(
    "recompiles",
    Scope.TRACING,
    _each("torch._dynamo.convert_frame", "get_and_maybe_log_recompilation_reasons"),
    "Dynamo reports recompiles only as log text.",
)
NODE_CAUSES = _declare(
    "node-causes",
    Scope.TRACING,
    _each("torch.fx.proxy:TracerBase", "create_node"),
    "Puts the cause on a collective's node while AOT traces it.",
)
THREADS = _declare(
    "threads",
    Scope.TRACING,
    _each("threading:Thread", "_bootstrap_inner"),
    "Dispatch modes are per thread, so a worker thread's collectives would go unseen.",
)
CUSTOM_KERNELS = _declare(
    "custom-kernels",
    Scope.TRACING,
    _each("torch.library:Library", "impl"),
    "Remembers Python kernels, so that those that communicate can be run while we watch.",
)
RANK_READS = _declare(
    "rank-reads",
    Scope.TRACING,
    [
        PatchTarget("torch.distributed:ProcessGroup", "rank"),
        *_each(_MESH, "get_coordinate", "_sym_get_coordinate"),
        PatchTarget("torch._C._distributed_c10d:Backend", "rank"),
        PatchTarget(f"{_C10D}:_World", "pg_group_ranks"),
        PatchTarget(_C10D, "_new_group_with_tag"),
        PatchTarget(_DTENSOR, "to_local"),
        PatchTarget("os:_Environ", "__getitem__"),
    ],
    "Notices code that asks for its rank. It is in force during `meshtrace.export` too.",
)
COMPILED_LINES = _declare(
    "compiled-lines",
    Scope.TRACING,
    _each("torch._dynamo.symbolic_convert:InstructionTranslatorBase", "run", "starts_line"),
    "Dynamo decides a test on the rank while it compiles, so Python never runs that line.",
)
UNFOLLOWED = _declare(
    "unfollowed",
    Scope.TRACING,
    [
        *_each(
            "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup",
            *("__init__", "pre_forward", "post_forward", "pre_backward", "post_backward"),
        ),
        PatchTarget("torch.optim.adam", "adam"),
        *_each("torch.nn.utils.clip_grad", "_get_total_norm", "_clip_grads_with_norm_"),
        PatchTarget(
            "torch.distributed.tensor._dispatch:OpDispatcher",
            "_dispatch_get_local_results_slow_path",
        ),
        PatchTarget("torch._dynamo.trace_rules", "load_object"),
    ],
    "Following the rank's number slows all Python down, so it rests in these long calls.",
)
_CLOCKS = [
    f"{name}{unit}" for name in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")
]
_DRAWS = ("random", "uniform", "choice")
_SHAPED = ("normal", "binomial", "poisson", "exponential", "geometric", "beta")
CLOCKS = _declare(
    "clocks",
    Scope.TRACING,
    [*_each("time", *_CLOCKS), *_each("timeit", "default_timer")],
    "Lets a fork try another time, to see whether a rank's own clock decides a collective.",
)
DATES = _declare(
    "dates", Scope.TRACING, _each("datetime:datetime", "now", "utcnow"), "The same, for dates."
)
RANDOM_FUNCTIONS = _declare(
    "random-functions",
    Scope.TRACING,
    [
        *_each(
            "random", *_DRAWS, "randint", "randrange", "getrandbits", "gauss", "choices", "sample"
        ),
        *_each("numpy.random", *_DRAWS, "randint", "rand", "randn", *_SHAPED),
    ],
    "Lets a fork try another random number.",
)
RANDOM_METHODS = _declare(
    "random-methods",
    Scope.TRACING,
    [
        *_each("random:Random", *_DRAWS, "randint", "randrange", "gauss", "choices", "sample"),
        *_each("random:SystemRandom", "random"),
        *_each("numpy.random:Generator", *_DRAWS, "integers", "standard_normal", *_SHAPED),
        *_each("numpy.random:RandomState", *_DRAWS, "randint", "rand", "randn", *_SHAPED),
    ],
    "The same, for a generator of the script's own. Under `resume` it notes that one is used.",
)
SHUFFLES = _declare(
    "shuffles",
    Scope.TRACING,
    [
        *_each("random", "shuffle"),
        *_each("numpy.random", "shuffle", "permutation"),
        *_each("random:Random", "shuffle"),
        *_each("numpy.random:Generator", "shuffle", "permutation"),
        *_each("numpy.random:RandomState", "shuffle", "permutation"),
    ],
    "Notices an epoch that Python or NumPy shuffles like the one before.",
)
THREAD_WAITS = _declare(
    "thread-waits",
    Scope.STANDING_IN,
    [
        *_each("threading:Thread", "join", "is_alive"),
        *_each("threading:Event", "wait", "is_set"),
        *_each("queue:Queue", "join", "get"),
        *_each("concurrent.futures:Future", "result", "exception", "done"),
        *_each("threading:Semaphore", "acquire"),
        *_each("threading:Condition", "wait_for"),
        *_each("threading:Barrier", "wait"),
        *_each("concurrent.futures", "wait", "as_completed"),
    ],
    "Tells whether the main thread has waited for a helper's call before it uses the same group.",
)
UNEVEN_SHARDS = _declare(
    "uneven-shards",
    Scope.TRACING,
    _each(_DTENSOR, "__init__"),
    "Notices uneven shards in a builder that keeps only the local tensors.",
)

SKIP_TRUNC_NORMAL = _declare(
    "skip-trunc-normal",
    Scope.STANDING_IN,
    _each("torch.nn.init", "_no_grad_trunc_normal_"),
    "It draws again until all values are in range, and blank tensors have none. So it draws "
    "once. The all_reduces with which it tests a sharded DTensor's range are left out.",
)
SIDE_GROUPS = _declare(
    "side-groups",
    Scope.STANDING_IN,
    _each(_C10D, "_new_process_group_helper"),
    "A new group that names its backend would look for real peers, or for GPUs.",
)
FAKE_POLLS = _declare(
    "fake-polls",
    Scope.STANDING_IN,
    [
        *_each(_WORK, "is_completed", "wait"),
        PatchTarget("torch._C._distributed_c10d:FakeWork", "wait"),
    ],
    "A fake call is never done on torch 2.13, so polling it hangs. Later it is done at once, so "
    "a loop that polls it could not be told from a single look.",
)
SLOW_ENCODER = _declare(
    "slow-encoder",
    Scope.STANDING_IN,
    _each("torch.backends.mha", "_is_fastpath_enabled"),
    "In evaluation, nn.TransformerEncoder makes nested tensors, whose sizes are data.",
)
BACKEND_CALLS = _declare(
    "backend-calls",
    Scope.STANDING_IN,
    _each(
        "torch._C._distributed_c10d:Backend",
        *("allreduce", "allreduce_coalesced", "allgather", "allgather_coalesced", "alltoall"),
        *("alltoall_base", "barrier", "broadcast", "gather", "scatter", "reduce", "reduce_scatter"),
        *("_allgather_base", "_reduce_scatter_base", "send", "recv", "recv_anysource"),
    ),
    "A call on a group's backend passes the dispatcher by, so it is made on the group instead.",
)
LOADER_WORKERS = _declare(
    "loader-workers",
    Scope.STANDING_IN,
    [
        PatchTarget("torch.utils.data:DataLoader", "__iter__"),
        PatchTarget("torch.utils.data", "get_worker_info"),
        PatchTarget("threading:Thread", "start"),
    ],
    "What a worker does cannot be watched, so the rank loads its batches itself. "
    "A thread that a data set starts belongs to its worker.",
)
FETCHES = _declare(
    "fetches",
    Scope.TRACING,
    [
        PatchTarget("torch.utils.data.dataloader:_BaseDataLoaderIter", "_next_index"),
        PatchTarget("torch.utils.data.dataloader:_SingleProcessDataLoaderIter", "_next_data"),
        PatchTarget("torch.utils.data._utils.fetch:_IterableDatasetFetcher", "fetch"),
    ],
    "Notes the samples that a DataLoader fetches, since random augmentation makes any two "
    "batches differ.",
)
CAUSAL_MASK = _declare(
    "causal-mask",
    Scope.STANDING_IN,
    _each("torch:ops.aten", "_scaled_dot_product_attention_math"),
    "With `is_causal=True` the unfused kernel, the CPU's only one for DTensors, fails on them.",
)
GROUP_TIMEOUT = _declare(
    "group-timeout",
    Scope.STANDING_IN,
    _each(_C10D, "default_pg_timeout"),
    "On gloo ranks a subgroup would wait 30 minutes, whatever the limit.",
)

UNREAD_GRAPH_TEXT = _declare(
    "unread-graph-text",
    Scope.SHORTCUT,
    _each(f"{_AOT}.graph_compile", "_log_joint_graph", "_log_fw_bw_graphs"),
    "AOT prints each graph even when no log is on.",
)
PLAIN_GUARDS = _declare(
    "plain-guards",
    Scope.SHORTCUT,
    _each("torch._dynamo.guards:PyExprCSEPass", "count", "replace"),
    "Optimising guards costs more than one step gains.",
)
UNTIMED_GUARDS = _declare(
    "untimed-guards",
    Scope.SHORTCUT,
    _each("torch._dynamo.guards", "profile_guard_manager"),
    "After each compile, Dynamo flushes the CPU's caches to time the guards for a log.",
)
FOREACH_PLANS = _declare(
    "foreach-plans",
    Scope.SHORTCUT,
    _each(f"{_TENSOR}._sharding_prop:ShardingPropagator", "propagate_op_sharding_non_cached"),
    "DTensor plans an optimizer's foreach ops for every weight in every step, and most are alike.",
)
LAZY_CHUNKS = _declare(
    "lazy-chunks",
    Scope.SHORTCUT,
    _each("torch.distributed.fsdp._fully_shard._fsdp_param", "_chunk_with_empty"),
    "FSDP cuts each weight into a chunk for every rank, and looks at two of them.",
)


LAUNCHED_GROUPS = _declare(
    "launched-groups",
    Scope.STANDING_IN,
    [
        *_each(_C10D, "rendezvous", "init_process_group", "split_group", "default_pg_nccl_timeout"),
        *_each("torch.distributed", "init_process_group", "split_group"),
        *_each("torch.distributed", "TCPStore", "is_nccl_available"),
        *_each("torch.distributed.device_mesh", "init_process_group"),
        PatchTarget("torch.distributed:ProcessGroup", "_device_types"),
    ],
    "Groups and stores open no connection, and name the backend that the script asked for.",
)
LAUNCHERS = _declare(
    "launchers",
    Scope.LAUNCHING,
    [
        PatchTarget("torch.distributed.run", "run"),
        PatchTarget("torch.distributed.launcher.api", "launch_agent"),
        PatchTarget("torch.autograd", "_engine_run_backward"),
        PatchTarget("argparse:ArgumentParser", "error"),
    ],
    "torchrun's agent reports its ranks and starts none. A backward shows that a process is a "
    "rank, and a refused argument is an error of one line.",
)
FORKED_CHILDREN = _declare(
    "forked-children",
    Scope.LAUNCHING,
    [
        PatchTarget(f"multiprocessing.context:{kind}Process", "_Popen")
        for kind in ("Fork", "Spawn", "ForkServer")
    ],
    "A child of multiprocessing is a fork, which has the simulated GPUs. So it is in a rank that "
    "has a stand-in for a package.",
)
DELIVER_VALUES = _declare(
    "deliver-values",
    Scope.STANDING_IN,
    _each(_WORK, "wait", "is_completed", "get_future", "_source_rank"),
    "An asynchronous call gets its peers' values when it is waited for. The future of a gloo call "
    "holds the GPU's tensors.",
)
PIPELINE_PEERS = _declare(
    "pipeline-peers",
    Scope.STANDING_IN,
    _each(f"{_PIPELINING}.stage:_PipelineStageBase", "__init__"),
    "Tells which ranks form a pipeline, so that each stage is traced, and only in one pipeline.",
)
READ_STAND_INS = _declare(
    "read-stand-ins",
    Scope.STANDING_IN,
    _each("torch:Tensor", "tolist", "numpy", "__format__", "__repr__"),
    "These read values without an op. On a blank tensor they get stand-ins.",
)
STORAGES = _declare(
    "storages",
    Scope.STANDING_IN,
    _each("torch:UntypedStorage", "__new__", "resize_"),
    "torch would ask CUDA itself for a GPU's storage, and would copy a blank one to resize it. An "
    "estimate follows resizes, since FSDP frees gathered weights so.",
)
SAVE_BLANKS = _declare(
    "save-blanks",
    Scope.STANDING_IN,
    [
        PatchTarget("torch:Tensor", "__reduce_ex__"),
        PatchTarget("torch._utils", "_rebuild_tensor"),
        PatchTarget("torch", "load"),
        PatchTarget("torch.serialization", "default_restore_location"),
    ],
    "A blank tensor is saved as one value, or by safetensors as a hole in the file, and is blank "
    "again when it is loaded. Real checkpoints are mapped, and their weights are never read.",
)
CLIPPING_FUNCTIONS = (
    *("_get_total_norm", "_clip_grads_with_norm_", "get_total_norm", "clip_grads_with_norm_"),
)
_OPTIMIZERS = (
    *("Adam", "AdamW", "SGD", "Muon", "Adafactor", "Adagrad", "Adamax", "NAdam", "RAdam"),
    *("RMSprop", "Adadelta"),
)
REPLAYS = _declare(
    "replays",
    Scope.LATER_STEPS,
    [
        PatchTarget("torch.autograd", "backward"),
        *_each("torch.nn.utils.clip_grad", *CLIPPING_FUNCTIONS[:2]),
        *_each("torch.nn.utils", *CLIPPING_FUNCTIONS[2:], "clip_grad_norm_"),
        *(PatchTarget(f"torch.optim:{name}", "_init_group") for name in _OPTIMIZERS),
        PatchTarget("torch.autograd.profiler:record_function", "__enter__"),
    ],
    "A backward, a clipping or an update that repeats an earlier one only makes that one's "
    "collectives again, so that a thousand steps take seconds. Optimizers then open no "
    "profiler spans, and clipping lists a model's weights without a walk through its modules.",
)
SCHEDULER_STEPS = _declare(
    "scheduler-steps",
    Scope.LATER_STEPS,
    [
        PatchTarget(f"torch.optim.lr_scheduler:{name}", "step")
        for name in ("LRScheduler", "CosineAnnealingWarmRestarts", "ReduceLROnPlateau")
    ],
    "Notes the line that sets a learning rate, and the value that a plateau is judged by. "
    "Under `resume` it notes whether a scheduler is told the epoch.",
)
PARTIAL_CHECKPOINTS = _declare(
    "partial-checkpoints",
    Scope.STANDING_IN,
    [
        *_each(f"{_CHECKPOINT}.default_planner", "_validate_global_plan", "dedup_save_plans"),
        PatchTarget(f"{_CHECKPOINT}.state_dict_saver", "_ProcessBasedAsyncCheckpointExecutor"),
        PatchTarget(
            f"{_CHECKPOINT}.state_dict_saver:_ThreadBasedAsyncCheckpointExecutor", "execute_save"
        ),
    ],
    "A distributed checkpoint lacks the shards of ranks that are not traced. An asynchronous one "
    "is saved at once, so that its collectives have one place in the schedule.",
)
FLEX_BACKWARD = _declare(
    "flex-backward",
    Scope.STANDING_IN,
    _each("torch.nn.attention.flex_attention", "_validate_device"),
    "FlexAttention refuses gradients on a CPU, for lack of a kernel that blanks do not need.",
)

NEW_PROCESSES = _declare(
    "new-processes",
    Scope.FENCED,
    [
        *_each("os", "system", "posix_spawn", "posix_spawnp", "execv", "execve"),
        PatchTarget("subprocess", "_fork_exec"),
        PatchTarget("_posixsubprocess", "fork_exec"),
    ],
    "The line that starts a process is noted, to be named if the fence refuses that process "
    "something. Without a fence in the kernel, the process is refused.",
)
CONNECTIONS = _declare(
    "connections",
    Scope.FENCED,
    _each("socket:socket", "connect", "connect_ex", "sendto"),
    "The same for a connection.",
)
HOST_NAMES = _declare(
    "host-names",
    Scope.FENCED,
    _each("socket", "getaddrinfo", "gethostbyname", "gethostbyname_ex"),
    "Looking up another host is refused here, where its name is known.",
)
RESTARTED_CALLS = _declare(
    "restarted-calls",
    Scope.FENCED,
    _each("signal", "signal"),
    "A handler of SIGCHLD lets a call that waits for the gatekeeper go on, where Python would have "
    "it fail with EINTR.",
)
LAZY_MEMMAPS = _declare(
    "lazy-memmaps",
    Scope.FENCED,
    _each("numpy:memmap", "__new__", "__getitem__", "__setitem__", "__array_wrap__", "flush"),
    "`np.memmap` opens a file for writing by default. A large one is copied to the scratch folder "
    "only when the script does write to it.",
)
TRIAL_FORKS = _declare(
    "trial-forks",
    Scope.FENCED,
    [
        PatchTarget("os", "fork"),
        PatchTarget("socket:socket", "setsockopt"),
        PatchTarget("ssl:SSLContext", "wrap_socket"),
    ],
    "A fork that tries other values cannot fork again, and its web requests seem to succeed.",
)
SCRATCH_FILES = _declare(
    "scratch-files",
    Scope.NO_KERNEL_FENCE,
    [
        PatchTarget("builtins", "open"),
        *_each("io", "open", "FileIO"),
        *_each("os", "open", "stat", "lstat", "access", "readlink", "statvfs", "listdir"),
        *_each("os", "scandir", "mkdir", "mkfifo", "symlink", "link", "remove", "unlink", "rmdir"),
        *_each("os", "rename", "replace", "truncate", "chmod", "chown", "lchown", "utime"),
        *_each("os", "chdir", "getcwd"),
        *(
            PatchTarget("os", f"{verb}xattr", addition=True)
            for verb in ("get", "list", "set", "remove")
        ),
        PatchTarget("importlib.machinery:SourceFileLoader", "set_data"),
    ],
    "Writes, renames and deletions go to the scratch folder, and no bytecode is written beside the "
    "user's files.",
)
NATIVE_FILES = _declare(
    "native-files",
    Scope.NO_KERNEL_FENCE,
    _each("torch._C", "PyTorchFileWriter", "PyTorchFileReader"),
    "The same for what opens files in native code: torch, safetensors, tokenizers, sqlite3, "
    "pyarrow and h5py.",
)

CUDA_BINDINGS = _declare(
    "cuda-bindings",
    Scope.GPUS,
    [
        *_each("torch._C", "_has_cuda"),
        *_each("torch.cuda", "_cudart", "Stream", "Event", "CUDAGraph", "FloatTensor"),
        PatchTarget("torch.version", "cuda"),
    ],
    "These, and all else that `torch.cuda` takes from the driver, answer for the "
    "[simulated GPUs](machine.md#the-gpu).",
)
BACKWARD_THREAD = _declare(
    "backward-thread",
    Scope.GPUS,
    [
        PatchTarget(name, "_engine_run_backward")
        for name in ("torch.autograd", "torch.autograd.graph")
    ],
    "A backward runs on the thread that calls it. A thread for each GPU would not survive a fork.",
)
INDUCTOR_CPP = _declare(
    "inductor-cpp",
    Scope.GPUS,
    [
        PatchTarget("torch._inductor.codegen.wrapper:PythonWrapperCodegen", "generate_kernel_call"),
        PatchTarget("torch._inductor.scheduler:BaseSchedulerNode", "is_cpu"),
        PatchTarget("torch._C:_dynamo.guards", "_empty_strided_cuda"),
        PatchTarget("torch._inductor.compile_fx", "cudagraphify"),
    ],
    "Under `verify`, Inductor writes C++ kernels for the GPU's tensors, since Triton's cannot run.",
)
TRITON = _declare(
    "triton",
    Scope.GPUS,
    _each("builtins", "__import__"),
    "Launching a Triton kernel does nothing. If triton is missing, scripts import a stand-in.",
)
CUDA_EXTENSIONS = _declare(
    "cuda-extensions",
    Scope.GPUS,
    [
        PatchTarget("torch.utils.cpp_extension", "_jit_compile"),
        PatchTarget("torch.cuda", "_compile_kernel"),
    ],
    "CUDA code is not compiled: its functions are read from its source. `CUDA_HOME` holds our "
    "`nvcc`, the package `kernels` downloads nothing, and bitsandbytes pages nothing.",
)
HOST_PROFILES = _declare(
    "host-profiles",
    Scope.GPUS,
    _each("torch.autograd.profiler:profile", "__init__"),
    "The script's own profiler records only the host. It would ask the driver at every op.",
)
NO_WEIGHTS = _declare(
    "no-weights",
    Scope.STANDING_IN,
    [],
    "huggingface_hub downloads only the header of a safetensors file, and transformers makes up "
    "the files of a model that has only its config.",
)
NO_GRAPH_CACHE = _declare(
    "no-graph-cache",
    Scope.STANDING_IN,
    _each(
        "torch._functorch.aot_autograd",
        "should_use_local_autograd_cache",
        "should_use_remote_autograd_cache",
    ),
    "Ranks would load each other's AOT graphs from disk. A script or a variable can override the "
    "option that turns the cache off.",
)

GROUP_GUARD = _declare(
    "group-guard",
    Scope.COMPILE,
    [_OPAQUE_TYPES],
    "DeviceMesh's guard ignores process groups, and the AOT graph has one baked in.",
)
RANK_SAFE_CACHE = _declare(
    "rank-safe-cache",
    Scope.COMPILE,
    _each(f"{_AOT}.autograd_cache", "check_cacheable"),
    "Ranks would load each other's AOT graphs from disk.",
)

SPEC_VALUE = _declare(
    "spec-value",
    Scope.OPAQUE,
    [_OPAQUE_TYPES],
    "Unless DTensorSpec is an opaque value type, a spec cannot stand in a graph.",
)
STREAMS = _declare(
    "streams",
    Scope.MEASURING,
    [
        *_each("torch.cpu:Stream", "record_event", "wait_event", "wait_stream"),
        *_each("torch.cpu:Event", "record", "wait"),
    ],
    'With `device="cpu"`, tells where FSDP\'s streams wait for each other.',
)

FX_REPRS = _declare(
    "fx-reprs",
    Scope.OPAQUE,
    _added(
        "__fx_repr__",
        *(f"{_TENSOR}.placement_types:{name}" for name in ("_StridedShard", "_MaskPartial")),
        f"{_TENSOR}._ops._math_ops:_NormPartial",
        f"{_TENSOR}._dtensor_spec:DTensorSpec",
    ),
    "The spec has no repr, and masked and norm partials come back wrong. The reprs of your own "
    "value types get a check.",
)
TRACEABLE_SPECS = _declare(
    "traceable-specs",
    Scope.OPAQUE,
    [
        PatchTarget("torch._dynamo.variables.builder", "is_opaque_type", until=(2, 13)),
        PatchTarget("torch._dynamo.variables.builder", "is_opaque_value_type", until=(2, 13)),
        PatchTarget("torch._dynamo.variables.builder", "is_custom_class", since=(2, 14)),
        PatchTarget("torch._dynamo.variables.builder", "is_opaque_constant_type", since=(2, 14)),
    ],
    "An opaque spec's properties fail to compile.",
)
OWN_GROUPS = _declare(
    "own-groups",
    Scope.OPAQUE,
    [*_each(_MESH, "__hash__"), *_each(f"{_TENSOR}._dtensor_spec:DTensorSpec", "__eq__")],
    "DTensor's caches would give eager code the groups of another, equal mesh.",
)
LIVE_MESHES = _declare(
    "live-meshes",
    Scope.OPAQUE,
    _each(_MESH, "__init__"),
    "Lets a repr find a mesh without searching the heap.",
)
EXPORT_OPS = _declare(
    "export-ops",
    Scope.OPAQUE,
    [
        PatchTarget("torch.export._trace", "_export_to_aten_ir_make_fx"),
        PatchTarget("torch.fx.experimental.proxy_tensor", "snapshot_fake"),
        PatchTarget(f"{_TENSOR}._api:_FromTorchTensor", "apply"),
        PatchTarget(f"{_TENSOR}._redistribute:Redistribute", "apply"),
        PatchTarget(f"{_TENSOR}._api:_ToTorchTensor", "apply"),
        PatchTarget(_DTENSOR, "to_local"),
    ],
    "During export, keeps `from_local`, `redistribute` and `to_local` as ops.",
)
EXPORT_GUARDS = _declare(
    "export-guards",
    Scope.OPAQUE,
    _each("torch.export._trace", "_export"),
    "Makes `run_decompositions()` right, and a backward that nothing has checked an error.",
)
EXPORT_FUNCTIONS = _declare(
    "export-functions",
    Scope.TRAINING_EXPORT,
    _each("torch.autograd.function:BackwardCFunction", "__init__"),
    "Notices each call of a custom autograd function, so that its backward can be traced too.",
)
EXPORT_FORWARD = _declare(
    "export-forward",
    Scope.TRAINING_EXPORT,
    _each("torch.export._trace", "make_fx", "register_buffer_assignment_hook"),
    "Traces custom backwards after the forward, and sees what the forward changes in its module. "
    "It is in force without `training=True` too.",
)
EXPORT_ASYNC = _declare(
    "export-async",
    Scope.TRAINING_EXPORT,
    _each("torch.distributed._functional_collectives", "traceable_collective_remaps"),
    "Export refuses `async_op=True`. It is in force without `training=True` too.",
)
EXPORT_GRAD_MODES = _declare(
    "export-grad-modes",
    Scope.TRAINING_EXPORT,
    _each("torch._export.passes.replace_set_grad_with_hop_pass", "replace_set_grad_with_hop_pass"),
    "Export drops a `no_grad` that lies inside an autocast block.",
)
COMPILE_EXPORTED = _declare(
    "compile-exported",
    Scope.OPAQUE,
    _each("torch._dynamo.variables.torch:TorchInGraphFunctionVariable", "call_function"),
    "Lets an exported module be compiled. Dynamo cannot pass a spec to an op, so it traces the "
    "kernels of ours.",
)
EXPORT_INPUT_ORDER = _declare(
    "export-input-order",
    Scope.OPAQUE,
    _each("torch._dynamo.functional_export:DynamoGraphTransformer", "__init__"),
    "Strict export mixes up its inputs when a mesh is one of them.",
)
DYNAMIC_SIZES = _declare(
    "dynamic-sizes",
    Scope.OPAQUE,
    _each(f"{_TENSOR}._sharding_prop:ShardingPropagator", "propagate_op_sharding_non_cached"),
    "During export, pricing the plans that DTensor rejects pins a dynamic size.",
)

KEEP_MESHES = _declare(
    "keep-meshes",
    Scope.DEEPCOPY,
    _added(
        "__deepcopy__",
        _MESH,
        "torch.distributed:ProcessGroup",
        f"{_TENSOR}:Placement",
        "torch._subclasses.fake_tensor:FakeTensorMode",
    ),
    "Meshes and groups must be shared, and so must the mode of fake tensors. Placements never "
    "change, and torch's copy of a norm partial forgets its norm.",
)

PLAN_SEARCH = _declare(
    "plan-search",
    Scope.SHARDING,
    _each(f"{_TENSOR}._ops.utils", "expand_to_full_mesh_op_strategy"),
    "It prices every combination of rows.",
)
ONE_RULE = _declare(
    "one-rule",
    Scope.SHARDING,
    _each(_PROPAGATOR, "register_op_strategy", "register_single_dim_op_strategy"),
    "torch would silently ignore a second rule for an op that has ours.",
)
VIEW_LAYOUTS = _declare(
    "view-layouts",
    Scope.SHARDING,
    _each(_PROPAGATOR, "op_strategy_funcs"),
    "The rules of `view` and its kin scramble strided inputs, and gather for nothing.",
)
VIEW_REFUSES_TO_MOVE = _declare(
    "view-refuses-to-move",
    Scope.SHARDING,
    _each(_DTENSOR, "view", "view_as", "unflatten"),
    "`reshape` arrives as the same op, so only the method can tell who was promised an alias.",
)
MOVED_RESHAPE_IS_A_COPY = _declare(
    "moved-reshape-is-a-copy",
    Scope.SHARDING,
    _each(_DTENSOR, "reshape", "reshape_as", "flatten", "ravel"),
    "Autograd would take a result that moved for an alias.",
)
STRIDED_REDISTRIBUTE = _declare(
    "strided-redistribute",
    Scope.SHARDING,
    _each(f"{_TENSOR}._redistribute", "_gen_transform_infos_non_cached"),
    "The planner gathers wrong values for strided shards that are no order of axes.",
)
STRIDED_GRAPH_OUTPUT = _declare(
    "strided-graph-output",
    Scope.SHARDING,
    _each(_DTENSOR, "__tensor_unflatten__"),
    "It rejects a strided shard that a view made.",
)

SUBCLASS_STATE = _declare(
    "subclass-state",
    Scope.SUBCLASS,
    _each("torch._dynamo.variables.builder:VariableBuilder", "wrap_tensor"),
    "Dynamo guards only on a DTensor's spec, so compiled code would return the first call's "
    "state. The patch lasts as long as the process, since the class does.",
)
