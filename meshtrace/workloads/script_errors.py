"""Why a script cannot be traced, where its own error does not say."""

from collections.abc import Iterator
from contextlib import contextmanager

from meshtrace.errors import UsageError
from meshtrace.tracing.failures.failure import Raised


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except SystemExit as ending:
        where = f" at {source}" if (source := Raised.of(ending).source) else ""
        how = f"status {ending.code}" if isinstance(ending.code, int) else repr(str(ending.code))
        raise UsageError(f"the script exited{where} with {how}") from None
    except ImportError as error:
        if Raised.of(error).source is None:
            raise UsageError(str(error)) from None  # runpy did not find the module.
        raise
