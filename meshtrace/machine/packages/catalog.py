"""The packages that need CUDA, and for which we have a stand-in. This loads no torch."""

import re
from typing import NamedTuple


class Package(NamedTuple):
    #: The name and the version that its metadata gives.
    distribution: str
    version: str
    #: Its top-level modules.
    modules: tuple[str, ...]
    #: How an error that asks for it names it.
    called: str


PACKAGES = {
    "flash_attn": Package("flash-attn", "2.8.3", ("flash_attn",), r"flash.?att(n|ention)(?!.?3)"),
    "flash_attn_3": Package(
        "flash-attn-3", "3.0.0", ("flash_attn_interface", "flash_attn_3"), r"flash.?att|\bFA3\b"
    ),
    "xformers": Package("xformers", "0.0.33", ("xformers",), "xformers"),
    "apex": Package("apex", "0.1", ("apex", "amp_C"), r"\bapex\b|amp_C"),
}
OWNERS = {module: name for name, package in PACKAGES.items() for module in package.modules}
#: The packages that this process has looked for, and not found.
missed: set[str] = set()


def package_wanted_by(errors: list[BaseException]) -> str | None:
    """Return the missing package whose lack has caused an error, if we have a stand-in for it."""
    modules = (error.name or "" for error in errors if isinstance(error, ModuleNotFoundError))
    named = [OWNERS.get(module.partition(".")[0]) for module in modules]
    text = " ".join(map(str, errors))
    named += (
        name for name, each in PACKAGES.items() if re.search(each.called, text, re.IGNORECASE)
    )
    return next((name for name in named if name in missed), None)
