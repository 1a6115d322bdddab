import pytest

from meshtrace import opaque


@pytest.fixture
def installed():
    opaque.install()
    yield
    opaque.uninstall()
