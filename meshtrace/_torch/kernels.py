"""Kernels of our own in torch's dispatcher, above all to see what no dispatch mode sees.

Modes are off under ``no_dispatch``, inside a custom op's kernel, and on threads that they were not
given to. The dispatcher's BackendSelect key runs after the modes and is never off, so a kernel
there gets every call on its way to a backend, also one that C++ makes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch._ops import OpOverload

from meshtrace._torch import patches
from meshtrace._torch.comm_ops import ROLES
from meshtrace._torch.modes import Args, Kwargs

#: Gets an op, its arguments, and a function that runs it and gives its result.
Intercept = Callable[[OpOverload, Args, Kwargs, Callable[[], object]], object]

_NAMESPACES = ("c10d", "_c10d_functional", "_dtensor")
_KEY = torch._C.DispatchKey.BackendSelect
_AFTER = torch._C._dispatch_keyset_full_after(_KEY)


def _kernel(op: OpOverload, intercept: Intercept) -> Callable[..., object]:
    def kernel(keys: torch._C.DispatchKeySet, *args: object, **kwargs: object) -> object:
        run = partial(op.redispatch, keys & _AFTER, *args, **kwargs)
        is_shape_only = keys.has(torch._C.DispatchKey.Meta)
        return run() if is_shape_only else intercept(op, args, kwargs, run)

    return torch._disable_dynamo(kernel)


@contextmanager
def intercepting_collectives(intercept: Intercept) -> Iterator[None]:
    libraries = {name: torch.library.Library(name, "IMPL") for name in _NAMESPACES}
    try:
        for name, role in ROLES.items() if patches.BENEATH_MODES.is_wanted() else ():
            namespace, _, short = name.partition("::")
            if namespace in libraries and role != "local" and torch._C._dispatch_has_kernel(name):
                op = getattr(getattr(torch.ops, namespace), short).default
                libraries[namespace].impl(op, _kernel(op, intercept), _KEY.name, with_keyset=True)
        yield
    finally:
        for library in libraries.values():
            library._destroy()


@contextmanager
def overriding_composite(op: OpOverload, wrap: Callable[..., object]) -> Iterator[None]:
    """Inside the block, an op that is made of other ops is ``wrap(its decomposition, ...)``."""
    decomposition = partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
    library = torch.library.Library(op.namespace, "IMPL")
    try:
        library.impl(op, partial(wrap, decomposition), "AutogradCPU")
        yield
    finally:
        library._destroy()
