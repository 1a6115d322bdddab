"""Noticing when the user's code asks which rank it is on.

The functions stay as they are, since Dynamo knows them by identity, and ``from torch.distributed
import get_rank`` would miss a wrapper. All of them end in one of a few low-level reads.
"""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._guards import TracingContext
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import _utils

from meshtrace._compat.patching import patch, together
from meshtrace.tracing.user_code import is_user_file, source_name

#: These pass the question on, as do the helpers in ``_utils`` that give a shard's offset.
_ACCESSORS = {
    function.__code__
    for function in (dist.get_rank, DeviceMesh.get_rank, DeviceMesh.get_local_rank)
}


class RankReads:
    def __init__(self) -> None:
        #: The user's lines that asked.
        self.sources: dict[str, None] = {}
        #: The groups in which they asked for their position.
        self.groups: dict[dist.ProcessGroup, None] = {}
        #: The members of each group that was made.
        self.made: list[list[int]] = []

    def watching(self) -> AbstractContextManager[None]:
        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            def read(owner: Any, *args: Any, **kwargs: Any) -> Any:
                self._note(owner, sys._getframe(1))
                return original(owner, *args, **kwargs)

            return read

        return together(
            patch("rank-reads", dist.ProcessGroup, "rank", wrap),
            patch("rank-reads", DeviceMesh, "get_coordinate", wrap),
            patch("rank-reads", DeviceMesh, "_sym_get_coordinate", wrap),
        )

    def watching_new_groups(self) -> AbstractContextManager[None]:
        """Being in a group or not is a difference too, which no call has to ask about."""

        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            def new_group(ranks: Any = None, *args: Any, **kwargs: Any) -> Any:
                if ranks is not None:
                    self.made.append(sorted(ranks))
                return original(ranks, *args, **kwargs)

            return new_group

        return patch("rank-reads", dist.distributed_c10d, "_new_group_with_tag", wrap)

    def watching_environment(self) -> AbstractContextManager[None]:
        """For the builder only: Dynamo traces ``os.environ``, and would trip over this."""

        def wrap(original: Callable[[Any, str], str]) -> Callable[[Any, str], str]:
            def __getitem__(environment: Any, key: str) -> str:
                if key in ("RANK", "LOCAL_RANK"):
                    frame = sys._getframe(1)
                    while frame.f_code.co_name in ("get", "getenv") and frame.f_back:
                        frame = frame.f_back
                    self._note(dist.group.WORLD, frame)
                return original(environment, key)

            return __getitem__

        return patch("rank-reads", type(os.environ), "__getitem__", wrap)

    @torch._disable_dynamo
    def _note(self, owner: Any, frame: FrameType) -> None:
        names = frame.f_code.co_names
        from_dynamo = frame.f_globals.get("__name__", "").startswith("torch._dynamo")
        if (
            isinstance(owner, DeviceMesh)
            and not from_dynamo
            and not any("get_coordinate" in n for n in names)
        ):
            return  # DTensor's C++ dispatch asked, on behalf of an op in this frame.
        if frame.f_code is dist.get_rank.__code__:
            owner = frame.f_locals["group"] or owner
        while (
            frame.f_code in _ACCESSORS or frame.f_code.co_filename == _utils.__file__
        ) and frame.f_back:
            frame = frame.f_back
        file, line = frame.f_code.co_filename, frame.f_lineno
        if frame.f_globals.get("__name__", "").startswith("torch._dynamo.variables"):
            compiling = [f for f in TracingContext.extract_stack() if f.filename != _utils.__file__]
            file, line = (compiling[-1].filename, compiling[-1].lineno) if compiling else ("<>", 0)
        if is_user_file(file):
            self.sources[source_name(file, line)] = None
            groups = owner.get_all_groups() if isinstance(owner, DeviceMesh) else [owner]
            self.groups.update(dict.fromkeys(groups))
