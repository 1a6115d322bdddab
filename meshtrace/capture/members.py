"""What is kept of a graph's collective, once a compiler has put it into a bucket."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self, cast

from torch import fx

from meshtrace._torch import comm_ops
from meshtrace._torch.dispatch import OpOverload

#: Under this key a bucket's node has its members.
MEMBERS_KEY = "meshtrace_members"


class MemberNode(NamedTuple):
    op: OpOverload
    #: By name, with fake tensors in place of nodes.
    arguments: Mapping[str, Any]
    meta: Mapping[str, Any]

    @classmethod
    def of(cls, node: fx.Node) -> Self:
        op = cast(OpOverload, node.target)
        given = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
        return cls(op, comm_ops.bind(op, *given), dict(node.meta))

    @property
    def group(self) -> object:
        group = self.arguments.get("group_name")
        return getattr(group, "real_obj", group)
