"""Which of a Triton kernel's arguments it writes through, as told from its source."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any


@cache
def written_parameters(kernel: Callable[..., Any]) -> frozenset[str]:
    """Return the parameters that the address of some store or atomic is made from."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(kernel)))
    except (OSError, SyntaxError):
        return frozenset(inspect.signature(kernel).parameters)
    nodes = list(ast.walk(tree))
    calls = (node for node in nodes if isinstance(node, ast.Call))
    written = {name for call in calls for each in _addresses(call, kernel) for name in _names(each)}
    assignments = [
        ({name for target in _targets(node) for name in _names(target)}, set(_names(node.value)))
        for node in nodes
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value
    ]
    while more := {n for made, used in assignments if made & written for n in used} - written:
        written |= more
    return frozenset(written & inspect.signature(kernel).parameters.keys())


def _targets(node: ast.Assign | ast.AugAssign | ast.AnnAssign) -> list[ast.expr]:
    return node.targets if isinstance(node, ast.Assign) else [node.target]


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", getattr(call.func, "id", ""))


def _addresses(call: ast.Call, kernel: Callable[..., Any]) -> list[ast.expr]:
    name, keywords = _called(call), {each.arg: each.value for each in call.keywords}
    if name == "store" or name.startswith("atomic_"):
        owner = getattr(call.func, "value", None)
        is_a_method = isinstance(owner, ast.Name) and owner.id not in kernel.__globals__
        if owner is not None and is_a_method:  # A tensor descriptor stores into itself.
            return [owner]
        return call.args[:1] or [keywords["pointer"]]
    helper = getattr(kernel.__globals__.get(name), "fn", None)
    if not inspect.isfunction(helper) or helper is kernel:
        return []
    given = dict(zip(inspect.signature(helper).parameters, call.args, strict=False)) | keywords
    return [value for each, value in given.items() if each in written_parameters(helper)]


def _names(node: ast.AST) -> Iterator[str]:
    """Yield the variables in an address. What is loaded, or only gives a dtype, is left out."""
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.Call) and _called(node) == "load"):
        is_a_dtype = isinstance(node, ast.Attribute) and node.attr in ("dtype", "type")
        for child in () if is_a_dtype else ast.iter_child_nodes(node):
            yield from _names(child)
