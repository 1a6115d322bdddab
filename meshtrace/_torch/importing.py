"""Patching a module when it is imported, since importing it only for that could take seconds."""

import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Finder:
    def __init__(self, name: str, loaded: Callable[[ModuleType], object]) -> None:
        self._name, self._loaded, self._is_searching = name, loaded, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                if module.__name__ == name:  # A loader may serve several modules.
                    self._loaded(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


@contextmanager
def after_import(
    name: str, patch: Callable[[ModuleType], AbstractContextManager[object]]
) -> Iterator[None]:
    """Inside the block, ``patch(module)`` is in force from the moment that the module is there."""
    with ExitStack() as stack:
        if name in sys.modules:
            stack.enter_context(patch(sys.modules[name]))
        else:
            finder = _Finder(name, lambda module: stack.enter_context(patch(module)))
            sys.meta_path.insert(0, finder)
            stack.callback(sys.meta_path.remove, finder)
        yield
