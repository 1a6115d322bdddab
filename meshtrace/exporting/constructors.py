"""What a module's ``__init__`` makes of its rank. It is read where no other rank can be asked."""

import ast
import inspect
import re
import textwrap
from collections.abc import Collection, Iterator
from functools import cache
from types import CodeType, FunctionType

from torch import nn

from meshtrace._torch import frames

#: A bare ``rank`` is not among them, since it is as often that of a low-rank adapter.
_RANK = re.compile(
    r"get_\w*rank|get_coordinate|\w*RANK|_?(tp|dp|cp|ep|pp|sp|mp|local|global|\w*parallel)_rank"
)


def values_from_the_rank(module: nn.Module) -> Iterator[tuple[str, str | None]]:
    """Yield a line for each attribute that comes from the rank, and its name if it is a tensor.

    A number is yielded only if another method of its class reads it.
    """
    for prefix, part in module.named_modules():
        for cls in type(part).__mro__:
            for name, line in _assigned_from_the_rank(cls):
                path, value = f"{prefix}.{name}".lstrip("."), getattr(part, name, None)
                said = f"{line} computes {path} from its rank"
                if hasattr(value, "__torch_function__"):
                    yield said, path
                elif isinstance(value, int | float | tuple | list | slice) and _reads(
                    type(part), name
                ):
                    yield said, None


@cache
def _assigned_from_the_rank(cls: type) -> list[tuple[str, str]]:
    init = inspect.unwrap(vars(cls).get("__init__", object))
    if not isinstance(init, FunctionType) or not frames.is_user_file(init.__code__.co_filename):
        return []
    try:
        lines, first = inspect.getsourcelines(init)
        tree = ast.parse(textwrap.dedent("".join(lines)))
    except (OSError, SyntaxError):
        return []
    tainted = {"rank"} if "world_size" in init.__code__.co_varnames else set()
    found = []
    statements = (n for n in ast.walk(tree) if isinstance(n, ast.Assign | ast.AnnAssign | ast.Call))
    for node in sorted(statements, key=lambda each: each.lineno):
        for name, value in _stores(node):
            if _uses(value, tainted):
                tainted.add(name)
                found.append(
                    (name, frames.source_name(init.__code__.co_filename, first + node.lineno - 1))
                )
    return found


def _stores(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    match node:
        case ast.Call(ast.Attribute(_, "register_buffer"), [ast.Constant(str(name)), value, *_]):
            yield name, value
        case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
            for each in ast.walk(node):
                if isinstance(each, ast.Name | ast.Attribute) and isinstance(each.ctx, ast.Store):
                    yield each.id if isinstance(each, ast.Name) else each.attr, value


def _uses(value: ast.expr, tainted: Collection[str]) -> bool:
    for each in ast.walk(value):
        match each:
            case ast.Call(ast.Attribute(_, "rank")):
                return True
            case ast.Name(name) | ast.Attribute(_, name) if name in tainted or _RANK.fullmatch(
                name
            ):
                return True
            case ast.Constant(str(name)) if name.endswith("RANK"):
                return True
    return False


def _reads(cls: type, name: str) -> bool:
    """Return whether the forward names an attribute, or any method that it may call does."""
    names, seen = ["forward"], set()
    while names:
        if (method := names.pop()) not in seen:
            seen.add(method)
            found = inspect.getattr_static(cls, method, None)
            code = getattr(inspect.unwrap(getattr(found, "fget", found)), "__code__", None)
            names += _names_in(code) if code else ()
    return name in seen


def _names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]
