"""Defaults from ``[tool.meshtrace]`` in the nearest pyproject.toml."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from meshtrace.errors import FormatError, require_one_of
from meshtrace.ir.budget import Policy

Format = Literal["text", "json", "github"]


class Config(msgspec.Struct, frozen=True, kw_only=True, rename="kebab"):
    #: In the file it is relative to the file; here, to the working folder.
    golden_dir: str = "golden_graphs"
    format: Format | None = None
    graphs: bool = False
    ranks: Literal["auto", "all"] | list[int] = "auto"
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None
    backend: Literal["eager", "aot_eager", "inductor"] = "aot_eager"
    forbid: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    budgets: tuple[str, ...] = ()

    @property
    def policy(self) -> Policy:
        return Policy(allow=self.allow, forbid=self.forbid, budgets=self.budgets)


def load_config(start: Path | None = None) -> Config:
    start = start or Path.cwd()
    files = (folder / "pyproject.toml" for folder in (start, *start.parents))
    path = next((file for file in files if file.is_file()), None)
    if path is None:
        return Config()
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise FormatError(path, None, f"cannot read it: {error}") from None
    try:
        table = dict(document.get("tool", {}).get("meshtrace", {}))
        table = {key.replace("_", "-"): value for key, value in table.items()}
        for key in table:
            require_one_of("setting", key, Config.__struct_encode_fields__)
        config = msgspec.convert(table, Config)
        config.policy.check()
    except (ValueError, TypeError, AttributeError) as error:
        raise FormatError(path, None, f"[tool.meshtrace]: {error}") from None
    if "golden-dir" not in table:
        return config
    golden_dir = os.path.relpath(path.parent / config.golden_dir)
    return msgspec.structs.replace(config, golden_dir=golden_dir)
