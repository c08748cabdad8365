import pytest

from orchestrator import Device


@pytest.fixture(scope="session")
def _shared_devices():
    devices = []
    yield devices
    for each in devices:
        each.close()


@pytest.fixture
def device(_shared_devices):
    """A default device, replaced whenever a test leaves it failed or busy."""
    if not _shared_devices:
        _shared_devices.append(Device())
    shared = _shared_devices[0]
    yield shared
    statistics = shared.statistics()
    if shared.closed or statistics.failures or statistics.unretired:
        _shared_devices.pop().close()
