"""Write docs/reference/python.md from the docstrings of the public names.

Run it after changing one: python tools/write_reference.py
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import meshtrace
from meshtrace.ir.selection import Selection
from meshtrace.pytest_plugin.fixture import GoldenFixture

PAGE = Path(__file__).parents[1] / "docs/reference/python.md"
INTRODUCTION = """\
# Python reference

`python tools/write_reference.py` makes this page from the docstrings, so `help()` shows the same
text. The tests run every example, in an empty folder and with these names defined:

| Name | Value |
| --- | --- |
| `meshtrace`, `torch` | The modules. |
| `tp_mlp` | The program of that name in [examples/basics.py](../../examples/basics.py). |
| `trace` | `meshtrace.trace(tp_mlp)` |
| `mesh` | Rank 0 of a `DeviceMesh` with `pp=2 dp=2 tp=2`, on a fake process group. |
"""
#: Public names for classes of torch, whose docstrings are not ours to write.
BORROWED = {
    "meshtrace.opaque.ReferenceBase": "The base class that torch requires of an opaque reference "
    "type, whatever this version of torch calls it. See ``register_reference``."
}
#: Members that only our own modules use. They are not shown, and so not promised.
INTERNAL = {
    *("signature", "call_attributes", "group_size", "breaches"),
    *("with_findings", "without_graphs", "axis_sizes"),
}
_LIST_SECTIONS = ("Args", "Attributes", "Raises")


@dataclass(frozen=True)
class Entry:
    """A public function, class, method or property."""

    name: str
    value: object
    #: The class, for a method or a property.
    owner: type | None = None

    @property
    def docstring(self) -> str:
        """Its own text. An inherited docstring describes something else."""
        return BORROWED.get(self.name) or inspect.cleandoc(self.value.__doc__ or "")

    @property
    def parameters(self) -> list[inspect.Parameter] | None:
        """What a caller passes, without annotations; None for a class or a property."""
        if not inspect.isroutine(self.value):
            return None
        given = list(inspect.signature(self.value).parameters.values())
        if self.owner and given and given[0].name == "self":
            del given[0]
        return [each.replace(annotation=each.empty) for each in given]


def _with_members(name: str, value: object) -> Iterator[Entry]:
    yield Entry(name, value)
    if inspect.isclass(value) and name not in BORROWED:
        for member, held in vars(value).items():
            if not (member.startswith("_") or member in INTERNAL) and (
                inspect.isfunction(held) or isinstance(held, property | classmethod | staticmethod)
            ):
                yield Entry(f"{name}.{member}", getattr(value, member), value)


def chapters() -> dict[str, list[Entry]]:
    """The entries under each heading of the page. Functions come before classes."""
    found = {}
    for module in (meshtrace, meshtrace.opaque, meshtrace.sharding):
        values = {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
        ordered = sorted(values, key=lambda name: (inspect.isclass(values[name]), name))
        found[module.__name__] = [e for name in ordered for e in _with_members(name, values[name])]
    found["What Trace.collectives returns"] = list(_with_members("Selection", Selection))
    found["The pytest fixture"] = list(_with_members("golden", GoldenFixture))
    return found


def sections(docstring: str) -> list[tuple[str, str]]:
    """The title and the text of each section. The text before the first has the title ``""``."""
    parts = re.split(r"^([A-Z][a-z]+):\n", docstring, flags=re.MULTILINE)
    texts = (textwrap.dedent(text).strip("\n") for text in parts[::2])
    return list(zip(["", *parts[1::2]], texts, strict=True))


def items(text: str) -> list[tuple[str, str]]:
    """The name and the description of each item of a section such as ``Args``."""
    found = (item.partition(":") for item in re.split(r"\n(?=\S)", text) if item)
    return [(name, " ".join(description.split())) for name, _, description in found]


def _section_markdown(title: str, text: str) -> str:
    if title == "Example":
        return f"```pycon\n{text}\n```"
    if title in _LIST_SECTIONS:
        text = f"**{title}**\n\n" + "\n".join(f"- `{name}`: {what}" for name, what in items(text))
    elif title:
        text = f"**{title}** {text}"
    return text.replace("``", "`")


def _entry_markdown(entry: Entry) -> Iterator[str]:
    yield f"{'####' if entry.owner else '###'} {entry.name}"
    if entry.parameters is not None:
        name = entry.name.rpartition(".")[2]
        yield f"```text\n{name}{inspect.Signature(entry.parameters)}\n```"
    yield from (_section_markdown(title, text) for title, text in sections(entry.docstring) if text)


def page() -> str:
    blocks = [INTRODUCTION.rstrip()]
    for heading, entries in chapters().items():
        blocks.append(f"## {heading}")
        blocks += [block for entry in entries for block in _entry_markdown(entry)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
