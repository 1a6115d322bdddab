"""An entry of ``allow`` or ``forbid``: a finding's code, and where it applies."""

import os
import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from meshtrace.errors import UsageError
from meshtrace.ir.modules import module_matcher

_RULE = re.compile(r"(\S+)(?: in (\S+))?(?: at (.+?)(?::(\d{1,9}))?)?")


class Rule(NamedTuple):
    code: str
    module: str | None = None
    file: str | None = None
    line: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Rule":
        """
        >>> Rule.parse("recompile in layers.* at model.py:41")
        Rule(code='recompile', module='layers.*', file='model.py', line='41')
        """
        rule = _RULE.fullmatch(" ".join(text.split())) if isinstance(text, str) else None
        if not rule or " in " in (rule[3] or ""):
            raise UsageError(
                f"cannot read the rule {text!r}; write a warning's code, and then `in MODULE`, "
                "`at FILE` or `at FILE:LINE`, such as 'recompile in layers.* at model.py'"
            )
        return cls(*rule.groups())

    @property
    def narrowness(self) -> int:
        """Of two rules that both apply, the one with the higher number wins."""
        depth = self.module.count(".") + 1 if self.module else 0
        return depth + bool(self.file) + bool(self.line)

    def covers(self, code: str, module: str | None, source: str | None) -> bool:
        """Return whether the rule is about a finding."""
        if code != self.code or not module_matcher(self.module or "").match(module or ""):
            return False
        return self.file is None or self.is_at(source)

    def is_at(self, source: str | None) -> bool:
        file, _, line = (source or "").rpartition(":")
        return self.line in (None, line) and bool(file) and self.names_file(file)

    def names_file(self, path: str) -> bool:
        """Return whether the rule gives a file by the end of its path, a pattern or a folder."""
        name = self.file or ""
        if os.path.isabs(name) or name.startswith("../"):
            name, path = os.path.abspath(name), os.path.abspath(path)
        wanted = name.removeprefix("./").strip("/")
        if any(fnmatchcase(f"/{path}", f"*/{wanted}{below}") for below in ("", "/*")):
            return True
        # A finding's path starts in the working folder, and a shared rule's may start above that.
        return os.path.abspath(path).endswith(f"/{wanted}")
