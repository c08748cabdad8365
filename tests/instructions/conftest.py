import pytest

from orchestrator import Device


@pytest.fixture(scope="module")
def a2a3():
    with Device("a2a3", workers=1) as device:
        yield device
