"""Where torch's fake backend falls short of a real one."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch.distributed as dist

from meshtrace._torch import patches
from meshtrace._torch.patching import together


def works_that_finish() -> AbstractContextManager[None]:
    """Make a fake call say that it is under way when first asked, and done when asked again."""
    asked: weakref.WeakSet[dist.Work] = weakref.WeakSet()

    def wrap(original: Callable[[dist.Work], bool]) -> Callable[[dist.Work], bool]:
        def is_completed(work: dist.Work) -> bool:
            is_done = work in asked
            asked.add(work)
            return is_done

        return is_completed

    def wrap_wait(original: Callable[..., bool]) -> Callable[..., bool]:
        def wait(work: dist.Work, *args: object, **kwargs: object) -> bool:
            asked.add(work)
            return original(work, *args, **kwargs)

        return wait

    return together(
        patches.FAKE_POLLS.applied_at("is_completed", wrap),
        patches.FAKE_POLLS.applied_at("wait", wrap_wait),
    )
