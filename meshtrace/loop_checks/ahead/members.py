"""Looks up attributes, items and arguments, without running any code of the user's."""

import ast
import inspect
from collections import ChainMap, deque
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from types import CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from meshtrace._torch import frames, wrappers
from meshtrace.loop_checks.ahead import sources
from meshtrace.loop_checks.ahead.conditions import Count
from meshtrace.tracing.following.syntax import body_of

UNKNOWN = object()
Scope = MutableMapping[str, Any]


class Property(NamedTuple):
    getter: MethodType


class Call(NamedTuple):
    code: CodeType
    body: Sequence[ast.stmt]
    scope: Scope
    #: False under ``@torch.no_grad()`` and the like.
    has_gradients: bool


def attribute(owner: Any, name: str) -> Any:
    if name == "shape" and issubclass(type(owner), torch.Tensor):
        has_none = nn.parameter.is_lazy(owner) or owner.is_nested
        return UNKNOWN if has_none else tuple(map(Count, owner.shape))
    found: Any = inspect.getattr_static(owner, name, UNKNOWN)
    if found is UNKNOWN:
        return item(owner, name)
    if type(found) is staticmethod:
        return found.__func__
    if found is not inspect.getattr_static(type(owner), name, None):
        return found
    if type(found) is property and found.fget:
        return Property(MethodType(found.fget, owner))
    if type(found) is MemberDescriptorType:
        return getattr(owner, name, UNKNOWN)
    return MethodType(found, owner) if type(found) is FunctionType else found


def item(owner: Any, key: Any) -> Any:
    kind = type(owner)
    if not issubclass(type(key), int | str):
        return UNKNOWN
    if issubclass(kind, nn.Module):
        return wrappers.all_members(owner).get(str(key), UNKNOWN)
    if issubclass(kind, dict):
        return dict.get(owner, key, UNKNOWN)
    is_in_range = kind in (list, tuple) and type(key) is not str and -len(owner) <= key < len(owner)
    return owner[key] if is_in_range else UNKNOWN


def length(items: Any) -> Any:
    """Return that of a tensor or of one of Python's containers."""
    if issubclass(type(items), torch.Tensor):
        return item(attribute(items, "shape"), 0)
    kinds = (each for each in (list, tuple, dict, set, deque) if issubclass(type(items), each))
    return next((Count(each.__len__(items)) for each in kinds), UNKNOWN)


def entries(owner: Any, view: str, most: int) -> tuple[Any, ...] | None:
    """Return the ``keys``, ``values`` or ``items`` of a small dict."""
    members = wrappers.all_members(owner) if type(owner) is nn.ModuleDict else owner
    if issubclass(type(members), dict) and dict.__len__(members) <= most:
        return tuple(getattr(dict, view)(members))
    return None


def bound(
    function: Any,
    args: Sequence[object] = (),
    keywords: Mapping[str, object] | None = None,
    *,
    is_read: Callable[[str], bool] = sources.is_read,
) -> Call | None:
    """Return a function of the user's with these arguments. Its other variables are unknown."""
    if type(function) is MethodType:
        function, args = function.__func__, (function.__self__, *args)
    if type(function) is not FunctionType:
        return None
    has_gradients = not frames.GRADIENT_MODES.holds(function.__code__.co_filename)
    function = inspect.unwrap(function)
    if type(function) is not FunctionType or not is_read(function.__code__.co_filename):
        return None
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    own = dict.fromkeys((*code.co_varnames, *code.co_cellvars), UNKNOWN)
    own.update(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
    own |= {**frames.closure_of(function), **(function.__kwdefaults__ or {}), **(keywords or {})}
    own.update(zip(names, args, strict=False))
    return Call(code, body_of(code) or (), ChainMap(own, function.__globals__), has_gradients)
