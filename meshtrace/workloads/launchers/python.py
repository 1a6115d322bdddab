"""Running a Python's command line in a process that is already there. This loads no torch."""

import importlib.util
import os
import runpy
import shutil
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Literal, NamedTuple, Self

from meshtrace.errors import UsageError
from meshtrace.machine.programs.replacing import is_python, is_python_script


class Python(NamedTuple):
    """What a Python is to run. Its own options, such as ``-u``, are dropped."""

    kind: Literal["script", "module", "code"]
    target: str
    arguments: tuple[str, ...] = ()

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        """Read the words after ``python``."""
        rest = list(words)
        while rest and rest[0].startswith("-") and rest[0] != "-":
            if (word := rest.pop(0)) in ("-V", "--version"):
                return cls("code", "import sys; print('Python', sys.version.split()[0])")
            letters = "" if word.startswith("--") else word[1:].lstrip("bBdEiIOPqsSuvx")
            value = letters and (letters[1:] or (rest.pop(0) if rest else ""))
            if letters[:1] in ("c", "m"):
                return cls("code" if letters[0] == "c" else "module", value, tuple(rest))
        if not rest or rest[0] == "-":
            return cls("code", sys.stdin.read(), tuple(rest[1:]))
        return cls("script", rest[0], tuple(rest[1:]))

    @classmethod
    def of_command(cls, words: Sequence[str]) -> Self | None:
        """Return what a command runs, if its program is Python or a Python script."""
        if is_python(words[0]):
            return cls.parse(words[1:])
        if os.path.basename(words[0]) == "torchrun":
            return cls("module", "torch.distributed.run", tuple(words[1:]))
        file = shutil.which(words[0]) or words[0]
        is_ours = is_python_script(file) or (file.endswith(".py") and not os.access(file, os.X_OK))
        return cls("script", file, tuple(words[1:])) if is_ours else None

    def first_folder(self, cwd: str) -> str:
        """Return the folder that it puts first on the import path."""
        script = os.path.realpath(os.path.join(cwd, self.target))
        return os.path.dirname(script) if self.kind == "script" else cwd

    def import_path(self, cwd: str, variables: Mapping[str, str]) -> list[str]:
        """Return the folders that come before those of the installed packages."""
        entries = given.split(os.pathsep) if (given := variables.get("PYTHONPATH")) else []
        return [self.first_folder(cwd), *(os.path.normpath(os.path.join(cwd, e)) for e in entries)]

    def prepare(self) -> None:
        """Take its import path, and check that it is there."""
        sys.path[:0] = self.import_path(os.getcwd(), os.environ)
        importlib.invalidate_caches()
        if self.kind == "script" and not os.path.exists(self.target):
            raise UsageError(f"there is no script {self.target} in {os.getcwd()}")
        package = self.target.partition(".")[0]
        if self.kind == "module" and not (package and importlib.util.find_spec(package)):
            raise UsageError(f"there is no module {self.target}, in {os.getcwd()} or installed")

    def run(self) -> object:
        """Run it as ``__main__``, and return its globals."""
        sys.argv[:] = ["-c" if self.kind == "code" else self.target, *self.arguments]
        if self.kind == "module":
            return runpy.run_module(self.target, None, "__main__", alter_sys=True)
        if self.kind == "script":
            return runpy.run_path(os.path.abspath(self.target), run_name="__main__")
        main = sys.modules["__main__"] = ModuleType("__main__")
        exec(compile(self.target, "<string>", "exec"), vars(main))
        return vars(main)
