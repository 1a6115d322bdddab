"""CUDA graphs. The script's ops run while they are captured, so that it gets their tensors."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from meshtrace._torch.comm_ops import tensors_in
from meshtrace._torch.dispatch import (
    READ_SCALAR,
    OpOverload,
    below_autograd,
    fake_mode_is_on,
    hidden_from_modes,
    storage_of,
    tree_leaves,
    tree_map_only,
    written_tensors,
)
from meshtrace._torch.modes import Args, Kwargs, LocalMode, operands

#: Returns a block whose collectives do not count. The block gives a function, each call of which
#: adds them to the schedule.
Capturing = Callable[[], AbstractContextManager[Any]]
Pool = tuple[int, int]
_pool_numbers = itertools.count(1)


def new_pool() -> Pool:
    return 0, next(_pool_numbers)


class _Recording(LocalMode):
    """Refuses what cannot be captured and, if asked, keeps the GPU's ops to run them again."""

    def __init__(self, *, keeps_ops: bool) -> None:
        super().__init__()
        self._keeps_ops = keeps_ops
        self._calls: list[tuple[OpOverload, Args, Kwargs, list[torch.Tensor]]] = []
        self._made: set[object] = set()
        #: The older tensors that an op has overwritten, each with its values from before.
        self._before: list[tuple[torch.Tensor, torch.Tensor]] = []

    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        if op is READ_SCALAR and args[0].is_cuda and not fake_mode_is_on():
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if not self._keeps_ops or fake_mode_is_on():
            return op(*args, **kwargs)
        given = operands(args, kwargs)
        with hidden_from_modes():
            written = given if op.namespace == "c10d" else written_tensors(op, args, kwargs)
            older = (t for t in written if t.is_cuda and storage_of(t) not in self._made)
            self._before += ((tensor, tensor.clone()) for tensor in older)
        results = tensors_in(result := op(*args, **kwargs))
        if any(tensor.is_cuda for tensor in (*given, *results)):
            self._calls.append((op, args, kwargs, results))
            self._made |= set(map(storage_of, results)) - set(map(storage_of, given))
        return result

    def undo(self) -> None:
        """Put back what the ops have changed, since a GPU runs none while it captures."""
        with hidden_from_modes():
            while self._before:
                tensor, values = self._before.pop()
                tensor.copy_(values)

    def replay(self) -> None:
        """Run the ops again, and put their results into the tensors that the script holds."""
        fresh: dict[int, torch.Tensor] = {}
        copies = []
        with below_autograd():
            for op, args, kwargs, held in self._calls:
                own = set(map(storage_of, operands(args, kwargs)))
                args, kwargs = tree_map_only(
                    torch.Tensor, lambda each: fresh.get(id(each), each), (args, kwargs)
                )
                result = op(*args, **kwargs)
                for work in tree_leaves(result) if op.namespace == "c10d" else ():
                    if isinstance(work, torch.ScriptObject):
                        dist.Work.unbox(work).wait()
                for old, new in zip(held, tensors_in(result), strict=True):
                    fresh[id(old)] = new
                    if storage_of(old) not in own:
                        copies.append((old, new))
            for old, new in copies:
                old.copy_(new)


class CUDAGraph:
    """With real values a replay runs the ops again. Without, it repeats only the collectives."""

    capturing: ClassVar[Capturing] = nullcontext
    has_values: ClassVar[bool] = False
    under_way: ClassVar[int] = 0
    #: The pool of memory of the latest capture.
    pool_in_use: ClassVar[Pool] = (0, 0)

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._block = ExitStack()

    def capture_begin(self, pool: Pool | None = None, *args: object, **kwargs: object) -> None:
        CUDAGraph.pool_in_use = self._pool = pool or new_pool()
        CUDAGraph.under_way += 1
        self._repeat_calls = self._block.enter_context(CUDAGraph.capturing())
        self._recording = self._block.enter_context(_Recording(keeps_ops=self.has_values))

    def capture_end(self) -> None:
        CUDAGraph.under_way -= 1
        self._block.close()
        self._recording.undo()

    def replay(self) -> None:
        (self._recording.replay if self.has_values else self._repeat_calls)()

    def pool(self) -> Pool:
        return self._pool

    def reset(self, *args: object) -> None:
        pass

    instantiate = enable_debug_mode = register_generator_state = reset


@contextmanager
def graph(
    cuda_graph: CUDAGraph, pool: Pool | None = None, stream: Any = None, *_: object, **__: object
) -> Iterator[None]:
    with torch.cuda.stream(stream):
        cuda_graph.capture_begin(pool)
        try:
            yield
        finally:
            cuda_graph.capture_end()
