"""Writes the kernels that ops launch, with their workspaces and the host's time for them."""

from collections.abc import Callable

from meshtrace._torch.comm_ops import tensors_in
from meshtrace._torch.dispatch import (
    in_backward,
)
from meshtrace._torch.modes import Args, Kwargs, operands
from meshtrace.estimating.taping import host_costs, kernel_costs, op_work
from meshtrace.estimating.taping.buffers import Buffers
from meshtrace.estimating.taping.labels import BEFORE_THE_STEP
from meshtrace.estimating.taping.recurrent import Rnns, under_cudnn
from meshtrace.estimating.taping.streams import Streams
from meshtrace.estimating.taping.tape import (
    HOST,
    Kernel,
    Place,
    Sync,
    Tokens,
    Work,
)
from meshtrace.estimating.taping.writer import Writer
from meshtrace.tracing.rank import Rank

#: Smaller work than this is on counters, and is left out.
_LEAST_BYTES = 64
#: What torch gives cuBLAS for each thread and stream, before Hopper and from then on.
_BLAS_WORKSPACES = ((4096 * 2 + 16 * 8) << 10, 32 << 20)


class Launches:
    def __init__(self, rank: Rank, writer: Writer, streams: Streams, buffers: Buffers) -> None:
        self._rank, self._writer, self._streams, self._buffers = rank, writer, streams, buffers
        self._has_gpus, self._rnns = rank.plan.machine.simulates_nccl, Rnns(rank.stream.sites)
        self._blas_users: set[tuple[bool, int]] = set()
        #: The ops whose FLOPs are not known.
        self.unknown: dict[str, None] = {}

    def see_op(
        self,
        op: op_work.Op,
        args: Args,
        kwargs: Kwargs,
        result: object,
        here: Callable[[], Place],
        *,
        is_in_place: bool,
    ) -> None:
        """With ``is_in_place``, an op stands for its in-place form."""
        writer, given = self._writer, operands(args, kwargs)
        tensors = [*given, *tensors_in(result)]
        on_host = [each for each in tensors if self._buffers.is_on_host(each)]
        has_no_kernel = op_work.runs_no_kernel(op)
        writer.launch += host_costs.VIEW if has_no_kernel else host_costs.OP
        writer.launch += host_costs.LISTED_TENSOR * max(len(given) - 4, 0)
        is_blocking = op_work.synchronises(op) and len(on_host) < len(tensors)
        if not has_no_kernel:
            work = op_work.work_of(op, args, kwargs, result)
            if op_work.is_uncounted(op, work) and work.bytes > _LEAST_BYTES:
                self.unknown[str(op)] = None
            if len(on_host) == len(tensors):
                if work.bytes > _LEAST_BYTES:
                    writer.write(Kernel(HOST, work, here()))
            elif on_host and op_work.name_of(op) in ("_to_copy", "copy_"):
                self.launch(Work(op_work.bytes_of(on_host[0]), kind="host copy"), here())
                is_blocking = not (kwargs.get("non_blocking") or any(args[2:]))
            elif work.bytes > _LEAST_BYTES:
                cost = kernel_costs.cost_of(op, args, kwargs, result, work, is_in_place=is_in_place)
                self._launch_op(*cost, here())
        if tokens := op_work.tokens_of(op, given):
            writer.write(Tokens(*tokens, here(), self._rank.steps.is_training))
        if is_blocking:
            writer.write(Sync(self._streams.current()))

    def _launch_op(self, work: Work, workspace: int, place: Place) -> None:
        if place.module not in self._rnns:
            self.launch(work, place, workspace)
            return
        self._writer.launch = 0.0
        if product := under_cudnn(work):
            self.launch(product, place)

    def launch(self, work: Work, place: Place, workspace: int = 0) -> None:
        stream = self._streams.current()
        if self._has_gpus and workspace:
            self._buffers.borrow(workspace, place, "workspace")
        user = (in_backward(), stream)
        if self._has_gpus and work.kind == "matmul" and user not in self._blas_users:
            self._blas_users.add(user)
            size = _BLAS_WORKSPACES[self._rank.plan.machine.gpu.capability >= (9, 0)]
            self._buffers.allocate(size, BEFORE_THE_STEP, "workspace")
        self._writer.write(Kernel(stream, work, place))
