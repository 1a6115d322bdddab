"""Writes docs/reference/patches.md from the registry in meshtrace/_torch/patches.py."""

from pathlib import Path

from meshtrace._torch.patches import REGISTRY
from meshtrace._torch.patching import SKIP_VARIABLE, PatchTarget, Scope
from meshtrace._torch.version import format_version

PAGE = Path(__file__).parent.parent / "docs/reference/patches.md"
INTRODUCTION = f"""\
# Patches to torch

<!-- Written by tools/write_patches.py from meshtrace/_torch/patches.py. -->

`import meshtrace` changes nothing in torch. Each change below is undone when its scope ends, in
whatever order the scopes end. Each has a test that shows torch falling short without it or, if it
only saves time, that it changes no trace.

A patch whose target is missing from the installed torch raises an error that names the version,
unless the patch is what adds it. `{SKIP_VARIABLE}=name,name` leaves some out.
"""


def describe(target: PatchTarget) -> str:
    owner = target.owner.replace(":", ".").rpartition(".")[2]
    notes = ["added"] * target.addition
    notes += [f"from {format_version(target.since)}"] if target.since else []
    notes += [f"until {format_version(target.until)}"] if target.until else []
    return f"`{owner}.{target.attribute}`" + (f" ({', '.join(notes)})" if notes else "")


def page() -> str:
    parts = [INTRODUCTION]
    for scope in Scope:
        rows = (
            f"| `{patch.name}` | {', '.join(map(describe, patch.targets))} | {patch.reason} |\n"
            for patch in REGISTRY.values()
            if patch.scope is scope
        )
        parts.append(
            f"## {scope.value}\n\n| Name | Where | Why |\n| --- | --- | --- |\n{''.join(rows)}"
        )
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
