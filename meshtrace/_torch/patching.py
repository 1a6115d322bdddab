"""What a declared change to torch is, and how it is applied. ``patches`` declares them all."""

import atexit
import enum
import os
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from types import ModuleType

import wrapt

from meshtrace._torch.patch_stack import Wrap, wrapped_attribute
from meshtrace._torch.version import Version, torch_release, torch_version
from meshtrace.errors import MeshtraceError

SKIP_VARIABLE = "MESHTRACE_SKIP_PATCHES"


class Scope(enum.Enum):
    """When a patch is in force. The values are the headings of docs/reference/patches.md."""

    SERVER = "While the server starts"
    LAUNCHING = "While a launch command runs up to its ranks"
    WATCHING = "While a rank is traced or verified, and inside `meshtrace.record`"
    TRACING = "While a rank is traced"
    STANDING_IN = "While a rank runs without a cluster"
    SHORTCUT = "While a rank is traced, only to save time"
    LATER_STEPS = "While a loop is followed past its traced steps"
    GPUS = 'While a rank is traced with `device="cuda"`'
    FENCED = "While the user's code runs behind [the fence](machine.md#the-fence)"
    NO_KERNEL_FENCE = "The same, on a system that has no fence in the kernel"
    MEASURING = "While a rank is traced for an estimate or a budget of memory"
    COMPILE = "From `meshtrace.compile` or `opaque.install()` until `opaque.uninstall()`"
    OPAQUE = "From `meshtrace.export` or `opaque.install()` until `opaque.uninstall()`"
    TRAINING_EXPORT = "During `meshtrace.export(..., training=True)`"
    DEEPCOPY = "During `opaque.deepcopy`"
    SHARDING = "From `sharding.install()` or `register_rule()` until `sharding.uninstall()`"
    SUBCLASS = "From defining a `DTensorBase` subclass that declares state, for good"


@dataclass(frozen=True, slots=True)
class PatchTarget:
    """An attribute that a patch replaces, or a table or function that it works on."""

    #: The module or class that holds it, written as ``pkgutil.resolve_name`` takes it.
    owner: str
    attribute: str
    #: The first and the last torch version that has it, where that is not all of them.
    since: Version | None = None
    until: Version | None = None
    #: Whether torch may lack the attribute, because the patch is what adds it.
    addition: bool = False

    def is_in(self, version: Version) -> bool:
        return (self.since or version) <= version <= (self.until or version)

    def __str__(self) -> str:
        return f"{self.owner.replace(':', '.')}.{self.attribute}"


@dataclass(frozen=True, slots=True)
class Patch:
    """A named, reversible change to torch."""

    name: str
    scope: Scope
    targets: tuple[PatchTarget, ...]
    reason: str

    @property
    def is_skipped(self) -> bool:
        """Whether the user has switched it off. Tests do so to show what a patch is for."""
        return self.name in os.environ.get(SKIP_VARIABLE, "").split(",")

    def is_wanted(self) -> bool:
        """Whether to make a change that replaces no attribute. It raises if a target is gone."""
        if self.is_skipped:
            return False
        for target in self.targets:
            if target.is_in(torch_version()):
                self.owner_of(target)
        return True

    def applied(self, wrap: Wrap) -> AbstractContextManager[None]:
        """Inside the block, each target is what ``wrap`` makes of it."""
        return self._wrapping(self.targets, wrap)

    def applied_at(self, ending: str, wrap: Wrap) -> AbstractContextManager[None]:
        """Apply it to the targets whose names end so, such as ``wait`` or ``Work.wait``."""
        targets = [target for target in self.targets if f".{target}".endswith(f".{ending}")]
        if not targets:
            raise LookupError(f"the patch {self.name} declares no target {ending}")
        return self._wrapping(targets, wrap)

    @contextmanager
    def _wrapping(self, targets: Sequence[PatchTarget], wrap: Wrap) -> Iterator[None]:
        with ExitStack() as stack:
            for target in () if self.is_skipped else targets:
                if target.is_in(torch_version()):
                    owner = self.owner_of(target)
                    stack.enter_context(wrapped_attribute(owner, target.attribute, wrap))
            yield

    def applied_to(self, owner: object, attribute: str, wrap: Wrap) -> AbstractContextManager[None]:
        """Apply it to an attribute that no declaration can name, such as one of a user's class."""
        return nullcontext() if self.is_skipped else wrapped_attribute(owner, attribute, wrap)

    def owner_of(self, target: PatchTarget) -> object:
        """Return the object that holds a target. A target that torch no longer has is an error."""
        try:
            owner = pkgutil.resolve_name(target.owner)
            if not target.addition:
                getattr(owner, target.attribute)
        except (ImportError, AttributeError) as error:
            raise MeshtraceError(
                f"torch {torch_release()} has no {target}, which the patch {self.name} needs "
                f"({error}). Upgrade meshtrace, or do without the patch: "
                f"{SKIP_VARIABLE}={self.name}"
            ) from None
        return owner


@contextmanager
def together(*contexts: AbstractContextManager[object]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


@contextmanager
def after_import(
    name: str, patch: Callable[[ModuleType], AbstractContextManager[object]]
) -> Iterator[None]:
    """Inside the block, ``patch(module)`` is in force from the moment that the module is imported.

    Importing it only to patch it could take seconds.
    """
    with ExitStack() as stack:
        open_stacks = [stack]  # wrapt cannot take a hook back.
        stack.callback(open_stacks.clear)
        wrapt.register_post_import_hook(
            lambda module: [each.enter_context(patch(module)) for each in open_stacks], name
        )
        yield


def until_exit() -> ExitStack:
    """Return a stack that is closed when Python exits.

    A finalizer would not do, since undoing a patch imports.
    """
    stack = ExitStack()
    atexit.register(stack.close)
    return stack
