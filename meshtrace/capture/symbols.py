"""Symbolic sizes as text that is the same on every rank and in every run."""

import re

import torch


class Symbols:
    """Renames torch's size symbols by first use, as its own numbers are hashes of names."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def text(self, size: object) -> str:
        def rename(symbol: re.Match[str]) -> str:
            return self._names.setdefault(symbol[0], f"{symbol[1]}{len(self._names)}")

        text = re.sub(r"\b([su])\d+\b", rename, str(size)).replace(" ", "").replace(",", ";")
        return text if len(text) <= 200 and re.fullmatch(r"[\w*+/%();.-]+", text) else "?"


def constant_size(size: int | torch.SymInt) -> int | None:
    """Return a size's value if it is constant.

    Asking a SymInt in any other way would add a guard.
    """
    return size if isinstance(size, int) else size.node.maybe_as_int()


def upper_bound(*sizes: int | torch.SymInt) -> int | None:
    """Return the tightest bound that torch knows for a size, from any of these records of it."""
    nodes = (size.node for size in sizes if isinstance(size, torch.SymInt))
    bounds = (float(node.shape_env.bound_sympy(node.expr).upper) for node in nodes)
    return min((int(bound) for bound in bounds if bound < 1 << 62), default=None)
