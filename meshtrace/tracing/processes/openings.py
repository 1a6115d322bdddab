"""The imports that a file opens with, which a warm process can have made before the file is run."""

import ast
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from meshtrace._torch.frames import package_of

#: The server has these, or they load at once.
_AT_HAND = {"torch", "numpy", "meshtrace", "pytest", *sys.stdlib_module_names}


def opening_imports(file: str | Path) -> str:
    """As source, up to the first line that could run the user's code. Empty if none is slow.

    A file runs these before anything else, so to have run them earlier changes nothing.
    """
    try:
        tree = ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ""  # Loading the file will say what is wrong.
    search = [str(Path(file).resolve().parent), *sys.path]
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
