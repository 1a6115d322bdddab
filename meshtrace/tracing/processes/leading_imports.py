"""The imports that a file starts with, which a warm server can run before the file is loaded."""

import ast
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from meshtrace._torch.frames import package_of
from meshtrace.tracing.plans import Lazy

#: The server has these, or they load at once.
_AT_HAND = {"torch", "numpy", "meshtrace", "pytest", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Imports:
    """Import statements, and the surroundings in which the user's file would run them."""

    source: str
    cwd: str
    path: Sequence[str]
    #: Makes a context manager to run them in.
    around: Lazy | None = None


def leading_imports(file: str | Path, path: Sequence[str] | None = None) -> str:
    """Return the imports before the first line that could run the user's code, if any is slow.

    A file runs these before anything else, so to have run them earlier changes nothing.
    """
    try:
        tree = ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ""  # Loading the file will say what is wrong.
    search = [str(Path(file).resolve().parent), *(sys.path if path is None else path)]
    lines, is_slow = [], False
    for statement in tree.body[ast.get_docstring(tree) is not None :]:
        if isinstance(statement, ast.Import):
            names = [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and not statement.level:
            names = [statement.module or ""]
        else:
            break
        others = {name.partition(".")[0] for name in names} - _AT_HAND
        if not all(_is_installed(name, search) for name in others):
            break
        lines.append(ast.unparse(statement))
        is_slow |= bool(others)
    return "\n".join(lines) if is_slow else ""


def _is_installed(name: str, search: list[str]) -> bool:
    spec = PathFinder.find_spec(name, search)
    return bool(spec and spec.origin and package_of(spec.origin))
