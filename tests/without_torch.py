"""The plugin of `make quick`. It fails a test that loads torch or starts a server."""

import sys

import pytest

from meshtrace.tracing.processes import servers


@pytest.fixture(autouse=True)
def without_torch():
    yield
    assert "torch" not in sys.modules and not servers._servers, "this test is not a quick one"
