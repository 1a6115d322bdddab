"""What torch prints about an exception that it goes on to raise."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_FAKE_TENSOR_LOG = "torch._subclasses.fake_tensor"


def _is_news(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("failed while attempting to run meta")


@contextmanager
def without_duplicate_tracebacks() -> Iterator[None]:
    """Drop both tracebacks: that of a fake kernel, and the one that anomaly mode adds."""
    log = logging.getLogger(_FAKE_TENSOR_LOG)
    log.addFilter(_is_news)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"(Error detected in|\s*Previous calculation was) ")
            yield
    finally:
        log.removeFilter(_is_news)
