import pytest

from meshtrace import opaque, sharding


@pytest.fixture(autouse=True)
def stock_torch_afterwards():
    yield
    opaque.uninstall()
    sharding.uninstall()
